"""Rows to train on. Which ones a step gets depends on the seed and the step alone."""

import functools
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ruda_np.autograd import data_of, trees
from ruda_np.backend import to_host
from ruda_np.common.checks import brief
from ruda_np.data.shuffling import permute, stable_hash

_DRAWN_FOR_EVALUATION = 1024
_DIGESTED_BYTES = 1 << 26
_DIGESTED_ITEMS = 256


class Dataset(ABC):
    """Numbered rows, of which a rank reads only its own. Subclass it for a source of your own.

    A batch is whatever the loss takes. If it has a `target_count`, that is the weight which its
    loss is expected to have, and micro-batches need no correction at the end of a step.
    """

    name = "the data"
    """What messages call it."""
    digest = ""
    """A label of the contents. Ranks must agree on it, and so must a resume."""
    row_tokens: int | None = None
    """The tokens in a row, if throughput is to be counted in them."""

    @abstractmethod
    def __len__(self) -> int:
        """The rows in an epoch."""

    @abstractmethod
    def take(self, indices: Sequence[int]) -> Any:
        """The batch of these rows."""

    def training_batch(self, seed: int, step: int, batch_size: int, rows: range) -> Any:
        """These rows of a step's batch. Steps count from 0, and each epoch has a new order."""
        count = len(self)
        places = (divmod(step * batch_size + row, count) for row in rows)
        return self.take([permute(index, count, (seed, epoch)) for epoch, index in places])

    @property
    def shape(self) -> tuple[int, ...]:
        """How much there is and how it is cut into rows, which a resume must find unchanged."""
        return (len(self),)

    def describe(self) -> str:
        return f"{len(self):,} rows"

    def _as_in_format_1(self) -> "Dataset":
        """What a run of that format made of the same source. All ranks call this."""
        return self


def as_dataset(data: Any) -> Dataset:
    """What a `Trainer` makes of its `data`, which is one of these:

    - an array, or a tuple or a dict of arrays with a row each: a batch has the same structure;
    - a list of examples, or anything with a length and an index: their arrays and numbers are
      stacked, and those that differ in shape stay a list;
    - a function `draw(rng, count)` that returns either. It makes the whole of each step's batch
      from that step's NumPy generator, and for evaluation 1,024 fixed rows;
    - a `Dataset`.
    """
    if not isinstance(data, Dataset):
        data = _Drawn(data) if callable(data) and not hasattr(data, "__len__") else _Columns(data)
    if not len(data):
        raise ValueError(f"{data.name} is empty, expected at least one row")
    return data


def spread(count: int, limit: int | None) -> Sequence[int]:
    """At most `limit` of the numbers below `count`, evenly spaced."""
    if limit is None or count <= limit:
        return range(count)
    return [index * count // limit for index in range(limit)]


class _Columns(Dataset):
    def __init__(self, source: Any) -> None:
        lengths = [_length(column) for column in _columns(source)]
        if len(set(lengths)) > 1:
            raise ValueError(
                f"the data's columns have {brief(lengths)} rows, expected as many in each; a tuple "
                "or a dict holds columns, and a list holds examples"
            )
        self._source, self._count = source, max(lengths, default=0)

    def __len__(self) -> int:
        return self._count

    def take(self, indices: Sequence[int]) -> Any:
        return _pick(self._source, indices)

    @functools.cached_property
    def digest(self) -> str:  # type: ignore[override]
        """Large columns are sampled. Objects that may make their rows anew count by length."""
        digest = hashlib.sha256()
        for column in _columns(self._source):
            if trees.is_array(column):
                row_bytes = data_of(column[:1]).nbytes or 1
                rows = spread(self._count, math.ceil(_DIGESTED_BYTES / row_bytes))
                sample = column if len(rows) == self._count else _pick(column, rows)
            elif isinstance(column, list):
                sample = _pick(column, spread(self._count, _DIGESTED_ITEMS))
            else:
                continue
            for leaf in trees.leaves(sample).values():
                digest.update(_contents(leaf))
        return digest.hexdigest()


class _Drawn(Dataset):
    def __init__(self, draw: Callable[[np.random.Generator, int], Any]) -> None:
        self._draw = draw

    def __len__(self) -> int:
        return _DRAWN_FOR_EVALUATION

    def take(self, indices: Sequence[int]) -> Any:
        return self._fixed.take(indices)

    def training_batch(self, seed: int, step: int, batch_size: int, rows: range) -> Any:
        return self._drawn(batch_size, seed, step).take(rows)

    def describe(self) -> str:
        return f"rows drawn by {getattr(self._draw, '__name__', 'a function')}"

    @functools.cached_property
    def _fixed(self) -> Dataset:
        return self._drawn(len(self), "evaluation")

    def _drawn(self, count: int, *key: object) -> Dataset:
        drawn = _Columns(self._draw(np.random.default_rng(stable_hash(*key)), count))
        if len(drawn) != count:
            raise ValueError(f"the data's function gave {len(drawn)} rows, expected {count}")
        return drawn


def _columns(source: Any) -> Iterator[Any]:
    if isinstance(source, Mapping | tuple):
        for part in source.values() if isinstance(source, Mapping) else source:
            yield from _columns(part)
    else:
        yield source


def _length(column: Any) -> int:
    is_indexed = hasattr(column, "__len__") and hasattr(column, "__getitem__")
    if isinstance(column, str | bytes) or not is_indexed or getattr(column, "shape", None) == ():
        raise ValueError(
            f"the data holds {brief(column)}, expected arrays, a sequence of examples, a function "
            "draw(rng, count) or a Dataset; an iterator can be neither divided nor resumed, and "
            "training.load_text reads text files"
        )
    if isinstance(column, list) and _are_columns(column):
        raise ValueError(
            f"the data is a list of {len(column)} unlike arrays of {len(column[0])} rows each; a "
            "list holds examples, so pass columns as a tuple"
        )
    return len(column)


def _are_columns(items: list[Any]) -> bool:
    return (
        all(trees.is_array(x) and x.shape and len(x) == len(items[0]) > len(items) for x in items)
        and len({(x.shape, x.dtype) for x in items}) > 1
    )


def _pick(source: Any, indices: Sequence[int]) -> Any:
    if trees.is_array(source):
        return source[np.asarray(indices)]
    if isinstance(source, Mapping):
        return {key: _pick(part, indices) for key, part in source.items()}
    if isinstance(source, tuple):
        return _tuple_like(source, [_pick(part, indices) for part in source])
    return _collate([source[index] for index in indices])


def _collate(examples: list[Any]) -> Any:
    first = examples[0]
    if isinstance(first, Mapping):
        return {key: _collate([example[key] for example in examples]) for key in first}
    if isinstance(first, tuple):
        return _tuple_like(first, [_collate(list(part)) for part in zip(*examples, strict=True)])
    try:
        stacked = np.array([data_of(example) for example in examples])
    except ValueError:  # of unlike shapes
        return examples
    return examples if stacked.dtype.kind in "OSU" else stacked


def _tuple_like(model: tuple[Any, ...], parts: list[Any]) -> tuple[Any, ...]:
    return type(model)(*parts) if hasattr(model, "_fields") else tuple(parts)


def _contents(leaf: Any) -> bytes:
    """Other objects count for nothing, as their repr may hold an address."""
    if isinstance(leaf, str | bytes | int | float):
        return repr(leaf).encode()
    if not trees.is_array(leaf):
        return b""
    array = np.asarray(to_host(data_of(leaf)))
    values = b"" if array.dtype.hasobject else array.tobytes()
    return f"{array.dtype}{array.shape}".encode() + values
