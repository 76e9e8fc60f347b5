"""Differentiable functions on Tensors or plain arrays, each with a hand-written backward."""

from ruda_np.ops import _operators  # noqa: F401  (installs Tensor's operators)
from ruda_np.ops.activations import (
    elu,
    gelu,
    leaky_relu,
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
from ruda_np.ops.arithmetic import add, div, mul, pow, scale, sub, where
from ruda_np.ops.attention import scaled_dot_product_attention, softmax_scaled_masked
from ruda_np.ops.channel_norms import batch_norm2d, channel_norm
from ruda_np.ops.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from ruda_np.ops.delta_gating import DeltaGates, delta_gates
from ruda_np.ops.elementary import abs, clamp_max, clamp_min, cos, exp, log, reciprocal, sin, sqrt
from ruda_np.ops.experts import grouped_gemm_m, grouped_linear_m
from ruda_np.ops.flash import flash_attention
from ruda_np.ops.flow import (
    FlowMatch,
    flow_euler_step,
    flow_linear_match,
    flow_linear_state,
    flow_linear_velocity,
    flow_masked_mse,
)
from ruda_np.ops.gated_delta import GatedDeltaResult, chunk_gated_delta_rule, gated_delta_rule
from ruda_np.ops.indexing import embedding, gather, gather_last_dim, index
from ruda_np.ops.layout import (
    flatten,
    merge_heads,
    permute,
    reshape,
    split_heads,
    squeeze,
    transpose,
    unsqueeze,
)
from ruda_np.ops.mamba3 import (
    Mamba3Result,
    Mamba3State,
    mamba3_mimo,
    mamba3_mimo_step,
    mamba3_siso,
    mamba3_siso_step,
)
from ruda_np.ops.mamba3_inputs import Mamba3Config, Mamba3Inputs, mamba3_preprocess
from ruda_np.ops.mean_losses import (
    bce,
    cross_entropy,
    l1,
    masked_cross_entropy,
    mse,
    ppo_clipped_policy,
    smooth_l1,
)
from ruda_np.ops.norms import (
    NormalizedSum,
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    rms_norm,
    rms_norm_gated,
)
from ruda_np.ops.pieces import concat, pad, repeat_interleave, slice, split, stack
from ruda_np.ops.pooling import MaxPoolResult, max_pool2d
from ruda_np.ops.products import bmm, bmm_nt, bmm_tn, matmul, matmul_nt
from ruda_np.ops.projection import linear
from ruda_np.ops.recurrent import gru_cell, gru_scan, rnn_cell, rnn_scan
from ruda_np.ops.reductions import cumsum, max, mean, min, sum
from ruda_np.ops.regularization import dropout
from ruda_np.ops.resampling import adaptive_avg_pool2d, avg_pool2d, upsample2d
from ruda_np.ops.rotary import rope
from ruda_np.ops.routing import (
    ExpertPlan,
    TopK,
    moe_combine,
    moe_expert_plan,
    moe_gather,
    moe_route_weights,
    top_k,
)
from ruda_np.ops.sequence_pooling import PooledSequences, pool_packed, pool_sequence
from ruda_np.ops.short_convolution import ShortConvResult, short_conv
from ruda_np.ops.softmaxes import log_softmax, softmax
from ruda_np.ops.storage import cast, copy

__all__ = [
    "DeltaGates",
    "ExpertPlan",
    "FlowMatch",
    "GatedDeltaResult",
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
    "bmm",
    "bmm_nt",
    "bmm_tn",
    "cast",
    "channel_norm",
    "chunk_gated_delta_rule",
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
    "mean",
    "merge_heads",
    "min",
    "mish",
    "moe_combine",
    "moe_expert_plan",
    "moe_gather",
    "moe_route_weights",
    "mse",
    "mul",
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
    "unsqueeze",
    "upsample2d",
    "where",
]
