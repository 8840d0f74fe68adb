"""Other tools, as oracles and baselines. They run in an environment of their own: `make peers`."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path

ENVIRONMENT = Path(os.environ.get("CKPT_FAST_PEERS", Path(__file__).parents[2] / ".venv" / "peers"))
PYTHON = ENVIRONMENT / "bin" / "python"


def has(package: str) -> bool:
    return any(ENVIRONMENT.glob(f"lib/*/site-packages/{package}"))


def command(tool: str, *arguments: object) -> list[str]:
    return [str(PYTHON), str(Path(__file__).with_name("drive.py")), tool, *map(str, arguments)]


def run(tool: str, *arguments: object) -> dict[str, float]:
    """Run one of drive.py's functions. Gives its seconds, imports aside, and its peak bytes."""
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}  # they take a folder's name for a Hub id
    result = subprocess.run(command(tool, *arguments), capture_output=True, text=True, env=offline)
    if result.returncode:
        raise RuntimeError(f"{tool} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])
