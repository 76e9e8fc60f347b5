import itertools
import math

import torch
from torch.nn import functional as F

from ruda_np.ops import Mamba3Inputs, Mamba3Result, Mamba3State


def mamba3_preprocess(projected, dt_bias, config, b_norm_weight=None, c_norm_weight=None):
    inner, size, heads = config.inner_size, config.state_size, config.num_heads
    keys = config.mimo_rank * config.num_groups * size
    widths = [inner, inner, keys, keys, heads, heads, heads, config.num_rope_angles]
    z, x, b, c, raw_dt, raw_a, trap, angle = projected.split(widths, dim=-1)
    b, c = (
        F.rms_norm(u.unflatten(-1, (keys // size, size)), [size], weight, config.eps).flatten(-2)
        for u, weight in ((b, b_norm_weight), (c, c_norm_weight))
    )
    dt = F.softplus(raw_dt + dt_bias, threshold=50)
    if config.dt_limit:
        dt = dt.clamp(*config.dt_limit)
    rate = torch.where(raw_a >= 0, 1 + raw_a, 1 / (1 + raw_a.abs()))
    if config.a_map == "softplus":
        rate = F.softplus(raw_a, threshold=50)
    return Mamba3Inputs(x, z, b, c, dt, -rate.clamp(min=config.a_floor) * dt, trap, angle)


def rotate(u, theta, pairing):
    entries = list(u.unbind(-1))
    for j, angle in enumerate(theta[:, :, None].unbind(-1)):
        first, second = (
            (2 * j, 2 * j + 1) if pairing == "interleaved" else (j, j + len(entries) // 2)
        )
        a, b, cos, sin = entries[first], entries[second], angle.cos(), angle.sin()
        entries[first], entries[second] = a * cos - b * sin, a * sin + b * cos
    return torch.stack(entries, -1)


def mamba3_mimo(
    c,
    b,
    x,
    z,
    adt,
    dt,
    trap,
    angle,
    c_bias,
    b_bias,
    d,
    mimo_x,
    mimo_z,
    mimo_o,
    norm_weight=None,
    *,
    angle_map="tanh_pi",
    pairing="half",
    norm_eps=1e-5,
    state=None,
    return_state=False,
    cu_seqlens=None,
):
    (batch, tokens, heads, width), (_, rank, size) = x.shape, c_bias.shape
    groups = c.shape[2] // rank
    c, b = (
        u.unflatten(2, (rank, groups)).repeat_interleave(heads // groups, 3).transpose(2, 3)
        for u in (c, b)
    )
    rate = angle if angle.ndim == 4 else angle[:, :, None]
    rate = math.pi * rate.tanh() if angle_map == "tanh_pi" else rate
    edges = [0, tokens] if cu_seqlens is None else [int(edge) for edge in cu_seqlens]
    if state is None:
        shapes = (width, size), angle.shape[-1:], (rank, size), (rank, width)
        state = [x.new_zeros(batch * (len(edges) - 1), heads, *shape) for shape in shapes]

    outputs, final_states = [], []
    for index, (first, last) in enumerate(itertools.pairwise(edges)):
        ssm, theta, k, v = (part[index * batch : (index + 1) * batch] for part in state)
        for t in range(first, last):
            share, step, decay = (u[:, t, :, None, None] for u in (trap.sigmoid(), dt, adt.exp()))
            ssm = decay * (ssm + (1 - share) * step * (v.mT @ k))
            theta = (theta + rate[:, t] * dt[:, t, :, None]) % math.tau
            q, k = (
                rotate(c[:, t] + c_bias, theta, pairing),
                rotate(b[:, t] + b_bias, theta, pairing),
            )
            v = x[:, t, :, None] * mimo_x
            ssm = ssm + share * step * (v.mT @ k)
            o = q @ ssm.mT if d is None else q @ ssm.mT + d[:, None, None] * v
            if norm_weight is not None:
                o = F.rms_norm(o, [width], eps=norm_eps) * norm_weight[:, None]
            if z is not None:
                o = o * F.silu(z[:, t, :, None] * mimo_z)
            outputs.append((o * mimo_o).sum(2))
        final_states.append((ssm, theta % (2 * math.pi), k, v))
    y, state = (
        torch.stack(outputs, 1),
        Mamba3State(*map(torch.cat, zip(*final_states, strict=True))),
    )
    return Mamba3Result(y, state) if return_state else y


def mamba3_siso(
    c,
    b,
    x,
    z,
    adt,
    dt,
    trap,
    angle,
    c_bias,
    b_bias,
    d,
    *,
    pairing="interleaved",
    state=None,
    return_state=False,
    **options,
):
    if state is not None:
        state = state._replace(k=state.k[:, :, None], v=state.v[:, :, None])
    ones = x.new_ones(x.shape[2], 1, x.shape[3])
    arrays = c, b, x, z, adt, dt, trap, angle, c_bias[:, None], b_bias[:, None], d, ones, ones, ones
    y, state = mamba3_mimo(*arrays, pairing=pairing, state=state, return_state=True, **options)
    state = state._replace(k=state.k[:, :, 0], v=state.v[:, :, 0])
    return Mamba3Result(y, state) if return_state else y


def mamba3_siso_step(**arguments):
    return mamba3_siso(**arguments, return_state=True)


def mamba3_mimo_step(**arguments):
    return mamba3_mimo(**arguments, return_state=True)
