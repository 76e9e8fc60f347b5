"""From a Mamba-3 block's input projection to the arguments of its scan."""

import itertools
import numbers
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array
from ruda_np.backend.portable.special import sigmoid
from ruda_np.common.checks import kind_of
from ruda_np.ops import checks as check
from ruda_np.ops.broadcasting import unbroadcast


class Mamba3Config(NamedTuple):
    """The sizes of a projection's parts, and how its step sizes and decay rates are formed."""

    inner_size: int
    state_size: int
    num_heads: int
    num_rope_angles: int
    num_groups: int = 1
    mimo_rank: int = 1
    eps: float = 1e-5
    a_floor: float = 1e-4
    dt_limit: tuple[float, float] | None = None
    a_map: Literal["heavy_tail", "softplus"] = "heavy_tail"


def column_widths(config: Mamba3Config) -> list[int]:
    """Of the projection's columns, in order: z, x, b, c, dt, a, trap, angle."""
    keys = config.mimo_rank * config.num_groups * config.state_size
    return [*[config.inner_size] * 2, keys, keys, *[config.num_heads] * 3, config.num_rope_angles]


def check_config(op: str, config: Mamba3Config) -> None:
    """Raise ValueError, in the name of `op`, unless the values fit together."""
    for name in "inner_size", "state_size", "num_heads", "num_groups", "mimo_rank":
        check.integer(op, name, getattr(config, name))
    angles = check.integer(op, "num_rope_angles", config.num_rope_angles, minimum=0)
    if 2 * angles > config.state_size:
        raise ValueError(
            f"{op}: num_rope_angles is {config.num_rope_angles}, expected at most half of "
            f"state_size {config.state_size}"
        )
    for whole, part in ("inner_size", "num_heads"), ("num_heads", "num_groups"):
        if getattr(config, whole) % getattr(config, part):
            raise ValueError(
                f"{op}: {whole} is {getattr(config, whole)}, expected a multiple of {part} "
                f"{getattr(config, part)}"
            )
    check.positive(op, "eps", config.eps)
    check.positive(op, "a_floor", config.a_floor)
    check.option(op, "a_map", config.a_map, ("heavy_tail", "softplus"))
    limit = config.dt_limit
    if limit is not None and not (
        isinstance(limit, tuple | list)
        and len(limit) == 2
        and all(isinstance(bound, numbers.Real) for bound in limit)
        and 0 < limit[0] <= limit[1]
    ):
        raise ValueError(
            f"{op}: dt_limit is {limit!r}, expected None or (low, high) with 0 < low ≤ high"
        )


class Mamba3Inputs(NamedTuple):
    x: Operand
    z: Operand
    b: Operand
    c: Operand
    dt: Operand
    adt: Operand
    trap: Operand
    angle: Operand


