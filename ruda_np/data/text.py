"""From files to rows of tokens, on all ranks together."""

import functools
import logging
import os
import typing
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from ruda_np.comm import Communicator, world
from ruda_np.comm.sameness import name_rank, node_names
from ruda_np.common.checks import (
    DATE,
    ENCODING,
    FLAG,
    integer,
    kind_of,
    number,
    one_of,
    optional,
)
from ruda_np.data.batches import Rows
from ruda_np.data.cache import open_corpus
from ruda_np.data.corpus import Corpus
from ruda_np.data.dividing import default_length, split, whole
from ruda_np.data.documents import Reading
from ruda_np.data.examples import WholeRows
from ruda_np.data.formats import Format
from ruda_np.models import Tokenizer

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_HELD_OUT = 0.05
_EVERY_NODE = "name it by its full path, in a folder that all nodes share or each has a copy of"
_logger = logging.getLogger("ruda_np")


def load_text(
    data: Paths | None,
    tokenizer: Tokenizer,
    seq_len: int | None,
    *,
    held_out: float = _HELD_OUT,
    eval_data: Paths | None = None,
    text_field: str = "text",
    special_tokens: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    exclude: Paths = (),
    comm: Communicator | None = None,
    data_format: Format | None = None,
    encoding: str | None = None,
    chat: bool = True,
    chat_date: str | None = None,
    pairs: bool = False,
) -> tuple[Rows, Rows | None]:
    """The Datasets for training and for evaluation, whose batches are `TextBatch`es.

    `data` names files, folders, globs or data sets on the hub, of text, conversations or token
    ids; None is Python's language reference. Its last `held_out` share is kept for evaluation,
    unless `eval_data` names other files. With neither, the second Dataset is None. Folders and
    globs pass over what lies in `exclude`. `data_format` and `encoding` say what names do not.

    Conversations go through the tokenizer's chat template, which is told `chat_date`, and are
    packed whole. A `seq_len` of None fits them, and is 128 for plain text. Without `chat`, only a
    record's text is read. With `pairs`, records are of a chosen and a rejected answer, and batches
    are `PairBatch`es. docs/data.md and docs/chat.md have the formats.

    All ranks of `comm` call this; the default is all of the job's. Rank 0 tokenises into a cache.
    """
    who = "load_text"
    seq_len = optional(integer(1))(who, "seq_len", seq_len)
    held_out = number(at_least=0, below=1)(who, "held_out", held_out)
    if not hasattr(tokenizer, "encode_batch") or not hasattr(tokenizer, "fingerprint"):
        raise ValueError(
            f"load_text: tokenizer is a {kind_of(tokenizer)}, expected a models.Tokenizer, "
            "such as models.ByteTokenizer() or models.load_tokenizer(name)"
        )
    if data is not None and not _names(data):
        raise ValueError("load_text: data is empty, expected files, folders or globs")
    optional(one_of(*typing.get_args(Format)))(who, "data_format", data_format)
    reading = Reading(
        data_format,
        optional(ENCODING)(who, "encoding", encoding),
        text_field,
        special_tokens,
        FLAG(who, "chat", chat),
        optional(DATE)(who, "chat_date", chat_date),
        FLAG(who, "pairs", pairs),
    )
    cache = None if cache_dir is None else os.path.expanduser(cache_dir)  # noqa: PTH111
    source = Source(tokenizer, reading, comm or world(), cache, list(map(Path, _names(exclude))))
    arguments = _names(data), _names(eval_data), seq_len, held_out
    found = source.rows(*arguments)

    # Only the Trainer knows that it resumes such a run.
    earlier = replace(source, reading=replace(reading, run_format=1))
    reread = functools.cache(lambda: earlier.rows(*arguments))
    for part, rows in enumerate(found):
        if rows:
            rows.in_format_1 = functools.partial(lambda part: reread()[part], part)
    return found


