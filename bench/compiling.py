"""`torch.compile`, for the peers that have a compiled form."""

from collections.abc import Callable
from typing import Any


def compiled_if(wanted: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    return torch.compile(function, dynamic=False) if wanted else function


def start_compiler() -> None:
    """Load the compiler, so that its modules are not counted as the work's memory."""
    import torch

    # Past this limit PyTorch would run eagerly, and say so only in its log.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    compiled_if(True, lambda x: x + 1)(torch.ones(2))
    torch._dynamo.utils.counters.clear()


def graph_count() -> int:
    """How many graphs have been compiled since the start. There must be one."""
    import torch

    if not (count := torch._dynamo.utils.counters["stats"]["unique_graphs"]):
        raise RuntimeError("torch.compile captured no graph")
    return count
