"""Options that several commands share, and the writing of their results."""

from __future__ import annotations

import functools
import inspect
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from ckpt_fast.arguments import number
from ckpt_fast.cli.terminal import print_table, progress_bar
from ckpt_fast.engine.settings import Route, Settings
from ckpt_fast.errors import ArgumentError, counted, printable, warn
from ckpt_fast.sinks import preview, saving, scale_out
from ckpt_fast.sinks.output_checks import check_outputs
from ckpt_fast.sinks.outputs import Output, lay_out, output_path
from ckpt_fast.sinks.results import DEFAULT_SHARD_SIZE, Blend
from ckpt_fast.sizes import format_size, parse_size
from ckpt_fast.storage.files import Io
from ckpt_fast.storage.urls import is_url

_SOURCE_HELP = "Files, model directories or hf://org/name."
OneSource = Annotated[str, typer.Argument(help=_SOURCE_HELP, show_default=False)]
Sources = Annotated[list[str], typer.Argument(help=_SOURCE_HELP, show_default=False)]
Destination = Annotated[
    str, typer.Option("--output", "-o", help="A model directory, or a .safetensors or .pt file.")
]
Like = Annotated[
    str | None, typer.Option(help="The model whose names, extra tensors and side files to take.")
]
Key = Annotated[str | None, typer.Option(help="Which dict of a training checkpoint to read.")]
IoMode = Annotated[
    Io, typer.Option("--io", help="How files are read. With stream, the Hub leaves no local copy.")
]
Factors = Annotated[
    bool,
    typer.Option("--factors", help="Blend LoRA factors separately, as suits one training run."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_numbers(text: str, what: str) -> list[float]:
    return [number(part, f"each of {what}") for part in split_list(text)]


def split_list(text: str) -> list[str]:
    return re.split(r"\s*,\s*|\s+", text.strip().strip("[]()").strip().removesuffix(","))


@dataclass(frozen=True)
class Writer:
    """The options of every command that writes checkpoints."""

    dtype: Annotated[
        str | None, typer.Option(help="For floats: fp64, fp32, bf16, fp16, fp8_e4m3fn or fp8_e5m2.")
    ] = None
    max_shard_size: Annotated[str, typer.Option(help="For a directory's files.")] = (
        DEFAULT_SHARD_SIZE
    )
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace an existing output.")] = (
        False
    )
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the weights, sizes and files; write nothing.")
    ] = False
    check_finite: Annotated[
        bool, typer.Option(help="Refuse NaN, infinite and out-of-range results.")
    ] = True
    device: Annotated[str, typer.Option(help="Where to compute: cpu, cuda or cuda:N.")] = "cpu"
    route: Annotated[Route, typer.Option(help="On CUDA: force the GPU kernel, or the CPU.")] = (
        "auto"
    )
    memory: Annotated[str, typer.Option(help="The memory to stay within.")] = "400MB"
    quiet: Annotated[bool, typer.Option(help="Show no progress bar.")] = False

    def prepare(self, paths: Sequence[str]) -> None:
        """Undo a killed overwrite before any input is opened, since the output may be one."""
        if not self.dry_run:
            for path in paths:
                if not is_url(path):
                    saving.restore(output_path(path))

    def write(self, blends: Sequence[Blend], paths: Sequence[str]) -> None:
        self.write_outputs(
            lay_out((*pair, self.dtype, self.max_shard_size) for pair in zip(blends, paths))
        )

    def write_outputs(self, outputs: Sequence[Output], scheduler: str | None = None) -> None:
        settings = Settings(
            self.check_finite, self.device, self.route, memory=parse_size(self.memory)
        )
        if self.dry_run:
            for note in check_outputs(outputs, self.force):
                warn(note)
            _print_preview(outputs)
            return
        sizes = [sum(output.file_sizes().values()) for output in outputs]

        def announce() -> None:
            # The work is done, so nothing that is left may turn the exit into a failure.
            for stop in (signal.SIGINT, signal.SIGTERM):
                signal.signal(stop, signal.SIG_IGN)
            bar.close()
            try:
                for output, size in zip(outputs, sizes):
                    tensors = counted(len(output.arrangement.codes), "tensor")
                    line = f"wrote {printable(output.path)} ({tensors}, {format_size(size)})"
                    print(line, flush=True)
            except OSError:  # such as a pipe into `head`; the flush at exit would fail too
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

        with scale_out.dask_client(scheduler) as executor, ExitStack() as bar:
            progress = None if self.quiet else bar.enter_context(progress_bar())
            saving.save(outputs, settings, self.force, progress, executor, announce)


def writes(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command Writer's options, and pass them to it as its `writer` argument."""
    shared = inspect.signature(Writer, eval_str=True).parameters
    own = inspect.signature(command, eval_str=True).parameters

    @functools.wraps(command)
    def with_writer(**arguments: Any) -> None:
        writer = Writer(**{name: arguments.pop(name) for name in shared})
        if writer.dry_run and arguments.get("io") == "auto":
            arguments["io"] = "stream"  # which downloads nothing
        if "output" in arguments:
            writer.prepare([arguments["output"]])
        command(writer=writer, **arguments)

    hints = inspect.get_annotations(Writer, eval_str=True)
    parameters = [parameter for name, parameter in own.items() if name != "writer"]
    parameters += [parameter.replace(annotation=hints[name]) for name, parameter in shared.items()]
    with_writer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_writer.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_writer


def _print_preview(outputs: Sequence[Output]) -> None:
    for output in outputs:
        print(printable(output.path))
        for plan, lines in preview.sections(output.result.tensors):
            how = "copy" if plan.note else output.result.recipe["method"]
            print(f"  {how} of {', '.join(map(printable, plan.labels))}")
            print_table(lines, indent="    ")
        print("  files")
        print_table(
            [(n, format_size(size)) for n, size in output.file_sizes().items()], "<>", "    "
        )
    read = preview.bytes_read([output.result.tensors for output in outputs])
    written = sum(sum(output.file_sizes().values()) for output in outputs)
    print(
        f"would read {format_size(read)} ({read:,} bytes) "
        f"and write {format_size(written)} ({written:,} bytes)"
    )


def by_pattern(
    option: str, usual: str | None, special: list[str] | None, default: list[float]
) -> dict[str, Any]:
    """From --OPTION, and each --OPTION-for PATTERN=VALUES."""
    rules: dict[str, Any] = {}
    for rule in special or []:
        pattern, equals, values = rule.rpartition("=")
        if not equals:
            raise ArgumentError(
                f"--{option}-for takes PATTERN={option.upper()}, such as mlp=0.2,0.8, not {rule!r}"
            )
        if pattern.strip() in rules or (pattern.strip() == "*" and usual is not None):
            raise ArgumentError(f"the {option} for {pattern.strip()!r} are given twice")
        rules[pattern.strip()] = split_list(values)
    rules.setdefault("*", default if usual is None else split_list(usual))
    return rules
