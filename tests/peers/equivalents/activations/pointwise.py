import torch
from torch.nn import functional as F


def silu(x):
    return F.silu(x)


def relu(x):
    return F.relu(x)


def tanh(x):
    return F.tanh(x)


def sigmoid(x):
    return F.sigmoid(x)


def mish(x):
    return F.mish(x)


def gelu(x, approximate="tanh"):
    return F.gelu(x, approximate=approximate)


def leaky_relu(x, alpha=0.01):
    return F.leaky_relu(x, alpha)


def elu(x, alpha=1.0):
    return F.elu(x, alpha)


def softplus(x):
    return F.softplus(x, threshold=40)


def swiglu(gate, up):
    return F.silu(gate) * up


def sigmoid_gate(x, gate):
    return x * torch.sigmoid(gate)


def silu_mul(x):
    return swiglu(*x.chunk(2, -1))


def logsigmoid(x):
    return F.logsigmoid(x)
