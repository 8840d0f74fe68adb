"""Runs the examples, and the code blocks of the manual.

A block after `<!-- not run: why -->` is passed over. A YAML block whose first line is `# name` is
written to that file. Blocks of one page share their variables and their folder.
"""

import re
import shlex
from pathlib import Path

import pytest
from matplotlib.image import imread

import ckpt_fast as cf
from ckpt_fast.cli.app import COMMANDS
from ckpt_fast.methods.registry import METHODS
from tests.helpers import cli, python, save
from tests.test_diffusion import factors, sd_naming, shapes_of
from tests.test_dropin_files import SIGNATURES
from tests.test_lora import adapted
from tests.test_real_models import SMOL, SMOL_CHAT
from tests.tiny_diffusion import pipeline, single_file, weights_of
from tests.tiny_models import llama

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run[^>]*>\n)?```(python|sh|yaml)\n(.*?)```", re.DOTALL)

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_fast.CheckpointWarning")


def runnable(page):
    return [(kind, code) for skipped, kind, code in BLOCK.findall(page.read_text()) if not skipped]


def write_diffusion_models():
    (pipe := pipeline(xl=True)).save_pretrained("sdxl")
    for seed, name in enumerate(["base", "photo", "paint"]):
        save(Path(f"{name}.safetensors"), single_file(weights_of(pipeline(True, seed))))
    for name, style in ("style", "kohya"), ("detail", "diffusers"):
        adapter = factors(shapes_of(weights_of(pipe)), sd_naming(style, True, "attn"))
        save(Path(f"{name}.safetensors"), adapter)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name
)
def test_code_blocks(page, tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(
        ["base", "a", "b", "c", "d", *(f"run/checkpoint-{i}" for i in range(5))]
    ):
        llama(seed).save_pretrained(name)
    for seed in (1, 2):
        adapted(llama(0), f"adapter{seed}", seed, target_modules=["q_proj"])
    if page.name == "diffusion.md":
        write_diffusion_models()
    variables = {}
    for kind, code in runnable(page):
        for name in re.findall(r"hf://([\w-]+/[\w.-]+)", code):
            model(name)
        if kind == "python":
            exec(code, variables)
        elif kind == "yaml":
            Path(code.split()[1]).write_text(code)
        else:
            for words in filter(
                None, (shlex.split(line, True) for line in code.replace("\\\n", "").splitlines())
            ):
                assert words[0] == "ckpt-fast"
                cli(*words[1:])


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_everything_public_is_in_the_manual():
    def missing(names, *pages):
        text = "".join((ROOT / "docs" / page).read_text() for page in pages)
        return [name for name in names if not re.search(rf"\b{name}\b", text)]

    assert missing([signature.partition("(")[0] for signature in SIGNATURES], "drop-in.md") == []
    assert missing(cf.__all__, "python.md", "drop-in.md") == []
    assert missing(COMMANDS, "command-line.md") == missing(METHODS, "merging.md") == []


def run_example(name, *arguments):
    result = python((ROOT / "examples" / name).read_text(), *arguments)
    assert result.returncode == 0, result.stderr
    return [
        [float(x) for x in re.findall(r"\d+\.\d+", line)] for line in result.stdout.splitlines()
    ]


def test_the_loss_slider(model, tmp_path):
    model(SMOL), model(SMOL_CHAT)
    start, middle, end = run_example("loss_slider.py", tmp_path / "loss.png", 3)
    assert start[2] > middle[2] > end[2]
    assert imread(tmp_path / "loss.png").std() > 0


def test_the_adapter_spline():
    rows = run_example("adapter_spline.py")
    assert [measured for _, measured in rows] == pytest.approx([0.2, 0.3, 0.5, 0.75, 0.9], abs=0.01)
