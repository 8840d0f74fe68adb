import atexit
import os
import signal
import socket
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import ckpt_fast as cf
from ckpt_fast import _cpu
from ckpt_fast.formats import hub
from tests.lazy_gpu import LazyGpu, compile_emulator

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(cf.__file__).parents[1]), os.environ.get("PYTHONPATH")])
)
# No test may find a real bucket or an instance's metadata. Those that use S3 start a server of their own.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
_NOT_LISTENING = socket.socket()
_NOT_LISTENING.bind(("127.0.0.1", 0))
atexit.register(_NOT_LISTENING.close)
os.environ.update(
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{_NOT_LISTENING.getsockname()[1]}",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
)

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="session")
def emulate(tmp_path_factory):
    return compile_emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def lazy_gpu(emulate, monkeypatch):
    """Sends everything that names a device, the CPU too, through the GPU code and its double."""
    gpu = LazyGpu(emulate)

    def gpu_for(settings):
        return None if settings.route == "cpu" else gpu

    monkeypatch.setattr("ckpt_fast.engine.backends.gpu_for", gpu_for)
    return gpu


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    """A test that takes this runs on each back end."""
    if request.param != "emulated":
        return request.param
    request.getfixturevalue("lazy_gpu")
    return "cpu"


@pytest.fixture
def interruptible():
    """A shell starts a background job with Ctrl-C ignored, and Python then installs no handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(params=_cpu.isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("CKPT_FAST_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def model():
    """The local directory of a Hub model, or a skip if it cannot be had."""

    def fetch(name):
        try:
            return hub.fetch(f"hf://{name}")
        except OSError as error:
            pytest.skip(f"Hugging Face is unreachable: {error}")

    return fetch
