"""Softmax attention, and rotary position embeddings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from ruda_np.backend import HostArray, Shape
from ruda_np.reference.sweeps import spec, values
from ruda_np.reference.sweeps.spec import Array, Dims, Form, Hard, Option, Point, Size, Sweep, axis


def _keys(p: Point) -> int:
    return int(p.keys if p.own_keys else p.tokens + (getattr(p, "query_offset", 0) or 0))


def _operands(p: Point) -> dict[str, Any]:
    shared = p.batch, p.heads // getattr(p, "group", 1), _keys(p)
    return {
        "q": Dims(p.batch, p.heads, p.tokens, p.head_size),
        "k": Dims(*shared, p.head_size),
        "v": Dims(*shared, p.value_size),
    }


def _flash_layout(p: Point) -> dict[str, Any]:
    masks = {"cu_seqlens": Dims(values.documents(p) + 1), "key_mask": Dims(p.batch, _keys(p))}
    return _operands(p) | masks


def _is_valid(p: Point) -> bool:
    """Each query sees a key, as it need not in the hard cases."""
    offset = p.query_offset or 0
    if p.cu_seqlens and (p.batch != 1 or p.own_keys or offset):
        return False
    return not (p.heads % p.group or (p.window and _keys(p) < p.tokens + offset))


def _scores(p: Point) -> float:
    share = 0.45 if p.causal and p.tokens == _keys(p) else 0.9
    return float(share * p.batch * p.heads * p.tokens * _keys(p) * (1 + p.head_size / 150))


def _queries(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """Scores spread by 1 at any scale: single keys count, and rounding is not magnified."""
    return rng.normal(0, 1 / (abs(p.scale) * shape[-1] ** 0.5) if p.scale else 1, shape)


def _key_mask(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """Padding on the right, or single holes where that would leave a query no key."""
    keys = np.arange(shape[-1])
    if p.window or p.cu_seqlens:
        starts = np.isin(keys, values.document_edges(shape[-1]))
        return (rng.random(shape) < 0.5) | (keys % 2 == 0) | starts
    return keys <= rng.uniform(0.4, 0.9, (*shape[:-1], 1)) * shape[-1]


def _added_scores(first: float, last: float) -> dict[str, spec.Change]:
    """From `first` at the first key to `last` at the last, and for odd queries the negatives.

    The size is in q. In k, it would multiply a sum that cancels in q's gradient.
    """

    def query(_: Generator, q: HostArray, p: Point) -> HostArray:
        q[..., 0] = np.resize([64, -64], q.shape[-2]) / (p.scale or q.shape[-1] ** -0.5)
        return q

    def key(_: Generator, k: HostArray, __: Point) -> HostArray:
        k[..., 0] = np.linspace(first, last, k.shape[-2]) / 64
        return k

    return {"q": query, "k": key}


def _like_the_first(_: Generator, x: HostArray, __: Point) -> HostArray:
    x[..., ::2, :] = x[..., :1, :]
    return x


_ATTENTION_HARD = [
    Hard("peaked_scores", {"q": values.times(8)}),
    # exp overflows, or underflows to a sum of 0, unless the true maximum is taken off.
    Hard("large_scores", _added_scores(110, 110)),
    # The running maximum is renewed in every block, or in none.
    Hard("rising_scores", _added_scores(-50, 50)),
    Hard("beyond_float16", {"v": values.beyond_float16}),
    Hard("repeated_keys", {"k": _like_the_first, "v": values.plus(4)}),
]


def _attention_factors(*longest: int) -> list[spec.Factor]:
    return [
        spec.length(axis("q", -2), *longest),
        Size("keys", optional=(64, 515), follows="tokens", paired=False, read=axis("k", -2)),
        spec.head_size("head_size", axis("q", -1)),
        Size("value_size", optional=(32,), follows="head_size", read=axis("v", -1), paired=False),
        spec.batch(spec.leading("q", 3)),
        Size("heads", 1, (2, 3, 8, 14, 32), read=axis("q", -3), counted=True),
        Option("causal", True, (False,)),
        Option("scale", None, (0.4,)),
    ]


_WHOLE = {"window": None, "cu_seqlens": False, "key_mask": False}


def _flash(options: Sequence[Option], hard: Sequence[Hard] = ()) -> Sweep:
    left_padding = values.redrawn(lambda *a: _key_mask(*a)[..., ::-1].copy())
    return Sweep(
        [
            *_attention_factors(4096, 4097),
            Form("group", 1, optional=(2, 4, 7, 8, 16), read=lambda s: s["q"][-3] // s["k"][-3]),
            Option("query_offset", None, (1, 37, 256)),
            Option("window", None, (40, 128, 150)),
            Array("cu_seqlens"),
            Array("key_mask"),
            *options,
        ],
        _flash_layout,
        {"q": _queries, "key_mask": _key_mask, "cu_seqlens": values.offsets(lambda p: p.tokens)},
        [
            *_ATTENTION_HARD,
            Hard("left_padding", {"key_mask": left_padding}, {"key_mask": True}),
            *hard,
        ],
        valid=_is_valid,
        also=[
            {"tokens": 4096, "head_size": 64, **_WHOLE},
            *({"tokens": tokens, **_WHOLE} for tokens in (767, 768, 769)),
            {"tokens": 1025, "head_size": 128, "causal": False, **_WHOLE},
            {"tokens": 2049, "window": 300, "cu_seqlens": False},
            {"tokens": 2049, "window": None, "cu_seqlens": True},
            {"tokens": 193, "batch": 2, "heads": 3},
            {"tokens": 1, "query_offset": 4096, "heads": 2, **_WHOLE},
            {"tokens": 1, "query_offset": 256, "heads": 8, "group": 4, "batch": 2},
            {"tokens": 193, "heads": 8, "group": 2, "batch": 2},
            {"tokens": 96, "heads": 14, "group": 7},
            {"tokens": 49, "heads": 32, "group": 16},
            {"tokens": 193, "keys": 64, "causal": True},
            {"tokens": 193, "keys": 515, "causal": True, "query_offset": None},
            {"tokens": 384, "keys": 515, "causal": False, "key_mask": True},
        ],
        work=_scores,
        cap=600_000,
    )


def _sinks(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """Near the log of a row's sum, so that they take a share of the weight that shows."""
    return rng.normal(math.log(max(min(p.keys, p.window or p.keys), 1)), 0.5, shape)


