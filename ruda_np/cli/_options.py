"""Flags that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ruda_np.cli._errors import InputError
from ruda_np.cli._runs.setting_fields import PATH


def _name(text: str) -> str:
    # An unset shell variable must not come to mean the working folder.
    if not text:
        raise typer.BadParameter("it is empty")
    return PATH.convert(text)


def _path(text: str | Path) -> Path:
    return Path(_name(str(text)))


def _step_or_best(text: str) -> int | str:
    """A kept checkpoint's folder is named step-N, so that serves too."""
    if not (found := re.fullmatch("best|(?:step-)?0*([1-9][0-9]{0,17})", text)):
        raise typer.BadParameter(f"it is {text!r}, expected a step or best")
    return int(found[1]) if found[1] else text


def _some_mass(top_p: float | None) -> float | None:
    if top_p == 0:
        raise InputError("--top-p is 0, expected above 0; --temperature 0 takes the likeliest")
    return top_p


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

Temperature = Annotated[
    float, typer.Option(metavar="X", min=0, max=1e6, help="0 always takes the likeliest token.")
]
TopK = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Choose among this many likeliest tokens.")
]
TopP = Annotated[
    float | None,
    typer.Option(
        metavar="X",
        min=0,
        max=1,
        help="Choose among the likeliest tokens with this much mass.",
        callback=_some_mass,
    ),
]
Seed = Annotated[int, typer.Option(metavar="N", min=0, help="Another seed gives another text.")]
SpecialTokens = Annotated[bool, typer.Option(help="Read spellings such as <|im_start|> as tokens.")]

Out = Annotated[Path, path_option(metavar="DIR", help="The folder for this run.")]
Config = Annotated[
    Path | None, path_option(metavar="FILE", help="Settings as TOML. Flags take precedence.")
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Go on from the checkpoint in --out, on any rank count.")
]
ResumeFrom = Annotated[
    str | None,
    typer.Option(
        metavar="STEP",
        help="Resume from the kept checkpoint of that step, or from the best. The later steps "
        "move to a folder inside --out.",
        parser=_step_or_best,
    ),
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
