"""Mixtures of experts, and embeddings: products and copies that indices steer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from ruda_np import ops
from ruda_np.backend import HostArray, Shape
from ruda_np.reference.sweeps import spec, values
from ruda_np.reference.sweeps.spec import Array, Dims, Hard, Option, Point, Size, Sweep, axis


def _expert_offsets(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """Loads as uneven as a router's, with a row for each expert while they last."""
    experts = shape[0] - 1
    least = np.arange(experts) < p.rows
    counts = least + rng.multinomial(p.rows - least.sum(), rng.dirichlet(np.full(experts, 0.7)))
    return np.cumsum([0, *counts])


def _idle_experts(_: Generator, offsets: HostArray, p: Point) -> HostArray:
    """The first, the last and every third have no rows."""
    offsets[1:-1:3] = offsets[0:-2:3]
    offsets[max(len(offsets) - 2, 1) :] = p.rows
    return offsets


def _one_expert(_: Generator, offsets: HostArray, p: Point) -> HostArray:
    return np.where(np.arange(len(offsets)) < len(offsets) / 2, 0, p.rows)


def _whole_tiles(_: Generator, offsets: HostArray, p: Point) -> HostArray:
    """Loads of 128, 256 and 64 in turn, while the rows last."""
    edges = np.minimum(np.cumsum([0, *np.resize([128, 256, 64], len(offsets) - 1)]), p.rows)
    return np.append(edges[:-1], p.rows)


def _grouped(*options: Array) -> Sweep:
    def layout(p: Point) -> dict[str, Any]:
        return {
            "x": Dims(p.rows, p.inputs),
            "weight": Dims(p.experts, p.outputs, p.inputs),
            "offsets": Dims(p.experts + 1),
        } | ({"bias": Dims(p.experts, p.outputs)} if options else {})

    return Sweep(
        [
            Size(
                "rows",
                33,
                (1, 127, 256, 385, 1025, 4099),
                read=axis("x", 0),
                large=385,
                blocked=True,
                empty=True,
            ),
            spec.width(axis("x", 1), 64, 127, 576, 2048, name="inputs"),
            spec.width(axis("weight", 1), 64, 129, 896, 2048, name="outputs"),
            Size("experts", 4, (1, 8, 64, 129, 257), read=axis("weight", 0), counted=True),
            *options,
        ],
        layout,
        {"weight": values.fan_in(lambda p: p.inputs), "offsets": _expert_offsets},
        [
            Hard("idle_experts", {"offsets": _idle_experts}),
            Hard("whole_tiles", {"offsets": _whole_tiles}),
            Hard("one_busy_expert", {"offsets": _one_expert}),
            Hard("outlier_channels", {"x": values.outlier_channels}),
            Hard("beyond_float16", {"x": values.beyond_float16}),
        ],
        also=[{"rows": 1025, "inputs": 127, "outputs": 129, "experts": 8}],
        work=lambda p: p.rows * p.outputs * (1 + p.inputs / 200),
        cap=800_000,
    )


def _choices(rng: Generator, tokens: int, routes: int, experts: int) -> HostArray:
    """Each token's experts, all different, of which some are far more popular than others."""
    scores = rng.gumbel(size=(tokens, experts)) + 1.5 * rng.normal(size=experts)
    return np.argsort(-scores, axis=1)[:, :routes]


