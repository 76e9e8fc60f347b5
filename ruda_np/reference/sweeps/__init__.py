"""Cases at the sizes that users run, within a kernel's limits.

Each module of `families` declares its ops' sweeps in the words of `spec`. `space` narrows a sweep
to what one kernel accepts, `planning` picks its points, and `shrinking` leads from a point to
simpler ones. `own` makes cases at a user's shapes, and `formulas` a sweep of a user's named sizes.
"""

import functools
import importlib
import pkgutil

from ruda_np.reference.records import OpRecord
from ruda_np.reference.sweeps import families
from ruda_np.reference.sweeps.spec import Sweep


@functools.cache
def all_sweeps() -> dict[str, Sweep]:
    """Every sweep, by the op's name."""
    names = (module.name for module in pkgutil.iter_modules(families.__path__))
    modules = (importlib.import_module(f"{families.__name__}.{name}") for name in names)
    return {op: sweep for module in modules for op, sweep in module.SWEEPS.items()}


def find_sweep(record: OpRecord) -> Sweep | None:
    """A user's formula has no cases, and no sweep even if it shares an op's name."""
    return all_sweeps().get(record.name) if record.cases else None
