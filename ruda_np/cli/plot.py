"""`ruda-np plot`"""

from pathlib import Path
from typing import Annotated

import typer

from ruda_np.cli._console import printable, say
from ruda_np.cli._errors import bad_input


def command(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders, or their metrics.jsonl.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The PNG to write.")] = Path("plot.png"),
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the file if it exists.")
    ] = False,
) -> None:
    """Draw the loss and throughput of one or more runs."""
    from ruda_np.parallel import world
    from ruda_np.training.curves import draw, read_curves

    def plot() -> None:
        if out.suffix.lower() != ".png":
            raise ValueError(f"--out is {out}, expected a name that ends in .png")
        if out.exists() and not overwrite:
            raise ValueError(f"{out} exists; add --overwrite, or choose another --out")
        picture = draw({printable(str(run)): read_curves(run) for run in runs})
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(picture)

    with bad_input():
        world().run_on_root(plot)
    say(f"Wrote {out}.")
