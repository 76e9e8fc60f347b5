"""The Mamba-3 scans, in chunks on the tensor cores where that fits.

Forward rotates the queries and keys, scales the values, scans, and gates what it has read. Backward
forms the queries, keys and values again, as they are several times the size of the inputs.
mamba3.cuh says how the kernels fit the walks of chunk_scan.cu.
"""

from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from ruda_np.backend import FLOAT32, FLOAT64, Array, Backend
from ruda_np.backend.portable import mamba3 as portable
from ruda_np.backend.portable.mamba3 import Inputs, Options
from ruda_np.backend.portable.sums import column_sums
from ruda_np_cuda.kernels._scan_keys import gathered
from ruda_np_cuda.kernels._scans import (
    CHUNK,
    GATES_BYTES,
    TRIANGLE_BYTES,
    Kept,
    Prepared,
    Sizes,
    Walks,
    fits,
    stretches_of,
)
from ruda_np_cuda.kernels._tiles import PIECE, THREADS, TILE_BYTES
from ruda_np_cuda.launch import WARP_SIZE, ceil_div, launcher
from ruda_np_cuda.operands import aligned, dense, with_dense_rows
from ruda_np_cuda.self_check import Draw, Family

_RANKS = 1, 2, 4, 8  # a token's rows must not straddle a strip
_MAX_WIDTH = 256

# As in the sources.
_GRADIENTS_BYTES = 4 * TILE_BYTES + TRIANGLE_BYTES + GATES_BYTES + 12 * CHUNK * 4
_WARPS = THREADS // WARP_SIZE


@dataclass
class Saved:  # no tuple, whose float64 angles would send backward to the portable kernel
    """With P = 64 and N = 128, 4 times the size of x for each rank."""

    starts: Array
    turns: Array
    prepared: Prepared
    overlaps: Array | None
    kept: Kept
    read: Array
    final_state: Array


def _example(backend: Backend, draw: Draw) -> list[Array]:
    """Two ranks, and three stretches in the first of two sequences."""
    tokens, heads, rank, size, width, angles = 80, 2, 2, 128, 16, 32
    gates, scales = (1, tokens, heads), (heads, rank, width)

    def wide(*shape: int, low: float = -1.0, high: float = 1.0) -> Array:
        return draw(*shape, low=low, high=high, dtype=FLOAT32)

    inputs = Inputs(
        c=draw(1, tokens, rank, 1, size),
        b=draw(1, tokens, rank, 1, size),
        x=draw(*gates, width),
        z=draw(*gates, width),
        angle=draw(1, tokens, 1, angles),
        adt=wide(*gates, low=-0.04, high=0),
        dt=wide(*gates, low=0),
        gamma=wide(*gates, low=0),
        key_scale=wide(*gates, low=0),
        c_bias=wide(heads, rank, size),
        b_bias=wide(heads, rank, size),
        d=wide(heads, 1, 1),
        mimo_x=wide(*scales),
        mimo_z=wide(*scales),
        mimo_o=wide(*scales),
        norm_weight=wide(heads, 1, width),
        ssm=wide(2, heads, width, size),
        theta=wide(2, heads, angles),
    )
    options = Options(True, False, 1e-5, np.array([0, 70, tokens]))
    with stretches_of(1):
        y, ssm, theta, saved = portable.scan_forward(backend, inputs, options, True)
    grads = portable.scan_backward(
        backend, inputs, options, saved, inputs.x, inputs.ssm, inputs.theta
    )
    return [y, ssm, backend.xp.cos(theta), *grads]


def _covers(inputs: Inputs, *_: Any) -> bool:
    (rank, _groups, size), width = inputs.c.shape[2:], inputs.x.shape[3]
    return (
        inputs.x.size > 0
        and rank in _RANKS
        and width <= _MAX_WIDTH
        and fits(inputs.x.dtype, size, width)
    )


family = Family(_example, _covers)


