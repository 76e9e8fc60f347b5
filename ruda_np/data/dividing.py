"""A corpus as rows: all of it, or a part for training and one that is held out."""

from collections.abc import Sequence

import numpy as np

from ruda_np.data import format_1
from ruda_np.data.batches import Rows, Windows
from ruda_np.data.corpus import Corpus
from ruda_np.data.examples import Examples, Pairs, fitting_length

_TEXT_LENGTH = 128
_LENGTH_STEP = 32


def default_length(corpora: Sequence[Corpus], limit: int | None) -> int:
    """A row that holds an example whole, within the model's `limit`."""
    has_examples = any(corpus.ignored is not None for corpus in corpora)
    longest = fitting_length(corpora) if has_examples else 0
    length = max(_TEXT_LENGTH, -(-longest // _LENGTH_STEP) * _LENGTH_STEP)
    return min(length, limit or length)


def whole(corpus: Corpus, length: int) -> Rows:
    """All of a corpus, for evaluation."""
    count, documents = len(corpus.tokens), len(corpus.document_starts)
    if corpus.ignored is not None:
        return _examples(corpus, range(documents), length)
    if count <= documents:
        raise ValueError(f"{corpus.name} is too short: it has no token to predict")
    return Windows(corpus, range(count), min(length, count - 1))


def split(
    corpus: Corpus, length: int, held_out_share: float, held_out_length: int | None = None
) -> tuple[Rows, Rows | None]:
    """The rows for training, and those of the corpus's end, which training never sees."""
    if corpus.ignored is not None:
        return _split_examples(corpus, length, held_out_share, held_out_length or length)
    count = len(corpus.tokens)
    held_out = max(round(count * held_out_share), length + 1) if held_out_share else 0
    if count - held_out <= length:
        needed = f"{length + 1} to train on" + (f" and {held_out} to hold out" if held_out else "")
        raise ValueError(
            f"{corpus.name} is too short: it has {count} tokens, and `seq_len` {length} needs "
            f"{needed}; add text or lower `seq_len`"
        )
    cut, kind = count - held_out, format_1.FullWindows if corpus.run_format == 1 else Windows
    rest = Windows(corpus, range(cut, count), held_out_length or length) if held_out else None
    return kind(corpus, range(cut), length), rest


def _split_examples(
    corpus: Corpus, length: int, share: float, held_out_length: int
) -> tuple[Rows, Rows | None]:
    count, group = len(corpus.document_starts), 2 if corpus.has_pairs else 1
    if not share:
        return _examples(corpus, range(count), length), None
    if count == group:
        raise ValueError(
            f"{corpus.name} has one example, and another has to be held out; add more, or give "
            "`eval_data`"
        )
    first = np.searchsorted(corpus.document_starts[::group], (1 - share) * len(corpus.tokens))
    cut = min(int(first) * group, count - group)
    return (
        _examples(corpus, range(cut), length),
        _examples(corpus, range(cut, count), held_out_length, "held-out "),
    )


def _examples(corpus: Corpus, documents: range, length: int, which: str = "") -> Rows:
    rows = (Pairs if corpus.has_pairs else Examples)(corpus, documents, length)
    if not len(rows):
        raise ValueError(
            f"every {which}example of {corpus.name} is longer than the {length} tokens of "
            f"`seq_len`, and none is ever cut; the longest needs {fitting_length([corpus])}"
        )
    return rows
