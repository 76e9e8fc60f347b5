"""Norms with a weight and a bias for each channel, which is axis 1."""

import math
from dataclasses import dataclass

import numpy as np

from ruda_np.autograd import Node, Operand, Parameter, Tensor, data_of, is_replaying
from ruda_np.backend import FLOAT64, Array, backend_of
from ruda_np.backend.portable import channel_norms as kernels
from ruda_np.backend.portable.activations import activation_backward, activation_forward
from ruda_np.ops import checks as check
from ruda_np.ops.elementwise.arithmetic import add, mul
from ruda_np.ops.elementwise.cast import cast, widened
from ruda_np.ops.norms.rows import layer_norm
from ruda_np.ops.shapes.views import reshape


def _check_channels(op: str, x: Operand, **vectors: Operand | None) -> None:
    check.not_empty(op, "x", x, first_axis=1)
    for name, vector in vectors.items():
        check.shape(op, name, vector, x.shape[1:2])


@dataclass
class _ChannelNorm(Node):
    """Saves x and weight, and y if it applies ReLU."""

    eps: float
    relu: bool

    fresh_gradients = True

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        y = kernels.channel_norm_forward(self.backend, x, weight, bias, self.eps)
        if self.relu:
            y = activation_forward(self.backend, "relu", y, 0.0)
        self.save(x, weight, y if self.relu else None)
        return y

    def backward(self, grad: Array) -> tuple[Array, ...]:
        backend, (x, weight, y) = self.backend, self.saved
        if self.relu:
            grad = backend.cast(activation_backward(backend, "relu", grad, y, 0.0), grad.dtype)
        return kernels.channel_norm_backward(backend, grad, x, weight, self.eps)


def channel_norm(
    x: Operand, weight: Operand, bias: Operand | None = None, eps: float = 1e-5, relu: bool = False
) -> Operand:
    """Layer norm over the channels of x [B, C, T], then ReLU if asked. weight and bias are [C]."""
    check.float_dtype("channel_norm", x=x, weight=weight, **check.given(bias=bias))
    check.shape("channel_norm", "x", x, ("B", "C", "T"))
    _check_channels("channel_norm", x, weight=weight, bias=bias)
    return _ChannelNorm(check.positive("channel_norm", "eps", eps), relu).apply(x, weight, bias)


def group_norm(
    x: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Operand:
    """Layer norm over each group of channels of x [N, C, ...]. weight and bias are [C].

    Wu and He, arXiv:1803.08494.
    """
    op = "group_norm"
    check.float_dtype(op, x=x, **check.given(weight=weight, bias=bias))
    if x.ndim < 2:
        raise ValueError(f"{op}: x has shape {list(x.shape)}, expected [N, C, ...]")
    _check_channels(op, x, weight=weight, bias=bias)
    groups, eps = check.integer(op, "num_groups", num_groups), check.positive(op, "eps", eps)
    if x.shape[1] % groups:
        raise ValueError(
            f"{op}: num_groups is {groups}, expected a divisor of {x.shape[1]} channels"
        )
    rows = reshape(widened(x), (len(x) * groups, math.prod(x.shape[1:]) // groups))
    ones = backend_of(data_of(x)).xp.ones(rows.shape[1], rows.dtype)
    y = reshape(layer_norm(rows, ones, None, eps), x.shape)
    for combine, vector in ((mul, weight), (add, bias)):
        if vector is not None:
            y = combine(y, reshape(widened(vector), (-1, *[1] * (x.ndim - 2))))
    return cast(y, x.dtype)


def _planes(images: Array) -> Array:
    return images.reshape(*images.shape[:2], math.prod(images.shape[2:]))


@dataclass
class _BatchNorm(Node):
    """Saves x, weight, and its own copy of the statistics that it used."""

    eps: float
    training: bool

    constant_inputs = (3, 4)
    fresh_gradients = True

    def forward(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        mean: Array | None,
        variance: Array | None,
    ) -> Array:
        self.save(x, weight)
        backend = self.backend
        if not self.training:
            self.mean, self.variance = backend.copy(mean, FLOAT64), backend.copy(variance, FLOAT64)
        elif len(x):
            self.mean, self.variance = kernels.channel_moments(backend, _planes(x))
        else:
            self.mean = self.variance = backend.zeros(weight.shape, FLOAT64)
        self.r = 1 / self.xp.sqrt(self.variance + self.eps)
        y = kernels.batch_norm_forward(backend, _planes(x), weight, bias, self.mean, self.r)
        return y.reshape(x.shape)

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        x, weight = self.saved
        dx, dweight, dbias = kernels.batch_norm_backward(
            self.backend, _planes(grad), _planes(x), weight, self.mean, self.r, self.training
        )
        return dx.reshape(grad.shape), dweight, dbias, None, None


def _check_statistic(op: str, name: str, running: Operand | None, *, will_move: bool) -> None:
    check.float_dtype(op, **{name: running})
    array = data_of(running)
    if will_move and isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(
            f"{op}: {name} is read-only, expected an array that training can update; pass a copy"
        )


def _move_towards(running: Operand, batch: Array, momentum: float) -> None:
    array = data_of(running)
    backend = backend_of(array)
    updated = (1 - momentum) * backend.cast(array, FLOAT64) + momentum * batch
    array[...] = backend.cast(updated, array.dtype)
    if isinstance(running, Parameter):
        running.mark_updated()


def batch_norm2d(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    unbiased_running_var: bool = False,
) -> Operand:
    """y = (x − mean)/√(variance + eps)·weight + bias, for x [N, C, H, W] and vectors [C].

    Training takes each channel's statistics over (N, H, W), and moves the running ones in place to
    (1 − momentum)·old + momentum·batch. They take the biased variance unless
    `unbiased_running_var`, and may have any float dtype. Evaluation uses them, as constants.
    Ioffe and Szegedy, arXiv:1502.03167.
    """
    op = "batch_norm2d"
    check.float_dtype(op, x=x, weight=weight, **check.given(bias=bias))
    check.shape(op, "x", x, ("N", "C", "H", "W"))
    running = {"running_mean": running_mean, "running_var": running_var}
    tracks = not training or running_mean is not None or running_var is not None
    if tracks:
        for name, statistic in running.items():
            _check_statistic(op, name, statistic, will_move=training)
    _check_channels(op, x, weight=weight, bias=bias, **running)
    check.constants(op, **running)
    momentum = check.fraction(op, "momentum", momentum)

    node = _BatchNorm(check.positive(op, "eps", eps), bool(training))
    # Detached, or the tape would note a Parameter's version and refuse backward after the update.
    statistics = (each.detach() if isinstance(each, Tensor) else each for each in running.values())
    y = node.apply(x, weight, bias, *statistics)
    count = x.size // x.shape[1]
    if training and tracks and count and not is_replaying():
        correction = count / max(count - 1, 1) if unbiased_running_var else 1.0
        _move_towards(running_mean, node.mean, momentum)
        _move_towards(running_var, node.variance * correction, momentum)
    return y
