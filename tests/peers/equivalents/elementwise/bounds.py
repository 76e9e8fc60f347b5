import torch


def maximum(a, b):
    return torch.maximum(a, torch.as_tensor(b, dtype=a.dtype))


def minimum(a, b):
    return torch.minimum(a, torch.as_tensor(b, dtype=a.dtype))


def clamp(x, min=None, max=None):
    return torch.clamp(x, min, max)