class _Problem:
    """The inputs as the kernels take them: [B, H, L, …], or with a row for each token and rank."""

    def __init__(self, inputs: Inputs, options: Options) -> None:
        batch, tokens, self.rank, groups, size = inputs.c.shape
        _, _, heads, width = inputs.x.shape
        self.inputs, self.options, self.angles = inputs, options, inputs.angle.shape[3]
        self.rows = batch, heads, tokens * self.rank
        self.c, self.b = (
            with_dense_rows(x.reshape(batch, -1, groups, size)).swapaxes(1, 2) for x in inputs[:2]
        )
        self.x, self.z = (None if x is None else _by_head(x) for x in (inputs.x, inputs.z))
        self.angle = with_dense_rows(inputs.angle).swapaxes(1, 2)
        self.mimo_x, self.d = dense(inputs.mimo_x), dense(inputs.d)

        edges = np.array([0, tokens]) if options.boundaries is None else options.boundaries
        query, key = (self.empty_rows(size) for _ in "qk")
        sizes = Sizes(heads, 1, size, width)
        self.walks = Walks(query, key, sizes, edges * self.rank, corrects=False)
        self.pair_warps = ceil_div(size // 2, WARP_SIZE)

    def empty_rows(self, width: int, dtype: Any = None) -> Array:
        """Token-major, as the inputs are."""
        batch, heads, rows = self.rows
        return cupy.empty((batch, rows, heads, width), dtype or self.c.dtype).swapaxes(1, 2)

    def empty_terms(self, *shape: int, dtype: Any = FLOAT32) -> Array:
        """For each chunk and head."""
        return cupy.empty((len(self.walks.chunks), self.rows[1], *shape), dtype)

    def on_tiles(
        self, name: str, shared_bytes: int, constants: dict[str, int], **arguments: Any
    ) -> None:
        walks = self.walks
        launch = launcher(
            f"{name}.cu", name, shared_bytes, Half=walks.key.dtype, RANK=self.rank, **constants
        )
        arguments |= {"query": walks.query, "key": walks.key}
        launch(walks.entries, THREADS, chunks=walks.chunks, sizes=walks.sizes, **arguments)

    def on_pairs(self, name: str, **arguments: Any) -> None:
        walks, options, heads = self.walks, self.options, self.rows[1]
        launch = launcher("mamba3_rotation.cu", name, Half=walks.key.dtype, RANK=self.rank)
        launch(
            walks.entries,
            self.pair_warps * WARP_SIZE,
            angle=self.angle,
            dt=self.inputs.dt.swapaxes(1, 2),
            chunks=walks.chunks,
            sizes=walks.sizes._replace(group=heads // self.c.shape[1]),
            rotary=(
                self.angles,
                heads // self.angle.shape[1],
                options.bounded_angle,
                options.interleaved,
            ),
            **arguments,
        )

    def on_values(self, name: str, **arguments: Any) -> None:
        walks = self.walks
        items = 2 * ceil_div(walks.sizes.value_size, 2 * WARP_SIZE)
        launch = launcher(
            "mamba3_values.cu", name, Half=walks.key.dtype, RANK=self.rank, ITEMS=items, VECTOR=2
        )
        arguments |= {"x": self.x, "mimo_x": self.mimo_x}
        launch(walks.entries, WARP_SIZE, chunks=walks.chunks, sizes=walks.sizes, **arguments)

    def on_output(self, name: str, **arguments: Any) -> None:
        inputs = self.inputs
        self.on_values(
            name,
            z=self.z,
            mimo_z=dense(inputs.mimo_z),
            mimo_o=dense(inputs.mimo_o),
            d=self.d,
            norm_weight=dense(inputs.norm_weight),
            eps=self.options.norm_eps,
            **arguments,
        )

    def angles_of_chunks(self) -> tuple[Array, Array, Array]:
        """θ before each chunk, what the chunk adds to it, and θ after each sequence."""
        starts, turns = (self.empty_terms(self.angles, dtype=FLOAT64) for _ in "st")
        finals = cupy.empty(self.inputs.theta.shape, FLOAT64)
        self.on_pairs("mamba3_turns", turns=turns)
        launch = launcher("mamba3_rotation.cu", "mamba3_angles", Half=self.c.dtype, RANK=self.rank)
        launch(
            len(finals) * self.rows[1],
            self.pair_warps * WARP_SIZE,
            turns=turns,
            initial=dense(self.inputs.theta),
            sequences=self.walks.sequences,
            heads=self.rows[1],
            angles=self.angles,
            chunk_rows=CHUNK,
            starts=starts,
            finals=finals,
        )
        return starts, turns, finals

    def form_operands(self, starts: Array) -> Array:
        """Fill the walks' queries and keys, and give the values."""
        self.on_pairs(
            "mamba3_rotate",
            c=self.c,
            b=self.b,
            c_bias=dense(self.inputs.c_bias),
            b_bias=dense(self.inputs.b_bias),
            starts=starts,
            query=self.walks.query,
            key=self.walks.key,
        )
        value = self.empty_rows(self.walks.sizes.value_size)
        self.on_values("mamba3_values", value=value)
        return value

    def walked(self, ssm: Array) -> Array:
        """[S, H, P, N] → [S, H, N/2, 2, P], with the pairs together."""
        if self.options.interleaved:
            return ssm.reshape(*ssm.shape[:3], -1, 2).transpose(0, 1, 3, 4, 2).copy()
        return ssm.reshape(*ssm.shape[:3], 2, -1).transpose(0, 1, 4, 3, 2).copy()

    def unwalked(self, state: Array) -> Array:
        axes = (0, 1, 4, 2, 3) if self.options.interleaved else (0, 1, 4, 3, 2)
        return self._paired(state).transpose(axes).copy().reshape(self.inputs.ssm.shape)

    def twist(self, state: Array, grad: Array) -> Array:
        """The gradient of the angles by which a whole state could be rotated: [S, H, A]."""
        state, grad = (self._paired(x)[:, :, : self.angles] for x in (state, grad))
        return (state[:, :, :, 0] * grad[:, :, :, 1] - state[:, :, :, 1] * grad[:, :, :, 0]).sum(3)

    def _paired(self, state: Array) -> Array:
        return state.reshape(*state.shape[:2], -1, 2, state.shape[-1])


def _by_head(array: Array) -> Array:
    return aligned(array, PIECE).swapaxes(1, 2)


@family.replaces(portable.scan_forward)
def scan_forward(
    backend: Backend, inputs: Inputs, options: Options, keep: bool
) -> tuple[Array, Array, Array, Any]:
    problem = _Problem(inputs, options)
    walks = problem.walks
    starts, turns, theta = problem.angles_of_chunks()
    value = problem.form_operands(starts)

    prepared = Prepared(walks.empty_gates(), walks.empty_triangles(), None)
    overlaps = walks.empty_triangles() if keep else None
    problem.on_tiles(
        "mamba3_prepare",
        2 * walks.key_slices * TILE_BYTES + GATES_BYTES,
        {"KEY_SLICES": walks.key_slices},
        adt=inputs.adt.swapaxes(1, 2),
        gamma=inputs.gamma.swapaxes(1, 2),
        key_scale=inputs.key_scale.swapaxes(1, 2),
        gates=prepared.gates,
        attentions=prepared.attentions,
        overlaps=overlaps,
    )
    read, state, kept = walks.forward(prepared, value, problem.walked(inputs.ssm), keep)

    y = backend.empty(inputs.x.shape, inputs.x.dtype)
    problem.on_output("mamba3_output", read=read, y=y.swapaxes(1, 2))
    saved = Saved(starts, turns, prepared, overlaps, kept, read, state) if keep else None
    return y, problem.unwalked(state), theta, saved


@family.replaces(portable.scan_backward)
def scan_backward(
    backend: Backend,
    inputs: Inputs,
    options: Options,
    saved: Any,
    dy: Array,
    d_ssm: Array,
    d_theta: Array,
) -> Inputs:
    problem = _Problem(inputs, options)
    walks, rank, angles = problem.walks, problem.rank, problem.angles
    _, _, size, width = walks.sizes
    value = problem.form_operands(saved.starts)

    def total(terms: Array) -> Array:
        return column_sums(backend, terms.reshape(len(terms), -1)).reshape(terms.shape[1:])

    d_read, output_terms = problem.empty_rows(width), problem.empty_terms(2 * rank + 2, width)
    dz = None if inputs.z is None else cupy.empty(inputs.x.shape, inputs.x.dtype)
    problem.on_output(
        "mamba3_output_backward",
        read=saved.read,
        y_grad=_by_head(dy),
        read_grad=d_read,
        z_grad=None if dz is None else dz.swapaxes(1, 2),
        sums=output_terms,
    )

    d_final = problem.walked(d_ssm)
    d_value, d_initial, state_grads, _ = walks.backward(
        saved.prepared, saved.kept, d_read, d_final, start=True
    )
    dx, scale_terms = cupy.empty(inputs.x.shape, inputs.x.dtype), problem.empty_terms(rank, width)
    problem.on_values(
        "mamba3_values_backward",
        value_grad=d_value,
        read_grad=d_read,
        d=problem.d,
        x_grad=dx.swapaxes(1, 2),
        sums=scale_terms,
    )

    d_adt, d_gamma, d_key_scale = (cupy.empty(inputs.adt.shape, FLOAT32) for _ in range(3))
    rotated = {
        "query_grad": problem.empty_rows(size),
        "key_grad": problem.empty_rows(size),
        "theta_grad": problem.empty_rows(angles, FLOAT32),
        "twist_parts": problem.empty_terms(angles, _WARPS),
    }
    problem.on_tiles(
        "mamba3_gradients",
        _GRADIENTS_BYTES,
        {},
        value=value,
        read_grad=d_read,
        gates=saved.prepared.gates,
        overlaps=saved.overlaps,
        states=saved.kept.states,
        state_grads=state_grads,
        angles=angles,
        adt_grad=d_adt.swapaxes(1, 2),
        gamma_grad=d_gamma.swapaxes(1, 2),
        key_scale_grad=d_key_scale.swapaxes(1, 2),
        **rotated,
    )

    dc, db = walks.query, walks.key  # which are no longer needed
    d_angle = cupy.empty((*inputs.dt.shape, angles), FLOAT32).swapaxes(1, 2)
    d_dt = cupy.empty((*inputs.dt.shape, problem.pair_warps), FLOAT32)
    bias_terms = problem.empty_terms(2, rank, size)
    twists = d_theta + problem.twist(saved.final_state, d_final)
    problem.on_pairs(
        "mamba3_rotate_backward",
        twists=dense(twists),
        starts=saved.starts,
        turns=saved.turns,
        c_grad=dc,
        b_grad=db,
        angle_grad=d_angle,
        dt_grad=d_dt.swapaxes(1, 2),
        bias_grads=bias_terms,
        **rotated,
    )

    def of_groups(x: Array, terms: Array, like: Array) -> Array:
        return gathered(x, terms, l2norm=False).swapaxes(1, 2).reshape(like.shape)

    of_output, of_biases = total(output_terms), total(bias_terms)
    return Inputs(
        c=of_groups(problem.c, dc, inputs.c),
        b=of_groups(problem.b, db, inputs.b),
        x=dx,
        z=dz,
        angle=of_groups(problem.angle, d_angle, inputs.angle),
        adt=d_adt,
        dt=d_dt.sum(axis=3),
        gamma=d_gamma,
        key_scale=d_key_scale,
        c_bias=of_biases[:, 0],
        b_bias=of_biases[:, 1],
        d=of_output[:, -1:].sum(axis=2, keepdims=True),
        mimo_x=total(scale_terms),
        mimo_z=of_output[:, :rank],
        mimo_o=of_output[:, rank:-2],
        norm_weight=None if inputs.norm_weight is None else of_output[:, -2:-1],
        ssm=problem.unwalked(d_initial),
        theta=twists - problem.twist(problem.walked(inputs.ssm), d_initial),
    )
