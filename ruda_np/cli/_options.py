"""Flags that several commands share."""

from typing import Annotated, Literal

import typer

DType = Annotated[
    Literal["float32", "float64", "bfloat16", "float16"],
    typer.Option(help="The dtype of weights and activations."),
]
Device = Annotated[str, typer.Option(metavar="NAME", help="cpu or cuda.")]
ModelName = Annotated[
    str,
    typer.Option(
        "--model", metavar="NAME", help="A run folder, a Hugging Face folder or a hub name."
    ),
]
