"""The data that settings stand for, and the settings that follow from it."""

import datetime
import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ruda_np import models
from ruda_np.checkpoint.run_state import VERSION
from ruda_np.cli._runs import opening
from ruda_np.cli._runs.setting_fields import blaming
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.comm import Communicator
from ruda_np.data.batches import Rows
from ruda_np.data.documents import Reading
from ruda_np.data.text import Source
from ruda_np.models.chat_templates import BUILT_IN, JINJA_SUFFIXES, ChatTemplate, own_sources
from ruda_np.models.hf.hub import find_folders, on_the_hub

_logger = logging.getLogger("ruda_np")


def source_for(
    model: models.Decoder,
    settings: RunSettings,
    comm: Communicator,
    outside: Sequence[Path],
    run_format: int = VERSION,
    *,
    pairs: bool = False,
) -> Source:
    """It gives the model the chat template of the settings."""
    assert model.tokenizer
    use_template(model, settings.chat_template, comm)
    date = settings.chat_date
    if not date and any("strftime_now" in text for text in own_sources(model.tokenizer).values()):
        date = comm.broadcast_value(datetime.date.today().isoformat())
    reading = Reading(
        settings.data_format,
        settings.encoding,
        settings.text_field,
        settings.special_tokens,
        settings.chat,
        date,
        pairs,
        run_format,
    )
    return Source(model.tokenizer, reading, comm, settings.cache_dir, outside)


def use_template(model: models.Decoder, name: str | None, comm: Communicator) -> None:
    if name:
        assert model.tokenizer
        with blaming("chat_template", (ValueError, OSError)):
            ChatTemplate.named(model.tokenizer, name, comm=comm).attach(model)


def with_commits(given: Mapping[str, Any], comm: Communicator) -> dict[str, str]:
    """The settings that take only a tokenizer or a template from the hub, with their commits."""

    def pinned(name: str) -> str:
        if name in BUILT_IN or name.endswith(JINJA_SUFFIXES) or not (on_hub := on_the_hub(name)):
            return name
        return str(on_hub._replace(revision=find_folders(name, weights=False)[-1].name))

    found = {}
    for setting in sorted(given.keys() & {"tokenizer", "chat_template"}):
        with blaming(setting, (ValueError, OSError)):
            found[setting] = comm.run_on_root(partial(pinned, given[setting]))
    return found


def longest_row(model: models.Decoder) -> int:
    return model.config.max_position_embeddings


class RunData:
    """A run's data, which is read when its first model is known. All ranks make each call."""

    training: Rows
    held_out: Rows | None

    def __init__(
        self,
        settings: RunSettings,
        comm: Communicator,
        outside: Sequence[Path],
        run_format: int,
        *,
        has_length: bool,
    ) -> None:
        if settings.epochs and run_format == 1:
            raise ValueError("--epochs does not go with a run of format 1; use --steps")
        self._settings, self._comm, self._outside = settings, comm, outside
        self._run_format, self._length = run_format, settings.seq_len if has_length else None
        self._source: Source | None = None
        self._suited: list[models.Decoder] = []

    def read(self, model: models.Decoder) -> Rows:
        """The training data. It must suit every model that this is called with."""
        settings = self._settings
        if model in self._suited:
            return self.training
        if self._length:
            opening.require_length(model, self._length)
        if self._source is None:
            self._source = source_for(
                model,
                settings,
                self._comm,
                self._outside,
                self._run_format,
                pairs=settings.reads_pairs,
            )
            self.training, self.held_out = self._source.rows(
                settings.data,
                settings.eval_data,
                self._length,
                settings.held_out,
                longest_row(model),
            )
            self._length = self.training.length
        opening.require_tokens(model, self.training.corpus)
        if self.held_out and self.held_out.corpus is not self.training.corpus:
            opening.require_tokens(model, self.held_out.corpus)
        self._suited.append(model)
        return self.training

    def keep_template(self, model: models.Decoder) -> None:
        """A model that learns conversations has to be saved with the template of them."""
        assert self._source
        assert model.tokenizer
        if self.training.corpus.has_conversations:
            if not own_sources(self._source.tokenizer) and self._comm.rank == 0:
                _logger.info(
                    'The model has no chat template, so it gets one of "User:" and "Assistant:" '
                    "lines; --chat-template names another"
                )
            ChatTemplate.of(self._source.tokenizer).attach(model)

    def decided(self) -> dict[str, Any]:
        """The settings that the data has decided."""
        assert self._source
        settings, corpus = self._settings, self.training.corpus
        values: dict[str, Any] = {"seq_len": self.training.length, "data": corpus.sources}
        if settings.eval_data and self.held_out:
            values["eval_data"] = self.held_out.corpus.sources
        if self._source.reading.chat_date:
            values["chat_date"] = self._source.reading.chat_date
        if settings.epochs:
            steps = settings.epochs * self.training.steps_per_epoch(settings.batch_size)
            values["steps"] = math.ceil(round(steps, 6)) or 1
        return values