def _from_plan(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """The arrays of one plan must agree, so it is drawn from its sizes alone."""
    experts = 4 * p.routes
    chosen = _choices(np.random.default_rng([p.tokens, p.routes]), p.tokens, p.routes, experts)
    return np.asarray(getattr(ops.moe_expert_plan(chosen, experts), p.path))


def _tokens(read: spec.Reader) -> Size:
    return spec.rows(read, 1, 31, 128, 257, 2049, name="tokens")


def _routed(
    tokens: spec.Reader, routes: spec.Reader, rows: str, layout: Callable[[Point], dict[str, Any]]
) -> Sweep:
    return Sweep(
        [
            spec.width(axis(rows, 1), 64, 127, 576, 1025, 4096, 7168),
            _tokens(tokens),
            Size("routes", 2, (1, 4, 6, 8), read=routes),
        ],
        layout,
        {
            **dict.fromkeys(("packed_token", "packed_slot", "inverse"), _from_plan),
            "gate": values.uniform(0.1, 1),
        },
        [Hard("outlier_channels", {rows: values.outlier_channels})],
        also=[{"tokens": 128, "width": 576}],
        work=lambda p: p.tokens * p.routes * p.width,
    )


def _distinct(rng: Generator, shape: Shape, _: Point) -> HostArray:
    """Scores that stay apart in bfloat16, as far as it has values, since kernels differ on ties."""
    steps = np.arange(shape[-1])
    ladder = (1 + steps // 2 % 128 / 128) * 2.0 ** -(steps // 256 % 12) * (-1) ** steps
    return rng.permuted(np.broadcast_to(ladder, shape), axis=-1)


def _experts(read: spec.Reader | None, name: str = "experts") -> Size:
    return Size(name, 8, (16, 60, 64, 129, 256, 384), read=read, large=64, blocked=True)


_ROUTES = Size("routes", 2, (1, 4, 8), read=axis("indices", 1))


def _chosen(rng: Generator, shape: Shape, p: Point) -> HostArray:
    return _choices(rng, shape[0], shape[1], getattr(p, "experts", None) or p.num_experts)


def _ids(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """Some repeat, as in text, and so does the padding."""
    ids = values.indices(lambda p: p.vocabulary_size)(rng, shape, p)
    flat = ids.reshape(-1)
    flat[:-2:3] = flat[:1] if p.padding_idx is None else p.padding_idx
    return ids


SWEEPS = {
    "grouped_gemm_m": _grouped(),
    "grouped_linear_m": _grouped(Array("bias", True)),
    "moe_gather": _routed(
        axis("x", 0),
        lambda s: s["inverse"][0] // s["x"][0],
        "x",
        lambda p: {
            "x": Dims(p.tokens, p.width),
            **dict.fromkeys(("packed_token", "inverse"), Dims(p.tokens * p.routes)),
        },
    ),
    "moe_combine": _routed(
        axis("gate", 0),
        axis("gate", 1),
        "packed",
        lambda p: {
            "packed": Dims(p.tokens * p.routes, p.width),
            "gate": Dims(p.tokens, p.routes),
            **dict.fromkeys(("inverse", "packed_slot"), Dims(p.tokens * p.routes)),
        },
    ),
    "top_k": Sweep(
        [_experts(axis("x", -1)), _tokens(spec.leading("x")), Size("k", 2, (1, 4, 6, 8))],
        lambda p: {"x": Dims(p.tokens, p.experts)},
        {"x": _distinct},
        [
            Hard("all_negative", {"x": lambda _, x, __: -np.abs(x) * np.where(x < 0, 2.0**-4, 1)}),
            Hard("ties", {"x": lambda _, x, __: np.round(2 * x)}),
        ],
    ),
    "moe_expert_plan": Sweep(
        [_tokens(axis("indices", 0)), _experts(None, "num_experts"), _ROUTES],
        lambda p: {"indices": Dims(p.tokens, p.routes)},
        {"indices": _chosen},
        valid=lambda p: p.routes <= p.num_experts,
        work=lambda p: p.tokens * p.num_experts,
    ),
    "moe_route_weights": Sweep(
        [_tokens(axis("indices", 0)), _experts(axis("probs", 1)), _ROUTES],
        lambda p: {"probs": Dims(p.tokens, p.experts), "indices": Dims(p.tokens, p.routes)},
        {
            "probs": lambda rng, shape, _: rng.dirichlet(np.ones(shape[1]), shape[0]),
            "indices": _chosen,
        },
        [Hard("no_mass", {"probs": values.in_rows(0)})],
        valid=lambda p: p.routes <= p.experts,
    ),
    "embedding": Sweep(
        [
            spec.rows(lambda s: int(np.prod(s["indices"])), 1, 31, 128, 257, 4099, name="tokens"),
            replace(spec.width(axis("weight", 1), 64, 127, 576, 1025, 4096), usual=8),
            Size("vocabulary_size", 40, (1000, 32_000, 151_936), read=axis("weight", 0)),
            Option("padding_idx", None, (0, 3)),
        ],
        lambda p: {"indices": Dims(p.tokens), "weight": Dims(p.vocabulary_size, p.width)},
        {"indices": _ids},
        [Hard("repeated_indices", {"indices": lambda _, ids, __: ids % 2})],
        valid=lambda p: (p.padding_idx or 0) < p.vocabulary_size,
        also=[{"vocabulary_size": 151_936, "tokens": 257}],
        work=lambda p: p.tokens * p.width,
        cap=200_000,
    ),
}
