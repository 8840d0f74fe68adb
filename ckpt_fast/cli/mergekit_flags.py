"""Turns the flags of a pasted `mergekit-yaml` command line into ours."""

from __future__ import annotations

import argparse
import os
import re

from ckpt_fast.errors import ArgumentError, DeviceError, warn

_STREAMS = "models are streamed, in the memory that --memory allows"
_ALWAYS = "this is never needed"
# Why each has no effect here.
_IDLE_SWITCHES = {
    **dict.fromkeys(["low-cpu-memory", "lazy-unpickle", "read-to-gpu", "async-write"], _STREAMS),
    **dict.fromkeys(["clone-tensors", "allow-crimes", "verbose"], _ALWAYS),
    "trust-remote-code": "no model's code is run",
    "multi-gpu": "one GPU outruns the disk",
    "unsafe-truncate-embeddings": "set tokenizer_source to the model with the smallest vocabulary",
    "safe-serialization": "a directory always gets safetensors; for a torch file, write to a .pt path",
}
_IDLE_OPTIONS = {
    "lora-merge-cache": "adapters are baked as they are read",
    "lora-merge-dtype": "adapters are baked in fp32, and rounded once",
    "write-threads": "every thread writes",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("cuda", *_IDLE_SWITCHES):
        parser.add_argument(f"--{name}", dest=name, action=argparse.BooleanOptionalAction)
    for name in ("out-shard-size", "transformers-cache", *_IDLE_OPTIONS):
        parser.add_argument(f"--{name}", dest=name)
    parser.add_argument("--gpu-rich", dest="cuda", action="store_const", const=True)
    parser.add_argument("-v", dest="verbose", action="count")
    parser.add_argument("-j", "--num-threads", dest="threads")
    return parser


def translated(arguments: list[str]) -> list[str]:
    """Those that follow `ckpt-fast merge`. Some become settings in the environment."""
    try:
        found, rest = _parser().parse_known_args(arguments[arguments[:1] == ["mergekit-yaml"] :])
    except argparse.ArgumentError as error:
        raise ArgumentError(str(error)) from None
    given = {name: value for name, value in vars(found).items() if value is not None}
    for name, reason in (_IDLE_SWITCHES | _IDLE_OPTIONS).items():
        # Every switch but this one is off by default.
        if name in given and bool(given[name]) != (name == "safe-serialization"):
            warn(f"--{'' if given[name] else 'no-'}{name} has no effect: {reason}")
    for name, variable in ("threads", "CKPT_FAST_THREADS"), ("transformers-cache", "HF_HUB_CACHE"):
        if name in given:
            os.environ[variable] = given[name]
    ours = ["--device", "cuda"] if given.get("cuda") and _has_gpu() else []
    if size := given.get("out-shard-size"):
        ours += ["--max-shard-size", re.sub(r"(?i)(?<=[\d.])B$", "G", size)]  # B is a billion
    return [*ours, *rest]


def _has_gpu() -> bool:
    from ckpt_fast.engine.backends import resolve_device

    try:
        return bool(resolve_device("cuda"))
    except DeviceError as error:
        warn(f"{error}. The CPU gives the same result")
        return False
