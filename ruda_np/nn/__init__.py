"""Modules: layers that own their parameters."""

from typing import TYPE_CHECKING, NoReturn

from ruda_np.autograd import Parameter
from ruda_np.nn import init
from ruda_np.nn.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    Mish,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from ruda_np.nn.balancing import Routing, balance_loss, expert_counts
from ruda_np.nn.caches import Cache, GatedDeltaCache, KeyValueCache, StateCache
from ruda_np.nn.containers import ModuleDict, ModuleList, ParameterList, Sequential
from ruda_np.nn.convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from ruda_np.nn.embedding import Embedding
from ruda_np.nn.heads import AdaptedTransformerHead, SequenceLogits, TransformerHead
from ruda_np.nn.linear import Linear
from ruda_np.nn.lora import LoRALinear, attach_lora, merge_lora
from ruda_np.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from ruda_np.nn.mixers.attention import Attention, Rotary
from ruda_np.nn.mixers.base import Mixer, register_mixer, registered_mixers
from ruda_np.nn.mixers.gated_delta import GatedDeltaNet
from ruda_np.nn.mixers.kda import KDA
from ruda_np.nn.mixers.mamba2 import Mamba2
from ruda_np.nn.mixers.mamba3 import Mamba3
from ruda_np.nn.mlp import MLP, GatedMLP
from ruda_np.nn.module import Module
from ruda_np.nn.moe import MoE
from ruda_np.nn.multihead import MultiheadAttention
from ruda_np.nn.norms import (
    BatchNorm1d,
    BatchNorm2d,
    ChannelNorm,
    GatedRMSNorm,
    GroupNorm,
    LayerNorm,
    RMSNorm,
)
from ruda_np.nn.packing import PackedSequenceLayout
from ruda_np.nn.plain import Dropout, Flatten, Identity
from ruda_np.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d, Upsample
from ruda_np.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from ruda_np.nn.sequences import SequenceContext
from ruda_np.nn.short_convolution import ShortConv
from ruda_np.nn.tensor_plans import Segment, TensorPlan, TensorShare
from ruda_np.nn.transformer_embeddings import TransformerEmbeddings

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "KDA",
    "LSTM",
    "MLP",
    "RNN",
    "AdaptedTransformerHead",
    "AdaptiveAvgPool2d",
    "Attention",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Cache",
    "ChannelNorm",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GatedDeltaCache",
    "GatedDeltaNet",
    "GatedMLP",
    "GatedRMSNorm",
    "GroupNorm",
    "Identity",
    "KeyValueCache",
    "L1Loss",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LoRALinear",
    "LogSoftmax",
    "MSELoss",
    "Mamba2",
    "Mamba3",
    "MaxPool2d",
    "Mish",
    "Mixer",
    "MoE",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "PackedSequenceLayout",
    "Parameter",
    "ParameterList",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "Rotary",
    "Routing",
    "Segment",
    "SequenceContext",
    "SequenceLogits",
    "Sequential",
    "ShortConv",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "StateCache",
    "Tanh",
    "TensorPlan",
    "TensorShare",
    "TransformerEmbeddings",
    "TransformerHead",
    "Upsample",
    "attach_lora",
    "balance_loss",
    "expert_counts",
    "init",
    "merge_lora",
    "register_mixer",
    "registered_mixers",
]

if not TYPE_CHECKING:  # for which it would make every name exist

    def __getattr__(name: str) -> NoReturn:
        hints = {"functional": "; use ruda_np.ops", "utils": "; optim.clip_grad_norm clips"}
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hints.get(name, '')}")
