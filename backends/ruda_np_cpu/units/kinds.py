"""The matrix units. To the compiler each is a type, so a kernel holds the code of one only."""

from dataclasses import dataclass
from typing import Any

from numba import extending, types


class UnitType(types.Dummy):  # type: ignore[misc]
    def __init__(self, unit: str) -> None:
        self.unit = unit
        super().__init__(f"Unit({unit})")


def _unbox(_kind: UnitType, _source: Any, unboxing: Any) -> Any:
    return extending.NativeValue(unboxing.context.get_dummy_value())


extending.register_model(UnitType)(extending.models.OpaqueModel)
extending.unbox(UnitType)(_unbox)


@dataclass
class Unit:
    """Kernels take one as an argument, or None for float32 products in vector registers."""

    name: str
    title: str
    panel_bytes: int
    """Half of the L2 cache of the processors that have it."""

    def __post_init__(self) -> None:
        self._numba_type_: Any = UnitType(self.name)


AMX = Unit("amx", "AMX", 2**20)
AVX512_BF16 = Unit("avx512_bf16", "AVX512-BF16", 2**19)
ARM_BF16 = Unit("arm_bf16", "Arm BF16", 2**19)
PLAIN = Unit("plain", "the plain form of a matrix unit", 2**18)

UNITS = {unit.name: unit for unit in (AMX, AVX512_BF16, ARM_BF16, PLAIN)}
