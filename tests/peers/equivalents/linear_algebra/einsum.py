import torch


def einsum(equation, operands):
    return torch.einsum(equation, *operands)
