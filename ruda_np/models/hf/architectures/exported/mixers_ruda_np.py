"""The layers that carry information along the sequence, in a decoder that ruda_np exported.

Each maps x [B, T, width] to the same shape. `positions` is [B, T]. `is_token` is False for padding,
and has a column for every token so far, of which x holds the last T. `memory` is a dict in which
the layer keeps what it needs of earlier calls.
"""

import math
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from .layers_ruda_np import LINEARS, Norm, unit_rms, widen
from .scans_ruda_np import delta_rule, state_space


def by_head(x, width):
    """[B, T, H·width] → [B, H, T, width]."""
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def by_token(x):
    """[B, H, T, width] → [B, T, H·width]."""
    return x.transpose(1, 2).flatten(2)


def for_heads(x, heads):
    """[B, groups, ...] → [B, heads, ...]."""
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def without_padding(x, is_token):
    return x * is_token[:, -x.shape[1] :, None]


def rotated(x, angles, interleaved=False, half=None):
    """Turn pair j of x by angles[..., j]. The pair is (j, j + half), or else (2j, 2j + 1)."""
    pairs = torch.arange(angles.shape[-1], device=x.device)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + half)
    a, b, cos, sin, y = x[..., first], x[..., second], angles.cos(), angles.sin(), x.clone()
    y[..., first], y[..., second] = a * cos - b * sin, a * sin + b * cos
    return y


