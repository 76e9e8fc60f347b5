"""The short convolution over a context group: a stretch shifts its last inputs into the state."""

from dataclasses import dataclass

import numpy as np

from ruda_np.backend import Array, Shape
from ruda_np.backend.portable.short_conv import short_conv_backward
from ruda_np.ops.broadcasting import as_rows
from ruda_np.ops.relay import Parts, Relayed


@dataclass
class RelayedShortConv(Relayed):
    """The transition is the number of places by which the state moves: at most all K − 1."""

    with_silu: bool

    def shapes(self, given: Parts) -> tuple[list[Shape], list[Shape]]:
        x, weight, _ = given
        self.history, self.input_dtype = weight.shape[-1] - 1, x.dtype
        return [()], [(self.history, x.shape[2])]

    def stored(self, state: Parts) -> Parts:
        return [self.backend.cast(state[0], self.input_dtype)]

    def summary(self, given: Parts) -> Parts:
        shift, state = self._zeros(self.summary_shapes)
        shift[...] = count = min(len(self.relay.closing), self.history)
        state[:, self.history - count :] = self.backend.widen(
            given[0][:, self.relay.tokens - count :]
        )
        return shift, state

    def advance(self, summary: Parts, state: Parts) -> Parts:
        count, result = self._shift(summary), self.backend.copy(summary[1])
        result[:, : self.history - count] = state[0][:, count:]
        return [result]

    def backward_summary(self, given: Parts, incoming: Parts, d_output: Array) -> Parts:
        backend, (x, weight, bias) = self.backend, given
        shift, d_state = self._zeros(self.summary_shapes)
        shift[...] = count = min(len(self.relay.opening), self.history)
        if not d_state.size:
            return shift, d_state
        # Widened, so that an input's gradient is rounded once, after its owner has added this.
        grad, x = (as_rows(backend.widen(array[:, :count])) for array in (d_output, x))
        filters = as_rows(backend.widen(weight)), None if bias is None else backend.widen(bias)
        edges = np.arange(self.rows + 1) * count
        grads = short_conv_backward(
            backend, grad, None, x, *filters, incoming[0], edges, self.with_silu
        )
        return shift, grads[3]

    def retreat(self, summary: Parts, d_state: Parts) -> Parts:
        count, result = self._shift(summary), self.backend.copy(summary[1])
        result[:, count:] += d_state[0][:, : self.history - count]
        return [result]

    def _shift(self, summary: Parts) -> int:
        return int(summary[0][0]) if self.rows else 0
