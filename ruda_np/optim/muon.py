"""Muon: momentum whose matrices are orthogonalised before they are applied (Jordan et al. 2024)."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, cast

from ruda_np.autograd import Parameter
from ruda_np.backend import (
    BFLOAT16,
    FLOAT32,
    Array,
    Backend,
    DType,
    DTypeLike,
    Shape,
    as_dtype,
    is_half,
    work_dtype,
)
from ruda_np.backend.portable.newton_schulz import Polynomial
from ruda_np.backend.portable.updates import DirectionCall, MomentumCall, MomentumStep
from ruda_np.optim import options as check
from ruda_np.optim.agreement import Agreement
from ruda_np.optim.clipping import Clipping, checked_clipping
from ruda_np.optim.errors import (
    EmptyMatrix,
    EmptyMuonGroup,
    ExpectedMatrix,
    FrozenParameter,
    InvalidConfig,
)
from ruda_np.optim.groups import Group, Params, make_groups
from ruda_np.optim.muon_exchange import update_matrices
from ruda_np.optim.muon_polynomials import (
    JORDAN,
    Coefficients,
    checked_coefficients,
    polynomials_of,
)
from ruda_np.optim.optimizer import Optimizer
from ruda_np.optim.rule import BatchedRule, Update, nonzero_in, require_in_range

_ITERATION_DTYPES = {"bfloat16": BFLOAT16, "float32": FLOAT32}


@dataclass(kw_only=True)
class MuonRule(BatchedRule):
    name = "muon"
    buffers = ("momentum",)

    momentum: float = 0.95
    dampening: float = 0.0
    nesterov: bool = True
    momentum_mode: str = "sgd"
    ns_coefficients: Coefficients = JORDAN
    ns_steps: int = 5
    ns_dtype: str | None = None
    epsilon: float = 1e-7
    weight_decay: float = 0.0
    adjust_lr_fn: str = "original"
    matrix_layout: str = "as_stored"
    stable_normalization: bool = False
    exchange: str = "owner"

    def __post_init__(self) -> None:
        steps = check.integer("ns_steps", self.ns_steps, 1, 99)
        self.momentum = check.number("momentum", self.momentum, at_least=0, below=1)
        self.dampening = check.number("dampening", self.dampening, at_least=0, at_most=1)
        self.nesterov = check.flag("nesterov", self.nesterov)
        self.ns_coefficients = checked_coefficients(self.ns_coefficients, steps)
        self.ns_steps = steps
        self.ns_dtype = _checked_dtype(self.ns_dtype)
        self.epsilon = check.number("epsilon", self.epsilon, above=0)
        self.weight_decay = check.number("weight_decay", self.weight_decay, at_least=0)
        self.stable_normalization = check.flag("stable_normalization", self.stable_normalization)
        self.clipping = checked_clipping(self.clipping)
        check.choice("momentum_mode", self.momentum_mode, "sgd", "ema")
        check.choice("adjust_lr_fn", self.adjust_lr_fn, "original", "match_rms_adamw")
        check.choice("matrix_layout", self.matrix_layout, "as_stored", "input_output")
        check.choice("exchange", self.exchange, "owner", "gather")
        check.nesterov(self.nesterov, self.momentum, self.dampening)
        if self.momentum_mode == "ema" and self.dampening:
            raise InvalidConfig(f'dampening is {self.dampening}, expected 0 in "ema" mode')

    def _record(self) -> dict[str, Any]:
        """The exchange changes no result, so it may differ from the saved one.

        An `ns_dtype` of None is left out, as in the records from before there was one.
        """
        left_out = ["exchange"] if self.ns_dtype else ["exchange", "ns_dtype"]
        return {name: value for name, value in super()._record().items() if name not in left_out}

    def _check_step(self, parameter: Parameter, lr: float, dtype: DType) -> None:
        require_in_range("lr · weight_decay", lr * self.weight_decay, dtype)
        require_in_range("the adjusted lr", lr * self.gain(parameter.whole_shape), dtype)
        if self.stable_normalization and is_half(dtype):
            raise InvalidConfig(
                f"{parameter._describe()} has dtype {dtype}, expected float32 or float64 with "
                "stable_normalization; wrap the optimizer in Fp32MasterOptimizer"
            )

    @classmethod
    def _apply(cls, backend: Backend, updates: Sequence[Update], agreement: Agreement) -> None:
        update_matrices(backend, updates)

    def advance(self, update: Update, direction: Array) -> MomentumCall:
        """The call that advances the momentum, and writes this rank's part of U."""
        mu = self.momentum
        if self.momentum_mode == "ema":
            inflow = 1 - mu
        else:
            inflow = 1.0 if update.state.step == 1 else 1 - self.dampening
        step = MomentumStep(mu, inflow, *((mu, inflow) if self.nesterov else (1.0, 0.0)))
        return update.buffer("momentum"), update.grad, update.grad_scale, direction, step

    def descent(self, update: Update, direction: Array) -> DirectionCall:
        """The call that moves the weight along this rank's part of O."""
        keep = 1 - update.lr * self.weight_decay
        rate = update.lr * self.gain(update.placement.shape)
        return update.weight, update.working, direction, keep, rate, update.dithered

    @cached_property
    def polynomials(self) -> tuple[Polynomial, ...]:
        return polynomials_of(self.ns_coefficients, self.ns_steps)

    def iteration_dtype(self, weight: DType) -> DType:
        return _ITERATION_DTYPES[self.ns_dtype] if self.ns_dtype else work_dtype(weight)

    def iteration(self, dtype: DType) -> tuple[tuple[Polynomial, ...], float, bool]:
        return self.polynomials, nonzero_in(dtype, self.epsilon), self.stable_normalization

    def gain(self, shape: Shape) -> float:
        """κ, which adjusts the rate to a matrix's shape."""
        outputs, inputs = shape if self.matrix_layout == "as_stored" else shape[::-1]
        if self.adjust_lr_fn == "original":
            return math.sqrt(max(1, outputs / inputs))
        return 0.2 * math.sqrt(max(outputs, inputs))


