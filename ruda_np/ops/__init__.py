"""Differentiable functions on Tensors or plain arrays, each with a hand-written backward."""

from typing import TYPE_CHECKING, NoReturn

import numpy as np

from ruda_np.autograd import Tensor
from ruda_np.ops.activations.dropout import dropout
from ruda_np.ops.activations.pointwise import (
    elu,
    gelu,
    leaky_relu,
    logsigmoid,
    mish,
    relu,
    sigmoid,
    sigmoid_gate,
    silu,
    silu_mul,
    softplus,
    swiglu,
    tanh,
)
from ruda_np.ops.activations.softmax import log_softmax, softmax
from ruda_np.ops.attention.dense import scaled_dot_product_attention, softmax_scaled_masked
from ruda_np.ops.attention.flash import flash_attention
from ruda_np.ops.attention.rotary import rope
from ruda_np.ops.convolution.short_conv import ShortConvResult, short_conv
from ruda_np.ops.convolution.spatial import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from ruda_np.ops.elementwise.arithmetic import add, div, mul, pow, scale, sub, where
from ruda_np.ops.elementwise.bounds import clamp, maximum, minimum
from ruda_np.ops.elementwise.cast import cast, copy
from ruda_np.ops.elementwise.elementary import (
    abs,
    clamp_max,
    clamp_min,
    cos,
    exp,
    log,
    reciprocal,
    sin,
    sqrt,
)
from ruda_np.ops.indexing import embedding, gather, gather_last_dim, index
from ruda_np.ops.linear_algebra.einsum import einsum
from ruda_np.ops.linear_algebra.linear import linear
from ruda_np.ops.linear_algebra.matmul import bmm, bmm_nt, bmm_tn, matmul, matmul_nt
from ruda_np.ops.losses.flow_matching import (
    FlowMatch,
    flow_euler_step,
    flow_linear_match,
    flow_linear_state,
    flow_linear_velocity,
    flow_masked_mse,
)
from ruda_np.ops.losses.means import (
    bce,
    binary_cross_entropy_with_logits,
    cross_entropy,
    l1,
    masked_cross_entropy,
    mse,
    ppo_clipped_policy,
    smooth_l1,
)
from ruda_np.ops.lstm import LSTMResult, lstm_scan
from ruda_np.ops.moe.experts import grouped_gemm_m, grouped_linear_m
from ruda_np.ops.moe.routing import (
    ExpertPlan,
    TopK,
    moe_combine,
    moe_expert_plan,
    moe_gather,
    moe_route_weights,
    top_k,
)
from ruda_np.ops.norms.channels import batch_norm2d, channel_norm, group_norm
from ruda_np.ops.norms.rows import (
    NormalizedSum,
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    rms_norm,
    rms_norm_gated,
)
from ruda_np.ops.pooling.max_pool import MaxPoolResult, max_pool2d
from ruda_np.ops.pooling.resampling import adaptive_avg_pool2d, avg_pool2d, upsample2d
from ruda_np.ops.pooling.sequences import PooledSequences, pool_packed, pool_sequence
from ruda_np.ops.recurrent import gru_cell, gru_scan, rnn_cell, rnn_scan
from ruda_np.ops.reductions import cumsum, logsumexp, max, mean, min, sum
from ruda_np.ops.scans.delta_gating import DeltaGates, delta_gates
from ruda_np.ops.scans.gated_delta import GatedDeltaResult, chunk_gated_delta_rule, gated_delta_rule
from ruda_np.ops.scans.mamba3 import (
    Mamba3Result,
    Mamba3State,
    mamba3_mimo,
    mamba3_mimo_step,
    mamba3_siso,
    mamba3_siso_step,
)
from ruda_np.ops.scans.mamba3_inputs import Mamba3Config, Mamba3Inputs, mamba3_preprocess
from ruda_np.ops.scattering import one_hot, scatter_add
from ruda_np.ops.shapes.split_concat import concat, pad, repeat_interleave, slice, split, stack
from ruda_np.ops.shapes.triangles import tril, triu
from ruda_np.ops.shapes.views import (
    flatten,
    merge_heads,
    permute,
    reshape,
    split_heads,
    squeeze,
    transpose,
    unsqueeze,
)

