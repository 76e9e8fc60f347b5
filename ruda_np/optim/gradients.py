"""The gradients of one step, with the factors that unscaling and clipping have put on them."""

from collections.abc import Collection, Container, Iterable, Sequence

from ruda_np.autograd import Parameter, data_of
from ruda_np.backend import FLOAT64, Array, Backend, DType, backend_for, backend_of
from ruda_np.backend.lookup import require_exact_form
from ruda_np.backend.portable.updates import euclidean_norms, joint_norms
from ruda_np.comm import Communicator
from ruda_np.common.checks import kind_of
from ruda_np.optim.agreement import grouped
from ruda_np.optim.errors import DeviceMismatch, DTypeMismatch, ShapeMismatch, UnusedGradients
from ruda_np.optim.invariants import whole_sums


class ScaledGradients:
    """Gradient i is `factors[i] · arrays[i]`, flat. The factors stay on the device.

    A rank that holds no gradient for one of the parameters stands in with zeros. Padding is zeroed
    in the parameters' own gradients, which otherwise stay as they are. `padded` names those that
    have some, if the caller knows.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        factor: float = 1.0,
        padded: Container[Parameter] | None = None,
    ) -> None:
        self.backend: Backend = backend_for(parameters[0].device)
        require_exact_form(self.backend)
        self.groups = [p.placement._group if p.placement else None for p in parameters]
        self.arrays = [self._flat(p, padded is None or p in padded) for p in parameters]
        self.factors = self.backend.xp.full(len(parameters), factor, FLOAT64)
        self.total_norm: Array | None = None
        """The norm over many parameters that was last measured."""

        self._norms: Array | None = None

    def factor(self, index: int) -> Array:
        return self.factors[index, ...]

    def index_of(self, indices: Sequence[int]) -> slice | Array:
        """What picks these ascending places of an array. A slice costs the device nothing."""
        if indices[-1] - indices[0] == len(indices) - 1:
            return slice(indices[0], indices[-1] + 1)
        return self.backend.asarray(indices)

    def replace(self, index: int, array: Array) -> None:
        self.arrays[index], self.factors[index], self._norms = array, 1, None

    def norms(self) -> Array:
        """Each whole tensor's norm, in float64. One or two all-gathers for each communicator."""
        if self._norms is None:
            self._norms = self._exact_norms() if self.backend.is_exact else self._joined_norms()
        return self._norms * self.factors

    def measure(self, norms: Array) -> Array:
        self.total_norm = joint_norms(self.backend, norms)
        return self.total_norm

    def _members(self) -> Iterable[tuple[Communicator | None, list[int]]]:
        return grouped(range(len(self.arrays)), self.groups.__getitem__).items()

    def _joined_norms(self) -> Array:
        norms = euclidean_norms(self.backend, self.arrays)
        for group, indices in self._members():
            if group is not None and group.size > 1:
                chosen = self.index_of(indices)
                norms[chosen] = joint_norms(self.backend, group.all_gather(norms[chosen][None]))
        return norms

    def _exact_norms(self) -> Array:
        norms = self.backend.empty((len(self.arrays),), FLOAT64)
        for group, indices in self._members():
            parts = [self.arrays[index] for index in indices]
            norms[indices] = whole_sums(self.backend, parts, group, norms=True)
        return norms

    def _flat(self, parameter: Parameter, may_be_padded: bool) -> Array:
        if parameter.grad is None:
            return self.backend.zeros((parameter.size,), parameter.dtype)
        grad = self.backend.contiguous(data_of(parameter.grad))
        flat = grad if grad.ndim == 1 else grad.reshape(-1)
        if may_be_padded and parameter.placement:
            parameter.placement._zero_padding(flat)
        return flat


def check_gradient(
    backend: Backend, parameter: Parameter, dtypes: Collection[DType], hint: str = ""
) -> None:
    if (grad := parameter.grad) is None:
        return
    if not parameter.requires_grad:
        raise UnusedGradients(
            f"{parameter._describe()} is frozen and has a gradient, expected none; set its .grad "
            "to None"
        )
    grad = data_of(grad)
    check_array(parameter, "the gradient", grad, dtypes, hint)
    check_device(backend, parameter, "the gradient", grad)


def check_array(
    parameter: Parameter,
    what: str,
    array: Array,
    dtypes: Collection[DType],
    hint: str = "",
    shape: Sequence[int] | None = None,
) -> None:
    """Require the parameter's stored shape, unless another is given, and one of the dtypes."""
    found, shape = getattr(array, "shape", None), parameter.shape if shape is None else shape
    if found != shape:
        has = f"is a {kind_of(array)}" if found is None else f"has shape {list(found)}"
        raise ShapeMismatch(
            f"{what} of {parameter._describe()} {has}, expected shape {list(shape)}"
        )
    if array.dtype not in dtypes:
        raise DTypeMismatch(
            f"{what} of {parameter._describe()} has dtype {array.dtype}, expected "
            f"{' or '.join(map(str, dtypes))}{hint}"
        )


def check_device(
    backend: Backend, parameter: Parameter, what: str, array: Array, hint: str = ""
) -> None:
    if not backend.owns(array):
        raise DeviceMismatch(
            f"{what} of {parameter._describe()} is on {backend_of(array).device}, expected "
            f"{backend.device} like the parameters{hint}"
        )


def common_backend(parameters: Sequence[Parameter]) -> Backend:
    """The backend of the trainable parameters."""
    devices = sorted({parameter.device for parameter in parameters if parameter.requires_grad})
    if len(devices) > 1:
        raise DeviceMismatch(f"the parameters are on {' and '.join(devices)}, expected one device")
    return backend_for(devices[0] if devices else "cpu")
