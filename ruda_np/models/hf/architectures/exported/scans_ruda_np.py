"""The recurrences of the linear mixers, as matrix products over chunks of tokens.

Both take and return a state [B, H, K, V], for which None is zero.
"""

import math

import torch

CHUNK = 32


def _chunks(*arrays):
    return zip(*(array.split(CHUNK, dim=2) for array in arrays), strict=True)


def _decays(log_total):
    """From summed log decays [B, H, T, C] to the decay from token j to i ≥ j, [B, H, i, j, C]."""
    index = torch.arange(log_total.shape[2], device=log_total.device)
    gaps = log_total[:, :, :, None] - log_total[:, :, None]
    return gaps.masked_fill((index > index[:, None])[..., None], -math.inf).exp()


def _decayed_products(a, b, decays):
    if decays.shape[-1] == 1:
        return a @ b.mT * decays[..., 0]
    return (a[:, :, :, None] * b[:, :, None] * decays).sum(-1)


def delta_rule(query, key, value, beta, log_decay, state):
    """P = exp(log_decay)·S;  S = P + k·(β·(v − Pᵀk))ᵀ;  y = Sᵀq.

    query, key [B, H, T, K]; value [B, H, T, V]; beta [B, H, T, 1]; log_decay [B, H, T, 1 or K].
    The chunked form is of Yang et al., arXiv 2406.06484.
    """
    if state is None:
        state = value.new_zeros(*key.shape[:2], key.shape[3], value.shape[3])
    outputs = []
    for q, k, v, b, g in _chunks(query, key, value, beta, log_decay):
        g = g.cumsum(2)
        decays, so_far, last = _decays(g), g.exp(), g[:, :, -1:]
        # What a token writes depends on what the earlier ones wrote: a triangular system.
        overlaps, errors = b * _decayed_products(k, k, decays), b * (v - (k * so_far) @ state)
        written = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
        outputs.append((q * so_far) @ state + _decayed_products(q, k, decays) @ written)
        state = last.exp().mT * state + (k * (last - g).exp()).mT @ written
    return torch.cat(outputs, 2), state


def state_space(query, key, value, log_decay, state):
    """S = exp(log_decay)·S + Σ_w k_w·v_wᵀ;  y_r = Sᵀq_r: a token writes W times, and reads R times.

    query [B, H, T, R, K]; key [B, H, T, W, K]; value [B, H, T, W, V]; log_decay [B, H, T, 1].
    The chunked form is of Dao and Gu, arXiv 2405.21060.
    """
    if state is None:
        state = value.new_zeros(*key.shape[:2], key.shape[4], value.shape[4])
    outputs = []
    for q, k, v, g in _chunks(query, key, value, log_decay):
        g = g.cumsum(2)
        so_far, last = g.exp()[..., None], g[:, :, -1:]
        scores = torch.einsum("bhirk,bhjwk->bhijrw", q, k) * _decays(g)[..., None]
        within = torch.einsum("bhijrw,bhjwv->bhirv", scores, v)
        outputs.append(within + torch.einsum("bhirk,bhkv->bhirv", q * so_far, state))
        written = torch.einsum("bhjwk,bhjwv->bhkv", k * (last - g).exp()[..., None], v)
        state = last.exp() * state + written
    return torch.cat(outputs, 2), state
