"""The rows, in bfloat16. Each part has a process of its own.

The part `delta` is `delta.rows(setting)`, and `delta-long` is `delta.long_rows(setting)`.
"""

import importlib
from typing import Any


def rows_of(part: str, setting: Any) -> list[Any]:
    module, *variant = part.split("-")
    function = "_".join([*variant, "rows"])
    return list(getattr(importlib.import_module(f"{__name__}.{module}"), function)(setting))
