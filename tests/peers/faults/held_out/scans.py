"""The gated delta rule and Mamba-3, by chunks of 64 tokens."""

import math

import torch
import torch.nn.functional as F

from ..planting import Registry
from .parts import (
    BF16,
    blocks,
    gradient_times,
    normal,
    overwrite,
    planted,
    rounded,
    spans,
    uniform,
    wide,
)

FAULTS = Registry()
CHUNK = 64


def _decays(g):
    """[i, j] = exp(g[j + 1] + … + g[i]) for j ≤ i, summed directly so that nothing cancels."""
    return g[..., None].expand(*g.shape, g.shape[-1]).tril(-1).cumsum(-2).exp().tril()


def _draw_delta(t=160, heads=(1, 1), d=32, rate=0.02, cuts=None, state=False, gain=1.0):
    return {
        "query": gain * normal(1, heads[0], t, d),
        "key": gain * normal(1, heads[0], t, d),
        "value": normal(1, heads[1], t, 16),
        "beta": normal(1, heads[1], t).sigmoid(),
        "log_decay": -rate * normal(1, heads[1], t).exp(),
        "initial_state": normal(len(cuts) - 1 if cuts else 1, heads[1], d, 16) if state else None,
        "cu_seqlens": cuts and torch.tensor(cuts),
        "l2norm": True,
    }


@planted(
    FAULTS,
    "chunk_gated_delta_rule",
    _draw_delta,
    side_effects=["in_place"],
    padded_gate=("A partial later chunk applies its last gate twice", {"t": 100, "rate": 0.08}),
    inverse=(
        "The triangular inverse leaves out the corner between a chunk's first and last 16 tokens",
        {"t": 64, "d": 128},
    ),
    state=("The state is carried between chunks in bfloat16", {"t": 512, "rate": 0.002}),
    segment=("The state's gradient stops at every eighth chunk", {"t": 600}),
    heads=("Value heads take key heads in turn, not in runs", {"t": 20, "heads": (2, 4)}),
    eps=("The L2 norm adds its epsilon outside the root", {"t": 40, "gain": 0.002}),
    first_state=(
        "Every packed sequence starts from the first initial state",
        {"t": 40, "cuts": [0, 25, 40], "state": True},
    ),
    ratio=("Decays in a chunk are quotients of float32 exponentials", {"t": 64, "rate": 1.5}),
    dg=("The gate's gradient lacks the decay of the carried state", {"t": 200, "rate": 0.025}),
    keys=("The state's correction reads only 128 key channels", {"t": 100, "d": 192}),
    cumsum=("The gates' running sum is stored in bfloat16", {"t": 128, "rate": 0.25}),
    in_place=("The final state is stored over the initial state", {"t": 20, "state": True}),
)
def chunk_gated_delta_rule(
    fault,
    query,
    key,
    value,
    *,
    beta,
    log_decay,
    initial_state=None,
    query_scale=None,
    l2norm=False,
    cu_seqlens=None,
):
    if log_decay.ndim != 3:
        raise NotImplementedError("one decay a head")
    dtype, (batch, heads, length, width), d = query.dtype, value.shape, key.shape[-1]
    q, k, v = map(wide, (query, key, value))
    beta, g = beta.to(q.dtype), log_decay.to(q.dtype)
    if l2norm and fault == "eps":
        q, k = (x / (x.norm(dim=-1, keepdim=True) + 1e-6) for x in (q, k))
    elif l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    head = torch.arange(heads)
    head = head % q.shape[1] if fault == "heads" else head // (heads // q.shape[1])
    q, k = q[:, head] * (d**-0.5 if query_scale is None else query_scale), k[:, head]

    def chunk(s, q, k, v, beta, g, later):
        decays, entry = _decays(g), g.cumsum(-1)[..., None]
        if fault == "cumsum":
            entry = entry + (rounded(entry, BF16) - entry).detach()
            decays = (entry - entry.mT).tril().exp().tril()
        entry = entry.exp()
        if fault == "ratio":
            decays = (entry.float() / entry.float().mT).tril().to(q.dtype)
        eye = torch.eye(g.shape[-1], dtype=q.dtype)
        a = (beta[..., None] * (k @ k.mT) * decays).tril(-1)
        inverse = torch.linalg.solve_triangular(eye + a, eye, upper=False, unitriangular=True)
        if fault == "inverse":
            block = torch.arange(len(eye)) // 16
            inverse = inverse * (block[:, None] - block < 3)
        operand, read = rounded(s, dtype), 128 if fault == "keys" else d
        miss = v - entry * (k[..., :read] @ operand[..., :read, :])
        u = rounded(rounded(inverse, dtype) @ (beta[..., None] * miss), dtype)
        out = entry * (q @ operand) + rounded(q @ k.mT * decays, dtype) @ u
        carry = entry[..., -1:, :].detach() if fault == "dg" else entry[..., -1:, :]
        s = carry * s + (k * decays[..., -1, :, None]).mT @ u
        if fault == "padded_gate" and later and len(eye) < CHUNK:
            s = s * g[..., -1:, None].exp()
        return out, s + (rounded(s, BF16) - s).detach() if fault == "state" else s

    outputs, finals = [v[:, :, :0]], []
    for n, span in enumerate(spans([0, length] if cu_seqlens is None else cu_seqlens)):
        s = q.new_zeros(batch, heads, d, width)
        if initial_state is not None:
            n = 0 if fault == "first_state" else n
            s = s + initial_state[n * batch : (n + 1) * batch].to(q.dtype)
        if span.stop > span.start:
            pieces = (x[:, :, span].split(CHUNK, 2) for x in (q, k, v, beta, g))
            for index, piece in enumerate(zip(*pieces, strict=True)):
                s = gradient_times(s, 0) if fault == "segment" and index and index % 8 == 0 else s
                out, s = chunk(s, *piece, later=index > 0)
                outputs.append(out)
        finals.append(s)
    final = torch.cat(finals)
    if fault == "in_place" and initial_state is not None:
        overwrite(initial_state, final)
    return torch.cat(outputs, 2).to(dtype), final


