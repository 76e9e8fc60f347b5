"""Gated DeltaNet by chunks, in the WY form (Yang et al., arXiv 2412.06464)."""

from itertools import pairwise

import torch

from .machine import chunked, decays_between, overwrite, rounded, substituted, widened
from .tables import SIDE_EFFECT, given, offsets, planted, witnesses

CHUNK = 64
SEGMENT = 16
"""Chunks between the states that backward starts from."""


def _unit(fault, x):
    factor = (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return x * (factor.detach() if fault == "constant_norm" else factor)


def _decays(fault, log_decay):
    """From the chunk's start to each token, and between each pair of its tokens."""
    sums = log_decay.cumsum(-2)
    if fault == "half_sums":
        sums = substituted(sums, rounded(sums, torch.bfloat16))
        return sums.exp(), (sums - sums.mT).tril().exp().tril()
    if fault == "factored_decay":
        between = sums.float().exp() * (-sums.mT).float().exp()
        return sums.exp(), between.tril().to(sums.dtype)
    return sums.exp(), decays_between(log_decay)


def _inverse(fault, a):
    """(I + a)⁻¹, for a strictly lower triangle."""
    eye = torch.eye(CHUNK, dtype=a.dtype)
    if fault == "short_series":
        square = a @ a
        return (eye - a) @ (eye + square) @ (eye + square @ square)
    return torch.linalg.solve_triangular(a, eye.expand_as(a), upper=False, unitriangular=True)


def _scan(fault, q, k, v, beta, log_decay, state, dtype):
    length = q.shape[2]
    if not length:
        return v, state * 0 if fault == "empty_state" else state
    if fault == "tail_gate":
        log_decay = log_decay[:, :, torch.arange(length + -length % CHUNK).clamp_max(length - 1)]
    q, k, v, beta, log_decay = (chunked(x, CHUNK) for x in (q, k, v, beta, log_decay))
    from_start, between = _decays(fault, log_decay)
    columns = 128 if fault == "narrow_keys" else None
    overlaps = k[..., :columns] @ k[..., :columns].mT
    inverse = rounded(_inverse(fault, (overlaps * beta * between).tril(-1)), dtype)
    written = v * beta
    if fault == "narrow_dbeta":
        written = torch.cat([written[..., :128], v[..., 128:] * beta.detach()], -1)
    u = inverse @ rounded(written, dtype)
    w = rounded(inverse @ rounded(k * beta * from_start, dtype), dtype)
    scores = rounded(q @ k.mT * between, dtype)
    to_end = rounded(k * between[..., -1, :, None], dtype)
    whole = from_start[..., -1:, :]
    if fault == "constant_carry":
        whole = whole.detach()
    states, news = [], []
    steps = zip(*(x.unbind(2) for x in (u, w, to_end, whole)), strict=True)
    for index, (u_chunk, w_chunk, k_chunk, keep) in enumerate(steps):
        if fault == "cut_gradient" and index and index % SEGMENT == 0:
            state = state.detach()
        states.append(rounded(state, dtype))
        news.append(rounded(u_chunk - w_chunk @ states[-1], dtype))
        state = state * keep + k_chunk.mT @ news[-1]
        if fault == "half_state":
            state = rounded(state, torch.bfloat16)
    out = q @ torch.stack(states, 2) * from_start + scores @ torch.stack(news, 2)
    return out.flatten(2, 3)[:, :, :length], state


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
        raise NotImplementedError("a decay for each row of the state")
    dtype = value.dtype
    q, k, v = map(widened, (query, key, value))
    if l2norm:
        q, k = (rounded(_unit(fault, x), dtype) for x in (q, k))
    heads = torch.arange(v.shape[1])
    heads = heads % k.shape[1] if fault == "tiled_heads" else heads // (v.shape[1] // k.shape[1])
    if fault == "beta_limit":
        beta = beta.clamp_max(1)
    inputs = q[:, heads], k[:, heads], v, *(x.to(v.dtype)[..., None] for x in (beta, log_decay))
    cuts = [0, v.shape[2]] if cu_seqlens is None else torch.as_tensor(cu_seqlens).tolist()
    if initial_state is None:
        states = v.new_zeros(len(v) * (len(cuts) - 1), v.shape[1], k.shape[-1], v.shape[-1])
    else:
        states = initial_state.to(v.dtype, copy=True)
    outs, finals = [], []
    for (start, stop), state in zip(pairwise(cuts), states.chunk(len(cuts) - 1), strict=True):
        out, final = _scan(fault, *(x[:, :, start:stop] for x in inputs), state, dtype)
        outs.append(out)
        finals.append(final)
    out, final = torch.cat(outs, 2), torch.cat(finals)
    if fault == "final_gradient" and initial_state is None:
        final = substituted(final * 0, final)
    if fault == "state_in_place" and initial_state is not None:
        overwrite(initial_state, final)
    scale = k.shape[-1] ** -0.5 if query_scale is None else query_scale
    return (out * scale).to(dtype), final


@witnesses
def _inputs(
    draw,
    length,
    *,
    heads=(1, 2),
    width=64,
    value_width=32,
    rate=0.02,
    shared=0.0,
    beta=1.0,
    state=False,
    cuts=None,
):
    """`shared` gives the keys a common direction, as a SiLU before them does."""
    keys, values = heads
    sequences = len(cuts) - 1 if cuts else 1
    return given(
        query=draw.normal(1, keys, length, width),
        key=draw.normal(1, keys, length, width) + shared,
        value=draw.normal(1, values, length, value_width),
        beta=beta * draw.normal(1, values, length).sigmoid(),
        log_decay=-2 * rate * draw.uniform(1, values, length),
        initial_state=0.3 * draw.normal(sequences, values, width, value_width) if state else None,
        l2norm=True,
        cu_seqlens=offsets(cuts),
    )


FAULTS = planted(
    "chunk_gated_delta_rule",
    chunk_gated_delta_rule,
    half_sums=("the running sums of the gates are stored in bfloat16", _inputs(128, rate=0.1)),
    factored_decay=(
        "a decay is formed as exp(sum to i)·exp(−sum to j), which overflows for strong gates",
        _inputs(64, rate=2.0),
    ),
    tail_gate=(
        "the last chunk is filled with its last gate, so the final state decays too far",
        _inputs(100, rate=0.005),
    ),
    half_state=("the state is carried between chunks in bfloat16", _inputs(512, rate=0.002)),
    cut_gradient=(
        "the state's gradient does not cross from one segment of 1,024 tokens to the one before",
        _inputs(1100, rate=0.005),
    ),
    constant_carry=(
        "the gates' gradient lacks the part from the decay of the carried state",
        _inputs(192, rate=0.02),
    ),
    final_gradient=("the final state's gradient is dropped without an initial state", _inputs(40)),
    short_series=(
        "the triangle is inverted by eight terms of its series, too few for keys that are alike",
        _inputs(64, shared=0.4),
    ),
    tiled_heads=("value head j reads key head j mod H", _inputs(24, heads=(2, 4))),
    constant_norm=("backward takes the lengths of q and k for constants", _inputs(24, width=128)),
    empty_state=(
        "an empty sequence gives a zero state, not the one it was given",
        _inputs(48, state=True, cuts=[0, 20, 20, 48]),
    ),
    beta_limit=("beta is clamped to 1, though it may reach 2", _inputs(48, beta=2.0)),
    narrow_keys=("products of keys with keys cover only 128 columns", _inputs(64, width=256)),
    narrow_dbeta=(
        "beta's gradient covers only 128 of the values' columns",
        _inputs(64, value_width=256),
    ),
    state_in_place=(
        "the final state is written over the initial one",
        _inputs(24, state=True),
        SIDE_EFFECT,
    ),
)
