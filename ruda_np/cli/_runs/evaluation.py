"""The loss of a trained model on text."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ruda_np import models, training
from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.checkpoint.run_state import VERSION, RunState
from ruda_np.cli._runs import opening, preflight
from ruda_np.cli._runs.reading import longest_row, source_for
from ruda_np.cli._runs.setting_fields import blaming
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.comm import Communicator
from ruda_np.data.batches import IGNORED, Rows
from ruda_np.data.corpus import Corpus
from ruda_np.data.dividing import default_length, split, whole
from ruda_np.data.text import Source
from ruda_np.training.preflight.room import require_memory_to_evaluate
from ruda_np.training.preparation import read_weights

_logger = logging.getLogger("ruda_np")


@dataclass(frozen=True)
class Score:
    loss: float
    perplexity: float
    tokens: int


class Evaluation:
    """All ranks build it together, which checks all input. `flags` are settings, or None."""

    def __init__(self, name: str, flags: Mapping[str, Any], comm: Communicator) -> None:
        preflight.require_same_command("eval", comm)
        with comm.shared_errors():
            given = RunSettings.check_flags(flags)
        preflight.require_same_settings({"model": name, **given}, comm)
        hardware = RunSettings(**given)
        self._mesh = opening.build_mesh(comm, hardware)
        opened = opening.open_decoder(name, hardware, comm)
        self._model = model = opened.model
        folder, run = RunFolder.find(name), opened.run
        own = _own_settings(run, folder, has_data="data" in given) if run and folder else None
        # A run has saved its template with its model.
        settings = replace(replace(own or RunSettings(), chat_template=None), **given)
        outside = folder.contents if folder else ()
        if "data" in given:  # how a run's files were read says nothing of others
            named = replace(
                settings, data_format=given.get("data_format"), encoding=given.get("encoding")
            )
            source = source_for(model, named, comm, outside)
            corpus, is_end = source.corpus("data", settings.data, for_evaluation=True), False
        else:
            source = source_for(
                model,
                settings,
                comm,
                outside,
                run.version if run else VERSION,
                pairs=settings.reads_pairs,
            )
            corpus, is_end = _own_corpus(source, settings)
        opening.require_tokens(model, corpus)
        length = given.get("seq_len") or _default_length(model, corpus, settings)
        if own and given.keys().isdisjoint({"seq_len", "data"}):
            length = own.seq_len
        opening.require_length(model, length)
        if is_end:
            # The run's own row length decides where its training text ended.
            self._windows = _held_out(corpus, own or replace(settings, seq_len=length), length, run)
        else:
            self._windows = whole(corpus, length)
        source.tell_of_long_examples(self._windows)
        self.rows = min(len(self._windows), given.get("eval_rows", len(self._windows)))
        self._rows_at_once = -(-settings.batch_size // self._mesh.batch.size)
        with blaming("tensor_parallel"):
            models.parallelize(model, self._mesh)
        rows = min(self._rows_at_once, self.rows // self._mesh.batch.size)
        require_memory_to_evaluate(model, self._mesh, rows * (self._windows.row_tokens or 0))
        read_weights(model, comm)

    def run(self, on_progress: Callable[[int], None]) -> Score:
        """`on_progress` gets about how many rows are done."""
        found = training.evaluate(
            self._model,
            _loss,
            self._windows,
            micro_batch_size=self._rows_at_once,
            rows=self.rows,
            mesh=self._mesh,
            on_progress=on_progress,
        )
        with np.errstate(over="ignore"):
            return Score(found["loss"], float(np.exp(found["loss"])), int(found["count"]))


def _own_corpus(source: Source, settings: RunSettings) -> tuple[Corpus, bool]:
    """That with a run's held-out text, and whether this is only its end."""
    if settings.eval_data in ((), settings.data):
        corpus = source.corpus("data", settings.data, held_out=settings.eval_data)
        if corpus.is_all_held_out or not settings.eval_data:
            return corpus, True
    return source.corpus("eval_data", settings.eval_data, for_evaluation=True), False


def _default_length(model: models.Decoder, corpus: Corpus, settings: RunSettings) -> int:
    if corpus.ignored is not None:
        return default_length([corpus], longest_row(model))
    return min(settings.seq_len, model.config.max_length or settings.seq_len)


def _loss(model: models.Decoder, batch: Any) -> Any:
    """Of a pair, the chosen answer is scored."""
    if isinstance(batch, training.PairBatch):
        is_chosen = (batch.signs > 0).any(axis=0)
        batch = batch.text._replace(labels=np.where(is_chosen, batch.text.labels, IGNORED))
    return training.next_token_loss(model, batch)


def _own_settings(run: RunState, folder: RunFolder, *, has_data: bool) -> RunSettings:
    if saved := opening.saved_settings(run, folder):
        return saved
    if not has_data:
        raise ValueError(f"{folder.path} is a script's run, which names no text; give --data")
    values = {"batch_size": run.settings.get("batch_size")}
    if run.data_shape and len(run.data_shape) == 2:
        values["seq_len"] = run.data_shape[1]
    return RunSettings(**RunSettings.check(values, str(folder.manifest_file)))


def _held_out(corpus: Corpus, settings: RunSettings, length: int, run: RunState | None) -> Rows:
    if run and corpus.digest != run.data_digest:
        _logger.warning(
            "%s is not the text that the run was trained on, so its end may not be held out",
            corpus.name,
        )
    rows = split(corpus, settings.seq_len, settings.held_out or RunSettings.held_out, length)[1]
    assert rows
    return rows