@dataclass(frozen=True)
class Source:
    """How files become a corpus. All ranks of `comm` call each method."""

    tokenizer: Tokenizer
    reading: Reading
    comm: Communicator
    cache_dir: str | None = None
    outside: Sequence[Path] = ()

    def rows(
        self,
        data: Sequence[str],
        eval_data: Sequence[str],
        length: int | None,
        held_out: float,
        limit: int | None = None,
    ) -> tuple[Rows, Rows | None]:
        """For training and for evaluation. Without a `length`, one is chosen within `limit`."""
        others = [self.corpus("eval_data", eval_data, for_evaluation=True)] if eval_data else []
        corpus = self.corpus("data", data, held_out=others[0].sources if others else ())
        if corpus.is_all_held_out:
            others, held_out = [], held_out or _HELD_OUT
            if self.comm.rank == 0:
                _logger.warning(
                    "%s is named for both training and evaluation, so only its last %g%% is "
                    "evaluated, and that is not trained on",
                    corpus.name,
                    100 * held_out,
                )
        length = length or default_length([corpus, *others], limit)
        training, rest = split(corpus, length, 0 if others else held_out)
        rest = whole(others[0], length) if others else rest
        self.tell_of_long_examples(training, rest)
        return training, rest

    def corpus(
        self,
        argument: str,
        patterns: Sequence[str],
        *,
        held_out: Sequence[str] = (),
        for_evaluation: bool = False,
    ) -> Corpus:
        """Rank 0 goes first, then one rank of each other node, and then the rest.

        So a cache is made, or checked, once for all the ranks that share it.
        """
        comm, checked, warnings = self.comm, set[str](), list[str]()
        nodes = node_names(comm)
        own_turn = 0 if comm.rank == 0 else 1 if nodes.index(nodes[comm.rank]) == comm.rank else 2
        where = f"on {name_rank(comm.rank, nodes)}, " if comm.rank else ""

        def read() -> Corpus:
            try:
                return open_corpus(
                    patterns,
                    self.tokenizer,
                    self.reading,
                    cache_dir=self.cache_dir,
                    outside=self.outside,
                    held_out=held_out,
                    for_evaluation=for_evaluation,
                    checked=checked,
                    warn=warnings.append if comm.rank else _logger.warning,
                )
            except FileNotFoundError as error:
                way_out = f", though rank 0 has it; {_EVERY_NODE}" if comm.rank else ""
                raise FileNotFoundError(f"`{argument}`: {where}{error}{way_out}") from None
            except ValueError as error:
                if comm.rank:
                    raise ValueError(f"{where}{error}") from None
                raise

        stamp = None
        for turn in range(3):
            # Tokenising takes as long as the text is, so it is no sign of a rank that hangs.
            time_limit, comm.time_limit = comm.time_limit, None
            try:
                with comm.shared_errors():
                    if turn == own_turn:
                        stamp = (corpus := read()).stamp
            finally:
                comm.time_limit = time_limit
            checked.update(filter(None, comm.all_gather_values(stamp)))
        reports = comm.all_gather_values([corpus.digest, warnings])
        told = set[str]()
        for rank, (digest, theirs) in enumerate(reports):
            for warning in (each for each in theirs if comm.rank == 0 and each not in told):
                _logger.warning("on %s, %s", name_rank(rank, nodes), warning)
                told.add(warning)
            if digest != reports[0][0]:
                raise ValueError(
                    f"`{argument}`: {corpus.name} is not the same text on {name_rank(rank, nodes)} "
                    f"as on rank 0; {_EVERY_NODE}"
                )
        for note in corpus.notes if comm.rank == 0 else ():
            _logger.warning("%s", note)
        return corpus

    def tell_of_long_examples(self, *parts: Rows | None) -> None:
        found = [rows for rows in parts if isinstance(rows, WholeRows)]
        if (count := sum(rows.too_long for rows in found)) and self.comm.rank == 0:
            _logger.warning(
                "left out %s of %s examples, which are longer than the %s tokens of a row",
                f"{count:,}",
                f"{sum(rows.shape[0] + rows.too_long for rows in found):,}",
                found[0].length,
            )


def _names(paths: Paths | None) -> list[str]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths or ()
    return list(map(os.path.expanduser, listed))