def rotary_frequencies(config):
    """Radians a position for each pair, and a factor on the rotated features."""
    width = int(config.head_dim * config.partial_rotary_factor)
    pairs = torch.arange(width // 2, dtype=torch.float64, device="cpu")
    plain = config.rope_theta ** (-2 * pairs / width)
    if not (config.rope_scaling and width):
        return plain.tolist(), 1.0
    rule, slowed, amplitude = SimpleNamespace(**config.rope_scaling), 1.0, 1.0
    turns = plain * rule.original_max_position_embeddings / math.tau
    if rule.rope_type == "llama3":  # arXiv 2407.21783
        low, high = rule.low_freq_factor, rule.high_freq_factor
        slowed = ((high - turns) / (high - low)).clamp(0, 1) if high > low else 1.0 * (turns < low)
    elif rule.rope_type == "yarn":  # arXiv 2309.00071
        first, last = (
            width / 2 * math.log(turns[0] / count, config.rope_theta)
            for count in (rule.beta_fast, rule.beta_slow)
        )
        if rule.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        slowed = ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
        amplitude = rule.attention_factor or 1 + 0.1 * math.log(max(rule.factor, 1))
    return (plain * (1 - slowed + slowed / rule.factor)).tolist(), amplitude


class Attention(nn.Module):
    """Causal attention with grouped key and value heads."""

    attribute = "self_attn"

    def __init__(self, config, layer):
        super().__init__()
        self.config, width, linear = config, config.hidden_size, LINEARS[config.weight_layout]
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.q_proj = linear(width, queries * (2 if config.attention_gate else 1), config.qkv_bias)
        self.k_proj, self.v_proj = (linear(width, keys, config.qkv_bias) for _ in "kv")
        self.o_proj = linear(queries, width, config.attention_output_bias)
        if config.qk_norm:
            sizes = (queries, keys) if config.qk_norm_across_heads else (config.head_dim,) * 2
            self.q_norm, self.k_norm = (Norm(size, config.norm_eps, config.norm) for size in sizes)

        self.scale = config.head_dim**-0.5 if config.scale_attn_weights else 1.0
        self.scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        self.window = None if layer in config.global_layers else config.sliding_window
        has_rotary = config.positions == "rotary" and layer not in config.nope_layers
        self.frequencies, self.amplitude = rotary_frequencies(config) if has_rotary else ([], 1.0)

    def forward(self, x, positions, is_token, memory):
        config, width = self.config, self.config.head_dim
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if config.attention_gate:
            q, gate = (by_token(part) for part in by_head(q, 2 * width).chunk(2, -1))
        if config.qk_norm:
            q, k = (
                norm(part.unflatten(-1, (-1, len(norm.weight)))).flatten(2)
                for norm, part in ((self.q_norm, q), (self.k_norm, k))
            )
        q, k, v = (by_head(part, width) for part in (q, k, v))
        if self.frequencies:
            q, k = self.with_positions(q, positions), self.with_positions(k, positions)
        if memory:
            k, v = torch.cat([memory["keys"], k], 2), torch.cat([memory["values"], v], 2)
        memory.update(keys=k, values=v)

        is_plain = self.window is None and q.shape[2] == k.shape[2] and bool(is_token.all())
        y = F.scaled_dot_product_attention(
            q,
            for_heads(k, q.shape[1]),
            for_heads(v, q.shape[1]),
            attn_mask=None if is_plain else self.visible(q.shape[2], is_token),
            dropout_p=config.attention_dropout if self.training else 0.0,
            is_causal=is_plain,
            scale=self.scale,
        )
        return self.o_proj(by_token(y) * gate.sigmoid() if config.attention_gate else by_token(y))

    def with_positions(self, x, positions):
        wide, pairs = widen(x), len(self.frequencies)
        y = rotated(
            wide, positions[:, None, :, None] * wide.new_tensor(self.frequencies), half=pairs
        )
        return torch.cat([self.amplitude * y[..., : 2 * pairs], y[..., 2 * pairs :]], -1).to(
            x.dtype
        )

    def visible(self, queries, is_token):
        """[B, 1, queries, keys]. Padding sees itself, so that its softmax is finite."""
        index = torch.arange(is_token.shape[1], device=is_token.device)
        ages = index[-queries:, None] - index
        is_near = (ages > 0) & (ages < (self.window or math.inf))
        return (is_near & is_token[:, None, None]) | (ages == 0)


class ShortConv(nn.Conv1d):
    """silu of a causal convolution of each channel."""

    def __init__(self, channels, size, bias=False):
        super().__init__(channels, channels, size, groups=channels, bias=bias)

    def forward(self, x, is_token, memory):
        x, kept = without_padding(x, is_token).mT, self.kernel_size[0] - 1
        x = torch.cat([memory["recent"], x], 2) if "recent" in memory else F.pad(x, (kept, 0))
        memory["recent"] = x[:, :, x.shape[2] - kept :].clone()
        return F.silu(super().forward(x)).mT


def gated_delta(q, k, v, beta, log_decay, is_token, memory):
    """`delta_rule` with q and k of unit length. beta is [B, T, H], and log_decay [B, T, H·C]."""
    heads = v.shape[1]
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (widen(q), widen(k)))
    gates = (
        by_head(without_padding(gate, is_token), gate.shape[2] // heads)
        for gate in (beta, log_decay)
    )
    q, k = for_heads(q * q.shape[3] ** -0.5, heads), for_heads(k, heads)
    with torch.autocast(v.device.type, enabled=False):
        y, memory["state"] = delta_rule(q, k, widen(v), *gates, memory.get("state"))
    return y


class GatedDeltaNet(nn.Module):
    """Yang, Kautz and Hatamizadeh, arXiv 2412.06464."""

    attribute = "linear_attn"

    def __init__(self, config, layer):
        super().__init__()
        self.config, width, heads = config, config.hidden_size, config.linear_num_value_heads
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = heads * config.linear_value_head_dim
        self.sizes = keys, keys, values
        self.A_log, self.dt_bias = (nn.Parameter(torch.zeros(heads)) for _ in range(2))
        self.in_proj_qkv = nn.Linear(width, sum(self.sizes), bias=False)
        self.in_proj_z = nn.Linear(width, values, bias=False)
        self.in_proj_b, self.in_proj_a = (nn.Linear(width, heads, bias=False) for _ in "ba")
        self.conv1d = ShortConv(sum(self.sizes), config.linear_conv_kernel_dim)
        self.norm = Norm(config.linear_value_head_dim, config.linear_norm_eps or config.norm_eps)
        self.out_proj = nn.Linear(values, width, bias=False)

    def forward(self, x, positions, is_token, memory):
        config = self.config
        q, k, v = self.conv1d(self.in_proj_qkv(x), is_token, memory).split(self.sizes, -1)
        q, k = (by_head(part, config.linear_key_head_dim) for part in (q, k))
        beta = widen(self.in_proj_b(x)).sigmoid() * (2 if config.linear_allow_neg_eigval else 1)
        log_decay = -widen(self.A_log).exp() * F.softplus(widen(self.in_proj_a(x)) + self.dt_bias)
        v = by_head(v, config.linear_value_head_dim)
        y = gated_delta(q, k, v, beta, log_decay, is_token, memory)
        return self.out_proj(by_token(self.norm(y)) * F.silu(self.in_proj_z(x)))


class ForgetGate(nn.Module):
    """KDA's log decay, one for each channel of the keys."""

    def __init__(self, width, heads, head_dim):
        super().__init__()
        self.dt_bias = nn.Parameter(torch.zeros(heads * head_dim))
        self.A_log = nn.Parameter(torch.zeros(1, 1, heads, 1))
        self.f_a_proj = nn.Linear(width, head_dim, bias=False)
        self.f_b_proj = nn.Linear(head_dim, heads * head_dim, bias=False)

    def forward(self, x):
        steps = F.softplus(widen(self.f_b_proj(self.f_a_proj(x))) + self.dt_bias)
        return (-widen(self.A_log).exp() * steps.unflatten(2, (self.A_log.numel(), -1))).flatten(2)


class KDA(nn.Module):
    """Kimi Delta Attention (Kimi Team, arXiv 2510.26692)."""

    attribute = "mixer"

    def __init__(self, config, layer):
        super().__init__()
        options, width = SimpleNamespace(**config.mixer_options["kda"]), config.hidden_size
        self.head_dim = options.head_dim
        heads = options.num_heads or math.ceil(width / self.head_dim)
        inner = heads * self.head_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, inner, bias=False) for _ in "qkv")
        self.conv1d = ShortConv(3 * inner, options.conv_size)
        self.forget_gate = ForgetGate(width, heads, self.head_dim)
        self.b_proj = nn.Linear(width, heads, bias=False)
        self.g_a_proj = nn.Linear(width, self.head_dim, bias=False)
        self.g_b_proj = nn.Linear(self.head_dim, inner, bias=False)
        self.o_norm = Norm(self.head_dim, config.norm_eps)
        self.o_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x, positions, is_token, memory):
        qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1)
        q, k, v = by_head(self.conv1d(qkv, is_token, memory), self.head_dim).chunk(3, 1)
        beta = widen(self.b_proj(x)).sigmoid()
        y = gated_delta(q, k, v, beta, self.forget_gate(x), is_token, memory)
        return self.o_proj(by_token(self.o_norm(y)) * self.g_b_proj(self.g_a_proj(x)).sigmoid())


