"""The benchmarks. Every module here holds a family's, in a list named `ROWS`."""

import importlib
import pkgutil

from bench.row import Comparison, Measurement


def families() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


def family_rows(family: str) -> list[Comparison | Measurement]:
    return importlib.import_module(f"{__name__}.{family}").ROWS
