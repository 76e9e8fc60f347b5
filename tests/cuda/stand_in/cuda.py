"""`cupy.cuda` and RawKernel: an H100 as far as its limits go, with kernels run on the emulator."""

import functools
import resource
import threading
from types import SimpleNamespace

import numpy as np

from tests.cuda import emulator
from tests.cuda.stand_in import cublas, real, streams, waits
from tests.cuda.stand_in.array import ndarray

DEVICE_COUNT = 4
_MAX_GRID = (2**31 - 1, 65535, 65535)


class _ThreadState(threading.local):
    device = 0


_thread = _ThreadState()


class Device:
    compute_capability = "90"
    attributes = {"MaxSharedMemoryPerBlockOptin": 227 * 1024, "MultiProcessorCount": 2}  # noqa: RUF012

    def __init__(self, device=None):
        self.id = _thread.device if device is None else device

    @property
    def pci_bus_id(self):
        return f"0000:{self.id:02x}:00.0"

    @property
    def mem_info(self):
        return 79 << 30, 80 << 30

    def use(self):
        assert 0 <= self.id < DEVICE_COUNT
        _thread.device = self.id

    def synchronize(self):
        waits.record()
        streams.finish_all()


class MemoryPool:
    def total_bytes(self):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def get_limit(self):
        return 0

    def free_all_blocks(self):
        pass


class RawKernel:
    def __init__(self, code, name, options=()):
        real.cupy.RawKernel(code, name, options)
        code.encode("ascii")
        self._code, self._name = code, name
        self.max_dynamic_shared_size_bytes = 48 * 1024

    @functools.cached_property
    def _kernel(self):
        return emulator.Kernel(self._code, self._name)

    def __call__(self, grid, block, args, *, shared_mem=0):
        assert all(type(x) is tuple for x in (grid, block, args))
        assert all(1 <= size <= most for size, most in zip(grid, _MAX_GRID, strict=False))
        (threads,) = block
        assert 1 <= threads <= self._kernel.most_threads, f"{threads} threads do not fit"
        limit = Device.attributes["MaxSharedMemoryPerBlockOptin"]
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= limit

        passed = [_as_passed(argument) for argument in args]
        if [(kind, len(value)) for kind, value in passed] != self._kernel.parameters:
            raise TypeError(
                f"{self._kernel.name} takes {self._kernel.parameters}, but CuPy would pass "
                f"{[(kind, len(value)) for kind, value in passed]}"
            )
        streams.count_work()
        self._kernel.launch(grid, threads, [value for _, value in passed], shared_mem)


def _as_passed(argument):
    """Its kind and bytes. CuPy ignores strides, and passes Python's numbers in 64 bits."""
    if argument is None:
        raise TypeError("not every release of CuPy passes None as a null pointer")
    if isinstance(argument, ndarray):
        argument = np.uintp(argument.data.ptr)
    if isinstance(argument, np.uintp):
        return "P", argument.tobytes()
    value = np.asarray(argument)
    if value.size != 1:
        raise TypeError("Only numpy.ndarrays of size one can be passed by value")
    return value.dtype.kind, value.tobytes()


namespace = SimpleNamespace(
    Device=Device,
    Event=streams.Event,
    Stream=streams.Stream,
    alloc_pinned_memory=lambda size: bytearray(b"\xff" * size),
    cublas=cublas,
    get_current_stream=lambda: streams.DEFAULT,
    runtime=SimpleNamespace(
        driverGetVersion=lambda: 13010,
        runtimeGetVersion=lambda: 13000,
        getDeviceProperties=lambda device: {"name": b"Stand-in"},
        getDeviceCount=lambda: DEVICE_COUNT,
        **{
            name: value for name, value in vars(real.cupy.cuda.runtime).items() if "CUDA_R_" in name
        },
    ),
)
