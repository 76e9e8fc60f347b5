"""AdamW (Loshchilov and Hutter, arXiv 1711.05101).

AMSGrad is of Reddi et al. (arXiv 1904.09237), and cautious decay of Chen et al. (arXiv 2510.12402).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ruda_np.autograd import Parameter
from ruda_np.backend import Backend, DType
from ruda_np.backend.portable.updates import AdamWCall, AdamWStep, adamw_update_each
from ruda_np.common.exact_math import whole_power
from ruda_np.optim import options as check
from ruda_np.optim.agreement import Agreement
from ruda_np.optim.clipping import Clipping, checked_clipping
from ruda_np.optim.groups import Params, make_groups
from ruda_np.optim.optimizer import Optimizer
from ruda_np.optim.rule import BatchedRule, Update, nonzero_in, require_in_range


@dataclass(kw_only=True)
class AdamWRule(BatchedRule):
    name = "adamw"

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    amsgrad: bool = False
    cautious_weight_decay: bool = False

    def __post_init__(self) -> None:
        self.betas = check.numbers_in("betas", self.betas, 2, at_least=0, below=1)
        self.eps = check.number("eps", self.eps, above=0)
        self.weight_decay = check.number("weight_decay", self.weight_decay, at_least=0)
        self.amsgrad = check.flag("amsgrad", self.amsgrad)
        self.cautious_weight_decay = check.flag("cautious_weight_decay", self.cautious_weight_decay)
        self.clipping = checked_clipping(self.clipping)

    @property
    def buffers(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq") + ("max_exp_avg_sq",) * self.amsgrad

    def _check_step(self, parameter: Parameter, lr: float, dtype: DType) -> None:
        require_in_range("lr · weight_decay", lr * self.weight_decay, dtype)

    @classmethod
    def _apply(cls, backend: Backend, updates: Sequence[Update], agreement: Agreement) -> None:
        steps: dict[tuple[int, float, int, DType], AdamWStep] = {}
        calls: list[AdamWCall] = []
        for update in updates:
            key = id(update.rule), update.lr, update.state.step, update.weight.dtype
            if (step := steps.get(key)) is None:
                step = steps[key] = update.rule.step_for(*key[1:])
            call = (
                update.weight,
                update.working,
                update.grad,
                update.grad_scale,
                update.buffer("exp_avg"),
                update.buffer("exp_avg_sq"),
                update.buffer("max_exp_avg_sq"),
                step,
                update.dithered,
            )
            calls.append(call)
        adamw_update_each(backend, calls)

    def step_for(self, lr: float, count: int, dtype: DType) -> AdamWStep:
        beta1, beta2 = self.betas
        return AdamWStep(
            beta1,
            beta2,
            nonzero_in(dtype, self.eps),
            keep=1 - lr * self.weight_decay,
            rate=lr / (1 - whole_power(beta1, count)),
            root_correction=1 / math.sqrt(1 - whole_power(beta2, count)),
            cautious=self.cautious_weight_decay,
        )


class AdamW(Optimizer):
    """θ ← (1 − ηλ)·θ − η·m̂ / (√v̂ + ε), with m̂ and v̂ the bias-corrected means of g and g².

    `amsgrad` uses the largest v so far. With `cautious_weight_decay`, an element decays only where
    θ and m have the same sign. The update is element-wise, so shards need no exchange.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = AdamWRule.betas,
        eps: float = AdamWRule.eps,
        weight_decay: float = AdamWRule.weight_decay,
        amsgrad: bool = False,
        cautious_weight_decay: bool = False,
        clipping: Clipping | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        rule = AdamWRule(
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            cautious_weight_decay=cautious_weight_decay,
            clipping=clipping,
        )
        super().__init__(make_groups(params, rule, lr), {AdamWRule: 1.0}, skip_nonfinite)
