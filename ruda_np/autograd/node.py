"""Node: a forward on arrays and its hand-written backward, side by side."""

from typing import Any, ClassVar

import numpy as np

from ruda_np.autograd.gradients import Owner, Slot, Target
from ruda_np.autograd.parameter import Parameter
from ruda_np.autograd.quiet import ERROR_SETTINGS, IGNORE_ALL
from ruda_np.autograd.record import Record
from ruda_np.autograd.recording import open_tapes
from ruda_np.autograd.tensor import _NDARRAY, Operand, Tensor, data_of
from ruda_np.backend import Array, Backend, backend_of, host_backend
from ruda_np.backend.dtypes import FLOATS

_blank = object.__new__


class Node:
    """The base class of every op, built in or a user's. An instance serves one call.

    `forward` takes arrays, and gives to `save` those that `backward` needs. `backward` takes one
    gradient per output and returns one per input, None where `self.needs_grad` says that none is
    needed. It may return float32 for a half-precision input. Neither modifies its arguments.

        class Square(rn.Node):
            def forward(self, x):
                self.save(x)
                return x * x

            def backward(self, grad):
                (x,) = self.saved
                return 2 * x * grad

        y = Square().apply(x)
    """

    constant_inputs: ClassVar[tuple[int, ...]] = ()
    """The positions of float inputs that get no gradient."""

    constant_outputs: ClassVar[tuple[int, ...]] = ()
    """The positions of float outputs that pass no gradient. `backward` gets None for them."""

    fresh_gradients: ClassVar[bool] = False
    """A promise that `backward` returns arrays that share no memory, which saves copying them."""

    takes_absent_gradients: ClassVar[bool] = False
    """Whether an output without a gradient reaches `backward` as None, not as zeros."""

    takes_wide_gradients: ClassVar[bool] = False
    """Whether a half-precision output's gradient may reach `backward` unrounded, in float32."""

    always_runs: ClassVar[bool] = False
    """Whether `backward` runs even if no output has a gradient, as a collective must."""

    # Each of these spares the library's smallest ops some of their time.
    _only_moves_data: ClassVar[bool] = False  # of one input, so an owned gradient stays owned
    _checks_gradient_shapes: ClassVar[bool] = True

    backend: Backend
    needs_grad: list[bool]
    """For each input, whether its gradient is wanted. `forward` can read it too."""

    saved: tuple[Any, ...] = ()
    """What `forward` gave to `save`."""

    def save(self, *values: Any) -> None:
        """Keep arrays for `backward`, which finds them in `self.saved`. Call it once.

        A value may also be None, or a tuple, list or dict of arrays. A sharded weight among them,
        or any view of one, is freed after the forward pass and gathered again for `backward`.
        """
        self.saved = values

    def forward(self, *inputs: Any, **_: Any) -> Any:
        """One array, or a tuple of them."""
        raise TypeError(f"{type(self).__name__} defines no forward")

    def backward(self, *grads: Any, **_: Any) -> Any:
        """One gradient, or a tuple with one for each input."""
        raise TypeError(f"{type(self).__name__} defines no backward")

    @property
    def xp(self) -> Any:
        return self.backend.xp

    def apply(self, *inputs: Operand | None) -> Any:
        """Run `forward` on Tensors, arrays or None, and record the node if a tape wants it.

        The result is made of Tensors if any input is one, and of plain arrays otherwise.
        """
        # For small arrays this method costs more than the op. So it takes the usual case of each
        # step in place, and fills in its objects itself, in half the time of an `__init__`.
        tapes = open_tapes.stack
        tape = tapes[-1] if tapes else None
        arrays: list[Array] = []
        targets: list[Target] = []
        as_tensors, on_host = False, True
        writable: tuple[Array, ...] = ()  # by the user, and with no version to tell
        value: Any
        for value in inputs:
            array = value
            if type(value) is Tensor or type(value) is Parameter:
                as_tensors, array = True, value._data
            if type(array) is not _NDARRAY and value is not None:
                if isinstance(value, Tensor):  # which may have to make or gather its data
                    as_tensors, array = True, data_of(value)
                on_host = on_host and type(array) is _NDARRAY
            arrays.append(array)
            if tape is not None:
                slot = None if array is value else value._slot
                if slot is not None and slot.owner is tape._counts_for and value._requires_grad:
                    slot.uses += 1
                    targets.append(slot)
                else:
                    targets.append(None if array is value else tape._target_of(value))
                    if type(array) is _NDARRAY and not isinstance(value, Parameter):
                        writable += (array,)
        self.backend = host_backend() if on_host else self._common_backend(arrays)
        count = len(arrays)
        if not targets:
            self.needs_grad, tape = [False] * count, None
        elif all(targets) and not self.constant_inputs:
            self.needs_grad = [True] * count
        elif not self._find_needs(targets):
            tape = None

        # Infinities and NaN are results here, as on a GPU, and no cause for warnings.
        settings = None if self._only_moves_data else ERROR_SETTINGS.get()
        try:
            if settings is not None:
                ERROR_SETTINGS.set(IGNORE_ALL)
            if count == 1:
                result = self.forward(arrays[0])
            else:
                result = self.forward(arrays[0], arrays[1]) if count == 2 else self.forward(*arrays)
        finally:
            if settings is not None:
                ERROR_SETTINGS.set(settings)

        if tape is None:
            if settings is None and as_tensors and value._slot is not None:
                value._hand_out()  # No tape will know that this is a view of its result.
            wrap = _constant if as_tensors else _as_plain_array
            return tuple(map(wrap, result)) if isinstance(result, tuple) else wrap(result)
        record = Record()
        if type(result) is _NDARRAY and result.dtype in FLOATS and not self.constant_outputs:
            output = _blank(Tensor)
            record.outputs = output._slot = slot = Slot()
            slot.owner, slot.shape, slot.dtype = tape._identity, result.shape, result.dtype
            output._data, output._requires_grad, slot.uses = result, True, 0
            output.grad = slot.grad = None
        else:
            output, record.outputs = self._with_slots(result, tape._identity)
        record.node, record.targets, record.released = self, targets, None
        if tape._unsharded is not None:
            record.released = tape._unsharded.release_from(self)
        if writable or tape._overwrites.handed_out:
            tape._overwrites.note_node(self, writable, len(tape._entries))
        tape._entries.append(record)
        return output

    def _find_needs(self, targets: list[Target]) -> bool:
        """Drop the targets of constant inputs, and say whether any is left."""
        for position in self.constant_inputs:
            if position < len(targets):
                targets[position] = None
        self.needs_grad = [target is not None for target in targets]
        return True in self.needs_grad

    def _with_slots(self, result: Any, owner: Owner) -> tuple[Any, list[Slot | None]]:
        """The result as Tensors, and a slot for each of them that can have a gradient."""
        is_tuple = isinstance(result, tuple)
        outputs = tuple(map(_constant, result)) if is_tuple else (_constant(result),)
        for position, output in enumerate(outputs):
            if output is None or position in self.constant_outputs or output.dtype not in FLOATS:
                continue
            output._slot = slot = Slot()
            slot.owner, slot.shape, slot.dtype = owner, output.shape, output.dtype
            output._requires_grad, slot.grad, slot.uses = True, None, 0
        slots = [None if output is None else output._slot for output in outputs]
        return outputs if is_tuple else outputs[0], slots

    def _reads_saved(self, *grads: Any, **_: Any) -> bool:
        """Whether `backward` of these reads `saved`. If not, sharded weights stay ungathered."""
        return True

    def _common_backend(self, arrays: list[Any]) -> Backend:
        backends = [backend_of(array) for array in arrays if array is not None]
        for backend in backends[1:]:
            if backend.device != backends[0].device:
                raise ValueError(
                    f"{type(self).__name__}: the inputs are on {backends[0].device} and "
                    f"{backend.device}, expected one device; move them with .to(device)"
                )
        arrays[:] = [None if array is None else backends[0].asarray(array) for array in arrays]
        return backends[0]


def _constant(array: Array | None) -> Any:
    if type(array) is not _NDARRAY:
        return None if array is None else Tensor(array)
    tensor = _blank(Tensor)
    tensor._data, tensor._requires_grad = array, False
    tensor.grad = tensor._slot = None
    return tensor


def _as_plain_array(result: Array) -> Array:
    """NumPy answers with a scalar where the shape is ()."""
    return np.asarray(result) if isinstance(result, np.generic) else result
