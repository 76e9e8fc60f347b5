"""The loss of a trained model on text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ruda_np.backend import backend_for
from ruda_np.models.parallelize import parallelize
from ruda_np.parallel import Communicator
from ruda_np.training import passes
from ruda_np.training.batches import whole
from ruda_np.training.datasets import open_windows, require_length, shared_corpus
from ruda_np.training.objectives import Objective
from ruda_np.training.run_folder import RunFolder
from ruda_np.training.runs import open_decoder
from ruda_np.training.settings import Settings


@dataclass(frozen=True)
class Score:
    loss: float
    perplexity: float
    tokens: int


class Evaluation:
    """All ranks build it together, which checks all input. `flags` are settings, or None."""

    def __init__(self, name: str, flags: Mapping[str, Any], comm: Communicator) -> None:
        given = Settings.check_flags(flags)
        hardware = Settings(**given)
        with comm.shared_errors():
            backend_for(hardware.device)
        self._mesh = passes.build_mesh(comm, hardware.tensor_parallel)
        opened = open_decoder(name, dtype=hardware.dtype, device=hardware.device, comm=comm)
        model, settings = opened.model, replace(opened.settings or Settings(), **given)
        if "seq_len" not in given and model.config.max_length:
            settings = replace(settings, seq_len=min(settings.seq_len, model.config.max_length))
        require_length(model, settings.seq_len)

        outside = folder.contents if (folder := RunFolder.find(name)) else ()
        if "data" in given:
            corpus = shared_corpus(settings.data, settings, model, comm, outside)
            self._windows = whole(corpus, settings.seq_len)
        else:
            # The run's own row length decides where its training text ended.
            own = replace(settings, seq_len=(opened.settings or settings).seq_len)
            held_out = open_windows(own, model, comm, outside)[1]
            self._windows = replace(held_out, length=settings.seq_len)
        self.starts = self._windows.spread(given.get("eval_rows"))
        self._rows_at_once = -(-settings.batch_size // self._mesh.data.size)
        self._objective = Objective(parallelize(model, self._mesh))
        self._objective.read_weights(comm)

    def run(self, on_progress: Callable[[int], None]) -> Score:
        """`on_progress` gets about how many rows are done."""
        ranks = self._mesh.data
        loss, tokens = passes.evaluate(
            self._objective,
            self._windows,
            self.starts,
            ranks,
            self._rows_at_once,
            lambda own_rows: on_progress(min(own_rows * ranks.size, len(self.starts))),
        )
        with np.errstate(over="ignore"):
            return Score(loss, float(np.exp(loss)), tokens)
