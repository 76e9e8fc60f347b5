import torch
from torch.nn import functional as F


def index(x, key):
    return x[key]


def embedding(indices, weight, *, padding_idx=None):
    return F.embedding(indices, weight, padding_idx)


def gather(table, indices):
    return table.index_select(0, indices.flatten())


def gather_last_dim(x, indices):
    return torch.gather(x, 1, indices)