def _checked_dtype(given: Any) -> str | None:
    """Its name, which a record can hold."""
    if given is None:
        return None
    with suppress(TypeError, ValueError):
        if (name := as_dtype(given).name) in _ITERATION_DTYPES:
            return name
    raise InvalidConfig(f"ns_dtype is {given!r}, expected None, 'bfloat16' or 'float32'")


def muon_groups(params: Params, rule: MuonRule, lr: float) -> list[Group]:
    groups = make_groups(params, rule, lr)
    parameters = [parameter for group in groups for parameter in group["params"]]
    if not parameters:
        raise EmptyMuonGroup("Muon has no parameter, expected at least one matrix")
    for parameter in parameters:
        shape = list(parameter.whole_shape)
        if len(shape) != 2:
            raise ExpectedMatrix(
                f"{parameter._describe()} has {len(shape)} axes, expected 2 for Muon; leave it to "
                "AdamW, as MuonAdamW can"
            )
        if 0 in shape:
            raise EmptyMatrix(f"{parameter._describe()} has shape {shape}, expected no empty axis")
        if not parameter.requires_grad:
            raise FrozenParameter(
                f"{parameter._describe()} is frozen, expected a trainable one for Muon; leave it "
                "out"
            )
    return groups


class Muon(Optimizer):
    """θ ← (1 − ηλ)·θ − ηκ·O for matrices, with O the momentum after a Newton-Schulz iteration.

    In "sgd" mode M ← μM + (1 − dampening)·g, from M = g; in "ema" mode M ← μM + (1 − μ)·g, from 0.
    For a matrix of p outputs and q inputs, κ is √max(1, p/q) ("original") or 0.2·√max(p, q)
    ("match_rms_adamw"; Liu et al., arXiv 2502.16982). "as_stored" takes the weight as [p, q], and
    "input_output" as [q, p].

    `ns_coefficients` is the (a, b, c) of every step, one such triple for each of the `ns_steps`, or
    "polar_express" (Amsel et al., arXiv 2505.16932). The iteration runs in float32, or in float64
    for such weights. With `ns_dtype="bfloat16"` it rounds as `torch.optim.Muon` does, and the ranks
    exchange half the bytes.

    It is always the whole matrix that is orthogonalised, however it is divided. By default one
    owner rank does that for each matrix, between two all-to-alls for a batch of matrices. With
    `exchange="gather"`, every rank gathers every matrix and repeats the work.
    """

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        momentum: float = MuonRule.momentum,
        dampening: float = 0.0,
        nesterov: bool = True,
        momentum_mode: Literal["sgd", "ema"] = "sgd",
        ns_coefficients: Polynomial | Sequence[Polynomial] | Literal["polar_express"] = JORDAN,
        ns_steps: int = MuonRule.ns_steps,
        ns_dtype: DTypeLike | None = None,
        epsilon: float = MuonRule.epsilon,
        weight_decay: float = 0.0,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original",
        matrix_layout: Literal["as_stored", "input_output"] = "as_stored",
        stable_normalization: bool = False,
        exchange: Literal["owner", "gather"] = "owner",
        clipping: Clipping | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        rule = MuonRule(
            momentum=momentum,
            dampening=dampening,
            nesterov=nesterov,
            momentum_mode=momentum_mode,
            ns_coefficients=cast(Coefficients, ns_coefficients),  # the rule checks it
            ns_steps=ns_steps,
            ns_dtype=_checked_dtype(ns_dtype),
            epsilon=epsilon,
            weight_decay=weight_decay,
            adjust_lr_fn=adjust_lr_fn,
            matrix_layout=matrix_layout,
            stable_normalization=stable_normalization,
            exchange=exchange,
            clipping=clipping,
        )
        super().__init__(muon_groups(params, rule, lr), {MuonRule: 1.0}, skip_nonfinite)
