"""Where stacks disagree: the known alternatives to each op, written in terms of our own ops.

Several may hold at once. Each then wraps those after it in its op's list, so one that does not call
the op stands last.
"""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ruda_np.reference.calling import defaults_of
from ruda_np.reference.catalogue import all_records
from ruda_np.reference.conventions import attention, layers, losses, optimizers, scans
from ruda_np.reference.conventions.forms import Convention
from ruda_np.reference.records import OpRecord

__all__ = ["Convention", "conventions_of", "following", "is_ours"]

_CONVENTIONS: Mapping[str, Sequence[Convention]] = {
    **attention.CONVENTIONS,
    **layers.CONVENTIONS,
    **losses.CONVENTIONS,
    **optimizers.CONVENTIONS,
    **scans.CONVENTIONS,
}


def is_ours(record: OpRecord) -> bool:
    """A user's formula may have the name of one of our ops, and other arguments."""
    ours = all_records().get(record.name)
    return ours is not None and inspect.unwrap(ours.function) is inspect.unwrap(record.function)


def conventions_of(record: OpRecord) -> Sequence[Convention]:
    return _CONVENTIONS.get(record.name, ()) if is_ours(record) else ()


def following(record: OpRecord, conventions: Sequence[Convention]) -> OpRecord:
    """The record of an op that follows all these conventions."""
    if not conventions:
        return record
    op, defaults = record.function, defaults_of(record.function)
    for convention in sorted(conventions, key=conventions_of(record).index, reverse=True):
        op = functools.partial(convention.apply, op)

    @functools.wraps(record.function)
    def function(**arguments: Any) -> Any:
        return op(**(defaults | arguments))

    return replace(record, function=function, kernel_form=None)
