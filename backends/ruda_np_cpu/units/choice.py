"""Which unit this process uses: the processor's best, if it passes a check against float64."""

import ctypes
import functools
import os
import platform
import sys
import warnings

import numpy as np
from llvmlite.binding import get_host_cpu_name

from ruda_np.backend import BFLOAT16, FLOAT32, FLOAT64, Array, DType
from ruda_np_cpu.runtime import jit
from ruda_np_cpu.runtime.processor import has_feature
from ruda_np_cpu.units.kinds import AMX, ARM_BF16, AVX512_BF16, PLAIN, UNITS, Unit
from ruda_np_cpu.units.products import product_on

UNIT_VARIABLE = "RUDA_NP_MATRIX_UNIT"

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14
_TOLERANCE = 1e-5  # float32 sums stay far below it, and one wrong term is far above


class MatrixUnitWarning(RuntimeWarning):
    """The processor's matrix unit cannot be used, so bfloat16 is multiplied as float32."""


def present_units() -> list[Unit]:
    """Those whose instructions this processor has, the fastest first."""
    on_linux = sys.platform == "linux"
    is_arm = on_linux and platform.machine() == "aarch64"
    present = {
        AMX.name: on_linux and has_feature("amx-bf16") and has_feature("amx-tile"),
        AVX512_BF16.name: has_feature("avx512bf16"),
        ARM_BF16.name: is_arm and ctypes.CDLL(None).getauxval(_AT_HWCAP2) & _HWCAP2_BF16,
        PLAIN.name: True,
    }
    return [unit for name, unit in UNITS.items() if present[name]]


def _beats_float32(unit: Unit) -> bool:
    """Intel's `vdpbf16ps` and Apple's `bfmmla` do no more in a cycle than their float32 does."""
    if unit is AVX512_BF16:
        return has_feature("sse4a")  # which only AMD has
    if unit is ARM_BF16:
        return not get_host_cpu_name().startswith("apple")
    return unit is AMX


def wanted_unit() -> Unit | None:
    """The one that `RUDA_NP_MATRIX_UNIT` or the processor calls for. It has not been checked."""
    given = os.environ.get(UNIT_VARIABLE, "")
    name, present = given.strip().lower() or "auto", present_units()
    choices = {
        "auto": next(filter(_beats_float32, present), None),
        "off": None,
        **{unit.name: unit for unit in present},
    }
    if name not in choices:
        lacking = ", which this processor lacks" * (name in UNITS)
        raise ValueError(
            f"{UNIT_VARIABLE} is {given!r}{lacking}, expected one of {', '.join(choices)}; "
            "unset it to choose by the processor"
        )
    return choices[name]


@jit
def _multiply(unit: Unit, c: Array, a: Array, b: Array) -> None:
    product_on(unit, c, a, b, 1.0, 1.0)


def _error(unit: Unit) -> float:
    """Of a ragged product that packs both kinds of source, in both orders of memory."""
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((45, 83), FLOAT32), rng.standard_normal((83, 71), FLOAT32)
    exact = a.astype(BFLOAT16).astype(FLOAT64) @ b.astype(BFLOAT16).astype(FLOAT64)
    total, bits = np.zeros((45, 72), FLOAT32)[:, 1:], a.astype(BFLOAT16).view(np.uint16)
    for in_order in np.ascontiguousarray, np.asfortranarray:
        # A slice has one type to the compiler, whichever its order.
        left, right = (in_order(np.pad(x, 1))[1:-1, 1:-1] for x in (bits, b))
        _multiply(unit, total, left, right)
    return float(np.abs(total / 2 - exact).max() / np.abs(exact).max())


@functools.cache
def _why_unusable(name: str) -> str | None:
    """Why a unit that is present cannot be used."""
    if UNITS[name] is AMX:
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA):
            reason = os.strerror(ctypes.get_errno())
            return f"is refused by the operating system ({reason}), as by Linux before 5.16"
    error = _error(UNITS[name])
    return None if error <= _TOLERANCE else f"is off by {error:.1e} in a check against float64"


def problem_with(unit: Unit) -> str | None:
    """Make a present unit ready for use, or say what is wrong with it."""
    reason = _why_unusable(unit.name)
    return reason and f"{unit.title} {reason}, so bfloat16 is multiplied as float32"


@functools.cache
def chosen_unit() -> Unit | None:
    unit = wanted_unit()
    if unit and (problem := problem_with(unit)):
        warnings.warn(f"{problem}; {UNIT_VARIABLE}=off skips the unit", MatrixUnitWarning, 2)
        return None
    return unit


def unit_for(*dtypes: DType) -> Unit | None:
    """The unit that multiplies operands of these dtypes, if there is one."""
    return chosen_unit() if all(dtype == BFLOAT16 for dtype in dtypes) else None
