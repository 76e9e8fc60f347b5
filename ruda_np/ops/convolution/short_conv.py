"""The short causal convolution that linear-attention layers put before their recurrence."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array, HostArray
from ruda_np.backend.portable.short_conv import short_conv_backward, short_conv_forward
from ruda_np.ops import checks as check
from ruda_np.ops.broadcasting import as_rows
from ruda_np.ops.convolution.short_conv_relay import RelayedShortConv
from ruda_np.ops.relay import Relay
from ruda_np.ops.stretches import Group, Stretch


class ShortConvResult(NamedTuple):
    output: Operand
    final_state: Operand


@dataclass
class _ShortConv(Node):
    """Saves its inputs. Backward convolves again for the slope of SiLU."""

    boundaries: HostArray
    with_silu: bool

    fresh_gradients = True
    takes_absent_gradients = True

    def arguments(self) -> tuple[Array, Array, Array | None, Array | None, HostArray, bool]:
        x, weight, bias, state = self.saved[0]
        return as_rows(x), as_rows(weight), bias, state, self.boundaries, self.with_silu

    def forward(
        self, x: Array, weight: Array, bias: Array | None, state: Array | None
    ) -> tuple[Array, Array]:
        self.save((x, weight, bias, state))
        y, final_state = short_conv_forward(self.backend, *self.arguments())
        return y.reshape(x.shape), final_state

    def backward(self, grad: Array | None, final_grad: Array | None) -> tuple[Array | None, ...]:
        x, weight, *_ = self.saved[0]
        if grad is None:
            grad = self.backend.zeros(x.shape, x.dtype)
        dx, dweight, dbias, dstate = short_conv_backward(
            self.backend, as_rows(grad), final_grad, *self.arguments()
        )
        return dx.reshape(grad.shape), dweight.reshape(weight.shape), dbias, dstate


def short_conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    activation: Literal["silu"] | None = None,
    cu_seqlens: Any = None,
    initial_state: Operand | None = None,
    context: Group | Stretch | None = None,
) -> ShortConvResult:
    """y[t, c] = activation(bias[c] + Σₖ weight[c, k]·x[t − (K − 1) + k, c]).

    x is [B, T, C], weight [C, K] or [C, 1, K], bias [C]. A state is [B, K − 1, C]: the inputs just
    before a sequence, oldest first, and zeros by default. Pass `final_state` to the next call to
    go on with the sequence. With `cu_seqlens`, B is 1, the offsets cut T into documents that do
    not see each other, and the states have one row for each document.

    With `context`, x holds this rank's stretch of the tokens. `cu_seqlens` and the states are those
    of the whole sequences, and with `cu_seqlens` the final state is None.
    """
    op = "short_conv"
    check.float_dtype(op, x=x, weight=weight, **check.given(bias=bias, initial_state=initial_state))
    check.shape(op, "x", x, ("B" if cu_seqlens is None else 1, "T", "C"))
    check.not_empty(op, "x", x, first_axis=2)
    batch, length, channels = x.shape
    check.shape(op, "weight", weight, (channels, 1, "K") if weight.ndim > 2 else (channels, "K"))
    check.not_empty(op, "weight", weight)
    check.shape(op, "bias", bias, (channels,))
    if activation is not None:
        check.option(op, "activation", activation, ("silu",))
    relay = Relay.of(op, "x", context, cu_seqlens, batch, length)
    if cu_seqlens is None:
        boundaries = np.arange(batch + 1) * length
    elif relay and relay.boundaries is not None:
        boundaries = relay.boundaries
    else:
        boundaries = check.boundaries(op, "cu_seqlens", cu_seqlens, length)
    sequences = relay.sequences if relay else len(boundaries) - 1
    check.shape(op, "initial_state", initial_state, (sequences, weight.shape[-1] - 1, channels))
    node = _ShortConv(boundaries, with_silu=activation == "silu")
    inputs = x, weight, bias, initial_state
    if relay is None:
        return ShortConvResult(*node.apply(*inputs))
    result = RelayedShortConv(node, relay, not relay.is_packed, node.with_silu).apply(*inputs)
    return ShortConvResult(result, None) if relay.is_packed else ShortConvResult(*result)
