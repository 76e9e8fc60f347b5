"""`ruda-np export`"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from ruda_np.cli._errors import bad_input
from ruda_np.cli._options import DTypeName, ModelName, path_option
from ruda_np.comm.console import say

_logger = logging.getLogger("ruda_np")


def command(
    model: ModelName,
    out: Annotated[Path, path_option(metavar="DIR", help="The folder to write.")],
    adapter: Annotated[
        bool,
        typer.Option("--adapter", help="Write a LoRA run as a PEFT adapter, and do not merge it."),
    ] = False,
    dtype: Annotated[
        DTypeName | None,
        typer.Option(help="The dtype of the written weights; by default the run's own."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model that is in the folder.")
    ] = False,
) -> None:
    """Write a trained model as a Hugging Face folder."""
    from ruda_np import models
    from ruda_np.checkpoint.run_folder import RunFolder
    from ruda_np.checkpoint.run_state import RunState
    from ruda_np.cli._runs.opening import saved_settings
    from ruda_np.comm import world
    from ruda_np.models.runs import needed_models, open_model

    def check() -> bool:
        """Whether the model is a run that holds only adapters."""
        state = None
        if run := RunFolder.find(model):
            saved_settings(state := RunState.read(run), run)
        if RunFolder.find(out):
            raise ValueError(f"{out} belongs to a run; choose another --out")
        if out.resolve() in [Path(base).resolve() for base in needed_models(model)[1:]]:
            raise ValueError(f"{out} is the base model that {model} needs; choose another --out")
        return bool(state and state.base_id)

    with bad_input():
        comm = world()
        merges = comm.run_on_root(check) and not adapter
        # Half precision is rounded to once, as the files are written.
        wide = "float64" if dtype == "float64" else None
        wanted = "float32" if dtype and merges else dtype
        opened = open_model(model, wide, "cpu", comm, masters_for=wanted)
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
    if adapter and opened.base and RunFolder.find(opened.base):
        _logger.warning(
            "the adapter opens only on a Hugging Face folder: export %s too, and give that folder "
            "as base_model_name_or_path in %s",
            opened.base,
            out / "adapter_config.json",
        )
