"""Modules: layers that own their parameters."""

from ruda_np.nn import init
from ruda_np.nn.activations import ELU, GELU, LeakyReLU, Mish, ReLU, Sigmoid, SiLU, Softplus, Tanh
from ruda_np.nn.containers import ModuleList, Sequential
from ruda_np.nn.convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from ruda_np.nn.linear import Linear
from ruda_np.nn.lookup import Embedding
from ruda_np.nn.module import Module
from ruda_np.nn.moe import MoE
from ruda_np.nn.norms import BatchNorm2d, ChannelNorm, GatedRMSNorm, LayerNorm, RMSNorm
from ruda_np.nn.plain import Dropout, Flatten, Identity
from ruda_np.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d, Upsample
from ruda_np.nn.recurrent import GRU, RNN, GRUCell, RNNCell
from ruda_np.nn.short_convolution import ShortConv

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "RNN",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm2d",
    "ChannelNorm",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GatedRMSNorm",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool2d",
    "Mish",
    "MoE",
    "Module",
    "ModuleList",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "Sequential",
    "ShortConv",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Tanh",
    "Upsample",
    "init",
]
