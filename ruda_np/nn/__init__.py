"""Modules: layers that own their parameters."""

from ruda_np.nn import init
from ruda_np.nn.containers import ModuleList, Sequential
from ruda_np.nn.linear import Linear
from ruda_np.nn.module import Module

__all__ = ["Linear", "Module", "ModuleList", "Sequential", "init"]