__all__ = [
    "DeltaGates",
    "ExpertPlan",
    "FlowMatch",
    "GatedDeltaResult",
    "LSTMResult",
    "Mamba3Config",
    "Mamba3Inputs",
    "Mamba3Result",
    "Mamba3State",
    "MaxPoolResult",
    "NormalizedSum",
    "PooledSequences",
    "ShortConvResult",
    "TopK",
    "abs",
    "adaptive_avg_pool2d",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "avg_pool2d",
    "batch_norm2d",
    "bce",
    "binary_cross_entropy_with_logits",
    "bmm",
    "bmm_nt",
    "bmm_tn",
    "cast",
    "channel_norm",
    "chunk_gated_delta_rule",
    "clamp",
    "clamp_max",
    "clamp_min",
    "concat",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "copy",
    "cos",
    "cross_entropy",
    "cumsum",
    "delta_gates",
    "div",
    "dropout",
    "einsum",
    "elu",
    "embedding",
    "exp",
    "flash_attention",
    "flatten",
    "flow_euler_step",
    "flow_linear_match",
    "flow_linear_state",
    "flow_linear_velocity",
    "flow_masked_mse",
    "gated_delta_rule",
    "gather",
    "gather_last_dim",
    "gelu",
    "group_norm",
    "grouped_gemm_m",
    "grouped_linear_m",
    "gru_cell",
    "gru_scan",
    "index",
    "l1",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log",
    "log_softmax",
    "logsigmoid",
    "logsumexp",
    "lstm_scan",
    "mamba3_mimo",
    "mamba3_mimo_step",
    "mamba3_preprocess",
    "mamba3_siso",
    "mamba3_siso_step",
    "masked_cross_entropy",
    "matmul",
    "matmul_nt",
    "max",
    "max_pool2d",
    "maximum",
    "mean",
    "merge_heads",
    "min",
    "minimum",
    "mish",
    "moe_combine",
    "moe_expert_plan",
    "moe_gather",
    "moe_route_weights",
    "mse",
    "mul",
    "one_hot",
    "pad",
    "permute",
    "pool_packed",
    "pool_sequence",
    "pow",
    "ppo_clipped_policy",
    "reciprocal",
    "relu",
    "repeat_interleave",
    "reshape",
    "rms_norm",
    "rms_norm_gated",
    "rnn_cell",
    "rnn_scan",
    "rope",
    "scale",
    "scaled_dot_product_attention",
    "scatter_add",
    "short_conv",
    "sigmoid",
    "sigmoid_gate",
    "silu",
    "silu_mul",
    "sin",
    "slice",
    "smooth_l1",
    "softmax",
    "softmax_scaled_masked",
    "softplus",
    "split",
    "split_heads",
    "sqrt",
    "squeeze",
    "stack",
    "sub",
    "sum",
    "swiglu",
    "tanh",
    "top_k",
    "transpose",
    "tril",
    "triu",
    "unsqueeze",
    "upsample2d",
    "where",
]

_PYTORCH_NAMES = {
    "batch_norm": "ops.batch_norm2d",
    "binary_cross_entropy": "ops.bce",
    "cat": "ops.concat",
    "clip": "ops.clamp",
    "clone": "ops.copy",
    "interpolate": "ops.upsample2d",
    "l1_loss": "ops.l1",
    "mse_loss": "ops.mse",
    "nll_loss": "nn.NLLLoss",
    "normalize": "x / x.norm(dim=-1, keepdim=True)",
    "smooth_l1_loss": "ops.smooth_l1",
    "topk": "ops.top_k",
}

if not TYPE_CHECKING:  # for which it would make every name exist

    def __getattr__(name: str) -> NoReturn:
        hint = ""
        if name in _PYTORCH_NAMES:
            hint = f"; use {_PYTORCH_NAMES[name]}"
        elif not name.startswith("_") and hasattr(Tensor, name):
            hint = f"; use the method, x.{name}"
        elif not name.startswith("_") and hasattr(np, name):
            hint = f"; use np.{name}"
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
