import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import ckpt_fast as cf
from ckpt_fast import _cpu
from ckpt_fast.formats import hub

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

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return request.param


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
