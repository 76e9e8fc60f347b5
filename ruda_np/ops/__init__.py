"""Differentiable functions on Tensors or plain arrays, each with a hand-written backward."""

from ruda_np.ops.projection import linear

__all__ = ["linear"]
