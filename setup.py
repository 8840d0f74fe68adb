"""Compiles the native modules. Everything else about the package is in pyproject.toml."""

import os
import runpy
import shutil
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

toolchain = runpy.run_path("ckpt_fast/engine/cuda/toolchain.py")
HEADERS = sorted(glob("csrc/*/*.h"))

ParallelCompile("CKPT_FAST_BUILD_JOBS").install()

cpu = Pybind11Extension(
    "ckpt_fast._cpu",
    sorted(glob("csrc/cpu/*.cpp")),
    depends=HEADERS,
    include_dirs=["csrc"],
    cxx_std=17,
    # An implicit FMA would make the bytes depend on the compiler and the processor.
    extra_compile_args=["-O3", "-ffp-contract=off", "-pthread", "-Wno-psabi"],
    extra_link_args=["-pthread"],
)


def cuda_toolkit():
    """The toolkit to build `_cuda` with now. Without one, it is built on first use instead."""
    try:
        import torch  # absent from pip's isolated build environment
    except ImportError:
        return None
    return toolchain["find_toolkit"]() if torch.version.cuda else None


class BuildPy(build_py):
    """Ships the sources that a build on first use needs."""

    def run(self):
        super().run()
        for folder in () if self.editable_mode else ("core", "cuda"):
            target = os.path.join(self.build_lib, "ckpt_fast", "csrc", folder)
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(os.path.join("csrc", folder), target)


class BuildExt(build_ext):
    """Builds `_cuda` with a command of its own, so that torch's flags never reach `_cpu`."""

    def run(self):
        super().run()
        if toolkit := cuda_toolkit():
            try:
                self.build_cuda(toolkit)
            except Exception as error:
                self.warn(f"_cuda was not built, and will be tried again on first use: {error}")

    def build_cuda(self, toolkit):
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension

        with toolchain["using"](toolkit):
            command = BuildExtension(self.distribution)
            command.build_lib, command.build_temp = self.build_lib, self.build_temp
            command.inplace = self.inplace
            self.distribution.ext_modules = [
                CUDAExtension(
                    "ckpt_fast._cuda",
                    [f"csrc/{source}" for source in toolchain["SOURCES"]],
                    depends=HEADERS,
                    include_dirs=[os.path.abspath("csrc")],
                    extra_compile_args={
                        "cxx": toolchain["host_flags"](),
                        "nvcc": toolchain["nvcc_flags"](),
                    },
                    extra_link_args=toolchain["link_flags"](toolkit),
                )
            ]
            # It uses nothing of torch's, so it must not need this torch's libraries to load.
            self.distribution.ext_modules[0].libraries = ["cudart"]
            try:
                command.ensure_finalized()
                command.run()
            finally:
                self.distribution.ext_modules = [cpu]


setup(ext_modules=[cpu], cmdclass={"build_py": BuildPy, "build_ext": BuildExt})
