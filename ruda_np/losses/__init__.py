"""Unreduced losses: cross entropy and KL, dense, vocab-parallel, or fused with a linear head."""

from ruda_np.losses.causal import count_targets, linear_cross_entropy
from ruda_np.losses.cross_entropy import CrossEntropyLoss, VocabParallelCrossEntropy
from ruda_np.losses.distillation import linear_distillation
from ruda_np.losses.kl import KLDivLoss
from ruda_np.losses.layout import VocabParallelLossLayout
from ruda_np.losses.log_softmax import sharded_log_softmax
from ruda_np.losses.terms import GlobalTotals, LossTerms

__all__ = [
    "CrossEntropyLoss",
    "GlobalTotals",
    "KLDivLoss",
    "LossTerms",
    "VocabParallelCrossEntropy",
    "VocabParallelLossLayout",
    "count_targets",
    "linear_cross_entropy",
    "linear_distillation",
    "sharded_log_softmax",
]
