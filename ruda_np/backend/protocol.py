"""What an array library must offer to run ruda_np."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import numpy.typing as npt

from ruda_np.backend.dtypes import FLOAT32, DType, DTypeLike, is_half
from ruda_np.backend.findings import Finding
from ruda_np.common.memory import MemoryLimit, host_limits

Array: TypeAlias = Any
"""An array of some backend: NumPy's, CuPy's or a third party's."""

HostArray: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


class BackendError(RuntimeError):
    """A backend is unknown, or cannot run on this machine."""


class Backend(ABC):
    """An array library on one device, and its tuned kernels.

    To add one, subclass this and list the class in the entry-point group `ruda_np.backends`.
    It is built once, without arguments, and raises `BackendError` if it cannot run.
    """

    name: str
    device: str
    """"cpu" for a backend that serves NumPy arrays. Any other device is the backend's name."""

    xp: Any
    """The NumPy-like module that portable kernels are written on."""

    tuned_package: str | None = None
    """A package whose modules mirror `ruda_np.backend.portable`; see `Kernel` and `replaces`."""

    product_multiple: int = 1
    """Products run at full speed where their sizes are multiples of this."""

    is_exact: bool = False
    """Whether this is the form that `exact_form` gives."""

    @abstractmethod
    def owns(self, array: object) -> bool:
        """Whether this is one of the backend's arrays."""

    @abstractmethod
    def asarray(self, data: Any, dtype: DTypeLike | None = None) -> Array:
        """Host data, or any DLPack array on this device, as an array. Copies only if it must."""

    @abstractmethod
    def to_host(self, array: Array) -> HostArray:
        """The array as NumPy's. Waits for the device; shares memory on the CPU."""

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        """An uninitialised C-ordered array. Prefer it to `xp.empty`: it may reuse memory."""

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: DType) -> Array:
        """A C-ordered array of zeros."""

    @abstractmethod
    def cast(self, array: Array, dtype: DType) -> Array:
        """The array in another dtype, rounded to nearest even; itself if it has that dtype."""

    @abstractmethod
    def matmul(
        self,
        a: Array,
        b: Array,
        *,
        dtype: DType | None = None,
        out: Array | None = None,
        accumulate: bool = False,
    ) -> Array:
        """[..., M, K] times [..., K, N], of one dtype and any strides; leading axes broadcast.

        Sums are formed in float32 or wider and rounded once to the result's dtype: that of `out`,
        else `dtype`, else the operands'. With `accumulate` the product is added to `out`.
        """

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the device has finished all work."""

    @abstractmethod
    def peak_memory_bytes(self) -> int:
        """The most memory that this process has held on the device."""

    def _memory_limits(self) -> Iterable[MemoryLimit]:
        """What no run on this device can exceed, as far as that is known."""
        return host_limits() if self.device == "cpu" else ()

    def examine(self) -> Iterable[Finding]:
        """What `ruda-np doctor` shows of this backend: its hardware, and what is set up badly."""
        return ()

    def describe(self, dtype: DType) -> str:
        """What the training banner says of the hardware that computes in this dtype."""
        return ""

    def exact_form(self) -> "Backend":
        """The backend that takes this one's place in `exact_mode`. It is always the same object."""
        raise BackendError(
            f'the "{self.name}" backend cannot promise the same bits, as its sums depend on the '
            'hardware; use exact mode with the "cpu" backend'
        )

    def same_bits_on(self, dtypes: Collection[DType]) -> str:
        """For an exact form: the processors on which work in these dtypes gives its bits."""
        return "this kind of processor only"

    def widen(self, array: Array) -> Array:
        """float16 and bfloat16 as float32; any other array as it is."""
        return self.cast(array, FLOAT32) if is_half(array.dtype) else array

    def copy(self, array: Array, dtype: DType | None = None) -> Array:
        """The array in new, C-ordered storage."""
        result = self.empty(array.shape, array.dtype if dtype is None else dtype)
        result[...] = self.cast(array, result.dtype)
        return result

    def contiguous(self, array: Array) -> Array:
        """The array itself if it is C-ordered, otherwise a copy that is."""
        return array if array.flags.c_contiguous else self.copy(array)
