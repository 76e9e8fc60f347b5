"""The norms and feed-forward layers of a decoder that ruda_np exported."""

import torch
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D


def widen(x):
    """Half precision as float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unit_rms(x, eps):
    return F.rms_norm(widen(x), x.shape[-1:], eps=eps)


class Norm(nn.Module):
    """`kind` is "rms", "zero_centered_rms", whose gain is 1 + weight, or "layer"."""

    def __init__(self, width, eps, kind="rms"):
        super().__init__()
        self.eps, self.offset = eps, float(kind == "zero_centered_rms")
        self.weight = nn.Parameter(torch.ones(width) - self.offset)
        self.bias = nn.Parameter(torch.zeros(width)) if kind == "layer" else None

    def forward(self, x):
        if self.bias is not None:
            return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        return (unit_rms(x, self.eps) * (widen(self.weight) + self.offset)).to(self.weight.dtype)


class TransposedLinear(Conv1D):
    """A linear layer whose weight is [in, out], as in GPT-2."""

    def __init__(self, inputs, outputs, bias):
        super().__init__(outputs, inputs)
        if not bias:
            self.bias = None

    def forward(self, x):
        return F.linear(x, self.weight.T, self.bias)


LINEARS = {"out_in": nn.Linear, "in_out": TransposedLinear}


class MLP(nn.Module):
    def __init__(self, width, inner, activation="silu", gated=True, bias=False, layout="out_in"):
        super().__init__()
        linear, self.activation = LINEARS[layout], ACT2FN[activation]
        self.gate_proj = linear(width, inner, bias) if gated else None
        self.up_proj, self.down_proj = linear(width, inner, bias), linear(inner, width, bias)

    def forward(self, x):
        if self.gate_proj is None:
            return self.down_proj(self.activation(self.up_proj(x)))
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    def __init__(self, count, width, inner, std):
        super().__init__()
        self.gate_up_proj = nn.Parameter(std * torch.randn(count, 2 * inner, width))
        self.down_proj = nn.Parameter(std * torch.randn(count, width, inner))

    def forward(self, tokens, chosen, weights):
        """[N, width], with each token's experts and their weights, [N, k] → [N, width]."""
        y = torch.zeros_like(tokens)
        gate_up, down = self.gate_up_proj.unbind(), self.down_proj.unbind()
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            gate, up = F.linear(tokens[rows], gate_up[expert]).chunk(2, -1)
            result = F.linear(F.silu(gate) * up, down[expert]) * weights[rows, slots, None]
            y.index_add_(0, rows, result.to(y.dtype))
        return y


class MoE(nn.Module):
    """The top-k experts of a softmax router (Shazeer et al., arXiv 1701.06538)."""

    def __init__(self, config):
        super().__init__()
        width, count = config.hidden_size, config.num_experts
        self.top_k, self.renormalize = config.num_experts_per_tok, config.norm_topk_prob
        self.gate = nn.Linear(width, count, bias=False)
        self.experts = Experts(count, width, config.moe_intermediate_size, config.initializer_range)
        self.shared_expert = None
        if config.has_shared_expert:
            self.shared_expert = MLP(width, config.shared_expert_intermediate_size)
            self.shared_expert_gate = nn.Linear(width, 1, bias=False)

    def forward(self, x):
        tokens = x.flatten(0, -2)
        weights, chosen = widen(self.gate(tokens)).softmax(-1).topk(self.top_k)
        if self.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        y = self.experts(tokens, chosen, weights).view(x.shape)
        if self.shared_expert is None:
            return y
        return y + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)