def step_sizes(raw, bias, limit, is_token):
    """dt [B, H, T, 1]. It is zero at padding, which thus neither writes nor decays."""
    dt = F.softplus(widen(raw) + bias)
    return by_head(without_padding(dt.clamp(*limit) if limit else dt, is_token), 1)


def scanned(q, k, v, log_decay, memory):
    with torch.autocast(v.device.type, enabled=False):
        y, memory["state"] = state_space(q, k, v, log_decay, memory.get("state"))
    return y


class Mamba2(nn.Module):
    """Dao and Gu, arXiv 2405.21060."""

    attribute = "mixer"

    def __init__(self, config, layer):
        super().__init__()
        self.options = options = SimpleNamespace(**config.mixer_options["mamba2"])
        width, inner = config.hidden_size, config.hidden_size * options.expand
        heads, keys = inner // options.head_dim, options.num_groups * options.state_size
        self.sizes, self.channels = (inner, inner + 2 * keys, heads), (inner, keys, keys)
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.zeros(heads)) for _ in range(3))
        self.in_proj = nn.Linear(width, sum(self.sizes), options.bias)
        self.conv1d = ShortConv(sum(self.channels), options.conv_size, options.conv_bias)
        self.norm = Norm(inner, config.norm_eps)
        self.out_proj = nn.Linear(inner, width, options.bias)

    def forward(self, x, positions, is_token, memory):
        options = self.options
        z, u, raw_dt = self.in_proj(x).split(self.sizes, -1)
        v, b, c = widen(self.conv1d(u, is_token, memory)).split(self.channels, -1)
        v = by_head(v, options.head_dim)
        b, c = (for_heads(by_head(part, options.state_size), len(self.D)) for part in (b, c))
        dt = step_sizes(raw_dt, self.dt_bias, options.dt_limit, is_token)
        log_decay = -widen(self.A_log).exp()[:, None, None] * dt
        y = scanned(*(part.unsqueeze(3) for part in (c, b, dt * v)), log_decay, memory).squeeze(3)
        y = by_token(y + self.D[:, None, None] * v) * F.silu(widen(z))
        y = unit_rms(y.unflatten(2, (options.num_groups, -1)), self.norm.eps).flatten(2)
        return self.out_proj((y * self.norm.weight).to(x.dtype))


