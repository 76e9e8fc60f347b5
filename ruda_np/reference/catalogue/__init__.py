"""One record for each op. Every module here holds a family's, in a list named `RECORDS`."""

import difflib
import functools
import importlib
import pkgutil

from ruda_np.reference.records import OpRecord


def families() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


def family_records(family: str) -> list[OpRecord]:
    return importlib.import_module(f"{__name__}.{family}").RECORDS


@functools.cache
def all_records() -> dict[str, OpRecord]:
    """Every record, by the op's name."""
    return {record.name: record for family in families() for record in family_records(family)}


def find_record(op_name: str) -> OpRecord:
    records = all_records()
    if op_name not in records:
        near = difflib.get_close_matches(op_name, records)
        hint = f"did you mean {' or '.join(near)}? " if near else ""
        raise ValueError(f"there is no op {op_name!r}; {hint}`ruda-np ref list` shows them all")
    return records[op_name]
