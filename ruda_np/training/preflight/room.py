"""Refusing a run that plainly has no room, in memory or on the disk. All ranks call each check."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from ruda_np import models, nn, optim
from ruda_np.autograd import Parameter
from ruda_np.backend import backend_for, exact_mode
from ruda_np.comm import Communicator, Mesh
from ruda_np.comm.sameness import name_rank, node_names
from ruda_np.data.batches import Rows
from ruda_np.data.datasets import Dataset
from ruda_np.training import exactness, passes
from ruda_np.training.frozen import FrozenModel
from ruda_np.training.preflight import footprint
from ruda_np.training.preflight.footprint import (
    ACTIVATIONS,
    FROZEN,
    GATHERED,
    GRADIENTS,
    STATE,
    WEIGHTS,
    Moment,
)

_VARIABLE = "RUDA_NP_CHECK_ROOM"
_UNITS = ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
_logger = logging.getLogger("ruda_np")


def require_memory_to_train(
    model: nn.Module,
    frozen: FrozenModel | None,
    optimizer: optim.Optimizer,
    loss: passes.Loss,
    data: Dataset | None,
    mesh: Mesh,
    *,
    steps: int,
    batch_size: int,
    micro_batch_size: int | None,
    seed: int,
    exact: bool,
    for_state: Sequence[str] = ("freezing the weights that need no training",),
) -> None:
    """For models that are divided, and whose weights need not have been made or read."""
    limit = exactness.micro_batch_size(batch_size, micro_batch_size) if exact else micro_batch_size
    with exact_mode() if exact else nullcontext():
        parts = list(passes.micro_batches(batch_size, mesh.batch, limit, lambda _: None))
    # A second pass holds the first one's gradients, but may have fewer rows.
    accumulates = len(parts) > 1 and len(parts[1].rows) == len(parts[0].rows)
    tokens, rows = 0, parts[accumulates].rows
    # A user's loss may give the model any part of a batch.
    if isinstance(data, Rows) and getattr(loss, "__module__", "").startswith("ruda_np."):
        tokens = len(rows) * (data.row_tokens or 0)
        tokens = tokens or data.training_batch(seed, steps - 1, batch_size, rows).text.tokens.size
    moments = footprint.of_training(
        model,
        [frozen.model] if frozen else [],
        optimizer,
        mesh,
        tokens=tokens,
        accumulates=accumulates,
        has_state=steps > 1,
    )
    for_activations = [] if getattr(model, "recompute", True) else ["`recompute`"]
    for_activations += ["a smaller `micro_batch_size`"] if len(rows) > 1 else []
    for_activations += ["a shorter `seq_len`", "`context_parallel` over more nodes or GPUs"]
    remedies = {ACTIVATIONS: for_activations, FROZEN: _for_weights(optimizer.parameters[0])}
    for name in (STATE, GRADIENTS):
        remedies[name] = ["fewer `replicas`"] * (mesh.replicate.size > 1) + list(for_state)
    _require_memory(moments, optimizer.parameters[0].device, mesh.world, remedies)


def require_memory_to_evaluate(model: models.Decoder, mesh: Mesh, tokens: int = 0) -> None:
    """`tokens` are those that this rank is sure to take at once."""
    first, moments = next(model.parameters()), footprint.of_evaluation(model, mesh, tokens)
    for_activations = ["a smaller `batch_size`", "a shorter `seq_len`"]
    remedies = {ACTIVATIONS: for_activations, WEIGHTS: _for_weights(first)}
    _require_memory(moments, first.device, mesh.world, remedies)


def require_disk(
    out: Path,
    model: nn.Module,
    frozen: FrozenModel | None,
    optimizer: optim.Optimizer,
    comm: Communicator,
    steps: range,
    save_every: int,
    *,
    warn: bool = True,
) -> None:
    """For the `steps` that are left. A checkpoint is written beside the latest one.

    Earlier ones do not count, as a run gives them up when the disk is full.
    """
    if not steps:
        return
    copies = 2 if steps.start or 0 < save_every < steps.stop else 1
    state = footprint.state_bytes(optimizer)
    saved = state if frozen and frozen.model is model else model.parameters()
    size = sum(math.prod(p.whole_shape) * (p.dtype.itemsize + state.get(p, 0)) for p in saved)

    def check() -> None:
        room = _disk_room(out) if _is_wanted() else math.inf
        if copies * size > room:
            count = ", and 2 are there at once during a save" if copies > 1 else ""
            raise ValueError(
                f"a checkpoint takes at least {_amount(size)}{count}, but the disk of {out} has "
                f"room for {_amount(room)}; free some, or choose another `out`"
            )
        if warn and 2 * size > room:
            _logger.warning(
                "the disk of %s has room for one checkpoint of %s, so a second save would fail",
                *(out, _amount(size)),
            )

    comm.run_on_root(check)


def _for_weights(parameter: Parameter) -> list[str]:
    return ["`dtype` bfloat16"] if parameter.dtype.itemsize > 2 else []


def _is_wanted() -> bool:
    return os.environ.get(_VARIABLE) != "0"


def _disk_room(out: Path) -> float:
    """What is free, and what the checkpoints take that this run will keep or replace."""
    with suppress(OSError):
        disk = os.statvfs(next(path for path in (out, *out.absolute().parents) if path.exists()))
        if disk.f_blocks:  # a mount of an object store has no size
            paths = (*out.glob("checkpoint/shard-*"), *out.glob("kept/*/shard-*"))
            shards = {each.st_ino: each.st_size for each in map(Path.stat, paths)}
            free = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
            return free * disk.f_frsize + sum(shards.values())
    return math.inf


def _require_memory(
    moments: Sequence[Moment], device: str, comm: Communicator, remedies: dict[str, list[str]]
) -> None:
    """Collectives keep the ranks in step, so the needs of those that share a limit add up."""
    nodes = node_names(comm)
    with comm.shared_errors():
        limits = list(backend_for(device)._memory_limits()) if _is_wanted() else []
    sharers, everyones = defaultdict(list), comm.all_gather_values([moments, limits])
    for rank, (_, theirs) in enumerate(everyones):
        for size, words, pool in theirs:
            sharers[size, words, rank if pool is None else (nodes[rank], pool)].append(rank)
    for (size, words, _), ranks in sorted(sharers.items(), key=lambda item: item[0][0]):
        by_moment = zip(*(everyones[rank][0] for rank in ranks), strict=True)
        sums = (sum(map(Counter, each), Counter[str]()) for each in by_moment)
        if (need := max(sums, key=Counter.total)).total() <= size:
            continue
        who = name_rank(ranks[0], nodes) if comm.size > 1 else "the process"
        who += f" and {len(ranks) - 1} more beside it need" if len(ranks) > 1 else " needs"
        # Rank 0 may have more rows than the others, so all take its advice.
        advice = comm.broadcast_value(_advice(need, len(ranks), remedies))
        raise ValueError(
            f"the model does not fit in memory: {who} at least {_amount(need.total())} "
            f"({', '.join(f'{name} {_amount(n)}' for name, n in need.most_common())}), but {words} "
            f"{_amount(size)}; try {advice}"
        )


def _advice(need: Counter[str], ranks: int, remedies: dict[str, list[str]]) -> str:
    """For the parts that matter, the largest first."""
    large = [name for name, size in need.most_common() if size > need.total() / 10]
    remedies = remedies | {
        GATHERED: ["fewer ranks on a node"] * (ranks > 1) + ["`tensor_parallel`"]
    }
    ways = dict.fromkeys(way for name in large for way in remedies.get(name, ()))
    ways |= dict.fromkeys([] if large == [ACTIVATIONS] else ["ranks on more nodes or GPUs"])
    return f"{', '.join(ways)}, or more memory"


def _amount(size: float) -> str:
    unit, name = next(each for each in _UNITS if size >= each[0] or each is _UNITS[-1])
    return f"{size / unit:,.1f} {name}"
