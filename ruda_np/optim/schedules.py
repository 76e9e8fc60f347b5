"""Learning rates as functions of the step. They hold no state, so a resume needs only the step."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ruda_np.backend import is_exact
from ruda_np.common import exact_math
from ruda_np.optim import options as check


@dataclass(frozen=True)
class WarmupDecay:
    """A linear rise to `peak_lr`, and a fall that reaches `final_ratio` of it at `total_steps`.

    Steps count from 0, and the last step of the warm-up runs at the peak. The fall takes the last
    `decay_steps` steps, by default all those after the warm-up; until then the rate stays level.
    The cosine is that of Loshchilov and Hutter, arXiv 1608.03983.

        optimizer.step(schedule(step))
    """

    peak_lr: float
    total_steps: int
    _: KW_ONLY
    warmup_steps: int = 0
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    decay_steps: int | None = None
    final_ratio: float = 0.0

    def __post_init__(self) -> None:
        check.rate("peak_lr", self.peak_lr)
        check.integer("total_steps", self.total_steps, 1)
        check.integer("warmup_steps", self.warmup_steps, 0, self.total_steps)
        check.choice("decay", self.decay, "cosine", "linear", "constant")
        if self.decay_steps is not None:
            check.integer("decay_steps", self.decay_steps, 0, self.total_steps - self.warmup_steps)
        check.number("final_ratio", self.final_ratio, at_least=0, at_most=1)

    def __call__(self, step: int) -> float:
        if check.integer("step", step, 0) < self.warmup_steps:
            return self.peak_lr * (step + 1) / self.warmup_steps
        start = (
            self.warmup_steps if self.decay_steps is None else self.total_steps - self.decay_steps
        )
        if self.decay == "constant" or step < start:
            return self.peak_lr
        done = 1.0 if step >= self.total_steps else (step - start) / (self.total_steps - start)
        left = 1 - done
        if self.decay == "cosine":
            cos = exact_math.cos if is_exact() else math.cos
            left = (1 + float(cos(math.pi * done))) / 2
        return self.peak_lr * (self.final_ratio + (1 - self.final_ratio) * left)
