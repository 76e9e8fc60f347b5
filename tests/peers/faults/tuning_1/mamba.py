"""Mamba-3's scan in chunks, by state space duality (Dao and Gu, arXiv 2405.21060).

Token t's input is weighed by λ_t·dt_t in its own output, and by that plus (1 − λ_(t+1))·dt_(t+1)
in all later ones. That makes the trapezoid rule an ordinary scan.
"""

import math

import torch
from torch.nn.functional import pad, silu

from ruda_np.ops import Mamba3State
from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import chunked, decays_between, rounded, spans, wide
from tests.peers.faults.tuning_1.witnesses import Draws, given, offsets_of, planter

CHUNK = 64


def mamba3_siso(
    fault, c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d, *, angle_map="tanh_pi",
    pairing="interleaved", state=None, return_state=False, cu_seqlens=None,
):  # fmt: skip
    dtype, (batch, tokens, heads, width), size = x.dtype, x.shape, c.shape[-1]
    x, z, adt, dt, trap, angle, d = map(wide, (x, z, adt, dt, trap, angle, d))
    q, k = (wide(part).repeat_interleave(heads // part.shape[2], 2) for part in (c, b))
    b_bias = wide(b_bias).expand(batch, tokens, heads, size)
    if fault == BIAS_GRADIENT_OF_WHOLE_CHUNKS and tokens > CHUNK:
        whole = tokens // CHUNK * CHUNK
        b_bias = torch.cat([b_bias[:, :whole], b_bias[:, whole:].detach()], 1)
    q, k = q + wide(c_bias), k + b_bias
    speed = math.pi * angle.tanh() if angle_map == "tanh_pi" else angle
    turns = speed if speed.ndim == 4 else speed[:, :, None]
    turns = turns * (dt.detach() if fault == DT_MISSES_THE_ANGLE else dt)[..., None]
    now, before = trap.sigmoid() * dt, (-trap).sigmoid() * dt
    series = [part.transpose(1, 2) for part in (q, k, x, adt, now, before, turns)]
    shapes = (width, size), (turns.shape[-1],), (size,), (width,)
    outputs, finals = [], []
    for index, span in enumerate([slice(0, tokens)] if cu_seqlens is None else spans(cu_seqlens)):
        if state is None:
            carried = Mamba3State(*(x.new_zeros(batch, heads, *shape) for shape in shapes))
        else:
            rows = slice(index * batch, (index + 1) * batch)
            carried = Mamba3State(*(part[rows].to(x.dtype) for part in state))
        if fault == LAST_INPUT_CROSSES_DOCUMENTS and state is None and finals:
            carried = carried._replace(k=finals[-1].k, v=finals[-1].v)
        if span.start < span.stop:
            output, carried = _scan(
                fault, dtype, pairing, carried, *(s[:, :, span] for s in series)
            )
            outputs.append(output.transpose(1, 2))
        finals.append(carried._replace(angle=carried.angle % math.tau))
    y = torch.cat(outputs or [x], 1)
    skip, gate = 0 if d is None else d[:, None] * x, 1 if z is None else silu(z)
    y = (y * gate + skip if fault == SKIP_AFTER_GATE else (y + skip) * gate).to(dtype)
    return (y, Mamba3State(*map(torch.cat, zip(*finals, strict=True)))) if return_state else y


def _angles(fault, start, turns):
    """The running angle, wrapped from chunk to chunk so that float32 holds it."""
    circle = 6.28 if fault == SHORT_TWO_PI else math.tau
    within, starts = chunked(turns, CHUNK).cumsum(3), []
    for total in within[:, :, :, -1].unbind(2):
        starts.append(start)
        start = start + total
        start = rounded(start, torch.bfloat16) if fault == ANGLE_IN_BFLOAT16 else start % circle
    return (within + torch.stack(starts, 2)[:, :, :, None]).flatten(2, 3)[:, :, : turns.shape[2]]


def _rotated(fault, x, angles, pairing):
    pairs = torch.arange(angles.shape[-1])
    if pairing == "interleaved":
        first, second = 2 * pairs, 2 * pairs + 1
    else:
        first, second = (
            pairs,
            pairs + (len(pairs) if fault == HALF_OF_ROTATED else x.shape[-1] // 2),
        )
    cos, sin, a, b = angles.cos(), angles.sin(), x[..., first], x[..., second]
    return x.index_copy(-1, first, a * cos - b * sin).index_copy(-1, second, a * sin + b * cos)


def _scan(fault, dtype, pairing, carried, q, k, x, adt, now, before, turns):
    tokens, angles = x.shape[2], _angles(fault, carried.angle, turns)
    # A token's own term is the same at any angle. Formed first, it adds no noise to their gradient.
    own, unrotated = ((q * k).sum(-1) * now)[..., None] * x, k[:, :, -1]
    q, k = (_rotated(fault, part, angles, pairing) for part in (q, k))
    last = k[:, :, -1], x[:, :, -1]
    if fault == SAVED_KEY_NOT_ROTATED:
        last = unrotated, last[1]
    state = carried.ssm
    if fault != CARRIED_INPUT_IGNORED:
        state = state + before[:, :, :1, None] * carried.v[..., None] * carried.k[:, :, None]
    later = pad(before[..., 1:], (0, 1))
    if fault == NO_LOOK_PAST_CHUNK:
        later = later * (torch.arange(1, tokens + 1) % CHUNK != 0)
    q, k = rounded(q, dtype), rounded(k, dtype)
    q, k, x, adt, weight = (chunked(part, CHUNK) for part in (q, k, x, adt, now + later))
    between, so_far = decays_between(adt), adt.cumsum(-1).exp()[..., None]
    mixing = (between * weight[..., None, :]).tril(-1)
    gains = rounded(x * (between[..., -1, :] * weight)[..., None], dtype).mT @ k
    starts, decays = [], so_far[..., -1:, :]
    if fault == CHUNK_DECAY_IN_BFLOAT16:
        decays = rounded(decays, torch.bfloat16)
    for index, (gain, decay) in enumerate(zip(gains.unbind(2), decays.unbind(2), strict=True)):
        starts.append(rounded(state, dtype))
        if fault == NO_DECAY_AT_SEGMENT and index % 8 == 7:
            decay = 1
        state = state * decay + gain
    y = rounded(q @ k.mT * mixing, dtype) @ x + q @ torch.stack(starts, 2).mT * so_far
    return y.flatten(2, 3)[:, :, :tokens] + own, Mamba3State(state, angles[:, :, -1], *last)


def _inputs(tokens=40, pairs=8, decay=1.0, drift=0.0, state=False, lengths=None, **options):
    draw, heads, size, width = Draws(), 2, 32, 16
    dt = draw.uniform(math.log(0.01), math.log(0.1), 1, tokens, heads).exp()
    carried = Mamba3State(
        0.3 * draw.normal(1, heads, width, size),
        draw.uniform(0, math.tau, 1, heads, pairs),
        draw.normal(1, heads, size),
        draw.normal(1, heads, width),
    )
    return given(
        c=draw.normal(1, tokens, 1, size),
        b=draw.normal(1, tokens, 1, size),
        x=draw.normal(1, tokens, heads, width),
        z=draw.normal(1, tokens, heads, width),
        adt=-decay * dt,
        dt=dt,
        trap=draw.normal(1, tokens, heads),
        angle=draw.normal(1, tokens, pairs) + drift,
        c_bias=1 + 0.1 * draw.normal(heads, size),
        b_bias=1 + 0.1 * draw.normal(heads, size),
        d=1 + 0.1 * draw.normal(heads),
        state=carried if state else None,
        cu_seqlens=offsets_of(lengths),
        **options,
    )


FAULTS = Registry()
plant = planter(FAULTS, mamba3_siso, _inputs)

BIAS_GRADIENT_OF_WHOLE_CHUNKS = plant("b_bias's gradient omits a last, partial chunk", tokens=260)
DT_MISSES_THE_ANGLE = plant("dt's gradient omits the rotation")
LAST_INPUT_CROSSES_DOCUMENTS = plant(
    "with no state, the trapezoid reaches into the document before", lengths=[25, 15]
)
SKIP_AFTER_GATE = plant("the skip term is added after the gate")
SHORT_TWO_PI = plant("the angle wraps at 6.28", tokens=200, drift=1.0)
ANGLE_IN_BFLOAT16 = plant("the angle is carried unwrapped in bfloat16", tokens=640, drift=1.0)
HALF_OF_ROTATED = plant("half pairing spans only the rotated entries", pairing="half")
SAVED_KEY_NOT_ROTATED = plant("the state's key is saved before rotation", return_state=True)
CARRIED_INPUT_IGNORED = plant("the given state's last key and value are ignored", state=True)
NO_LOOK_PAST_CHUNK = plant("a chunk's last token loses its second trapezoid term", tokens=100)
CHUNK_DECAY_IN_BFLOAT16 = plant("a chunk's decay is stored in bfloat16", tokens=512, decay=0.02)
NO_DECAY_AT_SEGMENT = plant(
    "the state skips its decay in each eighth chunk", tokens=560, decay=0.05
)
