"""Compile CUDA sources with g++, and run their kernels on the CPU."""

import ctypes
import functools
import hashlib
import itertools
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

from ruda_np_cuda import sources

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "cuda-emulator"
SANITIZER_VARIABLE = "RUDA_NP_TEST_SANITIZER"

_COMMON_FLAGS = ["-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions"]
# The runtime handles these two checks itself, so no library of the compiler's is linked.
_KERNEL_FLAGS = ["-Og", "-fsanitize=alignment,bounds-strict", "-nostdlib", "-Wno-unknown-pragmas"]
_HARDWARE = re.compile(r'#line 1 "hardware.cuh".*?(?=#line)', re.DOTALL)

# Every other launch runs its blocks and warps in reverse, unless `order` says otherwise.
_directions = [itertools.cycle([False, True])]


class KernelFault(RuntimeError):
    """A kernel did what a GPU does not allow."""


def _build(flags, text):
    """A shared library from C++ text. Several processes may build the same one at once."""
    headers = "".join(path.read_text() for path in sorted(HERE.glob("*.h")))
    key = hashlib.sha256(repr((flags, text, headers)).encode()).hexdigest()[:24]
    library = CACHE / f"{key}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["g++", *_COMMON_FLAGS, *flags, f"-I{HERE}", "-xc++", "-", "-o", partial]
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        built = subprocess.run(command, input=text, text=True, capture_output=True, env=environment)
        assert built.returncode == 0, built.stderr[:4000]
        partial.replace(library)
    return str(library)


@functools.cache
def runtime():
    text = "".join((HERE / name).read_text() for name in ("runtime.cpp", "warps.cpp"))
    library = ctypes.CDLL(_build(["-O2", "-Wl,-Bsymbolic-functions"], text), ctypes.RTLD_GLOBAL)
    library.emulator_launch.restype = ctypes.c_char_p
    return library


@functools.cache
def _module(source):
    runtime()
    exports = "".join(f"\nEXPORT({name})" for name in sources.kernels_in(source))
    text = '#include "hardware.h"\n' + _HARDWARE.sub("", source) + exports
    sanitizer = os.environ.get(SANITIZER_VARIABLE)
    checks = [f"-fsanitize={sanitizer}", "-g1"] if sanitizer else []
    return ctypes.CDLL(_build([*_KERNEL_FLAGS, *checks], text))


class Kernel:
    """`parameters` has the kind and size of each, as the C++ compiler sees them."""

    def __init__(self, source, name):
        module = _module(source)
        self.name, self._entry = name, module[f"run_{name}"]
        describe = module[f"describe_{name}"]
        describe.restype = ctypes.POINTER(ctypes.c_int)
        codes = itertools.takewhile(bool, describe())
        bounds = re.search(rf"__launch_bounds__\((\w+).*\) {name}\(", source)
        self.most_threads = int(re.search(rf"{bounds[1]} = (\d+);", source)[1]) if bounds else 1024
        self.parameters = [(chr(code >> 16), code & 0xFFFF) for code in codes]

    def launch(self, grid, threads, arguments, shared_bytes=0):
        """Each argument is given as its bytes."""
        assert threads % 32 == 0, "the emulator runs whole warps"
        buffers = [ctypes.create_string_buffer(argument, 64) for argument in arguments]
        error = runtime().emulator_launch(
            self._entry,
            (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers)),
            (ctypes.c_uint * 3)(*(*grid, 1, 1)[:3]),
            threads,
            ctypes.c_size_t(shared_bytes),
            ctypes.c_bool(next(_directions[-1])),
        )
        if error:
            raise KernelFault(f"{self.name}: {error.decode()}")


@contextmanager
def order(*, backwards):
    _directions.append(itertools.repeat(backwards))
    try:
        yield
    finally:
        _directions.pop()


@contextmanager
def without_barrier(file, line):
    runtime().emulator_skip_barrier(file.encode(), line)
    try:
        yield
    finally:
        runtime().emulator_skip_barrier(b"", 0)
