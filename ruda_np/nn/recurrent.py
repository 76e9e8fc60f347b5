"""Recurrent layers, with PyTorch's weight names. Weights start uniform within ±1/√hidden_size.

The GRU is of Cho et al. (arXiv 1406.1078).
"""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from ruda_np import ops
from ruda_np.autograd import Operand, Parameter, Tensor
from ruda_np.backend import DTypeLike
from ruda_np.common.checks import kind_of
from ruda_np.nn import init
from ruda_np.nn.module import Module
from ruda_np.ops import checks as check


class _Recurrent(Module):
    _blocks: ClassVar[int]
    _scan: ClassVar[Callable[..., Any]]

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size = check.integer(type(self).__name__, "input_size", input_size)
        self.hidden_size = check.integer(type(self).__name__, "hidden_size", hidden_size)
        self.bias = bias

    def _add_weights(self, suffix: str, inputs: int, dtype: DTypeLike, device: str) -> None:
        def add(name: str, *columns: int) -> None:
            shape, bound = (self._blocks * self.hidden_size, *columns), self.hidden_size**-0.5
            setattr(self, name + suffix, init.uniform(shape, bound, dtype=dtype, device=device))

        add("weight_ih", inputs)
        add("weight_hh", self.hidden_size)
        if self.bias:
            add("bias_ih")
            add("bias_hh")

    def _states(self, suffix: str, x: Operand, *first: Operand | None) -> Any:
        def weights(side: str) -> tuple[Parameter, Parameter | None]:
            bias = getattr(self, f"bias_{side}{suffix}") if self.bias else None
            return getattr(self, f"weight_{side}{suffix}"), bias

        return type(self)._scan(ops.linear(x, *weights("ih")), *weights("hh"), *first)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, bias={self.bias}"


class _Cell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, dtype, device)

    def forward(self, x: Operand, hx: Operand | None = None) -> Tensor:
        """x [B, input_size] and the state hx [B, hidden_size], or zeros → the next state."""
        layer = type(self).__name__
        check.float_dtype(layer, x=x, **check.given(hx=hx))
        check.shape(layer, "x", x, ("B", self.input_size))
        check.shape(layer, "hx", hx, (len(x), self.hidden_size))
        return self._states("", x[:, None], hx).squeeze(1)


class RNNCell(_Cell):
    """One step of `RNN`."""

    _blocks, _scan = 1, ops.rnn_scan

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Literal["tanh"] = "tanh",
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        check.option("RNNCell", "nonlinearity", nonlinearity, ("tanh",))
        super().__init__(input_size, hidden_size, bias, dtype=dtype, device=device)


class GRUCell(_Cell):
    """One step of `GRU`."""

    _blocks, _scan = 3, ops.gru_scan


class LSTMCell(_Cell):
    """One step of `LSTM`."""

    _blocks, _scan = 4, ops.lstm_scan

    def forward(self, x: Operand, hx: Any = None) -> Any:
        """x [B, input_size] and the pair (h, c), each [B, hidden_size], or zeros → the next one."""
        check.float_dtype("LSTMCell", x=x)
        check.shape("LSTMCell", "x", x, ("B", self.input_size))
        states, cell = self._states("", x[:, None], *_pair("LSTMCell", hx))
        return states.squeeze(1), cell


def _pair(layer: str, hx: Any) -> tuple[Operand | None, ...]:
    if hx is not None and (not isinstance(hx, tuple | list) or len(hx) != 2):
        raise ValueError(f"{layer}: hx is a {kind_of(hx)}, expected the pair (h, c)")
    return (None, None) if hx is None else tuple(hx)


class _Stack(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        layer = type(self).__name__
        self.num_layers = check.integer(layer, "num_layers", num_layers)
        self.dropout = check.drop_rate(layer, "dropout", dropout)
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for depth in range(num_layers):
            inputs = hidden_size * len(self._directions) if depth else input_size
            for direction in self._directions:
                self._add_weights(f"_l{depth}{direction}", inputs, dtype, device)

    def forward(self, x: Operand, hx: Operand | None = None) -> tuple[Tensor, Tensor]:
        """x [B, S, input_size] → the top layer's states [B, S, D·H], and every last state.

        D is the number of directions. hx, zeros by default, and the last states are
        [num_layers·D, B, H]. Without `batch_first`, x and the states are [S, B, ...].
        """
        states, (last,) = self._layers(x, hx)
        return states, last

    def _layers(self, x: Operand, *first: Operand | None) -> tuple[Tensor, list[Tensor]]:
        """With the first and the last form of each kind of state that the layer has."""
        layer, leading = type(self).__name__, ("B", "S") if self.batch_first else ("S", "B")
        check.float_dtype(layer, x=x)
        check.shape(layer, "x", x, (*leading, self.input_size))
        x = x if self.batch_first else ops.transpose(x, 0, 1)
        scans = self.num_layers * len(self._directions)
        for hx in first:
            check.float_dtype(layer, x=x, **check.given(hx=hx))
            check.shape(layer, "hx", hx, (scans, len(x), self.hidden_size))

        last: list[tuple[Tensor, ...]] = []
        for depth in range(self.num_layers):
            if depth and self.training:
                x = ops.dropout(x, self.dropout)
            outputs = []
            for reverse in self._directions:
                own = (None if hx is None else hx[len(last)] for hx in first)
                result = self._states(f"_l{depth}{reverse}", x[:, ::-1] if reverse else x, *own)
                states, *cell = result if isinstance(result, tuple) else (result,)
                outputs.append(states[:, ::-1] if reverse else states)
                last.append((states[:, -1], *cell))
            x = ops.concat(outputs, -1) if self.bidirectional else outputs[0]
        x = x if self.batch_first else ops.transpose(x, 0, 1)
        return x, [ops.stack(kind) for kind in zip(*last, strict=True)]

    def extra_repr(self) -> str:
        names = ("num_layers", "batch_first", "dropout", "bidirectional")
        return ", ".join([super().extra_repr(), *(f"{n}={getattr(self, n)}" for n in names)])


class RNN(_Stack):
    """Layers of `ops.rnn_scan`, with dropout between them. The batch axis is first by default."""

    _blocks, _scan = 1, ops.rnn_scan

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh"] = "tanh",
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        check.option("RNN", "nonlinearity", nonlinearity, ("tanh",))
        options = bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, num_layers, *options, dtype=dtype, device=device)


class GRU(_Stack):
    """Layers of `ops.gru_scan`, with dropout between them. The batch axis is first by default."""

    _blocks, _scan = 3, ops.gru_scan


class LSTM(_Stack):
    """Layers of `ops.lstm_scan`, with dropout between them.

    Say `batch_first`. Without it, time is first as in PyTorch, and unlike `RNN` and `GRU` here.
    """

    _blocks, _scan = 4, ops.lstm_scan

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool | None = None,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        if batch_first is None:
            warnings.warn(
                "LSTM: batch_first is not given, so the input is [time, batch, features] as in "
                "PyTorch, where nn.GRU and nn.RNN take the batch first; pass batch_first",
                stacklevel=2,
            )
        options = bias, bool(batch_first), dropout, bidirectional
        super().__init__(input_size, hidden_size, num_layers, *options, dtype=dtype, device=device)

    def forward(self, x: Operand, hx: Any = None) -> tuple[Tensor, Any]:
        """As `GRU`, but hx and the last states are pairs (h, c)."""
        states, last = self._layers(x, *_pair("LSTM", hx))
        return states, tuple(last)
