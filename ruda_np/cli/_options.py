"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ruda_np.cli._runs.setting_fields import PATH


def _name(text: str) -> str:
    # An unset shell variable must not come to mean the working folder.
    if not text:
        raise typer.BadParameter("it is empty")
    return PATH.convert(text)


def _path(text: str | Path) -> Path:
    return Path(_name(str(text)))


def path_option(*names: str, metavar: str, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, parser=_path)


def path_argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, parser=_path)


DTypeName = Literal["float32", "float64", "bfloat16", "float16"]
DType = Annotated[DTypeName, typer.Option(help="The dtype of weights and activations.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="cpu or cuda.")]
ModelName = Annotated[
    str,
    typer.Option(
        "--model",
        metavar="NAME",
        help="A run folder, a Hugging Face folder or a hub name.",
        parser=_name,
    ),
]

Out = Annotated[Path, path_option(metavar="DIR", help="The folder for this run.")]
Config = Annotated[
    Path | None, path_option(metavar="FILE", help="Settings as TOML. Flags take precedence.")
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Go on from the checkpoint in --out, on any rank count.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run that is in --out.")]
StopAfter = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="STEP",
        help="Save and stop there. Unlike --steps, it leaves the schedule as it is.",
    ),
]
