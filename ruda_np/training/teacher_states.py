"""A teacher's activations on some rows of text, a block at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda_np import nn, ops
from ruda_np.autograd import Tensor, no_grad
from ruda_np.backend import HostArray
from ruda_np.data.batches import IGNORED, TextBatch
from ruda_np.distributed import gathered
from ruda_np.models import Decoder, Features
from ruda_np.nn.mixers.calling import call_mixer


@dataclass
class Rows:
    """A micro-batch on its way through the teacher."""

    text: TextBatch
    hidden: Any = None
    """What the next block takes."""
    mixer_input: Any = None
    mixer_output: Any = None
    """Those of the last block that was tapped."""

    def __post_init__(self) -> None:
        self.counted = _leads_to_a_label(self.text)
        self.target_count = int(self.counted.sum())

    def echoed(self) -> "Rows":
        """With the second half of each document's counted tokens a copy of the first half."""
        tokens = self.text.tokens.flatten()
        for start, stop in itertools.pairwise(_edges(self.text)):
            count = self.counted[start:stop].sum()
            half = count // 2
            tokens[start + count - half : start + count] = tokens[start : start + half]
        return Rows(self.text._replace(tokens=tokens.reshape(self.text.tokens.shape)))

    def mixed(self, mixer: nn.Module, x: Tensor) -> Tensor:
        """A mixer's output for these rows, called as a block would call it."""
        shape = (*self.text.tokens.shape, x.shape[2])
        sequence = nn.SequenceContext(shape, cu_seqlens=self.text.cu_seqlens)
        return ops.reshape(call_mixer(mixer, ops.reshape(x, shape), sequence, None), x.shape)


def embed(teacher: Decoder, parts: Sequence[Rows]) -> None:
    """Bring the rows to the first block."""
    first, *others = teacher.blocks
    with no_grad(), gathered(teacher.model.embed_tokens), _wrapping(others, _skip):
        for rows in parts:

            def keep(_: object, x: Tensor, *__: object, rows: Rows = rows) -> Tensor:
                rows.hidden = x
                return x

            with _wrapping([first], keep):
                _features(teacher, rows)


def advance(block: Any, parts: Sequence[Rows], *, tap: bool = False) -> None:
    """Bring the rows through a block. With `tap`, keep what its mixer takes and gives."""
    with no_grad(), gathered(block):
        for rows in parts:

            def keep(call: Callable[..., Tensor], x: Tensor, rows: Rows = rows, **rest: Any) -> Any:
                rows.mixer_input, rows.mixer_output = x, call(x, **rest)
                return rows.mixer_output

            rows.mixer_input = rows.mixer_output = None
            with _wrapping([block.mixer] if tap else [], keep):
                rows.hidden = block(rows.hidden, rows.text.cu_seqlens, None)


def finish(teacher: Decoder, layer: int, rows: Rows, mixer: nn.Module | None = None) -> Features:
    """The features of rows that have reached that layer, with `mixer` in place of its own."""
    block = teacher.blocks[layer]
    with (
        no_grad(),
        _wrapping(list(teacher.blocks)[:layer], _skip),
        _wrapping([block], lambda call, _, *rest: call(rows.hidden, *rest)),
        _wrapping([block.mixer] if mixer else [], lambda _, x, **__: rows.mixed(mixer, x)),  # type: ignore[arg-type]
    ):
        return _features(teacher, rows)


def _features(teacher: Decoder, rows: Rows) -> Features:
    """The blocks are fed states of whole rows, so context ranks do not divide the tokens."""
    context, teacher._context = teacher._context, None
    try:
        return teacher(rows.text.tokens, features=True, cu_seqlens=rows.text.cu_seqlens)
    finally:
        teacher._context = context


def _skip(_: object, x: Tensor, *__: object) -> Tensor:
    return x


@contextmanager
def _wrapping(modules: Sequence[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            stack.callback(module.wrap_calls(wrapper))
        yield


def _leads_to_a_label(text: TextBatch) -> HostArray:
    """The tokens that a labelled one can see, in flat order: a prompt's too, but no padding."""
    size, edges = text.labels.size, _edges(text)
    labelled = np.append(np.flatnonzero(text.labels != IGNORED), size)
    places = np.arange(size)
    next_label = labelled[np.searchsorted(labelled, places)]
    return next_label < edges[np.searchsorted(edges, places, side="right")]


def _edges(text: TextBatch) -> HostArray:
    rows = np.arange(0, text.tokens.size + 1, text.tokens.shape[1])
    return rows if text.cu_seqlens is None else np.union1d(rows, text.cu_seqlens)
