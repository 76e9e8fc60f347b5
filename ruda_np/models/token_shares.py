"""TokenShare: the tokens of a decoder's call that one rank of a context group works on."""

import zlib
from typing import Any

import numpy as np

from ruda_np import losses
from ruda_np.autograd import data_of
from ruda_np.backend import HostArray, backend_of
from ruda_np.comm import Communicator
from ruda_np.ops import checks as check
from ruda_np.ops.stretches import Stretch


class TokenShare:
    """What `Decoder.token_share` gives. The rows lie end to end, in a stretch for each rank.

    Without context parallelism `cut` and `join` change nothing, so one loss serves every mesh.
    """

    stretch: Stretch | None
    """None if every rank takes all tokens, as it also does when they are fewer than the ranks."""

    def __init__(self, shape: tuple[int, ...], context: Communicator | None) -> None:
        self._shape, tokens = shape, shape[0] * shape[1]
        is_split = context is not None and 1 < context.size <= tokens
        self.stretch = Stretch(context, tokens) if context and is_split else None

    def cut(self, whole: Any) -> Any:
        """[B, T, ...] → [1, this rank's tokens, ...], of an array or a tensor."""
        if not hasattr(whole, "shape"):
            whole = check.host_array("cut", "whole", whole)
        check.shape("cut", "whole", whole, (*self._shape, *whole.shape[2:]))
        if self.stretch is None:
            return whole
        return self.stretch.cut(whole.reshape(1, self.stretch.length, *whole.shape[2:]))

    def join(self, part: Any) -> Any:
        """The way back, for a tensor or for `LossTerms`. All context ranks call it, and get all."""
        if self.stretch is None:
            return part
        if isinstance(part, losses.LossTerms):
            return self._join_terms(part, self.stretch)
        return self.stretch.join(part).reshape(*self._shape, *part.shape[2:])

    def _join_terms(self, own: losses.LossTerms, stretch: Stretch) -> losses.LossTerms:
        weights, valid = data_of(own.normalizers), data_of(own.valid)
        backend = backend_of(weights)
        pairs = self.join(backend.xp.stack([weights, backend.cast(valid, weights.dtype)], -1))
        terms = losses.LossTerms(self.join(own.values), pairs[..., 0], pairs[..., 1] != 0)
        # Through the sums too, whose gradients a fused head has formed already.
        sums = Stretch(stretch.context, stretch.context.size).join(own.loss_sum().reshape(1), 0)
        terms._sum = losses.LossTerms(sums).loss_sum()
        return terms


def require_same_rows(context: Communicator, **given: HostArray | None) -> None:
    """Stretches of different rows would join into a text that nobody wrote, without an error."""
    own = np.array([[_checksum(array) for array in given.values()]], np.int64)
    found = context.all_gather(own)
    for name, column in zip(given, found.T, strict=True):
        if (column != column[0]).any():
            raise ValueError(
                f"Decoder: {name} differ between the {context.size} ranks of a context group, "
                "expected the same whole rows on all; divide rows by mesh.batch, and give the "
                "model's `mesh` to a Trainer and to evaluate"
            )


def _checksum(array: HostArray | None) -> int:
    if array is None:
        return -1
    return zlib.crc32(np.concatenate([array.shape, array.ravel()], dtype=np.int64).data)
