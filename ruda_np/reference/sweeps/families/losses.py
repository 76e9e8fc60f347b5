"""Losses over a vocabulary: dense, fused with a head, and divided among ranks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.random import Generator

from ruda_np.backend import HostArray, Shape
from ruda_np.reference.sweeps import spec, values
from ruda_np.reference.sweeps.spec import Array, Dims, Form, Hard, Option, Point, Size, Sweep, axis

# The rounding of a logit grows with its size, and exp turns it into a share of the probability.
_LOGITS = values.varied_rows(0.5, 1.5)
_LABELS = values.indices(lambda p: p.vocabulary_size)
_SMOOTHING, _MEAN = (
    Option("label_smoothing", None, (0.2,)),
    Option("reduction", None, ("mean",)),
)
_WEIGHTS, _VISIBLE, _LOG = (
    Array("class_weights"),
    Array("visible"),
    Option("log_target", None, (True,)),
)
_IGNORED = Option("ignore_index", None, (0, 3, -1, -100))


def _vocabulary(read: spec.Reader | None, *sizes: int) -> Size:
    sizes = sizes or (2, 127, 1024, 4097, 32_000, 50_257, 151_936)
    return Size("vocabulary_size", 40, sizes, read=read, large=4097, blocked=True)


def _labels(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """With an `ignore_index`, some are ignored."""
    labels = _LABELS(rng, shape, p)
    if p.ignore_index is not None:
        labels.reshape(-1)[1:-2:4] = p.ignore_index
    return labels


def _ignore_most(rng: Generator, labels: HostArray, p: Point) -> HostArray:
    """The first half, as a prompt is, and every other one after it."""
    flat = labels.reshape(-1)
    flat[: len(flat) // 2] = flat[-2::-2] = -100 if p.ignore_index is None else p.ignore_index
    return labels


def _visible(_: Generator, shape: Shape, __: Point) -> HostArray:
    """False in the rows that `values.in_rows` changes."""
    return np.asarray(np.arange(math.prod(shape)).reshape(shape) % 3 != 1)


def _log_masses(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """Ranks draw their columns apart, so each takes its share of the mass."""
    logits = _LOGITS(rng, shape, p)
    total = np.exp(logits).sum(axis=-1, keepdims=True) * p.vocabulary_size / max(shape[-1], 1)
    return np.asarray(logits - np.log(total))


def _targets(rng: Generator, shape: Shape, p: Point) -> HostArray:
    masses = _log_masses(rng, shape, p)
    return masses if getattr(p, "log_target", False) else np.exp(masses)


def _no_mass(_: Generator, x: HostArray, p: Point) -> HostArray:
    x[..., 1 : x.shape[-1] // 2] = -np.inf if getattr(p, "log_target", False) else 0
    return x


def _more_mass(_: Generator, x: HostArray, p: Point) -> HostArray:
    return x + 1 if getattr(p, "log_target", False) else x * math.e


def _upper_half(_: Generator, labels: HostArray, p: Point) -> HostArray:
    return np.where(labels > 0, np.maximum(labels, p.vocabulary_size - 1 - labels), labels)


def _banned(_: Generator, x: HostArray, p: Point) -> HostArray:
    """−∞ in whole blocks, below `_upper_half`; among ranks, in the first one's columns."""
    if p.path.partition(".")[2] in ("", "0"):
        x[..., 1 : min(x.shape[-1], p.vocabulary_size) // 2] = -np.inf
    return x


_DRAWS: Mapping[str, spec.Draw] = {
    "logits": _LOGITS,
    "predictions": _log_masses,
    "targets": _targets,
    "labels": _labels,
    "class_weights": values.uniform(0.2, 2),
    "visible": _visible,
}
_LOGITS_HARD = [
    Hard("large_offset", {"logits": values.plus(200)}),
    Hard("negative_offset", {"logits": values.plus(-200)}),
    Hard("peaked_logits", {"logits": values.times(8)}),
    Hard("rising_logits", {"logits": values.rising(60)}),
]
_TARGETS_HARD = [
    Hard("zero_targets", {"targets": _no_mass}),
    Hard("mass_not_one", {"targets": _more_mass}),
]
_IGNORED_LABELS = Hard("ignored_labels", {"labels": _ignore_most})
_UNSMOOTHED = {"label_smoothing": None}


def _dense(first: str, second: str, options: Sequence[Option], hard: Sequence[Hard]) -> Sweep:
    def layout(p: Point) -> dict[str, Any]:
        table = Dims(p.rows, p.vocabulary_size)
        arrays = {first: table, second: Dims(p.rows) if second == "labels" else table}
        arrays |= {"class_weights": Dims(p.vocabulary_size)} if _WEIGHTS in options else {}
        return {name: dims for name, dims in arrays.items() if name} | {"visible": Dims(p.rows)}

    return Sweep(
        [
            _vocabulary(axis(first, -1)),
            spec.rows(spec.leading(first), 1, 31, 129, 2048, 4099),
            _VISIBLE,
            *options,
        ],
        layout,
        _DRAWS,
        [*hard, Hard("hidden_nan", {first: values.in_rows(np.nan)}, {"visible": True})],
        cap=700_000,
    )


def _shard_widths(p: Point) -> list[int]:
    """Even shards are padded to a multiple of 8. The last of uneven ones is mostly padding."""
    if not p.uneven:
        return [-(-p.vocabulary_size // (8 * p.ranks)) * 8] * int(p.ranks)
    shares = np.cumsum([0, *np.resize([5, 1, 3], p.ranks - 1)])
    edges = [*(shares * (p.vocabulary_size - 1) // max(shares[-1], 1)), p.vocabulary_size + 5]
    return [int(stop - start) for start, stop in pairwise(edges)]


def _padded(draw: spec.Draw) -> spec.Draw:
    def padded(rng: Generator, shape: Shape, p: Point) -> HostArray:
        start = sum(_shard_widths(p)[: int(p.path.partition(".")[2])])
        array = draw(rng, shape, p)
        array[..., max(p.vocabulary_size - start, 0) :] = np.nan
        return array

    return padded


def _sharded(dense: Sweep, first: str = "logits") -> Sweep:
    divided = ("logits", "predictions", "targets", "class_weights")

    def layout(p: Point) -> dict[str, Any]:
        return {
            name: [Dims(*dims.shape[:-1], n) for n in _shard_widths(p)] if name in divided else dims
            for name, dims in dense.layout(p).items()
        }

    vocabulary, rows, *options = dense.factors
    ranks = Size("ranks", 2, (1, 3, 4, 8), read=lambda s: sum(k.startswith(first) for k in s))
    return replace(
        dense,
        factors=[
            replace(vocabulary, read=None),
            replace(rows, read=spec.leading(f"{first}.0")),
            ranks,
            Form("uneven", False, (True,)),
            *options,
        ],
        layout=layout,
        draws={name: _padded(draw) if name in divided else draw for name, draw in _DRAWS.items()},
        valid=lambda p: min(_shard_widths(p)) > 0,
    )


def _mean(*options: spec.Factor, hard: Sequence[Hard] = ()) -> Sweep:
    """`ops.cross_entropy`, whose labels are called targets, and its masked form."""
    masked = not options
    return Sweep(
        [
            _vocabulary(axis("logits", -1)),
            spec.rows(spec.leading("logits"), 1, 31, 129, 2048, 4099, empty=False),
            *(options or [Option("valid_count", None, (3,))]),
        ],
        lambda p: {
            "logits": Dims(p.rows, p.vocabulary_size),
            **dict.fromkeys(["targets", *["mask"] * masked], Dims(p.rows)),
        },
        {"logits": _LOGITS, "targets": _LABELS if masked else _labels, "mask": _visible},
        [*_LOGITS_HARD, Hard("minus_infinity", {"logits": _banned, "targets": _upper_half}), *hard],
        valid=lambda p: not masked or (p.valid_count or 0) <= p.rows,
        cap=700_000,
    )


def _head(p: Point, layout: str | None, width: int) -> Dims:
    return Dims(width, p.vocabulary_size) if layout == "in_out" else Dims(p.vocabulary_size, width)


def _head_factors(hidden: str, weight: str, tokens: spec.Reader) -> list[spec.Factor]:
    def classes(shapes: Mapping[str, Any]) -> int:
        return int(shapes[weight][shapes.get("weight_layout") == "in_out"])

    return [
        _vocabulary(classes, 127, 1024, 4097, 32_000, 50_257, 151_936),
        Size("tokens", 7, (2, 63, 128, 193, 1025, 2048), read=tokens, large=1000, blocked=True),
        Size("width", 16, (64, 127, 576, 2048, 4096), read=axis(hidden, -1), large=576),
        _MEAN,
        Option("token_chunk_size", None, (48,), paired=False),
        Option("weight_layout", None, ("in_out",), paired=False),
    ]


def _head_weights(rng: Generator, shape: Shape, p: Point) -> HostArray:
    inputs = shape[p.weight_layout != "in_out"]
    return rng.normal(0, 1.25 / max(inputs, 1) ** 0.5, shape)


def _distillation_layout(p: Point) -> dict[str, Any]:
    return {
        "student_hidden": Dims(p.tokens, p.width),
        "student_weight": _head(p, p.weight_layout, p.width),
        "teacher_hidden": Dims(p.tokens, p.teacher_width),
        "teacher_weight": _head(p, p.teacher_weight_layout or p.weight_layout, p.teacher_width),
        **dict.fromkeys(("student_bias", "teacher_bias"), Dims(p.vocabulary_size)),
        "visible": Dims(p.tokens),
    }


_HARD_LABELS = _dense(
    "logits",
    "labels",
    [_WEIGHTS, _SMOOTHING, _MEAN, _IGNORED],
    [
        *_LOGITS_HARD,
        _IGNORED_LABELS,
        Hard("minus_infinity", {"logits": _banned, "labels": _upper_half}, _UNSMOOTHED),
    ],
)
_SOFT = _dense("logits", "targets", [_WEIGHTS, _SMOOTHING], [*_LOGITS_HARD, *_TARGETS_HARD])
_KL = _dense("predictions", "targets", [_LOG], _TARGETS_HARD)
_KL_LOGITS = _dense("logits", "targets", [_LOG], [*_LOGITS_HARD, *_TARGETS_HARD])
_SOFTMAX = _dense("logits", "", [], [*_LOGITS_HARD, Hard("minus_infinity", {"logits": _banned})])
_BIASES = ("student_bias", "teacher_bias")

SWEEPS = {
    "cross_entropy": _mean(Option("ignore_index", None, (-100, 0, 3))),
    "masked_cross_entropy": _mean(hard=[Hard("hidden_nan", {"logits": values.in_rows(np.nan)})]),
    "cross_entropy_terms": _HARD_LABELS,
    "soft_cross_entropy_terms": _SOFT,
    "kl_terms": _KL,
    "kl_logits_terms": _KL_LOGITS,
    "sharded_cross_entropy_terms": _sharded(_HARD_LABELS),
    "sharded_soft_cross_entropy_terms": _sharded(_SOFT),
    "sharded_kl_terms": _sharded(_KL, "predictions"),
    "sharded_kl_logits_terms": _sharded(_KL_LOGITS),
    "sharded_log_softmax": _sharded(_SOFTMAX),
    "linear_cross_entropy": Sweep(
        [
            *_head_factors("hidden", "weight", axis("hidden", -2)),
            spec.batch(spec.leading("hidden", 2)),
            Array("bias"),
            Array("cu_seqlens"),
            Option("shift", None, (False,)),
            _SMOOTHING,
            _IGNORED,
        ],
        lambda p: {
            "hidden": Dims(p.batch, p.tokens, p.width),
            "weight": _head(p, p.weight_layout, p.width),
            "labels": Dims(p.batch, p.tokens),
            "bias": Dims(p.vocabulary_size),
            "cu_seqlens": Dims(len(values.document_edges(p.batch * p.tokens))),
        },
        {
            "hidden": values.varied_rows(0.5, 1.5),
            "weight": _head_weights,
            "labels": _labels,
            "cu_seqlens": values.offsets(lambda p: p.batch * p.tokens),
        },
        [
            Hard("peaked_logits", {"hidden": values.times(10)}),
            Hard("outlier_channels", {"hidden": values.outlier_channels}),
            Hard("large_offset", {"bias": values.plus(200)}, {"bias": True}),
            _IGNORED_LABELS,
        ],
        also=[
            {"vocabulary_size": 4097, "tokens": 193, "batch": 2, "width": 64},
            {"vocabulary_size": 4097, "tokens": 1025, "reduction": "mean"},
        ],
        work=lambda p: p.batch * p.tokens * p.vocabulary_size * (0.7 + p.width / 200),
        cap=900_000,
    ),
    "linear_distillation": Sweep(
        [
            *_head_factors("student_hidden", "student_weight", spec.leading("student_hidden")),
            Size(
                "teacher_width",
                optional=(32,),
                follows="width",
                read=axis("teacher_hidden", -1),
                paired=False,
            ),
            Option("divergence", None, ("reverse_kl", "jsd")),
            Option("temperature", None, (2.0,)),
            Option("teacher_share", None, (0.3,), paired=False),
            Option("teacher_weight_layout"),
            *(Array(name, paired=False) for name in _BIASES),
            _VISIBLE,
        ],
        _distillation_layout,
        {**dict.fromkeys(("student_weight", "teacher_weight"), _head_weights), "visible": _visible},
        [
            Hard("peaked_teacher", {"teacher_hidden": values.times(10)}),
            Hard("peaked_student", {"student_hidden": values.times(10)}),
            Hard("minus_infinity", dict.fromkeys(_BIASES, _banned), dict.fromkeys(_BIASES, True)),
        ],
        also=[{"divergence": "jsd", "teacher_share": 0.3, "vocabulary_size": 4097}],
        work=lambda p: p.tokens * p.vocabulary_size * (2 + p.width / 150),
        cap=900_000,
    ),
}
