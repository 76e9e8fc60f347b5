"""`ruda-np export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ruda_np.cli._console import say
from ruda_np.cli._errors import bad_input
from ruda_np.cli._options import ModelName


def command(
    model: ModelName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    adapter: Annotated[
        bool,
        typer.Option("--adapter", help="Write a LoRA run as a PEFT adapter, and do not merge it."),
    ] = False,
    dtype: Annotated[
        Literal["float32", "float64", "bfloat16", "float16"] | None,
        typer.Option(help="The dtype of the written weights; by default the run's own."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model that is in the folder.")
    ] = False,
) -> None:
    """Write a trained model as a Hugging Face folder."""
    from ruda_np import distributed, models
    from ruda_np.training.run_folder import RunFolder
    from ruda_np.training.runs import needed_models, open_model

    comm = distributed.world()
    with bad_input():
        if RunFolder.find(str(out)):
            raise ValueError(f"{out} holds a run; choose another --out")
        # Half precision is rounded to once, as the files are written.
        opened = open_model(model, dtype="float64" if dtype == "float64" else None, comm=comm)
        bases = [Path(base).resolve() for base in needed_models(model)[1:]]
        if not adapter and out.expanduser().resolve() in bases:
            raise ValueError(f"{out} is the base model that {model} needs; choose another --out")
        if adapter:
            models.save_adapter(
                opened.model,
                out,
                base_model=opened.base,
                dtype=dtype,
                overwrite=overwrite,
                comm=comm,
            )
        else:
            models.save(opened.model, out, dtype=dtype, overwrite=overwrite, comm=comm)
    say(f"Wrote the {'adapter' if adapter else 'model'} to {out}")