class Mamba3(nn.Module):
    """Lahoti et al., arXiv 2603.15569. Without MIMO the rank R is 1, and there are no scales."""

    attribute = "mixer"

    def __init__(self, config, layer):
        super().__init__()
        self.options = options = SimpleNamespace(**config.mixer_options["mamba3"])
        self.eps, width = config.norm_eps, config.hidden_size
        inner, rank, size = width * options.expand, options.mimo_rank, options.state_size
        heads, keys = inner // options.head_dim, rank * options.num_groups * size
        angles = math.floor(size * options.rope_fraction) // 2
        self.sizes = inner, inner, keys, keys, heads, heads, heads, angles
        self.is_mimo = rank > 1 if options.mimo is None else options.mimo
        self.pairing = options.pairing or ("half" if self.is_mimo else "interleaved")

        self.in_proj = nn.Linear(width, sum(self.sizes), bias=False)
        self.dt_bias, self.D = (nn.Parameter(torch.zeros(heads)) for _ in range(2))
        self.B_bias, self.C_bias = (nn.Parameter(torch.ones(heads, rank, size)) for _ in "bc")
        self.B_norm, self.C_norm = (
            Norm(size, self.eps) if options.bc_norm_weights else None for _ in "bc"
        )
        self.mimo_x, self.mimo_z, self.mimo_o = (
            nn.Parameter(torch.ones(heads, rank, options.head_dim)) if self.is_mimo else None
            for _ in "xzo"
        )
        self.norm = Norm(inner, self.eps) if options.output_norm else None
        self.out_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x, positions, is_token, memory):
        options = self.options
        z, v, b, c, raw_dt, raw_a, trap, angle = widen(self.in_proj(x)).split(self.sizes, -1)
        dt = step_sizes(raw_dt, self.dt_bias, options.dt_limit, is_token)
        rate = F.relu(raw_a) + 1 / (1 + F.relu(-raw_a))
        rate = F.softplus(raw_a) if options.a_map == "softplus" else rate
        log_decay = -by_head(rate.clamp(min=options.a_floor), 1) * dt

        speed = math.pi * angle.tanh() if options.angle_map == "tanh_pi" else angle
        turned = memory.get("angle", 0) + (speed[:, None] * dt).cumsum(2)
        memory["angle"] = turned[:, :, -1:] % math.tau
        q = self.keys(c, self.C_norm, self.C_bias, turned)
        k = self.keys(b, self.B_norm, self.B_bias, turned)
        v = self.values(without_padding(v, is_token), self.mimo_x)

        # The trapezoid rule: a step writes a share of its own token, and the rest of the last.
        share = by_head(trap.sigmoid(), 1)
        own, rest = (share * dt)[..., None], ((1 - share) * dt * log_decay.exp())[..., None]
        keys = torch.cat([k, delayed(k, memory, "key")], 3)
        values = torch.cat([own * v, rest * delayed(v, memory, "value")], 3)
        y = scanned(q, keys, values, log_decay, memory) + self.D[:, None, None, None] * v

        if self.norm is not None:
            y = unit_rms(y, self.eps) * self.norm.weight.view(len(self.D), 1, 1, -1)
        y = y * F.silu(self.values(z, self.mimo_z))
        y = y * self.mimo_o[:, None] if self.is_mimo else y
        return self.out_proj(by_token(y.sum(3)).to(x.dtype))

    def keys(self, x, norm, bias, turned):
        """[B, T, R·groups·N] → [B, H, T, R, N], normalised, shifted and rotated."""
        heads, rank, size = bias.shape
        x = unit_rms(x.unflatten(2, (rank, -1, size)), self.eps)
        x = x if norm is None else x * norm.weight
        x = for_heads(x.permute(0, 3, 1, 2, 4), heads) + bias[:, None]
        return rotated(x, turned.unsqueeze(3), self.pairing == "interleaved", size // 2)

    def values(self, x, scales):
        """[B, T, H·P] → [B, H, T, R, P]."""
        x = by_head(x, self.options.head_dim).unsqueeze(3)
        return x if scales is None else x * scales[:, None]


def delayed(x, memory, name):
    """[B, H, T, ...], a token late."""
    first = memory.get(name, torch.zeros_like(x[:, :, :1]))
    memory[name] = x[:, :, -1:].clone()
    return torch.cat([first, x[:, :, :-1]], 2)


MIXERS = {
    "full_attention": Attention,
    "linear_attention": GatedDeltaNet,
    "kda": KDA,
    "mamba2": Mamba2,
    "mamba3": Mamba3,
}
