"""Sharded losses on `torch.distributed`, honest and faulty, and one rank's run of their checks.

python -m tests.peers.rank_kernels FOLDER RANK RANKS
"""

import functools
import json
import math
import sys
from pathlib import Path

import torch
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn import functional as F

from ruda_np import reference
from ruda_np.reference.rank_exchange import RanksOutOfStep
from ruda_np.reference.ranks import on_ranks


class Sum(torch.autograd.Function):
    """An all-reduce. Its gradient is summed too if each rank goes on to use it in its own way."""

    @staticmethod
    def forward(context, x, group, sums_gradient):
        context.group, context.sums_gradient, total = group, sums_gradient, x.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context, grad):
        return Sum.apply(grad, context.group, False) if context.sums_gradient else grad, None, None


def classes_of(logits, group):
    widths = torch.zeros(dist.get_world_size(group), dtype=torch.int64)
    widths[dist.get_rank(group)] = logits.shape[1]
    dist.all_reduce(widths, group=group)
    return torch.arange(logits.shape[1]) + widths[: dist.get_rank(group)].sum()


def normalized(logits, group, fault=None):
    peak = logits.detach().amax(1, keepdim=True)
    if fault != "local_max":
        dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    total = (logits - peak).exp().sum(1, keepdim=True)
    if fault != "softmax_per_shard":
        total = Sum.apply(total, group, fault != "no_sum_in_backward")
    return logits - peak - total.log()


def log_softmax(logits, *, vocabulary_size, group, fault=None):
    is_real = classes_of(logits, group) < vocabulary_size
    result = normalized(logits.float().where(is_real, -math.inf), group, fault)
    return result.where(is_real, 0.0 if fault == "zeros_in_padding" else -math.inf)


def cross_entropy(logits, labels, *, group, fault=None):
    """Like Megatron's, it knows nothing of padding."""
    is_last = dist.get_rank(group) == dist.get_world_size(group) - 1
    if fault == "raises_before_a_collective" and is_last:
        raise IndexError("planted")
    picked = normalized(logits.float(), group, fault).where(
        classes_of(logits, group) == labels[:, None], 0
    )
    loss = -Sum.apply(picked.sum(1), group, fault == "gradient_times_ranks")
    if is_last and fault == "raises_at_the_end":
        raise IndexError("planted")
    if is_last and fault == "changes_its_labels":
        labels += 1
    return loss * (1 + 2**-20) if is_last and fault == "one_rank_is_off" else loss


def smoothed_cross_entropy(logits, labels, *, label_smoothing, group):
    if label_smoothing:
        raise AssertionError("it has no way to leave the padding out")
    return cross_entropy(logits, labels, group=group)


def leaks_into_padding(logits, labels, *, vocabulary_size, group):
    is_real = classes_of(logits, group) < vocabulary_size
    logits.register_hook(lambda grad: grad + ~is_real)
    return cross_entropy(logits.where(is_real, -math.inf), labels, group=group)


def kl(logits, targets, *, log_target, group):
    masses, logs = (targets.exp(), targets) if log_target else (targets, targets.log())
    terms = masses * (logs - normalized(logits, group)).where(masses > 0, 0)
    return Sum.apply(terms.sum(1), group, False)


def chunks(size, ranks):
    """DTensor's cut, which has no padding."""
    return [len(part) for part in torch.arange(size).chunk(ranks)]


def pytorchs(mesh, logits, labels, *, vocabulary_size, ignore_index):
    shape, stride = (len(logits), vocabulary_size), (vocabulary_size, 1)
    whole = DTensor.from_local(logits.float(), mesh, [Shard(1)], shape=shape, stride=stride)
    return F.cross_entropy(whole, labels, reduction="none", ignore_index=ignore_index).to_local()


def reports(ranks, folder):
    def check(op, kernel, dtype="float32", cases=("plain", "large_offset"), **options):
        sharded = on_ranks(kernel, **options)
        return reference.check(
            f"sharded_{op}", sharded, framework="torch", dtype=dtype, cases=cases, save=folder
        )

    def uneven(size):
        return [1] * (ranks - 1) + [size - ranks + 1]

    loss, hard = "cross_entropy_terms", ["plain", "minus_infinity", "large_offset", "no_rows"]
    yield "even", check(loss, cross_entropy, cases=hard)
    yield "bfloat16", check(loss, cross_entropy, "bfloat16", hard)
    yield "uneven", check(loss, cross_entropy, cases=hard, widths=uneven)
    yield "ranks_of_padding", check("log_softmax", log_softmax, widths=lambda _: [8] * ranks)
    yield "log_softmax", check("log_softmax", log_softmax)
    yield "kl", check("kl_logits_terms", kl, cases=["plain", "log_target"])
    yield "smoothing", check(loss, smoothed_cross_entropy, cases=["plain", "only_smoothing"])
    with loss_parallel():
        kernel = functools.partial(pytorchs, init_device_mesh("cpu", (ranks,)))
        yield "pytorch", check(loss, kernel, widths=lambda size: chunks(size, ranks))
    alone, _ = dist.new_subgroups(1)
    yield "subgroups", check(loss, cross_entropy, group=alone)

    for fault in [*NUMERICAL_FAULTS, "one_rank_is_off", "raises_at_the_end", "changes_its_labels"]:
        yield fault, check(loss, functools.partial(cross_entropy, fault=fault), "bfloat16")
    yield "leaks_into_padding", check(loss, leaks_into_padding)
    zeros = functools.partial(log_softmax, fault="zeros_in_padding")
    yield "zeros_in_padding", check("log_softmax", zeros)
    yield "too_narrow", check(loss, cross_entropy, widths=lambda _: [1] * ranks)


NUMERICAL_FAULTS = ["softmax_per_shard", "local_max", "gradient_times_ranks", "no_sum_in_backward"]


def left_waiting():
    dist.barrier()
    kernel = functools.partial(cross_entropy, fault="raises_before_a_collective")
    sharded = on_ranks(kernel, timeout=3)
    try:
        reference.check("sharded_cross_entropy_terms", sharded, framework="torch", dtype="float32")
    except RanksOutOfStep as error:
        return str(error)


if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=ranks)
    found = {name: report.to_json() for name, report in reports(ranks, folder)}
    found["left_waiting"] = left_waiting()
    (folder / f"{rank}.json").write_text(json.dumps(found))
