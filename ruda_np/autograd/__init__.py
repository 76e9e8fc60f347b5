"""Reverse-mode differentiation. The tape only orders nodes; each node has its own backward."""

from ruda_np.autograd.finite_differences import gradcheck
from ruda_np.autograd.functional import vjp
from ruda_np.autograd.node import Node
from ruda_np.autograd.parameter import FlatSource, Parameter, Role
from ruda_np.autograd.recomputation import is_replaying, recompute
from ruda_np.autograd.recording import GradientWarning, current_tape, is_recorded
from ruda_np.autograd.seeds import manual_seed, random_step
from ruda_np.autograd.tape import Tape, TapeError, no_grad
from ruda_np.autograd.tensor import Operand, Tensor, data_of, tensor

__all__ = [
    "FlatSource",
    "GradientWarning",
    "Node",
    "Operand",
    "Parameter",
    "Role",
    "Tape",
    "TapeError",
    "Tensor",
    "current_tape",
    "data_of",
    "gradcheck",
    "is_recorded",
    "is_replaying",
    "manual_seed",
    "no_grad",
    "random_step",
    "recompute",
    "tensor",
    "vjp",
]
