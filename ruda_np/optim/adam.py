"""Adam (Kingma and Ba, arXiv 1412.6980), and AMSGrad (Reddi et al., arXiv 1904.09237)."""

import math

from ruda_np.backend import Array
from ruda_np.common.exact_math import whole_power
from ruda_np.optim import options as check
from ruda_np.optim.clipping import Clipping
from ruda_np.optim.groups import Params
from ruda_np.optim.rule_optimizer import RuleOptimizer
from ruda_np.optim.step_context import StepContext
from ruda_np.optim.update_rule import UpdateRule


class AdamRule(UpdateRule):
    name = "adam"
    elementwise = True

    betas: tuple[float, float]
    eps: float
    weight_decay: float
    amsgrad: bool
    maximize: bool

    def __post_init__(self) -> None:
        self.betas = check.numbers_in("betas", self.betas, 2, at_least=0, below=1)
        self.eps = check.number("eps", self.eps, at_least=0)
        self.weight_decay = check.number("weight_decay", self.weight_decay, at_least=0)
        self.amsgrad = check.flag("amsgrad", self.amsgrad)
        self.maximize = check.flag("maximize", self.maximize)

    @property
    def buffers(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq") + ("max_exp_avg_sq",) * self.amsgrad

    def update(
        self, weight: Array, grad: Array, state: dict[str, Array], step: StepContext
    ) -> tuple[Array, dict[str, Array]]:
        (beta1, beta2), m, v = self.betas, state["exp_avg"], state["exp_avg_sq"]
        if self.maximize:
            grad *= -1
        if self.weight_decay:
            grad += self.weight_decay * weight
        m *= beta1
        m += (1 - beta1) * grad
        v *= beta2
        v += (1 - beta2) * grad * grad
        if self.amsgrad:
            v = state["max_exp_avg_sq"] = step.xp.maximum(v, state["max_exp_avg_sq"])
        # Both bias corrections are folded into the two numbers, which saves a pass.
        root = math.sqrt(1 - whole_power(beta2, step.count))
        rate = step.lr * root / (1 - whole_power(beta1, step.count))
        weight -= rate * m / (step.xp.sqrt(v) + self.eps * root)
        return weight, state


class Adam(RuleOptimizer):
    """θ ← θ − η·m̂ / (√v̂ + ε), with m̂ and v̂ the bias-corrected means of g and g².

    g includes λθ, an L2 penalty, where `AdamW` decays the weight itself. `amsgrad` uses the largest
    v so far. With `maximize` the gradient changes sign.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        clipping: Clipping | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        rule = AdamRule(
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            clipping=clipping,
        )
        super().__init__(params, rule, lr, skip_nonfinite=skip_nonfinite)
