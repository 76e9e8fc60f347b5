"""Normalisation layers. Each starts with a gain of 1 and a bias of 0."""

import numpy as np

from ruda_np import ops
from ruda_np.autograd import Operand, Tensor, is_replaying, tensor
from ruda_np.backend import DTypeLike
from ruda_np.nn import init
from ruda_np.nn.module import Module
from ruda_np.ops import _checks as check
from ruda_np.ops import _operands as operands


class _Norm(Module):
    def __init__(
        self,
        width: int,
        eps: float,
        bias: bool,
        dtype: DTypeLike,
        device: str,
        *,
        groups: int | None = None,
        initial_weight: float = 1.0,
    ) -> None:
        layer = type(self).__name__
        self.width = check.integer(layer, "the width", width)
        self.eps = check.positive(layer, "eps", eps)
        shape = [width] if groups is None else [check.integer(layer, "groups", groups), width]
        self.weight = init.constant(shape, initial_weight, dtype=dtype, device=device)
        self.bias = init.constant(shape, 0.0, dtype=dtype, device=device) if bias else None

    def extra_repr(self) -> str:
        return f"{self.width}, eps={self.eps}"


class LayerNorm(_Norm):
    """`ops.layer_norm` over the last axis."""

    def __init__(
        self,
        width: int,
        eps: float = 1e-5,
        bias: bool = True,
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        super().__init__(width, eps, bias, dtype, device)

    def forward(self, x: Operand) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """`ops.rms_norm` over the last axis. The gain is weight + weight_offset."""

    def __init__(
        self,
        width: int,
        eps: float = 1e-5,
        *,
        weight_offset: float = 0.0,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        self.weight_offset = check.finite("RMSNorm", "weight_offset", weight_offset)
        super().__init__(width, eps, False, dtype, device, initial_weight=1 - weight_offset)

    def forward(self, x: Operand) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps, weight_offset=self.weight_offset)


class GatedRMSNorm(_Norm):
    """`ops.rms_norm_gated`. The weight is [width], or [groups, width] for a gain per head."""

    def __init__(
        self,
        width: int,
        eps: float = 1e-5,
        bias: bool = False,
        *,
        groups: int | None = None,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        super().__init__(width, eps, bias, dtype, device, groups=groups)

    def forward(self, x: Operand, gate: Operand) -> Tensor:
        return ops.rms_norm_gated(x, self.weight, self.bias, gate, self.eps)


class ChannelNorm(_Norm):
    """`ops.channel_norm` over the channels of [B, C, T]."""

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        bias: bool = True,
        *,
        relu: bool = False,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        super().__init__(channels, eps, bias, dtype, device)
        self.relu = relu

    def forward(self, x: Operand) -> Tensor:
        return ops.channel_norm(x, self.weight, self.bias, self.eps, self.relu)


class BatchNorm2d(_Norm):
    """`ops.batch_norm2d`, with running statistics for evaluation.

    Each rank takes statistics over its own part of the batch. `unbiased_running_var=True` tracks
    the variance as PyTorch does.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        *,
        unbiased_running_var: bool = False,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        super().__init__(num_features, eps, True, dtype, device)
        self.momentum = operands.fraction("BatchNorm2d", "momentum", momentum)
        self.unbiased_running_var = unbiased_running_var
        for name, start in (("running_mean", 0.0), ("running_var", 1.0)):
            self.register_buffer(
                name, tensor(np.full(self.width, start), dtype=dtype, device=device)
            )
        self.register_buffer("num_batches_tracked", tensor(0, device=device))

    def forward(self, x: Operand) -> Tensor:
        y: Tensor = ops.batch_norm2d(
            x,
            self.weight,
            self.bias,
            self.running_mean,
            self.running_var,
            self.training,
            self.momentum,
            self.eps,
            self.unbiased_running_var,
        )
        if self.training and y.size and not is_replaying():
            self.num_batches_tracked.data += 1
        return y
