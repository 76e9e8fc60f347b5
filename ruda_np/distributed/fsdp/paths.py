"""Telling a module that is the library's own throughout, and so takes one path on every rank."""

import functools
from collections.abc import Iterator

from ruda_np.nn import Module


def has_one_path(root: Module) -> bool:
    """The library's layers read their weights whatever the data are, a mixture's experts too."""
    return all(_is_ours(code) for module in root.modules() for code in _code_of(module))


def _code_of(module: Module) -> Iterator[object]:
    yield from (module, type(module).forward, *module._wrappers)
    yield from filter(callable, vars(module).values())


def _is_ours(code: object) -> bool:
    while isinstance(code, functools.partial):
        code = code.func
    # `functools.wraps` copies a function's `__module__`, and leaves its globals.
    name = getattr(code, "__globals__", {}).get("__name__", type(code).__module__)
    return str(name).startswith("ruda_np.")
