"""What all ranks of a run must have in common, beyond the trainer's own arguments."""

import functools
import hashlib
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ruda_np
from ruda_np import models, nn, optim
from ruda_np.comm import Communicator
from ruda_np.comm.faults import describe_error
from ruda_np.comm.sameness import require_same
from ruda_np.models.configs import fields_in_use

_logger = logging.getLogger("ruda_np")


def require_same_version(comm: Communicator, command: str = "a Trainer") -> None:
    """Also the same command. It must be the first collective, as the next ones depend on both.

    A rank that makes no such check, as in `generate`, begins with
    `shared_errors`. So this is the same collective, and holds an error for that rank to raise.
    """
    if comm.size == 1:
        return
    own = {"the version of ruda-np": _version(), "the command": command}
    way_out = "run one command on all ranks, from one version of ruda-np"
    objection = ValueError(f"some ranks run {command}, and others something else; {way_out}")
    reports = comm.all_gather_values(describe_error(objection) | {"is_check": True})
    if not all(isinstance(report, dict) and "is_check" in report for report in reports):
        raise objection
    require_same(own, comm, way_out)


def require_same_training(
    model: nn.Module,
    optimizer: optim.Optimizer,
    schedule: Callable[[int], float] | None,
    comm: Communicator,
) -> None:
    """Each rank updates its own slices, so nothing else would notice other options or rates."""
    if comm.size == 1:
        return
    with comm.shared_errors():
        values = _of_model(model) | _of_optimizer(optimizer)
    if is_pure(schedule):
        values |= {f"the schedule's {name}": str(x) for name, x in vars(schedule).items()}
    require_same(values, comm, "build it alike on every rank", "Trainer")


def is_pure(schedule: object) -> bool:
    """Any other may keep state, so it is never called ahead, and cannot be compared in time."""
    return type(schedule) is optim.WarmupDecay


class CommonRate:
    """Rank 0's learning rate, so that a script's schedule cannot move the ranks' slices apart."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._has_warned = comm, False

    def __call__(self, step: int, own: float) -> float:
        common = float(self._comm.broadcast(np.array(own, float), 0))
        # Two machines' cosines may differ in the last bit.
        if not (self._has_warned or math.isclose(own, common, rel_tol=1e-9)):
            self._has_warned = True
            _logger.warning(
                "schedule(%d) is %g on rank 0 and %g on rank %d; all ranks take rank 0's rates",
                *(step, common, own, self._comm.rank),
            )
        return common


@functools.cache
def _version() -> str:
    """With a digest of the sources, as all commits between two releases have one number."""
    digest = hashlib.sha256()
    for path in sorted(Path(ruda_np.__file__).parent.rglob("[!.]*.py")):
        digest.update(path.read_bytes())
    return f"{ruda_np.__version__}, source {digest.hexdigest()[:8]}"


def _of_model(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, models.Decoder | models.Encoder):
        return {}
    return {f"the model's {name}": repr(x) for name, x in fields_in_use(model.config).items()}


def _of_optimizer(optimizer: optim.Optimizer) -> dict[str, Any]:
    configuration = optimizer._configuration()
    groups = configuration.pop("groups")
    values = {"the number of the optimizer's groups": len(groups)}
    for number, group in enumerate(groups):
        size = {"number of parameters": len(group["parameters"])}
        own = {"rule": group["rule"], "lr_ratio": group["lr_ratio"], **size, **group["options"]}
        values |= {f"the {name} of the optimizer's group {number}": x for name, x in own.items()}
    configuration["skip_nonfinite"] = optimizer.skip_nonfinite
    configuration["gradient_scale"] = float(optimizer.gradient_scale)
    return values | {f"the optimizer's {name}": x for name, x in configuration.items()}
