"""A second set of planted faults, written without sight of the first or of the cases."""

from . import (
    attention,
    convolution,
    cross_entropy,
    divergence,
    embedding,
    fused_head,
    gated_delta,
    mamba,
    norms,
    optimizers,
    pointwise,
    products,
    rotary,
    softmax,
)

_FAMILIES = (
    attention,
    gated_delta,
    mamba,
    convolution,
    rotary,
    norms,
    softmax,
    pointwise,
    cross_entropy,
    fused_head,
    divergence,
    products,
    embedding,
    optimizers,
)

FAULTS = [fault for family in _FAMILIES for fault in family.FAULTS]
