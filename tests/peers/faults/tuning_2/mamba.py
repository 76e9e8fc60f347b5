"""Mamba-3's scan by chunks. Each key enters once, with both of its trapezoid's weights."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F

from ruda_np.ops import Mamba3Result, Mamba3State

from .machine import chunked, decays_between, rounded, substituted, widened
from .tables import given, offsets, planted, witnesses

CHUNK = 64


def _phases(fault, turns, start):
    """turns [B, H, T, A] and start [B, H, A] → θ in float64, wrapped at each chunk's end."""
    period = 6.28 if fault == "short_period" else math.tau
    phases, carry = [], start.double()[:, :, None]
    for index, part in enumerate(turns.double().split(CHUNK, 2)):
        if fault == "phase_restart" and index and index % 32 == 0:
            carry = carry * 0
        phases.append(carry + part.cumsum(2))
        carry = phases[-1][:, :, -1:] % period
    return torch.cat(phases, 2), carry[:, :, 0]


def _rotated(fault, x, phases, pairing):
    pairs = torch.arange(phases.shape[-1])
    if pairing == "interleaved":
        left, right = 2 * pairs, 2 * pairs + 1
    else:
        left, right = pairs, pairs + (len(pairs) if fault == "near_half" else x.shape[-1] // 2)
    cos, sin = phases.cos().to(x.dtype), phases.sin().to(x.dtype)
    a, b = x[..., left], x[..., right]
    turned = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
    return x.index_copy(-1, torch.cat([left, right]), turned)


def _scan(fault, q, k, x, adt, now, before, turns, state, following, pairing, dtype):
    """Arrays are [B, H, T, ·]. `now` is λ·dt, and `before` is (1 − λ)·dt."""
    length = x.shape[2]
    if not length:
        return x, state._replace(angle=state.angle % math.tau)
    # A token's own term is the same at any phase. Formed here, it adds no noise to θ's gradient.
    own = (q * k).sum(-1, keepdim=True) * now * x
    phases, angle = _phases(fault, turns, state.angle)
    q, k = (_rotated(fault, y, phases, pairing) for y in (q, k))
    last = k[:, :, -1], x[:, :, -1]
    ssm = state.ssm
    if fault != "resumed_trapezoid":
        ssm = ssm + before[:, :, :1] * state.v[..., None] * state.k[:, :, None]
    ahead = F.pad(before[:, :, 1:], (0, 0, 0, 1))
    if fault == "next_document" and following.shape[2]:
        ahead = torch.cat([before[:, :, 1:], following], 2)
    if fault == "chunk_edge":
        ahead = ahead * (torch.arange(1, length + 1) % CHUNK != 0)[:, None]
    q, k, x, adt, both = (chunked(y, CHUNK) for y in (q, k, x, adt, now + ahead))
    from_start, between = adt.cumsum(-2).exp(), decays_between(adt)
    weights = (between * both.mT).tril(-1)
    inflows = rounded(x * both * between[..., -1, :, None], dtype).mT @ k
    states = []
    for inflow, keep in zip(inflows.unbind(2), from_start[..., -1:, :].unbind(2), strict=True):
        states.append(rounded(ssm, dtype))
        ssm = inflow if fault == "one_hop" and len(states) > 1 else ssm * keep + inflow
    y = rounded(q @ k.mT * weights, dtype) @ x + q @ torch.stack(states, 2).mT * from_start
    return y.flatten(2, 3)[:, :, :length] + own, Mamba3State(ssm, angle.to(ssm.dtype), *last)


def _biased(fault, shared, bias):
    """shared [B, T, G, N] and bias [H, N] → [B, T, H, N]."""
    bias = bias.to(shared.dtype).expand(len(shared), 1, -1, -1)
    if fault == "bias_first_row":
        bias = torch.cat([bias[:1], bias[1:].detach()])
    return shared.repeat_interleave(bias.shape[2] // shared.shape[2], 2) + bias


def mamba3_siso(
    fault,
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
    angle_map="tanh_pi",
    pairing="interleaved",
    state=None,
    return_state=False,
    cu_seqlens=None,
):
    dtype, x = x.dtype, widened(x)
    batch, length, heads, width = x.shape
    q, k = _biased(fault, widened(c), c_bias), _biased(fault, widened(b), b_bias)
    adt, dt, trap = (y.to(x.dtype)[..., None] for y in (adt, dt, trap))
    if fault == "decay_floor":
        adt = substituted(adt, adt.clamp_min(-5))
    speed = (angle[:, :, None] if angle.ndim == 3 else angle).double()
    if angle_map == "tanh_pi":
        speed = math.pi * speed.tanh()
    turns = speed * (dt.detach() if fault == "constant_step" else dt)
    before = (-trap).sigmoid() * dt
    inputs = [y.transpose(1, 2) for y in (q, k, x, adt, trap.sigmoid() * dt, before, turns)]
    cuts = [0, length] if cu_seqlens is None else torch.as_tensor(cu_seqlens).tolist()
    if state is None:
        shapes = (width, k.shape[-1]), turns.shape[-1:], k.shape[-1:], (width,)
        state = [x.new_zeros(batch * (len(cuts) - 1), heads, *shape) for shape in shapes]
    starts = zip(*(part.to(x.dtype).chunk(len(cuts) - 1) for part in state), strict=True)
    ys, finals = [], []
    for (start, stop), first in zip(pairwise(cuts), starts, strict=True):
        parts = (y[:, :, start:stop] for y in inputs)
        following = before[:, stop : stop + 1].transpose(1, 2)
        y, final = _scan(fault, *parts, Mamba3State(*first), following, pairing, dtype)
        ys.append(y)
        finals.append(final)
    y = torch.cat(ys, 2).transpose(1, 2)
    skip = 0 if d is None else d.to(x.dtype)[:, None] * x
    gate = 1 if z is None else F.silu(widened(z))
    y = ((y + skip) * gate).to(dtype)
    if not return_state:
        return y
    return Mamba3Result(y, Mamba3State(*map(torch.cat, zip(*finals, strict=True))))


@witnesses
def _inputs(draw, length, *, batch=1, step=0.05, rate=0.5, resumed=False, cuts=None, **options):
    heads, width, size, pairs = 2, 16, 32, 8
    dt = step * (0.5 + draw.uniform(batch, length, heads))
    state = Mamba3State(
        0.3 * draw.normal(batch, heads, width, size),
        math.tau * draw.uniform(batch, heads, pairs),
        draw.normal(batch, heads, size),
        draw.normal(batch, heads, width),
    )
    return given(
        c=draw.normal(batch, length, 1, size),
        b=draw.normal(batch, length, 1, size),
        x=draw.normal(batch, length, heads, width),
        z=draw.normal(batch, length, heads, width),
        adt=-rate * dt,
        dt=dt,
        trap=draw.normal(batch, length, heads),
        angle=0.5 + draw.normal(batch, length, pairs),
        c_bias=1 + 0.1 * draw.normal(heads, size),
        b_bias=1 + 0.1 * draw.normal(heads, size),
        d=1 + 0.1 * draw.normal(heads),
        state=state if resumed else None,
        cu_seqlens=offsets(cuts),
        **options,
    )


FAULTS = planted(
    "mamba3_siso",
    mamba3_siso,
    chunk_edge=("a chunk's last key lacks the weight that the next token gives it", _inputs(96)),
    next_document=(
        "a document's final state takes a weight from the next document's first token",
        _inputs(80, cuts=[0, 50, 80], return_state=True),
    ),
    phase_restart=("the phase starts again from zero after 2,048 tokens", _inputs(2080)),
    short_period=("the phase is wrapped at 6.28", _inputs(256, step=0.1)),
    resumed_trapezoid=(
        "a resumed scan leaves out the state's last key and value",
        _inputs(16, resumed=True),
    ),
    near_half=(
        "with half pairing and a partial rotation, j is paired with j + A",
        _inputs(32, pairing="half"),
    ),
    decay_floor=("the log of a token's decay is clamped at −5", _inputs(32, step=0.5, rate=8.0)),
    constant_step=("dt's gradient lacks the part from the rotation", _inputs(16, step=0.02)),
    bias_first_row=("the biases' gradients cover the batch's first row", _inputs(16, batch=2)),
    one_hop=(
        "from the third chunk on, the state holds only the chunk before",
        _inputs(192, rate=0.8),
    ),
)
