"""Tensor as an array: its operators and methods, and NumPy's functions. Importing installs them."""

from ruda_np.arrays import dispatch, einops_backend, in_place, methods, operators
from ruda_np.autograd import Tensor

for _module in (operators, methods, in_place, dispatch):
    for _name, _member in _module.MEMBERS.items():
        setattr(Tensor, _name, _member)

einops_backend.register_on_import()
