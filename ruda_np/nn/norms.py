"""Normalisation layers. Each starts with a gain of 1 and a bias of 0.

LayerNorm is of Ba et al. (arXiv 1607.06450), RMSNorm of Zhang and Sennrich (arXiv 1910.07467), and
BatchNorm of Ioffe and Szegedy (arXiv 1502.03167).
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ruda_np import ops
from ruda_np.autograd import Operand, Tensor, data_of, is_replaying, tensor
from ruda_np.backend import DTypeLike, Shape, backend_of
from ruda_np.backend.lookup import warn_if_exact
from ruda_np.nn import init
from ruda_np.nn.module import Module
from ruda_np.ops import checks as check
from ruda_np.ops import operands


class _Norm(Module):
    def __init__(
        self,
        shape: Shape,
        eps: float,
        gain: float | None,
        bias: bool,
        dtype: DTypeLike,
        device: str,
    ) -> None:
        """`gain` is the weight's first value. With None there is no weight and no bias."""
        self._shape, self.width = shape, shape[-1]
        self.eps = check.positive(type(self).__name__, "eps", eps)
        self.weight = self.bias = None
        if gain is not None:
            self.weight = init.constant(shape, gain, dtype=dtype, device=device, role="gain")
            if bias:
                self.bias = init.constant(shape, 0.0, dtype=dtype, device=device, role="bias")

    def _weight_for(self, x: Operand) -> Operand:
        """The weight, or ones in the place of none."""
        if self.weight is not None:
            return self.weight
        dtype = check.float_dtype(type(self).__name__, x=x)
        return Tensor(backend_of(data_of(x)).xp.ones(self._shape, dtype))

    def extra_repr(self) -> str:
        return f"{self._shape if len(self._shape) > 1 else self.width}, eps={self.eps}"


class _OverLastAxes(_Norm):
    @property
    def normalized_shape(self) -> Shape:
        return self._shape

    def _checked(self, shape: int | Sequence[int]) -> Shape:
        sizes = list(operands.listed(shape)) or [shape]
        return tuple(check.integer(type(self).__name__, "normalized_shape", n) for n in sizes)

    def _over_last_axes(self, norm: Callable[..., Tensor], x: Operand, *bias: Operand) -> Tensor:
        """`norm(x, weight, *bias)`, which knows one axis, with the normalised axes as that one."""
        vectors, axes = (self._weight_for(x), *bias), len(self._shape)
        if axes == 1:
            return norm(x, *vectors)
        check.float_dtype(type(self).__name__, x=x)
        check.shape(type(self).__name__, "x", x, (..., *self._shape))
        return norm(ops.flatten(x, -axes), *map(ops.flatten, vectors)).reshape(x.shape)


class LayerNorm(_OverLastAxes):
    """`ops.layer_norm` over the last axis, or the last few if `normalized_shape` lists them."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        gain = 1.0 if elementwise_affine else None
        super().__init__(self._checked(normalized_shape), eps, gain, bias, dtype, device)

    def forward(self, x: Operand) -> Tensor:
        bias = () if self.bias is None else (self.bias,)
        return self._over_last_axes(functools.partial(ops.layer_norm, eps=self.eps), x, *bias)


class RMSNorm(_OverLastAxes):
    """`ops.rms_norm` over the axes of `LayerNorm`. The gain is weight + weight_offset."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        *,
        weight_offset: float = 0.0,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        offset = check.finite("RMSNorm", "weight_offset", weight_offset)
        self.weight_offset = offset if elementwise_affine else 0.0
        gain = 1 - offset if elementwise_affine else None
        super().__init__(self._checked(normalized_shape), eps, gain, False, dtype, device)

    def forward(self, x: Operand) -> Tensor:
        norm = functools.partial(ops.rms_norm, eps=self.eps, weight_offset=self.weight_offset)
        return self._over_last_axes(norm, x)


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
        heads = () if groups is None else (check.integer("GatedRMSNorm", "groups", groups),)
        shape = (*heads, check.integer("GatedRMSNorm", "width", width))
        super().__init__(shape, eps, 1.0, bias, dtype, device)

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
        shape = (check.integer("ChannelNorm", "channels", channels),)
        super().__init__(shape, eps, 1.0, bias, dtype, device)
        self.relu = relu

    def forward(self, x: Operand) -> Tensor:
        return ops.channel_norm(x, self.weight, self.bias, self.eps, self.relu)


class GroupNorm(_Norm):
    """`ops.group_norm` over groups of the channels of [N, C, ...]."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        self.num_groups = check.integer("GroupNorm", "num_groups", num_groups)
        self.num_channels = check.integer("GroupNorm", "num_channels", num_channels)
        if num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: num_groups is {num_groups}, expected a divisor of num_channels, "
                f"{num_channels}"
            )
        super().__init__((self.num_channels,), eps, 1.0 if affine else None, bias, dtype, device)

    def forward(self, x: Operand) -> Tensor:
        return ops.group_norm(x, self.num_groups, self._weight_for(x), self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {super().extra_repr()}"


class _BatchNorm(_Norm):
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        unbiased_running_var: bool = False,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        self.num_features = check.integer(type(self).__name__, "num_features", num_features)
        super().__init__((self.num_features,), eps, 1.0 if affine else None, bias, dtype, device)
        if momentum is not None:
            momentum = check.fraction(type(self).__name__, "momentum", momentum)
        self.momentum, self.unbiased_running_var = momentum, unbiased_running_var
        for name, start in {
            "running_mean": tensor(np.zeros(num_features), dtype=dtype, device=device),
            "running_var": tensor(np.ones(num_features), dtype=dtype, device=device),
            "num_batches_tracked": tensor(0, device=device),
        }.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, x: Operand) -> Tensor:
        batches, momentum = self.num_batches_tracked, self.momentum
        if momentum is None:
            momentum = 0.0 if batches is None else 1 / (batches.item() + 1)
        y: Tensor = ops.batch_norm2d(
            x,
            self._weight_for(x),
            self.bias,
            self.running_mean,
            self.running_var,
            self.training or batches is None,
            momentum,
            self.eps,
            self.unbiased_running_var,
        )
        if batches is not None and self.training and y.size and not is_replaying():
            batches.data += 1
            warn_if_exact(
                "each rank has its own running statistics", "pass track_running_stats=False"
            )
        return y


class BatchNorm2d(_BatchNorm):
    """`ops.batch_norm2d`, with running statistics for evaluation.

    Each rank takes statistics over its own part of the batch. `unbiased_running_var=True` tracks
    the variance as PyTorch does. With `momentum=None` all batches weigh the same, and without
    `track_running_stats` evaluation too uses the batch's own statistics.
    """


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` for [N, C] or [N, C, L], but it tracks the variance as PyTorch does."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        unbiased_running_var: bool = True,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        given = num_features, eps, momentum, affine, track_running_stats
        super().__init__(
            *given, bias=bias, unbiased_running_var=unbiased_running_var, dtype=dtype, device=device
        )

    def forward(self, x: Operand) -> Tensor:
        check.float_dtype("BatchNorm1d", x=x)
        check.shape("BatchNorm1d", "x", x, ("N", self.num_features, *["L"] * (x.ndim > 2)))
        images = ops.reshape(x, (*x.shape[:2], math.prod(x.shape[2:]), 1))
        return super().forward(images).reshape(x.shape)
