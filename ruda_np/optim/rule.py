"""What an update rule is, and what it is given for each parameter."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from ruda_np.autograd import Parameter
from ruda_np.backend import FLOAT64, Array, Backend, DType, Shape, work_dtype
from ruda_np.comm import Placement
from ruda_np.optim.agreement import Agreement
from ruda_np.optim.clipping import Clipping, clipping_record
from ruda_np.optim.errors import InvalidConfig
from ruda_np.optim.options import MAX_FLOAT32
from ruda_np.optim.state import ParameterState


@dataclass(eq=False, slots=True)
class Update:
    """One parameter's part in a step. The arrays are flat."""

    rule: Any
    lr: float
    parameter: Parameter
    index: int
    """The parameter's place in its optimizer."""

    placement: Placement
    state: ParameterState
    weight: Array
    """What the rule updates: the master if there is one, otherwise the parameter."""

    working: Array | None
    """The parameter, if it is a copy of a master."""

    grad: Array
    grad_scale: Array
    dithered: bool
    """Whether `working` is rounded so, and not to nearest."""

    def buffer(self, name: str) -> Array | None:
        array = self.state.arrays.get(name)
        return None if array is None else flat(array)


@dataclass(kw_only=True)
class BatchedRule(ABC):
    """The checked options of one parameter group, and the arithmetic for many parameters."""

    name: ClassVar[str]

    clipping: Clipping | None = None

    @classmethod
    @functools.cache
    def _option_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in fields(cls))

    @classmethod
    def _of(cls, options: Mapping[str, Any]) -> Self:
        """From a group, or any other mapping that holds the options."""
        own: dict[str, Any] = {name: options.get(name) for name in cls._option_names()}
        return cls(**own)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names()}

    def _record(self) -> dict[str, Any]:
        return {**self._options(), "clipping": clipping_record(self.clipping)}

    @property
    @abstractmethod
    def buffers(self) -> tuple[str, ...]:
        """The names of a parameter's state arrays, which start as zeros."""

    @classmethod
    @abstractmethod
    def _apply(cls, backend: Backend, updates: Sequence[Update], agreement: Agreement) -> None:
        """Carry out updates whose rules are all of this class. Their steps are already counted."""

    def _replicated(self, shape: Shape) -> Mapping[str, Shape]:
        """The state that is not laid out like a parameter of that whole shape."""
        return {}

    def _check_step(self, parameter: Parameter, lr: float, dtype: DType) -> None:  # noqa: B027
        """Refuse a step on a weight, or its master, of that dtype, if it cannot be taken."""


def flat(array: Array) -> Array:
    """A shard is flat already, and a view of it would cost more than the question."""
    return array if array.ndim == 1 else array.reshape(-1)


def nonzero_in(dtype: DType, epsilon: float) -> float:
    """An ε that the work dtype does not round to 0, which would turn zero gradients into NaN."""
    return epsilon if dtype == FLOAT64 else max(epsilon, 2.0**-126)


def require_in_range(what: str, value: float, dtype: DType) -> None:
    if value > (sys.float_info.max if dtype == FLOAT64 else MAX_FLOAT32):
        raise InvalidConfig(
            f"{what} is {value:g}, expected a number that {work_dtype(dtype)} holds"
        )
