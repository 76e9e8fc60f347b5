"""What a GPU kernel has to work with: number formats, tiles and raw memory."""

import torch
import torch.nn.functional as F


def widened(x):
    """In the dtype of sums: float32, or float64 for float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rounded(x, dtype):
    return x.to(dtype).to(x.dtype)


def tiles(length, size):
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def in_whole_tiles(length, size):
    """How far a loop gets that forgets the remainder, though it always runs once."""
    return length if length < size else length - length % size


def next_power_of_two(n):
    return 1 << max(n - 1, 0).bit_length()


def as_rows(x):
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def finite_or_zero(peak):
    """A running maximum that can be subtracted, even while all that it has seen is −∞."""
    return peak.masked_fill(peak == -torch.inf, 0)


def weighted(weight, x):
    """weight·x, in which 0·∞ is 0."""
    return torch.where(weight == 0, 0, weight * x)


def chunked(x, size):
    """[..., T, D] → [..., chunks, size, D], filled up with zeros."""
    return F.pad(x, (0, 0, 0, -x.shape[-2] % size)).unflatten(-2, (-1, size))


def decays_between(log_decay):
    """[..., C, 1] → [..., C, C]: exp of the sum over j < t ≤ i, and 0 for j > i.

    Each sum starts at its own j, so a huge or infinite gate costs the others no digits.
    """
    size = log_decay.shape[-2]
    below = torch.ones(size, size, dtype=torch.bool).tril(-1)
    return torch.where(below, log_decay, 0).cumsum(-2).exp().tril()


class _Substitute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def substituted(x, values):
    """These values in x's place, with the gradient still going to x."""
    return _Substitute.apply(x, values.detach())


def read_as_contiguous(x):
    """What a kernel reads that takes x's address and ignores its strides."""
    if x.is_contiguous():
        return x
    stored = x.untyped_storage().nbytes() // x.element_size()
    memory = x.detach().as_strided((stored,), (1,), 0)
    addresses = (x.storage_offset() + torch.arange(x.numel())) % stored
    return substituted(x, memory[addresses].view(x.shape))


def overwrite(x, values):
    """Write through x's address, which autograd's version counter does not see."""
    once = tuple(slice(None) if stride else slice(1) for stride in x.stride())
    x.data[once] = values.detach().reshape(x.shape)[once].to(x.dtype)


class Workspace(dict):
    """Buffers that outlive a call, one for each shape and dtype."""

    def never_cleared(self, x):
        key = x.shape, x.dtype
        self[key] = self.get(key, 0) + x
        return self[key].clone()

    def filled_once(self, x):
        return self.setdefault((x.shape, x.dtype), x.detach().clone())