@dataclass
class _Mamba3Preprocess(Node):
    """Saves its inputs."""

    config: Mamba3Config

    fresh_gradients = True

    def forward(
        self, projected: Array, dt_bias: Array, b_weight: Array | None, c_weight: Array | None
    ) -> tuple[Array, ...]:
        self.save(projected, dt_bias, b_weight, c_weight)
        z, x, b, c, raw_dt, raw_a, trap, angle = self._columns(projected)
        dt, a = self._step_size(raw_dt, dt_bias)[0], self._rate(raw_a)[0]
        outputs = x, z, self._norm(b, b_weight), self._norm(c, c_weight), dt, a * dt, trap, angle
        return tuple(self.backend.copy(output, projected.dtype) for output in outputs)

    def backward(self, *grads: Array) -> tuple[Array | None, ...]:
        backend, (projected, dt_bias, b_weight, c_weight) = self.backend, self.saved
        dx, dz, db, dc, d_dt, d_adt, d_trap, d_angle = grads
        _, _, b, c, raw_dt, raw_a, _, _ = self._columns(projected)
        db, d_b_weight = self._norm_backward(b, b_weight, db)
        dc, d_c_weight = self._norm_backward(c, c_weight, dc)
        (dt, dt_slope), (a, a_slope) = self._step_size(raw_dt, dt_bias), self._rate(raw_a)
        d_adt = backend.widen(d_adt)
        d_raw_dt = (backend.widen(d_dt) + a * d_adt) * dt_slope

        d_projected = backend.empty(projected.shape, projected.dtype)
        parts = dz, dx, db, dc, d_raw_dt, d_adt * dt * a_slope, d_trap, d_angle
        for columns, part in zip(self._columns(d_projected), parts, strict=True):
            columns[...] = backend.cast(part, columns.dtype)
        d_dt_bias = unbroadcast(backend, d_raw_dt, dt_bias.shape)
        return d_projected, d_dt_bias, d_b_weight, d_c_weight

    def _columns(self, array: Array) -> list[Array]:
        edges = itertools.accumulate(column_widths(self.config), initial=0)
        return [array[..., start:stop] for start, stop in itertools.pairwise(edges)]

    def _step_size(self, raw: Array, dt_bias: Array) -> tuple[Array, Array]:
        """dt and its derivative."""
        xp, shifted = self.xp, self.backend.widen(raw) + self.backend.widen(dt_bias)
        dt, slope = xp.logaddexp(0, shifted), sigmoid(xp, shifted)
        if self.config.dt_limit is None:
            return dt, slope
        low, high = map(float, self.config.dt_limit)
        return xp.clip(dt, low, high), xp.where((dt < low) | (dt > high), 0, slope)

    def _rate(self, raw: Array) -> tuple[Array, Array]:
        """a, which is negative, and its derivative."""
        xp, raw, floor = self.xp, self.backend.widen(raw), float(self.config.a_floor)
        if self.config.a_map == "softplus":
            size, slope = xp.logaddexp(0, raw), sigmoid(xp, raw)
        else:
            tail = 1 / (1 - xp.minimum(raw, 0))
            size, slope = tail + xp.maximum(raw, 0), tail * tail
        return -xp.maximum(size, floor), xp.where(size > floor, -slope, 0)

    def _vectors(self, array: Array) -> Array:
        size = self.config.state_size
        return self.backend.widen(array).reshape(*array.shape[:-1], array.shape[-1] // size, size)

    def _inverse_rms(self, vectors: Array) -> Array:
        mean_square = (vectors * vectors).mean(axis=-1, keepdims=True)
        return 1 / self.xp.sqrt(mean_square + float(self.config.eps))

    def _norm(self, array: Array, weight: Array | None) -> Array:
        vectors = self._vectors(array)
        unit = vectors * self._inverse_rms(vectors)
        return (unit if weight is None else unit * self.backend.widen(weight)).reshape(array.shape)

    def _norm_backward(
        self, array: Array, weight: Array | None, grad: Array
    ) -> tuple[Array, Array | None]:
        vectors, grad, d_weight = self._vectors(array), self._vectors(grad), None
        factor = self._inverse_rms(vectors)
        unit = vectors * factor
        if weight is not None:
            d_weight = unbroadcast(self.backend, grad * unit, weight.shape)
            grad = grad * self.backend.widen(weight)
        across = grad - unit * (grad * unit).mean(axis=-1, keepdims=True)
        return (factor * across).reshape(array.shape), d_weight


def mamba3_preprocess(
    projected: Operand,
    dt_bias: Operand,
    config: Mamba3Config,
    b_norm_weight: Operand | None = None,
    c_norm_weight: Operand | None = None,
) -> Mamba3Inputs:
    """Split the columns z, x, b, c, raw_dt, raw_a, trap, angle into a scan's inputs, x first.

    b and c are RMS-normalised in vectors of N, and scaled by their weights [N] if given.
    dt = softplus(raw_dt + dt_bias), clipped to `dt_limit`. adt = −max(f(raw_a), a_floor)·dt, where
    f(u) is 1 + u for u ≥ 0 and 1/(1 − u) below, or softplus with `a_map="softplus"`.

    projected [..., 2I + 2RGN + 3H + A], dt_bias [H] → x, z [..., I]; b, c [..., RGN];
    dt, adt, trap [..., H]; angle [..., A].
    """
    op = "mamba3_preprocess"
    if not isinstance(config, Mamba3Config):
        raise ValueError(f"{op}: config is a {kind_of(config)}, expected a Mamba3Config")
    check_config(op, config)
    weights = {"b_norm_weight": b_norm_weight, "c_norm_weight": c_norm_weight}
    check.float_dtype(op, projected=projected, dt_bias=dt_bias, **check.given(**weights))
    check.shape(op, "projected", projected, (..., sum(column_widths(config))))
    check.shape(op, "dt_bias", dt_bias, (config.num_heads,))
    for name, weight in weights.items():
        check.shape(op, name, weight, (config.state_size,))
    return Mamba3Inputs(*_Mamba3Preprocess(config).apply(projected, dt_bias, *weights.values()))
