"""The package as a whole: its layering, and what a user installs."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.helpers import load, save_all, state

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("storage", "tensors", "formats", "engine", "models", "sinks"),
    *("methods", "recipes", "dropin", "reports", "cli"),
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ckpt_fast"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_imports_point_down():
    for level, layer in enumerate(LAYERS):
        for path in (ROOT / "ckpt_fast" / layer).rglob("*.py"):
            above = set(LAYERS[level + 1 :]) | (
                set() if layer in ("reports", "cli") else {"reference"}
            )
            assert not above.intersection(imports_of(path)), path
    assert not list(imports_of(ROOT / "ckpt_fast" / "reference.py"))


def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers)
    build = [
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        tmp_path,
        tmp_path / "source",
    ]
    subprocess.run(
        build,
        check=True,
        capture_output=True,
        env={"PATH": "/usr/local/bin:/usr/bin:/bin", "CPPFLAGS": "-DCKPT_QUICK_BUILD"},
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    assert (site / "ckpt_fast" / "csrc" / "cuda" / "kernel.cu").exists()
    script = "import ckpt_fast.cli.app as app; print(app.__file__); app.main()"
    command = [
        sys.executable,
        "-c",
        script,
        "blend",
        *save_all(tmp_path, [state(0)] * 2),
        "-o",
        tmp_path / "out",
    ]
    assert subprocess.check_output(command, cwd=site, text=True).startswith(str(site))
    assert load(tmp_path / "out").keys() == state(0).keys()