_FLASH = _flash([Option("dropout", None, optional=(0.3,), paired=False)])
_WITH_SINKS = _flash(
    [Array("sinks"), Option("soft_cap", None, (2.0,))],
    [Hard("huge_sinks", {"sinks": values.put(np.s_[::2], 100)}, {"sinks": True})],
)


def _mask(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """It hides about a third of the keys, but never the first."""
    kept = (rng.random(shape) < 0.67) | (np.arange(shape[-1]) == 0)
    return kept if p.boolean_mask else np.where(kept, rng.normal(size=shape), -np.inf)


def _hidden_rows(rng: Generator, x: HostArray, p: Point) -> HostArray:
    return values.in_rows(False if p.boolean_mask else -np.inf)(rng, x, p)


_MASKS = [Array("mask"), Form("boolean_mask", False, (True,))]
_HIDDEN_ROWS = Hard("hidden_rows", {"mask": _hidden_rows}, {"mask": True})


def _rope_layout(p: Point) -> dict[str, Any]:
    heads = (p.num_heads, p.head_dim) if p.head_axis else (p.num_heads * p.head_dim,)
    return {
        "x": Dims(p.batch, p.tokens, *heads),
        "positions": Dims(p.batch, p.tokens),
        "inverse_frequencies": Dims((p.rotary_dim or p.head_dim) // 2),
    }


def _frequencies(rng: Generator, shape: Shape, _: Point) -> HostArray:
    return np.geomspace(1, 1e-5, shape[-1]) * rng.uniform(0.5, 1, shape)


SWEEPS = {
    "flash_attention": replace(
        _FLASH, layout=lambda p: _flash_layout(p) | ({"seed": 5} if p.dropout else {})
    ),
    "attention": replace(
        _WITH_SINKS,
        layout=lambda p: _flash_layout(p) | {"sinks": Dims(p.heads)},
        draws={**_WITH_SINKS.draws, "sinks": _sinks},
    ),
    "scaled_dot_product_attention": Sweep(
        [
            *(f for f in _attention_factors(4097) if f.name != "causal"),
            Option("causal", None, (True,)),
            *_MASKS,
        ],
        lambda p: _operands(p) | {"mask": Dims(p.batch, 1, p.tokens, _keys(p))},
        {"q": _queries, "mask": _mask},
        [*_ATTENTION_HARD, _HIDDEN_ROWS],
        valid=lambda p: p.mask or not p.boolean_mask,
        also=[{"tokens": 193, "batch": 2, "heads": 3}, {"tokens": 1, "keys": 515}],
        work=lambda p: p.batch * p.heads * p.tokens * _keys(p) * (1.1 + p.head_size / 150),
        cap=600_000,
    ),
    "softmax_scaled_masked": Sweep(
        [
            spec.width(axis("scores", -1), 1, 64, 127, 1025, 4096, 4097, name="keys"),
            spec.rows(spec.leading("scores"), 1, 129, 1025),
            Option("scale", 0.5, (-2.0,)),
            replace(_MASKS[0], usual=True),
            _MASKS[1],
        ],
        lambda p: dict.fromkeys(("scores", "mask"), Dims(p.rows, p.keys)),
        {"mask": _mask},
        [
            Hard("large_offset", {"scores": values.plus(200)}),
            Hard("peaked_scores", {"scores": values.times(20)}),
            _HIDDEN_ROWS,
        ],
        valid=lambda p: p.mask or not p.boolean_mask,
    ),
    "rope": Sweep(
        [
            replace(
                spec.length(lambda s: s["x"][len(s["x"]) > 2]), values=(1, 63, 128, 193, 385, 4097)
            ),
            spec.head_size("head_dim", None),
            Size("num_heads", 1, (3, 8, 14, 32), counted=True),
            spec.batch(lambda s: s["x"][0] if len(s["x"]) > 2 else 1),
            Form("head_axis", False, optional=(True,), read=lambda s: len(s["x"]) == 4),
            Option("theta_base", None, (500_000.0,)),
            Option("position_offset", None, (1000,)),
            Option("rotary_dim", None, (8,)),
            Option("interleaved", None, (True,)),
            Option("scale", None, (1.25,)),
            Array("positions"),
            Array("inverse_frequencies"),
        ],
        _rope_layout,
        {"positions": values.indices(lambda p: p.tokens), "inverse_frequencies": _frequencies},
        [
            Hard("outlier_channels", {"x": values.outlier_channels}),
            Hard("far_positions", {"positions": values.plus(130_000)}, {"positions": True}),
            Hard("far_offset", {}, {"position_offset": 131_000}),
        ],
        valid=lambda p: p.head_dim % 2 == 0 and (p.rotary_dim or 0) <= p.head_dim,
        also=[{"tokens": 193, "batch": 2, "num_heads": 3}],
    ),
}
