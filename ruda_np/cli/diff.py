"""`ruda-np diff`"""

from pathlib import Path
from typing import Annotated

import typer

from ruda_np.cli._errors import bad_input
from ruda_np.cli._options import path_argument
from ruda_np.comm.console import printable, say


def command(
    run_a: Annotated[Path, path_argument("RUN_A", "The folder of a run.")],
    run_b: Annotated[Path, path_argument("RUN_B", "The folder of another.")],
    everything: Annotated[
        bool, typer.Option("--all", help="List all the tensors that differ, not only the first 20.")
    ] = False,
) -> None:
    """Find the first step at which two runs differ, and the tensors that differ.

    Runs made with --exact agree to the bit on any number of ranks, so a difference is a fault or
    another setting. The exit status is 0 if the runs agree as far as both go, and 1 if they differ.
    """
    from ruda_np.cli._differences import report
    from ruda_np.comm import world

    with bad_input():
        lines, differ = world().run_on_root(lambda: report(run_a, run_b, everything=everything))
    for line in lines:
        say(printable(line))
    if differ:
        raise typer.Exit(1)
