"""The short causal convolution."""

from typing import Any, Literal

from ruda_np import ops
from ruda_np.autograd import Operand
from ruda_np.backend import DTypeLike
from ruda_np.nn import init
from ruda_np.nn.module import Module
from ruda_np.ops import checks as check
from ruda_np.ops.stretches import Group, Stretch


class ShortConv(Module):
    """`ops.short_conv` on [B, T, channels], giving the output and the final state.

    The weight is [channels, 1, kernel_size], as that of a depthwise `Conv1d`. Weight and bias start
    uniform within ±1/√kernel_size, unless `init_std` asks for a normal weight and a zero bias.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int = 4,
        bias: bool = False,
        *,
        activation: Literal["silu"] | None = "silu",
        init_std: float | None = None,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        self.channels = check.integer("ShortConv", "channels", channels)
        self.kernel_size = check.integer("ShortConv", "kernel_size", kernel_size)
        if activation is not None:
            check.option("ShortConv", "activation", activation, ("silu",))
        self.activation = activation
        shape, bound = (channels, 1, kernel_size), kernel_size**-0.5 if init_std is None else 0.0
        self.weight = (
            init.uniform(shape, bound, dtype=dtype, device=device)
            if init_std is None
            else init.normal(shape, init_std, dtype=dtype, device=device)
        )
        self.weight.role = "filter"
        self.bias = init.uniform([channels], bound, dtype=dtype, device=device) if bias else None

    def forward(
        self,
        x: Operand,
        *,
        cu_seqlens: Any = None,
        initial_state: Operand | None = None,
        context: Group | Stretch | None = None,
    ) -> ops.ShortConvResult:
        return ops.short_conv(
            x,
            self.weight,
            self.bias,
            activation=self.activation,
            cu_seqlens=cu_seqlens,
            initial_state=initial_state,
            context=context,
        )

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.kernel_size}, activation={self.activation!r}"
