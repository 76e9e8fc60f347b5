import torch
from torch.nn import functional as F


def scatter_add(x, dim, index, src):
    return torch.scatter_add(x, dim, index, src[tuple(map(slice, index.shape))])


def one_hot(indices, num_classes=-1):
    return F.one_hot(indices, num_classes)
