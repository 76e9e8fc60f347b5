"""`ruda-np ref trace`: judge a trace of another stack's model."""

from pathlib import Path
from typing import Annotated

import typer

from ruda_np.cli._errors import bad_input
from ruda_np.cli._options import ModelName, path_argument, path_option
from ruda_np.comm import world
from ruda_np.comm.console import say
from ruda_np.common import checks
from ruda_np.common.json_files import JsonObject


def trace(
    file: Annotated[Path, path_argument("TRACE", "The safetensors file that your port wrote.")],
    model: ModelName,
    names: Annotated[
        Path | None, path_option(metavar="FILE", help="A JSON object of our names and your port's.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A module to leave out; repeats.")
    ] = None,
    all_tensors: Annotated[bool, typer.Option("--all", help="Show every tensor.")] = False,
) -> None:
    """Name the modules in which a port departs. Exits 0, 1 or 2, as `ref compare` does."""
    from ruda_np import models, reference

    def judge() -> bool:
        given = JsonObject.read(names) if names else JsonObject({}, "--names")
        renamed = {ours: given.value(ours, checks.TEXT) for ours in given}
        recorded, ours = reference.Trace.load(file), models.load(model)
        known = {name for name, _ in ours.named_modules()}
        if unknown := sorted({*renamed, *(skip or ())} - known):
            raise ValueError(
                f"{model} has no module {checks.listing(unknown)}, expected our names in --skip "
                "and as the keys of --names"
            )
        report = reference.compare_trace(ours, recorded, names=renamed, skip=skip or ())
        say(f"{report.table()}\n\n{report}" if all_tensors else str(report))
        return report.passed

    with bad_input():
        passed = world().run_on_root(judge)
    raise typer.Exit(0 if passed else 1)
