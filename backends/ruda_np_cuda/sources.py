"""The CUDA sources, as the compiler gets them."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ruda_np.backend import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType

FOLDER = Path(__file__).with_name("kernels")
COMPILER_OPTIONS = ("--std=c++17",)

DTYPES: dict[str, DType] = {
    "double": FLOAT64,
    "float": FLOAT32,
    "Float16": FLOAT16,
    "BFloat16": BFLOAT16,
    "int": np.dtype(np.int32),
    "Index": np.dtype(np.int64),
    "Bits": np.dtype(np.uint64),
    "bool": np.dtype(np.bool_),
}
_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_INCLUDE = re.compile(r'#include "(.+)"')
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(([^)]*)\)")


class Parameter(NamedTuple):
    type: str
    name: str


def specialised(file: str, **definitions: int | DType) -> str:
    """A file, after the definitions of the types and constants that it leaves open."""
    lines = [
        f"using {name} = {_TYPE_NAMES[value]};"
        if isinstance(value, np.dtype)
        else f"constexpr int {name} = {value};"
        for name, value in sorted(definitions.items())
    ]
    return "\n".join(["struct Float16;", "struct BFloat16;", *lines, _expanded(file)])


@functools.cache
def _expanded(file: str) -> str:
    """A file with its includes written out, so that CuPy's cache of binaries sees every change."""
    return "\n".join(_lines(file, set()))


def _lines(file: str, included: set[str]) -> list[str]:
    if file in included:
        return []
    included.add(file)
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate((FOLDER / file).read_text("utf-8").splitlines(), start=1):
        if include := _INCLUDE.fullmatch(line):
            lines += [*_lines(include[1], included), f'#line {number + 1} "{file}"']
        else:
            # Comments go: they are not ASCII, and CuPy saves a source in the locale's encoding.
            lines.append(line.partition("//")[0])
    return lines


def kernels_in(source: str) -> dict[str, list[Parameter]]:
    """The parameters of each kernel in a source."""
    return {
        name: [Parameter(*text.strip().rsplit(maxsplit=1)) for text in parameters.split(",")]
        for name, parameters in _KERNEL.findall(source)
    }


def field_types(source: str, struct: str) -> list[str]:
    """The type of each field of a struct whose fields are numbers, and come before its methods."""
    found = re.search(rf"struct (?:alignas\(\d+\) )?{struct} {{((?:\s*\w+ [^;(){{}}]+;)+)", source)
    if found is None:
        raise TypeError(f"cannot pass a parameter of type {struct}")
    declarations = [text.split(maxsplit=1) for text in found[1].split(";")[:-1]]
    return [kind for kind, names in declarations for _ in names.split(",")]
