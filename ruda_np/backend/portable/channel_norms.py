"""Norms of x [N, C, L] with a weight and a bias for each channel."""

from ruda_np.backend.dtypes import FLOAT64, work_dtype
from ruda_np.backend.kernel import kernel
from ruda_np.backend.portable.norms import input_gradient, normalized, scaled_and_shifted
from ruda_np.backend.protocol import Array, Backend


def _per_channel_affine(backend: Backend, unit: Array, weight: Array, bias: Array | None) -> Array:
    return scaled_and_shifted(
        backend, unit, weight[:, None], None if bias is None else bias[:, None]
    )


def _channel_sums(x: Array) -> Array:
    return x.sum(axis=(0, 2), dtype=FLOAT64)


@kernel
def channel_norm_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, eps: float
) -> Array:
    """Centred over C."""
    unit, _ = normalized(backend, x, eps, centred=True, axis=1)
    return backend.cast(_per_channel_affine(backend, unit, weight, bias), x.dtype)


@kernel
def channel_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, eps: float
) -> tuple[Array, Array, Array]:
    """dx, and dweight and dbias in float64."""
    grad, (unit, r) = backend.widen(grad), normalized(backend, x, eps, centred=True, axis=1)
    dx = input_gradient(grad * backend.widen(weight)[:, None], unit, r, centred=True, axis=1)
    return dx, _channel_sums(grad * unit), _channel_sums(grad)


def _deviations(backend: Backend, x: Array, mean: Array) -> Array:
    """x − mean. The float64 mean goes in two parts, so that a large one loses nothing."""
    dtype = work_dtype(x.dtype)
    high = backend.cast(mean, dtype)
    return (backend.widen(x) - high[:, None]) - backend.cast(mean - high, dtype)[:, None]


@kernel
def channel_moments(backend: Backend, x: Array) -> tuple[Array, Array]:
    """Each channel's mean and biased variance, [C] in float64."""
    count = x.shape[0] * x.shape[2]
    mean = _channel_sums(backend.widen(x)) / count
    return mean, _channel_sums(_deviations(backend, x, mean) ** 2) / count


@kernel
def batch_norm_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, mean: Array, r: Array
) -> Array:
    """mean and r = (variance + eps)^−½ are [C] in float64."""
    unit = _deviations(backend, x, mean) * backend.cast(r, work_dtype(x.dtype))[:, None]
    return backend.cast(_per_channel_affine(backend, unit, weight, bias), x.dtype)


@kernel
def batch_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, mean: Array, r: Array, training: bool
) -> tuple[Array, Array, Array]:
    """dx, and dweight and dbias in float64. In training, mean and r are functions of x."""
    grad, dtype = backend.widen(grad), work_dtype(x.dtype)
    r = backend.cast(r, dtype)[:, None]
    unit = _deviations(backend, x, mean) * r
    dweight, dbias = _channel_sums(grad * unit), _channel_sums(grad)
    if training:
        count = x.shape[0] * x.shape[2]
        along, level = (backend.cast(total / count, dtype)[:, None] for total in (dweight, dbias))
        grad = grad - level - unit * along
    return grad * (backend.widen(weight)[:, None] * r), dweight, dbias
