"""Check a vocabulary-parallel cross entropy, in Megatron's manner, from real processes.

torchrun --nproc-per-node 2 examples/check_sharded_loss.py
"""

import torch
from torch import distributed as dist

from ruda_np import reference


class ShardedCrossEntropy(torch.autograd.Function):
    """Each rank has an equal run of the columns, of which the last may be padding."""

    @staticmethod
    def forward(context, logits, labels, vocabulary_size, smoothing, ignore_index, group):
        width = logits.shape[1]
        classes = torch.arange(width, device=logits.device) + dist.get_rank(group) * width
        is_real = classes < vocabulary_size
        logits = logits.float().where(is_real, -torch.inf)
        peak = logits.amax(1, keepdim=True)
        dist.all_reduce(peak, dist.ReduceOp.MAX, group)

        shifted, is_label = logits - peak, classes == labels[:, None]
        targets = (1 - smoothing) * is_label + smoothing / vocabulary_size * is_real
        sums = torch.stack([shifted.exp(), (shifted * targets).where(targets > 0, 0)]).sum(2)
        dist.all_reduce(sums, group=group)
        total, at_targets = sums

        counted = labels != ignore_index
        slopes = shifted.exp() / total[:, None] - targets
        context.save_for_backward(slopes * counted[:, None])
        return (total.log() - at_targets).where(counted, 0)

    @staticmethod
    def backward(context, grad):
        (slopes,) = context.saved_tensors
        return slopes * grad[:, None], None, None, None, None, None


def my_loss(logits, labels, *, vocabulary_size, label_smoothing, ignore_index, group):
    """`logits` holds this rank's columns. Put your own loss here."""
    return ShardedCrossEntropy.apply(
        logits, labels, vocabulary_size, label_smoothing, ignore_index, group
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    report = reference.check(
        "sharded_cross_entropy_terms",
        reference.on_ranks(my_loss),
        framework="torch",
        dtype="bfloat16",
    )
    if dist.get_rank() == 0:  # Every rank has the same report.
        print(report)
    dist.destroy_process_group()
    raise SystemExit(0 if report.passed else 1)
