"""What the kernels share: precision, blocks, raw memory and the online softmax."""

from itertools import pairwise

import torch


def work_dtype(x):
    return torch.promote_types(x.dtype, torch.float32)


def wide(x):
    return None if x is None else x.to(work_dtype(x))


def rounded(x, dtype):
    """x after a store in `dtype` and a load."""
    return x.to(dtype).to(x.dtype)


def blocks(stop, size, start=0):
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def spans(offsets):
    return [slice(*ends) for ends in pairwise(torch.as_tensor(offsets).tolist())]


def chunked(x, size):
    """[B, H, T, ...] → [B, H, chunks, size, ...], padded with zeros."""
    padding = x.new_zeros(*x.shape[:2], -x.shape[2] % size, *x.shape[3:])
    return torch.cat([x, padding], 2).unflatten(2, (-1, size))


def decays_between(log_decay):
    """[..., C] → [..., C, C]: the decay from token j to token i, and 0 above the diagonal.

    Each span is summed by itself, since a difference of running sums cancels after a huge gate.
    """
    size = log_decay.shape[-1]
    below = torch.ones(size, size, dtype=torch.bool).tril(-1)
    return torch.where(below, log_decay[..., None], 0).cumsum(-2).exp().tril()


def power_of_two_above(size):
    return 1 << (size - 1).bit_length()


def read_as_contiguous(x):
    """What a kernel loads if it takes x's pointer and ignores its strides."""
    if x.is_contiguous():
        return x
    stored = x.untyped_storage().nbytes() // x.element_size()
    memory = x.detach().as_strided((stored,), (1,), 0)
    return memory[(x.storage_offset() + torch.arange(x.numel())) % stored].view(x.shape)


def overwrite(x, values):
    """Store through x's pointer, of which autograd learns nothing."""
    once = tuple(slice(None) if stride else slice(1) for stride in x.stride())
    x.data[once] = values.detach().reshape(x.shape)[once].to(x.dtype)


class Workspace:
    """A buffer for sums that is zeroed only when a new shape has it allocated."""

    def __init__(self):
        self.buffer = torch.zeros(0)

    def add(self, values):
        if (self.buffer.shape, self.buffer.dtype) != (values.shape, values.dtype):
            self.buffer = torch.zeros_like(values)
        self.buffer = self.buffer + values
        return self.buffer.clone()


def finite_or_zero(peak):
    """A maximum that is safe to subtract from a row of −∞."""
    return peak.masked_fill(peak == -torch.inf, 0)


def online_statistics(x, size, *, rescale=True):
    """Each row's maximum and Σ exp(x − maximum), as columns (Milakov and Gimelshein, 2018)."""
    peak = x.new_full((*x.shape[:-1], 1), -torch.inf)
    total = torch.zeros_like(peak)
    for columns in blocks(x.shape[-1], size):
        higher = torch.maximum(peak, x[..., columns].amax(-1, keepdim=True))
        shift = finite_or_zero(higher)
        if rescale:
            total = total * (peak - shift).exp()
        peak, total = higher, total + (x[..., columns] - shift).exp().sum(-1, keepdim=True)
    return peak, total


def weighted(weights, values):
    """Their product, which is 0 for a weight of 0 even if the value is infinite."""
    return torch.where(weights == 0, 0, weights * values)


def silu_slope(x):
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid))
