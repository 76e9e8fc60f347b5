"""A corpus as rows: all of it, or a part for training and one that is held out."""

from collections.abc import Sequence

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.data import format_1
from ruda_np.data.batches import Rows, Windows
from ruda_np.data.corpus import Corpus
from ruda_np.data.examples import Examples, Pairs, in_pieces, is_example, sizes_of, spans_of

_TEXT_LENGTH = 128
_LENGTH_STEP = 32


def default_length(corpora: Sequence[Corpus], limit: int | None) -> int:
    """A row for the longest example, but for outliers of over twice the 99th percentile."""
    found = [(each, spans_of(each)) for each in corpora if each.ignored is not None]
    longest = 0
    if found:
        sizes = np.concatenate([sizes_of(spans)[is_example(each, spans)] for each, spans in found])
        longest = int(sizes[sizes <= 2 * np.percentile(sizes, 99, method="higher")].max())
    length = max(_TEXT_LENGTH, -(-longest // _LENGTH_STEP) * _LENGTH_STEP)
    return min(length, limit or length)


def whole(corpus: Corpus, length: int) -> Rows:
    """All of a corpus, for evaluation."""
    count, documents = len(corpus.tokens), len(corpus.document_starts)
    if corpus.ignored is not None:
        return _examples(corpus, spans_of(corpus), length)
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
    """Plain text, and the examples that fit, each give up their last share, but never all."""
    spans = in_pieces(corpus, spans_of(corpus), length)
    is_whole, is_held, sizes = (
        is_example(corpus, spans),
        np.zeros(len(spans), bool),
        sizes_of(spans),
    )
    for kind in (is_whole & (sizes <= length), ~is_whole) if share else ():
        places = np.flatnonzero(kind)[::-1]
        count = np.searchsorted(np.cumsum(sizes[places]), share * sizes[places].sum(), side="right")
        is_held[places[: min(max(count, 1), len(places) - 1)]] = True
    if share and not is_held.any() and (sizes <= length).any():
        raise ValueError(
            f"{corpus.name} has only one example that fits, and another has to be held out; add "
            "more, or give `eval_data`"
        )
    training = _examples(corpus, spans[~is_held], length)
    return training, _examples(corpus, spans[is_held], held_out_length) if share else None


def _examples(corpus: Corpus, spans: HostArray, length: int) -> Rows:
    rows = (Pairs if corpus.has_pairs else Examples)(corpus, spans, length)
    if not len(rows):
        raise ValueError(
            f"every example of {corpus.name} is longer than the {length} tokens of `seq_len`, and "
            f"none is ever cut; the longest needs {sizes_of(spans_of(corpus)).max()}"
        )
    return rows
