"""Rotary embeddings from a table of cosines and sines (Su et al., arXiv 2104.09864)."""

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import overwrite, rounded, wide, work_dtype
from tests.peers.faults.tuning_1.witnesses import Draws, given, planter

_FREQUENCIES = {}


def rope(
    fault, x, num_heads, head_dim, theta_base=10000.0, position_offset=0, *, rotary_dim=None,
    positions=None, inverse_frequencies=None, scale=1.0, interleaved=False,
):  # fmt: skip
    turned = head_dim if rotary_dim is None else rotary_dim
    heads = x if x.ndim == 4 else x.unflatten(-1, (num_heads, head_dim))
    if inverse_frequencies is None:
        span = head_dim if fault == EXPONENT_OF_WHOLE_HEAD else turned
        frequencies = theta_base ** (-torch.arange(0, turned, 2, dtype=torch.float64) / span)
        if fault == CACHED_WITHOUT_BASE:
            frequencies = _FREQUENCIES.setdefault(turned, frequencies)
    else:
        frequencies = torch.as_tensor(inverse_frequencies, dtype=torch.float64).detach()
    if fault == FREQUENCIES_IN_FLOAT16:
        frequencies = rounded(frequencies, torch.float16)
    if positions is None:
        places = torch.arange(heads.shape[-3]) + position_offset
    else:
        places = torch.as_tensor(positions).long()
        places = places + (0 if fault == POSITIONS_WITHOUT_OFFSET else position_offset)
        if fault == FIRST_ROWS_POSITIONS and places.ndim == 2:
            places = places[:1]
    places = places.double()
    if fault == POSITIONS_IN_FLOAT16:
        places = rounded(places, torch.float16)
    angles = places[..., None, None] * frequencies
    cos, sin = ((scale * table).to(work_dtype(x)) for table in (angles.cos(), angles.sin()))
    y = _Rotation.apply(fault, interleaved, scale, heads, cos, sin).reshape(x.shape)
    if fault == TURNS_IN_PLACE:
        overwrite(x, y)
    return y


def _turn(fault, interleaved, x, cos, sin):
    pairs = cos.shape[-1]
    first, second = slice(pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    a, b, y = wide(x[..., first]), wide(x[..., second]), x.clone()
    y[..., first], y[..., second] = a * cos - b * sin, a * sin + b * cos
    if fault == HEADS_IN_WHOLE_FOURS and x.shape[-2] > 4:
        done = x.shape[-2] // 4 * 4
        y[..., done:, :] = x[..., done:, :]
    return y


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, interleaved, scale, x, cos, sin):
        ctx.save_for_backward(cos, sin)
        ctx.settings = fault, interleaved, scale
        y = _turn(fault, interleaved, x, cos, sin)
        if fault == SCALE_ON_UNTURNED:
            y[..., 2 * cos.shape[-1] :] *= scale
        return y

    @staticmethod
    def backward(ctx, grad):
        (fault, interleaved, scale), (cos, sin) = ctx.settings, ctx.saved_tensors
        if fault == BACKWARD_WITHOUT_SCALE:
            cos, sin = cos / scale, sin / scale
        return None, None, None, _turn(fault, interleaved, grad, cos, -sin), None, None


def _inputs(tokens=16, heads=2, starts=None, **options):
    positions = None if starts is None else torch.tensor(starts)[:, None] + torch.arange(tokens)
    x = Draws().normal(len(starts) if starts else 1, tokens, heads, 64)
    return given(x=x, num_heads=heads, head_dim=64, positions=positions, **options)


FAULTS = Registry()
plant = planter(FAULTS, rope, _inputs)

EXPONENT_OF_WHOLE_HEAD = plant("a partial rotation takes the whole head's powers", rotary_dim=16)
CACHED_WITHOUT_BASE = plant(
    "the frequencies are cached by their count alone", theta_base=5e5, side_effect=True
)
FREQUENCIES_IN_FLOAT16 = plant("the frequencies are stored in float16", tokens=2048, heads=1)
POSITIONS_WITHOUT_OFFSET = plant("given positions get no offset", starts=[0], position_offset=7)
FIRST_ROWS_POSITIONS = plant("all sequences take the first one's positions", starts=[0, 5])
POSITIONS_IN_FLOAT16 = plant("positions are counted in float16", position_offset=2048)
TURNS_IN_PLACE = plant("the input is turned in place", side_effect=True)
HEADS_IN_WHOLE_FOURS = plant("heads after the last whole four are not turned", heads=14)
SCALE_ON_UNTURNED = plant("the scale multiplies unturned elements too", rotary_dim=32, scale=1.14)
BACKWARD_WITHOUT_SCALE = plant("backward omits the scale", scale=1.14)
