"""What both forms of the gated delta rule need around their kernels."""

from typing import Any, NamedTuple

import numpy as np

from ruda_np.backend import Array
from ruda_np.backend.portable.gated_delta import Inputs, Options
from ruda_np_cuda.launch import WARP_SIZE, ceil_div, launcher, vector_length
from ruda_np_cuda.operands import Spans, empty_heads, spans

LARGEST_KEY_SIZE = 256

_ROWS_IN_BLOCK = 8


class Sizes(NamedTuple):
    """As the kernels' struct."""

    value_heads: int
    group: int
    key_size: int
    value_size: int


def sizes_of(inputs: Inputs) -> Sizes:
    (_, heads, _, key_size), (_, value_heads, _, value_size) = inputs.key.shape, inputs.value.shape
    return Sizes(value_heads, value_heads // heads, key_size, value_size)


def spans_of(inputs: Inputs, options: Options, piece_length: int) -> Spans:
    batch, _, tokens, _ = inputs.key.shape
    boundaries = np.array([0, tokens]) if options.boundaries is None else options.boundaries
    return spans(batch, boundaries, piece_length)


def normalized(x: Array) -> Array:
    y = empty_heads(x, x.dtype)
    _launch_on_rows("gated_delta_normalize", x, x, y=y)
    return y


def gathered(x: Array, terms: Array, l2norm: bool) -> Array:
    """The gradient of queries or keys x, from its terms: several consecutive heads for each."""
    count = terms.shape[1] // x.shape[1]
    if count == 1 and not l2norm:
        return terms
    grad = empty_heads(x, x.dtype)
    _launch_on_rows(
        "gated_delta_gather", x, terms, terms=terms, count=count, l2norm=l2norm, grad=grad
    )
    return grad


def _launch_on_rows(name: str, x: Array, other: Array, /, **arguments: Any) -> None:
    batches, heads, tokens, size = x.shape
    definitions = {"Stored": x.dtype, "Term": other.dtype, "VECTOR": vector_length(x, other)}
    launch = launcher(
        "gated_delta_keys.cu", name, ITEMS=LARGEST_KEY_SIZE // WARP_SIZE, **definitions
    )
    launch(
        ceil_div(batches * heads * tokens, _ROWS_IN_BLOCK),
        _ROWS_IN_BLOCK * WARP_SIZE,
        x=x,
        batches=batches,
        heads=heads,
        tokens=tokens,
        size=size,
        **arguments,
    )
