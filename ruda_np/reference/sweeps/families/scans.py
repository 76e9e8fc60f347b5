"""The gated delta rules, Mamba-3 and the short convolution before them.

Ordinary values have long memory: the first tokens and the initial state still count at the end,
at any length, or a kernel that drops the state between chunks would pass.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from ruda_np import ops
from ruda_np.backend import HostArray, Shape
from ruda_np.reference.sweeps import spec, values
from ruda_np.reference.sweeps.spec import Array, Dims, Form, Hard, Option, Point, Size, Sweep, axis

_FIRST_TOKENS = 8
_OFFSETS = values.offsets(lambda p: p.tokens)


def _rates(count: int, tokens: int) -> HostArray:
    """Mean decays a token, of four time scales in turn. The first outlasts the sequence."""
    slowest = 0.5 / max(tokens, 8)
    return np.resize([slowest, 0.15, (slowest * 0.15) ** 0.5, 0.04], count)


def _decays(rng: Generator, shape: Shape, rates: HostArray) -> HostArray:
    """Uneven from token to token, so that a gate that is applied a step late shows."""
    return np.asarray(-rates * rng.exponential(size=shape))


def _log_decay(rng: Generator, shape: Shape, _: Point) -> HostArray:
    if len(shape) == 4:
        return _decays(rng, shape, _rates(shape[3], shape[2]))
    return _decays(rng, shape, _rates(shape[1], shape[2])[:, None])


def _key(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """Each write erases the state along its key, so later keys nearly spare every fourth channel.

    That keeps old content without a small beta, which would hide the terms within a chunk.
    """
    tokens, size = shape[2:]
    key, spared = rng.normal(size=shape), min(1, (size / max(tokens, 1) / 2) ** 0.5)
    key[:, :, _FIRST_TOKENS:] *= np.resize([spared, 1, spared**0.5, 1], size)
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    return key * rng.uniform(0.5, 4, (*shape[:-1], 1)) if p.l2norm else key


def _delta_layout(p: Point) -> dict[str, Any]:
    heads, states = p.heads * p.group, values.documents(p)
    gates = p.batch, heads, p.tokens
    return {
        **dict.fromkeys(("query", "key"), Dims(p.batch, p.heads, p.tokens, p.key_size)),
        "value": Dims(*gates, p.value_size),
        "beta": Dims(*gates),
        "log_decay": Dims(*gates, *[p.key_size] * p.channel_decay),
        "initial_state": Dims(states, heads, p.key_size, p.value_size),
        "cu_seqlens": Dims(states + 1),
    }


def _repeated(_: Generator, x: HostArray, __: Point) -> HostArray:
    return np.repeat(x[:, :, :1], x.shape[2], axis=2)


def _packs_one_row(p: Point) -> bool:
    return bool(p.batch == 1 or not p.cu_seqlens)


_MASKED = values.put(np.s_[:, :, 2::3], 0)
_DELTA = Sweep(
    [
        spec.length(axis("query", 2), 4096, 4097),
        spec.head_size("key_size", axis("query", 3)),
        Size("value_size", optional=(32, 128), follows="key_size", read=axis("value", 3)),
        spec.batch(axis("query", 0)),
        Size("heads", 2, (1, 3, 4, 17), read=axis("query", 1), counted=True),
        Form("group", 1, optional=(2, 3), read=lambda s: s["value"][1] // s["query"][1]),
        Form("channel_decay", False, optional=(True,), read=lambda s: len(s["log_decay"]) == 4),
        Array("initial_state"),
        Array("cu_seqlens"),
        Option("l2norm", None, (True,)),
        Option("query_scale", None, (0.7,)),
    ],
    _delta_layout,
    {
        "key": _key,
        "beta": values.uniform(0.05, 1),
        "log_decay": _log_decay,
        "initial_state": values.normal(0.5),
        "cu_seqlens": _OFFSETS,
    },
    [
        Hard("strong_decay", {"log_decay": values.put(..., -28)}),
        Hard("huge_gates", {"log_decay": values.put(np.s_[:, :, 3::101], -1e7)}),
        Hard("erased_state", {"log_decay": values.put(np.s_[:, :, 5::31], -np.inf)}),
        Hard("exact_overwrites", {"beta": values.put(..., 1), "log_decay": values.put(..., 0)}),
        Hard("repeated_key", {"key": _repeated, "beta": values.redrawn(values.uniform(0.8, 1))}),
        Hard("masked_tokens", {"beta": _MASKED, "log_decay": _MASKED}),
        Hard("beyond_float16", {"value": values.beyond_float16}),
        Hard("beta_up_to_two", {"beta": values.times(2)}),
        Hard("zero_keys", {"key": _MASKED}, {"l2norm": True}),
        Hard(
            "strong_channels",
            {"log_decay": values.put(np.s_[..., 1::3], -28)},
            {"channel_decay": True},
        ),
    ],
    valid=_packs_one_row,
    also=[
        {"tokens": 193, "batch": 2, "heads": 3},
        {"tokens": 1, "initial_state": True},
        {"tokens": 769, "channel_decay": True, "initial_state": True},
        {"tokens": 2049, "cu_seqlens": True, "heads": 1},
        {"tokens": 193, "group": 2, "heads": 2, "batch": 2},
    ],
    work=lambda p: p.tokens * (1300 + p.batch * p.heads * p.group * p.key_size * p.value_size / 2),
    cap=800_000,
)


def _mamba_layout(p: Point) -> dict[str, Any]:
    """`rank` is absent for SISO, as are `tokens` and `cu_seqlens` for a step."""
    ranks, tokens = [p.rank] if hasattr(p, "rank") else [], getattr(p, "tokens", 1)
    gates, angles = (p.batch, tokens, p.heads), p.state_size // 4
    states = values.documents(p) if hasattr(p, "tokens") else p.batch
    state: tuple[Any, ...] = (
        Dims(states, p.heads, p.head_size, p.state_size),
        Dims(states, p.heads, angles),
        Dims(states, p.heads, *ranks, p.state_size),
        Dims(states, p.heads, *ranks, p.head_size),
    )
    layout = {
        **dict.fromkeys("cb", Dims(p.batch, tokens, max([1, *ranks]) * p.groups, p.state_size)),
        **dict.fromkeys("xz", Dims(*gates, p.head_size)),
        **dict.fromkeys(("adt", "dt", "trap"), Dims(*gates)),
        "angle": Dims(p.batch, tokens, *[p.heads] * p.head_angles, angles),
        **dict.fromkeys(("c_bias", "b_bias"), Dims(p.heads, *ranks, p.state_size)),
        "d": Dims(p.heads),
        "state": ops.Mamba3State(*state),
    }
    if ranks:
        layout |= dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), Dims(p.heads, *ranks, p.head_size))
        layout["norm_weight"] = Dims(p.heads, p.head_size)
    return layout | ({"cu_seqlens": Dims(states + 1)} if hasattr(p, "tokens") else {})


def _step_sizes(rng: Generator, shape: Shape, _: Point) -> HostArray:
    """A head that remembers takes small steps, so that all heads' states are of one size."""
    return np.sqrt(_rates(shape[2], shape[1])) * rng.uniform(0.3, 2, shape)