def _draw_mamba(t=160, n=16, pairs=4, rate=0.3, step=0.1, skip=0.3, **options):
    dt = uniform(step / 10, step, 1, t, 2)
    return {
        "c": normal(1, t, 1, n),
        "b": normal(1, t, 1, n),
        "x": normal(1, t, 2, 16),
        "z": normal(1, t, 2, 16),
        "adt": -rate * dt,
        "dt": dt,
        "trap": normal(1, t, 2),
        "angle": 0.5 + normal(1, t, pairs),
        "c_bias": 1 + 0.1 * normal(2, n),
        "b_bias": 1 + 0.1 * normal(2, n),
        "d": skip * normal(2),
        **options,
    }


@planted(
    FAULTS,
    "mamba3_siso",
    _draw_mamba,
    edge=("A chunk's last token loses the trapezoid's second half", {"rate": 0.1}),
    leak=(
        "Packed documents pass on their state when they end on a chunk edge",
        {"t": 100, "cu_seqlens": torch.tensor([0, 64, 100])},
    ),
    phase=("The phase is stored in float16 and never reduced modulo 2π", {"t": 1024, "step": 0.2}),
    half=("Half pairing takes its partner A entries on, not N/2", {"t": 24, "pairing": "half"}),
    ddt=("The step's gradient lacks the rotation of later chunks", {"t": 130}),
    dd=("The skip's gradient leaves out a partial chunk after the first", {"t": 260}),
    floor=("Log decays are floored at −2", {"t": 40, "rate": 8, "step": 0.5}),
    ungated=("Without a gate, the skip term is dropped", {"t": 24, "z": None, "skip": 0.02}),
)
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
    cu_seqlens=None,
):
    dtype, (batch, length, heads, width), n = x.dtype, x.shape, c.shape[-1]
    x, adt, dt, trap = (wide(a).transpose(1, 2) for a in (x, adt, dt, trap))
    q, k = (
        wide(a).repeat_interleave(heads // a.shape[2], 2).transpose(1, 2) + wide(bias)[:, None]
        for a, bias in ((c, c_bias), (b, b_bias))
    )
    rate = wide(angle)[:, None] if angle.ndim == 3 else wide(angle).transpose(1, 2)
    rate = math.pi * rate.tanh() if angle_map == "tanh_pi" else rate
    adt = adt.clamp_min(-2) if fault == "floor" else adt
    pair = torch.arange(angle.shape[-1])
    gap = len(pair) if fault == "half" else n // 2
    first, second = (2 * pair, 2 * pair + 1) if pairing == "interleaved" else (pair, pair + gap)

    def turn(a, phase):
        cos, sin, u, w = phase.cos(), phase.sin(), a[..., first], a[..., second]
        turned = torch.cat([u * cos - w * sin, u * sin + w * cos], -1)
        # Kept wide, like the state: the angle's gradient is a long sum of terms that cancel.
        return a.index_copy(-1, torch.cat([first, second]), turned)

    outputs, leak = [x[:, :, :0]], False
    for span in spans([0, length] if cu_seqlens is None else cu_seqlens):
        if not leak:
            s, start = x.new_zeros(batch, heads, n, width), 0
        size = span.stop - span.start
        now = trap[..., span].sigmoid() * dt[..., span]
        late = F.pad((-trap[..., span]).sigmoid() * dt[..., span], (0, 1))[..., 1:]
        if fault == "edge":
            late = late * (torch.arange(size) % CHUNK != CHUNK - 1)
        for part in blocks(size, CHUNK):
            at = slice(span.start + part.start, span.start + part.stop)
            step, g, v = dt[..., at, None], adt[..., at], x[:, :, at]
            phase = start + (rate[:, :, at] * step).cumsum(2)
            start = start + (rate[:, :, at] * (step.detach() if fault == "ddt" else step)).sum(
                2, keepdim=True
            )
            if fault == "phase":
                phase = phase + (rounded(phase, torch.float16) - phase).detach()
            else:
                start = start.fmod(2 * math.pi)
            qs, ks = turn(q[:, :, at], phase), turn(k[:, :, at], phase)
            decays, entry = _decays(g), g.cumsum(-1).exp()[..., None]
            weights = (decays * (now + late)[..., None, part]).tril(-1)
            y = rounded(qs @ ks.mT * weights, dtype) @ v + entry * (qs @ s)
            # A token's own rotation cancels, so its term is formed without it.
            y = y + ((q[:, :, at] * k[:, :, at]).sum(-1) * now[..., part])[..., None] * v
            kept = decays[..., -1, :] * (now + late)[..., part]
            s = entry[..., -1:, :] * s + ks.mT @ (v * kept[..., None])
            if d is not None and not (fault == "ungated" and z is None):
                lost = fault == "dd" and part.start and g.shape[-1] < CHUNK
                y = y + wide(d.detach() if lost else d)[:, None, None] * v
            outputs.append(y)
        leak = fault == "leak" and size and span.stop % CHUNK == 0
    y = torch.cat(outputs, 2).transpose(1, 2)
    return (y if z is None else y * F.silu(wide(z))).to(dtype)
