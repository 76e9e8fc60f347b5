"""Kernels with planted faults, written without sight of the checker's cases, to tune it on."""

from tests.peers.faults.tuning_1 import (
    activations,
    attention,
    convolution,
    cross_entropy,
    delta_rule,
    embedding,
    kl_divergence,
    linear_cross_entropy,
    mamba,
    norms,
    optimizers,
    products,
    rope,
    sharded_cross_entropy,
    softmax,
)

_FAMILIES = (
    activations,
    attention,
    convolution,
    cross_entropy,
    delta_rule,
    embedding,
    kl_divergence,
    linear_cross_entropy,
    mamba,
    norms,
    optimizers,
    products,
    rope,
    sharded_cross_entropy,
    softmax,
)

FAULTS = [fault for family in _FAMILIES for fault in family.FAULTS]
