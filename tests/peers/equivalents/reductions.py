import torch


def sum(x, dim=None, keepdim=False):
    return torch.sum(x, dim, keepdim)


def mean(x, dim=None, keepdim=False):
    return torch.mean(x, dim, keepdim)


def max(x, dim=None, keepdim=False):
    return torch.amax(x, () if dim is None else dim, keepdim)


def min(x, dim=None, keepdim=False):
    return torch.amin(x, () if dim is None else dim, keepdim)


def cumsum(x, dim):
    return torch.cumsum(x, dim)


def logsumexp(x, dim=None, keepdim=False):
    return torch.logsumexp(x, tuple(range(x.ndim)) or 0 if dim is None else dim, keepdim)