def _angles(rng: Generator, shape: Shape, _: Point) -> HostArray:
    """Smaller in a longer sequence, over which the rounding of each adds up."""
    return rng.normal(0, min(1, 4 / max(shape[1], 1) ** 0.5), shape)


_MAMBA_DRAWS: Mapping[str, spec.Draw] = {
    **dict.fromkeys(("c", "c_bias"), values.fan_in(lambda p: p.state_size)),
    "adt": lambda rng, shape, _: _decays(rng, shape, _rates(shape[2], shape[1])),
    "dt": _step_sizes,
    "angle": _angles,
    "state.angle": values.uniform(0, 6),
    "cu_seqlens": _OFFSETS,
}


def _mamba(*, mimo: bool, step: bool) -> Sweep:
    def groups(shapes: Mapping[str, Any]) -> int:
        return int(shapes["c"][2] // (shapes["c_bias"][1] if mimo else 1))

    scan = [Array("cu_seqlens"), Option("return_state", True, (False,))]
    ranks = [Size("rank", 2, (4,), read=axis("c_bias", 1)), Array("norm_weight")]
    hard = [
        Hard("strong_decay", {"adt": values.put(..., -28)}),
        Hard("erased_state", {"adt": values.put(np.s_[:, ::31], -np.inf)}),
        Hard("saturated_gates", dict.fromkeys(("trap", "z"), values.times(60))),
    ]
    if not step:
        hard += [
            Hard("huge_gates", {"adt": values.put(np.s_[:, 3::101], -1e4)}),
            # tanh is flat here, so the phase grows by π a step however the inputs round.
            Hard(
                "many_turns",
                {"angle": values.put(..., 20), "dt": values.put(..., 1)},
                {"angle_map": None},
            ),
        ]
    return Sweep(
        [
            Size("batch", 2, (1, 33), read=axis("x", 0), large=33, empty=True)
            if step
            else spec.length(axis("x", 1), 4096, 4097),
            spec.head_size("head_size", axis("x", 3)),
            Size("state_size", 16, (32, 64, 128), optional=(96,), read=axis("c", 3), large=64),
            *[spec.batch(axis("x", 0))] * (not step),
            Size("heads", 2, (1, 4, 6, 18), read=axis("x", 2), counted=True),
            Size("groups", 1, (2,), read=groups),
            Form("head_angles", False, optional=(True,), read=lambda s: len(s["angle"]) == 4),
            # Without a state, a step's rotations cancel and its angle has no gradient.
            Array("state", True, () if step else (False,)),
            Array("z", True),
            Array("d", True),
            Option("angle_map", None, ("identity",)),
            Option("pairing", None, ("interleaved" if mimo else "half",)),
            *scan * (not step),
            *ranks * mimo,
        ],
        _mamba_layout,
        _MAMBA_DRAWS,
        hard,
        valid=lambda p: (
            not (p.heads % p.groups or p.state_size % 2) and (step or _packs_one_row(p))
        ),
        also=[
            {"batch": 2, "heads": 6, "groups": 2} | ({} if step else {"tokens": 193}),
            *[{"tokens": 2049, "cu_seqlens": True}] * (not step),
        ],
        work=lambda p: (
            getattr(p, "tokens", 1)
            * p.batch
            * p.heads
            * (200 + p.head_size * p.state_size / 20)
            * (0.7 * p.rank if mimo else 1)
        ),
        cap=100_000 if step else 1_000_000,
    )


def _gates_layout(p: Point) -> dict[str, Any]:
    gates, channels = (p.batch, p.tokens, p.heads), [p.key_size] * p.channel_decay
    return {
        "b": Dims(*gates),
        "a": Dims(*gates, *channels),
        "a_log": Dims(p.heads),
        "dt_bias": Dims(p.heads, *channels),
    }


def _convolution_layout(p: Point) -> dict[str, Any]:
    states = values.documents(p)
    return {
        "x": Dims(p.batch, p.tokens, p.channels),
        "weight": Dims(p.channels, 1, p.taps),
        "bias": Dims(p.channels),
        "initial_state": Dims(states, p.taps - 1, p.channels),
        "cu_seqlens": Dims(states + 1),
    }


SWEEPS = {
    "gated_delta_rule": _DELTA,
    "chunk_gated_delta_rule": replace(
        _DELTA,
        factors=[*_DELTA.factors, Option("chunk_size", None, (16, 64), paired=False)],
        work=lambda p: p.tokens * (300 + p.batch * p.heads * p.group * p.key_size * 6),
    ),
    "mamba3_siso": _mamba(mimo=False, step=False),
    "mamba3_mimo": _mamba(mimo=True, step=False),
    "mamba3_siso_step": _mamba(mimo=False, step=True),
    "mamba3_mimo_step": _mamba(mimo=True, step=True),
    "delta_gates": Sweep(
        [
            replace(spec.length(axis("b", 1)), values=(1, 63, 128, 385, 4097)),
            Size("heads", 3, (1, 16, 32, 65), read=axis("b", 2), large=16),
            Size("key_size", 16, (64, 128), read=axis("a", 3)),
            spec.batch(axis("b", 0)),
            Form("channel_decay", False, optional=(True,), read=lambda s: len(s["a"]) == 4),
        ],
        _gates_layout,
        {},
        [
            Hard("saturated", dict.fromkeys("ab", values.times(60))),
            Hard("far_tail", {"dt_bias": values.plus(-20)}),
        ],
        cap=50_000,
    ),
    "short_conv": Sweep(
        [
            replace(
                spec.length(axis("x", 1)), values=(1, 2, 47, 96, 193, 383, 768, 769, 4096, 4097)
            ),
            spec.width(axis("x", 2), 64, 127, 576, 1025, 4096, name="channels"),
            Size("taps", 4, (2, 3), optional=(7,), read=axis("weight", -1)),
            spec.batch(axis("x", 0)),
            Array("bias", True),
            Array("initial_state"),
            Array("cu_seqlens"),
            Option("activation", None, ("silu",)),
        ],
        _convolution_layout,
        {"weight": values.normal(0.5), "cu_seqlens": _OFFSETS},
        [
            Hard("saturated", {"x": values.times(100)}),
            Hard("outlier_channels", {"x": values.outlier_channels}),
            Hard("beyond_float16", {"x": values.beyond_float16}),
        ],
        valid=_packs_one_row,
        also=[
            {"tokens": 2049, "cu_seqlens": True},
            {"tokens": 193, "batch": 3},
            {"tokens": 1, "initial_state": True},
        ],
    ),
}
