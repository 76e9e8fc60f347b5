"""Several steps of each optimizer.

An ordinary weight is about as large as one update, so the update shows in bfloat16. The form
"real_scale" has the magnitudes of a real run instead.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from ruda_np.backend import HostArray, Shape
from ruda_np.reference.sweeps import spec, values
from ruda_np.reference.sweeps.spec import Dims, Form, Hard, Option, Point, Size, Sweep, axis

_LATE = {"steps": 300, "weight_decay": 0.0, "columns": 24, "rows": 10}


def _is_muon(p: Point) -> bool:
    return bool(getattr(p, "inner", "muon" if hasattr(p, "ns_steps") else "") == "muon")


def _rate(p: Point) -> float:
    return float(p.lr if p.lr is not None else 0.003 if p.real_scale else 0.1)


def _shape(p: Point) -> Shape:
    """One row is a vector, such as a bias, for all but Muon."""
    return (p.columns,) if p.rows == 1 and not _is_muon(p) else (p.rows, p.columns)


def _weight(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """An orthogonal update's elements fall with the root of the longer side."""
    update = (_rate(p) or 1) / (math.sqrt(max([1, *shape])) if _is_muon(p) else 1)
    return rng.normal(0, 0.02 if p.real_scale else 2 * update, shape)


def _gradients(rng: Generator, shape: Shape, p: Point) -> HostArray:
    """Their size changes from step to step, so that the averages' constants show."""
    sizes = np.resize([2, 1, 0.4, 1.5, 0.7], (shape[0], *[1] * (len(shape) - 1)))
    if getattr(p, "cautious_weight_decay", False):
        # It compares signs, so in three steps the momentum stays well clear of 0.
        return np.asarray(rng.choice([-1.0, 1.0], shape) * sizes * (1e-3 if p.real_scale else 1))
    if p.real_scale:
        # Muon would only magnify the rounding of a matrix with such uneven rows.
        sizes = sizes * (1e-4 if _is_muon(p) else 10 ** rng.uniform(-6, -3, shape[1:]))
    return np.asarray(rng.normal(size=shape) * sizes * (getattr(p, "gradient_scale", 1) or 1))


def _one_large_step(_: Generator, gradients: HostArray, __: Point) -> HostArray:
    gradients[len(gradients) // 2] *= 20
    return gradients


def _after_many_steps(_: Generator, gradients: HostArray, __: Point) -> HostArray:
    """Nothing moves until the last two, so the step count grows and no rounding does."""
    gradients[:-2] = 0
    return gradients


def _sweep(
    options: Sequence[spec.Factor],
    valid: Callable[[Point], object] = lambda _: True,
    *,
    iterates: bool = False,
) -> Sweep:
    sides = (1, 64, 127, 256, 576, 2048, 4097, 8192)
    return Sweep(
        [
            replace(spec.width(axis("weight", -1), *sides, name="columns"), large=256),
            Size("rows", 10, sides, read=spec.leading("weight"), large=256, blocked=True),
            Size("steps", 3, (1, 5), read=axis("gradients", 0)),
            # As an optional form it keeps to cases of its own, since its updates may not show.
            Form("real_scale", False, optional=(True,), paired=False),
            Option("lr"),
            # It is this large so that it shows beside the update.
            Option("weight_decay", None, (2.0,)),
            *options,
        ],
        lambda p: {
            "weight": Dims(*_shape(p)),
            "gradients": Dims(p.steps, *_shape(p)),
            "lr": _rate(p),
        },
        {"weight": _weight, "gradients": _gradients},
        [
            Hard("zero_rows", {"gradients": values.in_rows(0)}),
            Hard("late_start", {"gradients": _after_many_steps}, _LATE),
            Hard("gradient_spike", {"gradients": _one_large_step}),
            # eps then decides the size of the step.
            Hard("tiny_gradients", {"gradients": values.times(1e-8)}),
        ],
        valid=valid,
        also=[
            {"rows": 256, "columns": 256},
            {"rows": 1, "columns": 576, "weight_decay": 2.0},
            {"rows": 127, "columns": 576},
            # Each step's rounding widens the budget, so many steps are taken on a small weight.
            *({"rows": 10, "columns": 24, "steps": steps} for steps in (10, 40)),
            {"rows": 576, "columns": 127},
            {"rows": 127, "columns": 576, "real_scale": True},
        ],
        work=lambda p: (
            p.steps * (5000 + iterates * p.rows * p.columns * (2 + min(p.rows, p.columns) / 100))
        ),
        cap=800_000,
    )


_ADAM = [
    Option("betas", None, ((0.8, 0.5),)),
    Option("eps", None, (0.5,)),
    Option("amsgrad", None, (True,)),
]
_MAXIMIZE = Option("maximize", None, (True,))
_DAMPENING = Option("dampening", None, (0.3,))

SWEEPS = {
    "sgd_steps": _sweep(
        [Option("momentum", 0.9, (0.0,)), Option("nesterov", None, (True,)), _DAMPENING, _MAXIMIZE],
        lambda p: not p.nesterov or (p.momentum and not p.dampening),
    ),
    "adam_steps": _sweep([*_ADAM, _MAXIMIZE]),
    "adamw_steps": _sweep(
        [*_ADAM, Option("cautious_weight_decay", None, (True,))],
        lambda p: not p.cautious_weight_decay or p.steps <= 3,
    ),
    "muon_steps": _sweep(
        [
            Option("momentum", None, (0.6,), paired=False),
            Option("nesterov", None, (False,)),
            Option("momentum_mode", None, ("ema",)),
            Option("adjust_lr_fn", None, ("match_rms_adamw",)),
            Option("matrix_layout", None, ("input_output",)),
            Option("ns_coefficients", None, ("polar_express",), paired=False),
            Option("ns_steps", None, (3,), paired=False),
            replace(_DAMPENING, paired=False),
        ],
        lambda p: not p.dampening or (p.nesterov is False and p.momentum_mode != "ema"),
        iterates=True,
    ),
    "fp32_master_steps": _sweep(
        [
            Option("inner", "adamw", ("muon",)),
            Option("gradient_scale", None, (128.0,)),
            Option("max_norm", None, (2.0,)),
        ],
        iterates=True,
    ),
}
