"""Find the backend for a name, a device or an array."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from ruda_np.backend.dlpack import CUDA_DEVICE_TYPES
from ruda_np.backend.dtypes import DTypeLike
from ruda_np.backend.host import HOST_TYPES, HostBackend, ReferenceBackend
from ruda_np.backend.protocol import Array, Backend, BackendError, HostArray

ENTRY_POINT_GROUP = "ruda_np.backends"

_loaded: dict[str, Backend] = {"portable": HostBackend(), "reference": ReferenceBackend()}
_loading = threading.RLock()
_chosen = ContextVar[Backend | None]("chosen_backend", default=None)
_ordinary_forms: dict[Backend, Backend] = {}


def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def backend_names() -> list[str]:
    """Every installed backend, whether or not it can run on this machine."""
    return sorted({*_loaded, *_entry_points()})


def get_backend(name: str) -> Backend:
    """The backend of that name, loaded on first use."""
    if backend := _loaded.get(name):
        return backend
    with _loading:
        if name not in _loaded:
            point = _entry_points().get(name)
            if point is None:
                raise BackendError(
                    f"there is no backend {name!r}; installed: {', '.join(backend_names())}. "
                    "Backends are found through installed packages, so run `pip install` on "
                    "the package that provides it"
                )
            _loaded[name] = point.load()()
        return _loaded[name]


def host_backend() -> Backend:
    """The backend that serves NumPy arrays."""
    return _chosen.get() or _loaded.get("cpu") or get_backend("cpu")


def is_exact() -> bool:
    """Whether this thread is in `exact_mode`."""
    backend = _chosen.get()
    return backend is not None and backend.is_exact


def exact_mode(enabled: bool = True) -> AbstractContextManager[object]:
    """Make training give the same bits on any number of ranks and threads, and across processors.

    It holds on this thread from the call on or, used with `with`, to the end of the block. The
    model must be under `fully_shard`, with one backward pass for each of `comm.micro_batches`.
    docs/exact.md has the promise and its limits.
    """
    backend = host_backend()
    backend = _exact_form(backend) if enabled else _ordinary_forms.get(backend, backend)
    ending = ExitStack()
    ending.callback(_chosen.reset, _chosen.set(backend))
    return ending


def require_exact_form(backend: Backend) -> None:
    """In exact mode, refuse work on a device that has no such mode."""
    if not backend.is_exact and is_exact():
        raise BackendError(
            f'exact mode cannot promise the same bits on "{backend.device}"; train on "cpu", or '
            "leave the mode off"
        )


def warn_if_exact(problem: str, remedy: str) -> None:
    """Name what exact mode cannot cover, if it is on."""
    if is_exact():
        message = f"{problem}, so exact mode cannot promise the same bits on other ranks; {remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def exact_if_possible(backend: Backend) -> Backend:
    """For work that gives the weights which a later exact run may start from."""
    try:
        return backend.exact_form()
    except BackendError:
        return backend


def _exact_form(backend: Backend) -> Backend:
    exact = backend.exact_form()
    _ordinary_forms.setdefault(exact, backend)
    return exact


@contextmanager
def use_backend(name: str) -> Iterator[Backend]:
    """Serve NumPy arrays with another backend inside the block, on this thread."""
    backend = get_backend(name)
    if backend.device != "cpu":
        raise ValueError(
            f"backend {name!r} does not serve host arrays; move the data with "
            f'.to("{backend.device}") instead'
        )
    if is_exact():
        backend = _exact_form(backend)
    token = _chosen.set(backend)
    try:
        yield backend
    finally:
        _chosen.reset(token)


def backend_for(device: str) -> Backend:
    """The backend that serves a device, such as "cpu" or "cuda"."""
    if device == "cpu":
        return host_backend()
    known = device in _loaded or device in _entry_points()
    if not known or get_backend(device).device != device:
        raise ValueError(
            f'device is {device!r}, expected "cpu", "cuda" or the device of an installed backend'
        )
    return get_backend(device)


def backend_of(data: object) -> Backend:
    """The backend of the device that holds `data`. Lists and scalars are on the host."""
    if not isinstance(data, HOST_TYPES):
        for backend in tuple(_loaded.values()):
            if backend.owns(data):
                return backend
        locate = getattr(data, "__dlpack_device__", None)
        if locate and locate()[0] in CUDA_DEVICE_TYPES:
            return get_backend("cuda")
    return host_backend()


def to_host(data: Any) -> HostArray:
    """Any array, list or scalar as a NumPy array."""
    backend = backend_of(data)
    return backend.to_host(backend.asarray(data))


def to_backend(data: Any, backend: Backend, dtype: DTypeLike | None = None) -> Array:
    """Any array, list or scalar as an array of `backend`. Copies only if it must."""
    if backend_of(data).device != backend.device:
        data = to_host(data)
    return backend.asarray(data, dtype)
