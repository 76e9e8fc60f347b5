"""Several optimizers as one, such as Muon for the matrices and a rule of one's own for the rest."""

from ruda_np.common.checks import kind_of
from ruda_np.optim.errors import InvalidConfig
from ruda_np.optim.optimizer import Optimizer
from ruda_np.optim.rule import BatchedRule


class Combined(Optimizer):
    """The groups of new optimizers, each with another rule, in one step and one checkpoint.

    `step(lr)` sets the rate of the first, and the others keep the ratio to it that they were built
    with. Equal `ClipByGlobalNorm`s share one norm. Use it in place of its parts.
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        ratios: dict[type[BatchedRule], float] = {}
        for part in optimizers:
            if not isinstance(part, Optimizer) or part._mastered or part.state:
                raise InvalidConfig(
                    f"Combined was given a {kind_of(part)}, expected optimizers that have "
                    "taken no step and have no masters; wrap the result in Fp32MasterOptimizer"
                )
            if not (first := _base_rate(optimizers[0])):
                raise InvalidConfig("the first optimizer's lr is 0, expected one to take ratios to")
            for kind, ratio in part._lr_ratios.items():
                if kind.name in (other.name for other in ratios):
                    raise InvalidConfig(
                        f"two of the optimizers have the rule {kind.name!r}, expected it once; "
                        "give one optimizer several parameter groups"
                    )
                # Rounded, since a checkpoint requires an equal ratio, whatever the two rates.
                ratios[kind] = float(f"{ratio * _base_rate(part) / first:.14g}")
        groups = [group for part in optimizers for group in part.param_groups]
        super().__init__(groups, ratios, any(part.skip_nonfinite for part in optimizers))


def _base_rate(optimizer: Optimizer) -> float:
    """The `lr` of a step that would give the groups their present rates."""
    ratios = {kind.name: ratio for kind, ratio in optimizer._lr_ratios.items()}
    for group in optimizer.param_groups:
        if ratio := ratios[group["rule"]] * (group["lr_ratio"] or 0):
            return float(group["lr"] / ratio)
    return 0.0
