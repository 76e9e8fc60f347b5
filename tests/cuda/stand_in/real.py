"""What the installed CuPy says about itself. None of it needs a GPU, cuBLAS or NCCL."""

import functools
import inspect
import re
from pathlib import Path

import cupy
import cupy_backends

WHERE_LOOPS = cupy._sorting.search._where_ufunc.types


@functools.cache
def signature(function):
    """None for the few compiled functions that do not tell."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


@functools.cache
def method_signature(name):
    """Of an array method, from the first line of its docstring. It includes `self`."""
    first_line = getattr(cupy.ndarray, name).__doc__.splitlines()[0]
    return _parse(re.search(r"\((.*)\)", first_line)[1])


def binding_signature(library, name):
    """Of a cuBLAS or NCCL binding. Importing one needs the library, so its file is read."""
    found = re.search(rb"\0" + re.escape(name).encode() + rb"\(([\w ,=]*)\)", _binary(library))
    assert found, f"CuPy's {library} module has no {name}"
    return _parse(found[1].decode())


def has_constant(library, name):
    return name.encode() in _binary(library)


@functools.cache
def _binary(library):
    (path,) = Path(cupy_backends.__file__).parent.glob(f"cuda/libs/{library}.*.so")
    return path.read_bytes()


def _parse(cython_parameters):
    """Drops the C types: `long long stride, int axis=-1` has the parameters stride and axis."""
    names = [text.split()[-1] for text in cython_parameters.split(",") if text.strip()]
    return inspect.signature(eval(f"lambda {', '.join(names)}: None"))
