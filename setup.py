"""Compiles the native modules. Everything else about the package is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile("CKPT_FAST_BUILD_JOBS").install()

cpu = Pybind11Extension(
    "ckpt_fast._cpu",
    sorted(glob("csrc/cpu/*.cpp")),
    depends=sorted(glob("csrc/*/*.h")),
    include_dirs=["csrc"],
    cxx_std=17,
    # An implicit FMA would make the bytes depend on the compiler and the processor.
    extra_compile_args=["-O3", "-ffp-contract=off", "-pthread", "-Wno-psabi"],
    extra_link_args=["-pthread"],
)

setup(ext_modules=[cpu])
