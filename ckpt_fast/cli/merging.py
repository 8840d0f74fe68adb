"""The commands for recipes, adapters and job files."""

from __future__ import annotations

from typing import Annotated

import typer

from ckpt_fast.cli.options import (
    Destination,
    IoMode,
    Key,
    OneSource,
    Writer,
    by_pattern,
    parse_numbers,
    split_list,
    writes,
)
from ckpt_fast.errors import ArgumentError
from ckpt_fast.methods import adapter_extraction, adapter_sums
from ckpt_fast.methods.lora import lora as bake
from ckpt_fast.models.closing import CARD
from ckpt_fast.models.tokenizers import tokenizer_files
from ckpt_fast.recipes.jobs import read_jobs
from ckpt_fast.recipes.recipe import recipe as read_recipe
from ckpt_fast.sinks.outputs import lay_out
from ckpt_fast.sinks.results import Blend

Adapters = Annotated[
    list[str], typer.Argument(help="PEFT or MLX directories, or kohya, LyCORIS or diffusers files.")
]


@writes
def merge(
    writer: Writer,
    recipe: Annotated[str, typer.Argument(help="A mergekit YAML file.")],
    path: Annotated[
        str | None,
        typer.Argument(metavar="[OUT]", help="A model directory, or a .safetensors file."),
    ] = None,
    named: Annotated[str | None, typer.Option("--output", "-o", help="The same as OUT.")] = None,
    seed: Annotated[int, typer.Option("--seed", "--random-seed", help="For DARE and DELLA.")] = 0,
    lenient: Annotated[
        bool, typer.Option("--lenient", help="Ignore misplaced keys, as mergekit does.")
    ] = False,
    copy_tokenizer: Annotated[bool, typer.Option(help="Give the output a tokenizer.")] = True,
    write_model_card: Annotated[bool, typer.Option(help="Give the output a README.md.")] = True,
    io: IoMode = "auto",
) -> None:
    """Run a mergekit recipe. The flags of mergekit-yaml are accepted too."""
    if not (output := path or named) or (path and named):
        raise ArgumentError("name the output once: after the recipe, or with -o")
    writer.prepare([output])
    blend = read_recipe(recipe, seed=seed, strict=not lenient, io=io)
    unwanted = [
        *(() if copy_tokenizer else tokenizer_files(blend.model)),
        *[CARD] * (not write_model_card),
    ]
    model = blend.model.with_files(dict.fromkeys(unwanted))
    writer.write([Blend(blend.tensors, model, blend.recipe, blend.notes, blend.dtype)], [output])


@writes
def lora(
    writer: Writer,
    base: OneSource,
    adapters: Adapters,
    output: Destination,
    strengths: Annotated[
        str | None,
        typer.Option(help="One for each adapter; 1 by default. 0:1 is a gradient over the layers."),
    ] = None,
    strengths_for: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=STRENGTHS",
            help="For the base's tensors whose names match: text_encoder=0.5. Repeatable.",
        ),
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(help="The adapters' components to bake, such as denoiser,text_encoder."),
    ] = None,
    residual: Annotated[
        bool, typer.Option("--residual", help="The base is as PiSSA or its like left it.")
    ] = False,
    key: Key = None,
    io: IoMode = "auto",
) -> None:
    """Bake LoRA adapters into a model."""
    given = by_pattern("strengths", strengths, strengths_for, [1] * len(adapters))
    writer.write(
        [
            bake(
                base,
                adapters,
                given,
                only=split_list(only) if only else None,
                residual=residual,
                key=key,
                io=io,
            )
        ],
        [output],
    )


@writes
def combine_adapters(
    writer: Writer,
    adapters: Adapters,
    output: Destination,
    weights: Annotated[str | None, typer.Option(help="One for each adapter; 1 by default.")] = None,
    rank: Annotated[
        int | None, typer.Option(help="Truncate the result to this rank by SVD.")
    ] = None,
    io: IoMode = "auto",
) -> None:
    """Write the exact weighted sum of LoRA adapters as one adapter."""
    given = None if weights is None else parse_numbers(weights, "--weights")
    writer.write([adapter_sums.combine_adapters(adapters, given, rank=rank, io=io)], [output])


@writes
def extract_lora(
    writer: Writer,
    tuned: OneSource,
    base: OneSource,
    output: Destination,
    rank: Annotated[int, typer.Option(help="The most that any module's factors have.")] = 32,
    seed: Annotated[int, typer.Option(help="For the randomized SVD.")] = 0,
    key: Key = None,
    io: IoMode = "auto",
) -> None:
    """Write the change from a base to a tuned model as a PEFT adapter."""
    adapter = adapter_extraction.extract_lora(tuned, base, rank, seed=seed, key=key, io=io)
    writer.write([adapter], [output])


@writes
def batch(
    writer: Writer,
    jobs: Annotated[str, typer.Argument(help="A YAML file of blends, sweeps, grids and recipes.")],
    scheduler: Annotated[
        str | None, typer.Option(help="The address of a running Dask scheduler.")
    ] = None,
    io: IoMode = "auto",
) -> None:
    """Run many jobs together, reading each input once. After a kill, run it again to resume."""
    found = read_jobs(jobs, io, writer.dtype, writer.max_shard_size)
    writer.prepare([job.output for job in found])
    writer.write_outputs(lay_out(found), scheduler)
