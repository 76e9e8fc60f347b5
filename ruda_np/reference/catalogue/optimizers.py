"""Records for several steps of each optimizer. Rates are large, so that the updates show."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ruda_np.backend import DType, is_half
from ruda_np.reference.functional import optimizers as functions
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import normal

_ARRAYS = ("weight", "gradients")
_STARTS = {"weight": "weight", "master": "weight"}


def _iterating_in_bfloat16(arguments: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """Nearly every Muon does, and beside half-precision weights that is no fault."""
    is_muon = arguments.get("inner", "muon") == "muon"
    return {"ns_dtype": "bfloat16"} if is_muon and is_half(dtype) else {}


def _case(name: str, *shape: int, lr: float = 0.1) -> Case:
    arrays = {"weight": normal(*shape, scale=0.3), "gradients": normal(3, *shape)}
    return Case(name, {**arrays, "lr": lr})


_ADAMW, _MUON = _case("plain", 5, 7), _case("wide", 5, 7)
_SGD, _ADAM = _case("plain", 5, 7), _case("plain", 5, 7)
_FADING = normal(3, 5, 7).then(lambda g: g * np.array([2, 1, 0.25])[:, None, None])
_MASTER = _case("adamw", 5, 7).but("adamw", {"inner": "adamw"})
_SCALED = {"gradients": normal(3, 5, 7, scale=1024), "gradient_scale": 1024.0, "max_norm": 2.0}
_WRONG_SHAPE = BadInput({"gradients": normal(3, 7, 5)}, r"expected \[steps, 5, 7\]")
_WRONG_RATE = BadInput({"lr": -1.0}, "lr is -1.0, expected a number from 0")

RECORDS = [
    OpRecord(
        functions.sgd_steps,
        [
            _SGD,
            _SGD.but("dampened", {"momentum": 0.8, "dampening": 0.3}),
            _SGD.but("nesterov", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.5}),
            _SGD.but("maximize", {"momentum": 0.9, "maximize": True, "weight_decay": 0.5}),
            _case("scalar").but("scalar", {"momentum": 0.9}),
        ],
        [_WRONG_SHAPE, _WRONG_RATE, BadInput({"nesterov": True}, "expected a momentum above 0")],
        torch="torch.optim.SGD",
        constants=_ARRAYS,
        starts=_STARTS,
    ),
    OpRecord(
        functions.adam_steps,
        [
            _ADAM,
            _ADAM.but("options", {"betas": (0.8, 0.95), "eps": 0.1, "weight_decay": 0.5}),
            _ADAM.but("amsgrad", {"gradients": _FADING, "betas": (0.9, 0.5), "amsgrad": True}),
            _ADAM.but("maximize", {"maximize": True, "eps": 0.1, "weight_decay": 0.5}),
            _case("scalar"),
            _ADAM.but("zero_gradients", {"gradients": np.zeros((3, 5, 7))}, hard=True),
        ],
        [_WRONG_SHAPE, _WRONG_RATE, BadInput({"betas": (0.9, 1.0)}, r"betas\[1\] is 1.0")],
        torch="torch.optim.Adam",
        constants=_ARRAYS,
        starts=_STARTS,
    ),
    OpRecord(
        functions.adamw_steps,
        [
            _ADAMW,
            _ADAMW.but("options", {"betas": (0.8, 0.95), "eps": 0.1, "weight_decay": 0.5}),
            _ADAMW.but("amsgrad", {"gradients": _FADING, "betas": (0.9, 0.5), "amsgrad": True}),
            _ADAMW.but(
                "cautious",
                {"gradients": normal(1, 5, 7), "weight_decay": 1.0, "cautious_weight_decay": True},
            ),
            _case("scalar"),
            _case("long", 4500).but("long", {"betas": (0.9, 0.5)}),
            _ADAMW.but("zero_gradients", {"gradients": np.zeros((3, 5, 7))}, hard=True),
        ],
        [_WRONG_SHAPE, _WRONG_RATE, BadInput({"betas": (0.9, 1.0)}, r"betas\[1\] is 1.0")],
        torch="torch.optim.AdamW",
        differences="Has cautious weight decay, and no `maximize`.",
        constants=_ARRAYS,
        starts=_STARTS,
    ),
    OpRecord(
        functions.muon_steps,
        [
            _MUON,
            _case("tall", 7, 3),
            _case("square", 6, 6),
            _case("several_tiles", 150, 70, lr=1.0),
            _MUON.but("ema", {"momentum_mode": "ema", "weight_decay": 0.5}),
            _MUON.but("dampened", {"nesterov": False, "momentum": 0.8, "dampening": 0.3}),
            _MUON.but("match_rms_adamw", {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.5}),
            _MUON.but("input_output", {"matrix_layout": "input_output"}),
            _MUON.but("cubic", {"ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 8}),
            _MUON.but("polar_express", {"ns_coefficients": "polar_express"}),
            _MUON.but("below_the_floor", {"epsilon": 100.0}, hard=True),
            _case("one_column", 2, 1),
            _MUON.but("zero_gradients", {"gradients": np.zeros((3, 5, 7))}, hard=True),
        ],
        [
            _WRONG_SHAPE,
            _WRONG_RATE,
            BadInput({"weight": normal(5), "gradients": normal(3, 5)}, "1 axes, expected 2"),
            BadInput({"momentum": 0.0}, "expected a momentum above 0"),
        ],
        torch="torch.optim.Muon",
        differences='Iterates in bfloat16 only with `ns_dtype`. Defaults to "sgd" momentum, '
        'where PyTorch has "ema", and to no weight decay.',
        constants=_ARRAYS,
        leeway=1.3,
        kernel_options=_iterating_in_bfloat16,
        starts=_STARTS,
    ),
    OpRecord(
        functions.fp32_master_steps,
        [
            _MASTER,
            _MASTER.but("muon", {"inner": "muon", "stable_normalization": True}),
            _MASTER.but("adamw_scaled_and_clipped", _SCALED),
            _MASTER.but("muon_scaled_and_clipped", {**_SCALED, "inner": "muon"}),
            _MASTER.but("updates_below_rounding", {"lr": 1e-4}, hard=True),
        ],
        [_WRONG_SHAPE, _WRONG_RATE, BadInput({"gradient_scale": 0.0}, "gradient_scale is 0.0")],
        constants=_ARRAYS,
        starts=_STARTS,
        leeway=1.3,
        kernel_options=_iterating_in_bfloat16,
        wide=["master", "momentum", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"],
    ),
]
