"""The processor that kernels are compiled for."""

import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_IS_X86 = platform.machine() == "x86_64"


def has_feature(name: str) -> bool:
    """Whether it has the feature that LLVM calls so."""
    return f"+{name}" in _FEATURES.split(",")


def _register_file() -> tuple[int, int]:
    """The bytes in a vector register, and the number of them."""
    if has_feature("avx512f"):
        return 64, 32
    if has_feature("avx"):
        return 32, 16
    return 16, 16 if _IS_X86 else 32


VECTOR_BYTES, REGISTERS = _register_file()

HAS_FMA = has_feature("fma") or not _IS_X86
"""Without it a·b + c is rounded twice, so the last bits are not those of other processors."""
