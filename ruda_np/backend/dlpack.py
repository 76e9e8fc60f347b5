"""DLPack for host arrays, with bfloat16, which NumPy neither exports nor imports.

A bfloat16 array crosses as uint16, and the type code in the capsule is rewritten on the way.
"""

import ctypes
from typing import Any

import numpy as np

from ruda_np.backend.dtypes import BFLOAT16
from ruda_np.backend.protocol import HostArray

CPU_DEVICE_TYPES = (1, 3)  # ordinary and pinned host memory
CUDA_DEVICE_TYPES = (2, 13)  # device and managed memory

_UINT_CODE, _BFLOAT_CODE = 1, 4

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """The first fields of DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def _head(capsule: object) -> _TensorHead:
    return _TensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))


class _BFloatAsUint:
    """An exporter that presents another exporter's bfloat16 data as uint16."""

    def __init__(self, source: Any) -> None:
        self._capsule = source.__dlpack__()
        self.was_bfloat = _head(self._capsule).type_code == _BFLOAT_CODE
        if self.was_bfloat:
            _head(self._capsule).type_code = _UINT_CODE

    def __dlpack__(self, **_options: Any) -> Any:
        return self._capsule


def export_host_array(array: HostArray, **options: Any) -> Any:
    """The capsule that `array.__dlpack__(**options)` gives."""
    if array.dtype != BFLOAT16:
        return array.__dlpack__(**options)
    # An exporter may always answer in the unversioned format, which is the one `_head` reads.
    capsule = array.view(np.uint16).__dlpack__(**{**options, "max_version": None})
    _head(capsule).type_code = _BFLOAT_CODE
    return capsule


def import_host_array(source: Any) -> HostArray:
    """A NumPy view of another library's array in host memory."""
    if hasattr(source, "detach"):  # PyTorch exports no tensor that requires a gradient
        source = source.detach()
    if "bfloat16" not in str(getattr(source, "dtype", "")):
        return np.from_dlpack(source)
    exporter = _BFloatAsUint(source)
    array = np.from_dlpack(exporter)
    return array.view(BFLOAT16) if exporter.was_bfloat else array
