"""Initial weights. Each parameter gets its own seed at construction and its values at first use.

Values are drawn on the host in float64, so they depend on no dtype, device or rank count.
`role` is as for `Parameter`. The functions that end in `_` refill a tensor, as PyTorch's do.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from ruda_np.autograd import Parameter, Role, Tensor, no_grad
from ruda_np.autograd.seeds import next_parameter_seed
from ruda_np.backend import DTypeLike, HostArray, Shape
from ruda_np.common import exact_math
from ruda_np.common.checks import kind_of
from ruda_np.ops import checks as check

_Draw: TypeAlias = Callable[["np.random.Generator", Shape], HostArray]
_Filled = TypeVar("_Filled", bound=Tensor)


def drawn(
    shape: Sequence[int],
    draw: _Draw,
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    role: Role | None = None,
) -> Parameter:
    """A parameter whose values will be `draw(generator, shape)`."""
    seed, whole = next_parameter_seed(), tuple(shape)

    def source(start: int, stop: int) -> HostArray:
        return np.reshape(draw(np.random.default_rng(seed), whole), -1)[start:stop]

    return Parameter.deferred(shape, source, dtype=dtype, device=device, role=role)


def uniform(
    shape: Sequence[int],
    bound: float,
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    role: Role | None = None,
) -> Parameter:
    """Uniform between −bound and bound."""
    _check_spread("init.uniform", "bound", bound)
    return drawn(
        shape,
        lambda rng, n: exact_math.uniform(rng, -bound, bound, n),
        dtype=dtype,
        device=device,
        role=role,
    )


def normal(
    shape: Sequence[int],
    std: float = 1.0,
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    role: Role | None = None,
) -> Parameter:
    """Normal around 0."""
    _check_spread("init.normal", "std", std)
    return drawn(
        shape, lambda rng, n: rng.normal(0.0, std, n), dtype=dtype, device=device, role=role
    )


def constant(
    shape: Sequence[int],
    value: float,
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    role: Role | None = None,
) -> Parameter:
    """`value` everywhere."""
    return Parameter.deferred(
        shape,
        lambda start, stop: np.full(stop - start, float(value)),
        dtype=dtype,
        device=device,
        role=role,
    )


def _refilled(op: str, tensor: _Filled, draw: _Draw) -> _Filled:
    """A deferred parameter stays deferred."""
    if not isinstance(tensor, Tensor):
        raise ValueError(
            f"init.{op}: tensor is a {kind_of(tensor)}, expected a Parameter; pass it without .data"
        )
    if getattr(tensor, "whole_shape", tensor.shape) != tensor.shape:
        raise ValueError(
            f"init.{op}: the parameter is divided among ranks, which would all draw the same "
            "part; initialise it before sharding"
        )
    source = drawn(tensor.shape, draw, dtype="float64")._flat_source()
    if isinstance(tensor, Parameter) and tensor.is_deferred:
        tensor._defer(source)
    else:
        with no_grad():
            tensor.copy_(source(0, tensor.size).reshape(tensor.shape))
    return tensor


def uniform_(tensor: _Filled, a: float = 0.0, b: float = 1.0) -> _Filled:
    _check_spread("init.uniform_", "b − a", b - a)
    return _refilled("uniform_", tensor, lambda rng, shape: exact_math.uniform(rng, a, b, shape))


def normal_(tensor: _Filled, mean: float = 0.0, std: float = 1.0) -> _Filled:
    _check_spread("init.normal_", "std", std)
    mean = check.finite("init.normal_", "mean", mean)
    return _refilled("normal_", tensor, lambda rng, shape: mean + rng.normal(0.0, std, shape))


def constant_(tensor: _Filled, val: float) -> _Filled:
    value = float(val)
    return _refilled("constant_", tensor, lambda _, shape: np.full(shape, value))


def zeros_(tensor: _Filled) -> _Filled:
    return constant_(tensor, 0)


def ones_(tensor: _Filled) -> _Filled:
    return constant_(tensor, 1)


def _fans(op: str, tensor: Tensor) -> tuple[int, int]:
    """The inputs and the outputs that meet at one element of a weight [out, in, ...]."""
    shape = getattr(tensor, "whole_shape", tensor.shape)
    if len(shape) < 2:
        raise ValueError(f"init.{op}: tensor has shape {list(shape)}, expected [out, in, ...]")
    return math.prod(shape[1:]), shape[0] * math.prod(shape[2:])


def xavier_normal_(tensor: _Filled, gain: float = 1.0) -> _Filled:
    """Glorot and Bengio, 2010."""
    return normal_(tensor, 0, gain * math.sqrt(2 / sum(_fans("xavier_normal_", tensor))))


def xavier_uniform_(tensor: _Filled, gain: float = 1.0) -> _Filled:
    bound = gain * math.sqrt(6 / sum(_fans("xavier_uniform_", tensor)))
    return uniform_(tensor, -bound, bound)


def _kaiming_std(op: str, tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    gains = {"linear": 1, "sigmoid": 1, "tanh": 5 / 3, "relu": 2**0.5}
    gains["leaky_relu"] = math.sqrt(2 / (1 + slope**2))
    check.option(f"init.{op}", "mode", mode, ("fan_in", "fan_out"))
    check.option(f"init.{op}", "nonlinearity", nonlinearity, gains)
    return gains[nonlinearity] / math.sqrt(_fans(op, tensor)[mode == "fan_out"])


def kaiming_normal_(
    tensor: _Filled, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> _Filled:
    """He et al., arXiv:1502.01852."""
    return normal_(tensor, 0, _kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity))


def kaiming_uniform_(
    tensor: _Filled, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> _Filled:
    bound = math.sqrt(3) * _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def _check_spread(op: str, name: str, value: float) -> None:
    """Now, since the values are drawn at first use, far from the mistake."""
    if check.finite(op, name, value) < 0:
        raise ValueError(f"{op}: {name} is {value!r}, expected 0 or more")
