"""Dropout (Hinton et al., arXiv:1207.0580)."""

import math
from dataclasses import dataclass

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array
from ruda_np.backend.portable.dropout import drop
from ruda_np.ops import checks as check
from ruda_np.ops.dropout_masks import seed_and_offset


@dataclass
class _Dropout(Node):
    """Saves only the seed: backward builds the mask again."""

    p: float
    seed: int
    rows_shape: tuple[int, int]
    start: int
    pitch: int

    fresh_gradients = True

    def forward(self, x: Array) -> Array:
        rows = x.reshape(self.rows_shape)
        return drop(self.backend, rows, self.p, self.seed, self.start, self.pitch).reshape(x.shape)

    def backward(self, grad: Array) -> Array:
        return self.forward(grad)


def dropout(
    x: Operand,
    p: float,
    seed: int | None = None,
    *,
    columns: tuple[int, int] | None = None,
    training: bool = True,
) -> Operand:
    """Zero each element with probability p < 1, and divide the rest by 1 − p.

    The mask is a function of the seed and the element's flat position, the same on every backend
    and in every dtype. Without a seed each call draws a new one, and inside `rn.random_step`
    positions are those of the global batch. `columns=(start, width)` says that x holds the columns
    from `start` on of a last axis of `width`, as under tensor parallelism. Without
    `training`, x is returned as it is.
    """
    check.float_dtype("dropout", x=x)
    p = check.drop_rate("dropout", "p", p)
    rows, held = math.prod(x.shape[:-1]), math.prod(x.shape[-1:])
    if columns is not None and (not isinstance(columns, tuple | list) or len(columns) != 2):
        raise ValueError(f"dropout: columns is {columns!r}, expected (start, width)")
    start, width = (0, held) if columns is None else columns
    start = check.integer("dropout", "the start in columns", start, minimum=0)
    width = check.integer("dropout", "the width in columns", width, minimum=start + held)
    if isinstance(seed, bool):
        raise ValueError(f"dropout: seed is {seed}, expected an integer; pass training={seed}")
    if p == 0 or not training:
        return x
    seed, offset = seed_and_offset("dropout", seed, rows * width)
    return _Dropout(p, seed, (rows, held), offset + start, width).apply(x)
