"""The entry point: results go to stdout, and notes and errors to stderr."""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ckpt_fast.cli.terminal import notice
from ckpt_fast.errors import CheckpointError, CheckpointWarning
from ckpt_fast.storage.urls import scrubbed
from ckpt_fast.version import VERSION

# Each command's module and function.
COMMANDS = {
    "blend": "blending.blend",
    "interpolate": "blending.interpolate",
    "average": "blending.average",
    "convert": "blending.convert",
    "merge": "merging.merge",
    "lora": "merging.lora",
    "combine-adapters": "merging.combine_adapters",
    "extract-lora": "merging.extract_lora",
    "batch": "merging.batch",
    "inspect": "reporting.inspect",
    "hash": "reporting.hash_",
    "diff": "reporting.diff",
    "bench": "bench.bench",
    "doctor": "doctor.doctor",
}


class _Discreet(TyperGroup):
    """A usage error may quote an argument, and that may be a signed URL."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message"):
                error.message = scrubbed(error.message)  # type: ignore[attr-defined]
            raise


def build_app(wanted: str | None) -> typer.Typer:
    """With just the command that is about to run, if it is known: the rest would slow the start."""
    app = typer.Typer(
        cls=_Discreet,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
        callback=_options,
    )
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        module, function = COMMANDS[name].split(".")
        app.command(name)(getattr(importlib.import_module(f"ckpt_fast.cli.{module}"), function))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ckpt-fast {VERSION}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Load, hash, summarize and blend model checkpoints."""


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    notice(f"{'note' if category is CheckpointWarning else 'warning'}: {message}")


def main() -> None:
    # A scheduler's polite kill gets the same clean-up as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", CheckpointWarning)
        warnings.showwarning = _show_warning
        try:
            arguments = sys.argv[1:]
            if arguments[:1] == ["merge"]:
                from ckpt_fast.cli.mergekit_flags import translated

                arguments[1:] = translated(arguments[1:])
            build_app(next(iter(arguments), None))(arguments, prog_name="ckpt-fast")
        except (CheckpointError, OSError) as error:
            notice(f"error: {error}")
            sys.exit(1)
