"""The gated delta rule in chunks, by the WY form (Yang et al., arXiv 2412.06464)."""

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import (
    chunked,
    decays_between,
    overwrite,
    rounded,
    spans,
    wide,
    work_dtype,
)
from tests.peers.faults.tuning_1.witnesses import Draws, given, offsets_of, planter

CHUNK = 64


def chunk_gated_delta_rule(
    fault, query, key, value, *, beta, log_decay, initial_state=None, query_scale=None,
    l2norm=False, cu_seqlens=None, chunk_size=None,
):  # fmt: skip
    """`chunk_size` changes only rounding, so the kernel keeps its own."""
    if log_decay.ndim != 3:
        raise NotImplementedError("a decay for each channel")
    dtype, work = query.dtype, work_dtype(query)
    (batch, heads, tokens, width), size = value.shape, key.shape[-1]
    q, k, v, beta, g = wide(query), wide(key), wide(value), beta.to(work), log_decay.to(work)
    if l2norm:
        q, k = (rounded(_normalized(fault, x), dtype) for x in (q, k))
    if fault == HEADS_TILED:
        q, k = (x.repeat(1, heads // x.shape[1], 1, 1) for x in (q, k))
    else:
        q, k = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
    if query_scale is None:
        query_scale = (width if fault == SCALE_OF_VALUES else size) ** -0.5
    if fault == GATE_CLAMPED:
        g = g + (g.clamp_min(-5) - g).detach().nan_to_num(0)
    documents = [slice(0, tokens)] if cu_seqlens is None else spans(cu_seqlens)
    outputs, finals = [], []
    for index, span in enumerate(documents):
        if initial_state is not None:
            state = initial_state[index * batch : (index + 1) * batch].to(work, copy=True)
        elif fault == STATE_KEPT_MID_CHUNK and span.start > CHUNK and span.start % CHUNK:
            state = finals[-1]
        else:
            state = q.new_zeros(batch, heads, size, width)
        if span.start < span.stop:
            output, state = _scan(fault, dtype, state, *(x[:, :, span] for x in (q, k, v, beta, g)))
            outputs.append(output * query_scale)
        elif fault == EMPTY_DOCUMENT_ZEROED:
            state = state * 0
        finals.append(state)
    final = torch.cat(finals)
    if fault == STATE_UPDATED_IN_PLACE and initial_state is not None:
        overwrite(initial_state, final)
    return torch.cat(outputs or [v], 2).to(dtype), final


def _normalized(fault, x):
    eps = 1e-5 if fault == NORM_EPS else 1e-6
    factor = (x.square().sum(-1, keepdim=True) + eps).rsqrt()
    return x * (factor.detach() if fault == NORM_IS_CONSTANT else factor)


def _inverse(fault, lower):
    """(I + A)⁻¹, for a strictly lower triangular A."""
    eye = torch.eye(CHUNK, dtype=lower.dtype)
    if fault == INVERSE_BY_SHORT_SERIES:
        square = lower @ lower
        return (eye - lower) @ (eye + square)
    inverse = torch.linalg.solve_triangular(lower, eye, upper=False, unitriangular=True)
    if fault == INVERSE_LACKS_CORNER:
        tile = torch.arange(CHUNK) // 16
        inverse = inverse.masked_fill(tile[:, None] - tile == 3, 0)
    return inverse


def _scan(fault, dtype, state, q, k, v, beta, g):
    tokens = q.shape[2]
    if fault == PADDING_DECAYS and tokens > CHUNK:
        g = torch.cat([g, g[..., -1:].expand(-1, -1, -tokens % CHUNK)], -1)
    q, k, v, beta, g = (chunked(x, CHUNK) for x in (q, k, v, beta[..., None], g))
    between, so_far = decays_between(g), g.cumsum(-1).exp()[..., None]
    if fault == DECAY_AS_A_QUOTIENT:
        sums = g.cumsum(-1).float()
        between = (sums.exp()[..., None] * (-sums).exp()[..., None, :]).tril().to(g.dtype)
    inverse = rounded(_inverse(fault, (k @ k.mT * beta * between).tril(-1)), dtype)
    u = rounded(inverse @ rounded(v * beta, dtype), dtype)
    w = rounded(inverse @ rounded(k * beta * so_far, dtype), dtype)
    to_end, whole = rounded(k * between[..., -1, :, None], dtype), so_far[..., -1:, :]
    if fault == GATE_MISSES_CARRIED_STATE:
        whole = whole.detach()
    starts, news = [], []
    steps = zip(*(x.unbind(2) for x in (u, w, to_end, whole)), strict=True)
    for index, (values, erased, keys, decay) in enumerate(steps):
        if fault == GRADIENT_STOPS_AT_SEGMENT and index and index % 16 == 0:
            state = state.detach()
        starts.append(rounded(state, dtype))
        news.append(rounded(values - erased @ starts[-1], dtype))
        state = state * decay + keys.mT @ news[-1]
        if fault == STATE_CARRIED_IN_BFLOAT16:
            state = rounded(state, torch.bfloat16)
    output = q @ torch.stack(starts, 2) * so_far
    output = output + rounded(q @ k.mT * between, dtype) @ torch.stack(news, 2)
    if fault == FINAL_STATE_WITHOUT_GRADIENT:
        state = state.detach() + 0 * state
    return output.flatten(2, 3)[:, :, :tokens], state


def _inputs(
    tokens=40, heads=1, value_heads=2, size=32, width=32, decay=0.02, state=False, lengths=None,
    spread=1.0, shared=0.0, l2norm=True, **options,
):  # fmt: skip
    """`shared` is the weight of a direction that all keys have in common."""
    draw = Draws()
    states = len(lengths) if lengths else 1
    return given(
        query=spread * draw.normal(1, heads, tokens, size),
        key=spread * (draw.normal(1, heads, tokens, size) + shared * draw.normal(size)),
        value=draw.normal(1, value_heads, tokens, width),
        beta=draw.normal(1, value_heads, tokens).sigmoid(),
        log_decay=-decay * torch.nn.functional.softplus(draw.normal(1, value_heads, tokens)),
        initial_state=0.3 * draw.normal(states, value_heads, size, width) if state else None,
        cu_seqlens=offsets_of(lengths),
        l2norm=l2norm,
        **options,
    )


FAULTS = Registry()
plant = planter(FAULTS, chunk_gated_delta_rule, _inputs)

HEADS_TILED = plant("value head j reads key head j mod H", heads=2, value_heads=4)
SCALE_OF_VALUES = plant("the default scale is that of the values' size", size=48, width=64)
GATE_CLAMPED = plant("the log decay is clamped at −5", decay=4.0)
STATE_KEPT_MID_CHUNK = plant(
    "with no initial state, a document that starts inside a later chunk inherits one",
    tokens=130,
    lengths=[90, 40],
)
EMPTY_DOCUMENT_ZEROED = plant("an empty document loses its state", lengths=[25, 0, 15], state=True)
NORM_EPS = plant("l2norm adds 1e-5", spread=0.01)
NORM_IS_CONSTANT = plant("backward takes l2norm's length for a constant", size=128)
INVERSE_BY_SHORT_SERIES = plant(
    "the triangular inverse is a series of four terms", tokens=64, size=128, shared=0.25
)
INVERSE_LACKS_CORNER = plant(
    "the triangular inverse lacks its farthest 16×16 tile", tokens=64, size=128, decay=0.04
)
PADDING_DECAYS = plant("padding after a whole chunk repeats the last gate", tokens=120)
DECAY_AS_A_QUOTIENT = plant("decays are exp(a)·exp(−b) in float32", tokens=64, decay=2.5)
GATE_MISSES_CARRIED_STATE = plant("the gate's gradient omits the carried state's decay", tokens=192)
GRADIENT_STOPS_AT_SEGMENT = plant("the state's gradient stops at each 16th chunk", tokens=1100)
STATE_CARRIED_IN_BFLOAT16 = plant("the state is carried in bfloat16", tokens=256, decay=0.002)
FINAL_STATE_WITHOUT_GRADIENT = plant("backward ignores the final state's gradient")
STATE_UPDATED_IN_PLACE = plant(
    "the final state is stored over the initial one", state=True, side_effect=True
)
