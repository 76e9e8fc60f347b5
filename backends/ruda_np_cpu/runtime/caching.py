"""The disk cache of compiled kernels.

Numba's own watches one source file, lets two processes overwrite each other's entries, runs any
bytes that it finds, and passes over a folder that it cannot write. This one is keyed on the text of
every module that a kernel is built from, is locked while it fills, has checksums, and reads those
folders too.
"""

import fcntl
import functools
import hashlib
import importlib
import logging
import os
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from llvmlite.binding import add_symbol
from numba.core import caching, config

from ruda_np.backend import portable

# Constants and helpers from the portable kernels are compiled into tuned ones too.
_FOLDERS = {
    "ruda_np_cpu": Path(__file__).parents[1],
    "ruda_np.backend.portable": Path(portable.__file__).parent,
}
_IMPORT = re.compile(rf"^from ({'|'.join(_FOLDERS)})([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_SYMBOL = re.compile(r"ruda_np_symbol_\w+")
_HASH_BYTES = hashlib.sha256().digest_size

_providers: dict[str, tuple[str, str, tuple[Any, ...]]] = {}


def external_symbol(provider: Callable[..., int], *arguments: Any) -> str:
    """A name by which compiled code can call the address that `provider(*arguments)` gives.

    Addresses differ between processes, so a cache entry lists its providers, which run again
    before it is loaded. A provider is a module-level function.
    """
    source = provider.__module__, provider.__name__, arguments
    symbol = f"ruda_np_symbol_{hashlib.sha256(repr(source).encode()).hexdigest()[:24]}"
    if symbol not in _providers:
        add_symbol(symbol, provider(*arguments))
        _providers[symbol] = source
    return symbol


class _ReadOnly(caching.InTreeCacheLocator):  # type: ignore[misc]
    """The last resort, where no folder can be written."""

    def ensure_cache_path(self) -> None:
        pass


class _EntryWithSymbols(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (*caching.CompileResultCacheImpl._locator_classes, _ReadOnly)

    def reduce(self, compiled: Any) -> Any:
        symbols = set(_SYMBOL.findall(compiled.library.get_llvm_str()))
        return [_providers[symbol] for symbol in symbols], super().reduce(compiled)

    def rebuild(self, context: Any, entry: Any) -> Any:
        sources, code = entry
        for module, name, arguments in sources:
            external_symbol(getattr(importlib.import_module(module), name), *arguments)
        return super().rebuild(context, code)


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """A file that is damaged, or left over from other sources, counts as missing.

    Each starts with a hash of the sources and Numba's version, and then one of its other bytes.
    Those are neither unpickled nor run unless both hold.

    Numba writes the index first and reuses the names of data files. So after an interrupted save
    the index points at another kernel, and each entry must say for itself what it is.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        entry = super().load(key)
        return entry[1] if entry and entry[0] == key else None

    def _load_index(self) -> Any:
        return self._load_data(self._index_name) or {}

    def _save_index(self, overloads: Any) -> None:
        self._save_data(self._index_name, overloads)

    def _load_data(self, name: str) -> Any:
        # An entry may also name classes that are gone.
        with suppress(Exception), Path(self._data_path(name)).open("rb") as file:
            if file.read(_HASH_BYTES) == self._origin():
                checksum, content = file.read(_HASH_BYTES), file.read()
                if hashlib.sha256(content).digest() == checksum:
                    return pickle.loads(content)
                _report_damage(file.name)
        return None

    def _save_data(self, name: str, data: Any) -> None:
        content = self._dump(data)
        with self._open_for_write(self._data_path(name)) as file:
            file.writelines([self._origin(), hashlib.sha256(content).digest(), content])

    def _origin(self) -> bytes:
        return hashlib.sha256(f"{self._version} {self._source_stamp}".encode()).digest()


@functools.cache
def _report_damage(path: str) -> None:
    logging.getLogger("ruda_np").warning("%s is damaged, so its kernel is compiled again", path)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """Fills the first that it can write of `NUMBA_CACHE_DIR`, the source's folder and the user's.

    Those of them that cannot be written are searched too. Raises RuntimeError for a function that
    has no source file.
    """

    _impl_class = _EntryWithSymbols

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._digest = source_digest(Path(function.__code__.co_filename))
        self._cache_file = self._files_in(self.cache_path)
        self._lock_path = Path(self.cache_path, f"{self._impl.filename_base}.lock")

    @property
    def is_writable(self) -> bool:
        return not isinstance(self._impl.locator, _ReadOnly)

    def read_only_folders(self) -> list[str]:
        """As in a container's image, or an install that many users share."""
        source = self._py_func, self._py_func.__code__.co_filename
        kinds = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
        if config.CACHE_DIR:
            kinds.insert(0, caching.UserProvidedCacheLocator)
        folders = {kind: kind(*source).get_cache_path() for kind in kinds}
        return [
            folder
            for kind, folder in folders.items()
            if os.access(folder, os.X_OK) and kind.from_function(*source) is None
        ]

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Round one compilation. A miss inside it takes the lock, which is held to its end."""
        with ExitStack() as self._held:
            yield

    def load_overload(self, signature: Any, context: Any) -> Any:
        """One process compiles, and those that wait then find its result. A hit waits for none."""
        if (found := super().load_overload(signature, context)) is not None:
            return found
        key = self._index_key(signature, context.codegen())
        for folder in self.read_only_folders():
            if (entry := self._files_in(folder).load(key)) is not None:
                return self._impl.rebuild(context, entry)
        with suppress(OSError):  # some network file systems have no locks
            fcntl.lockf(self._held.enter_context(self._lock_path.open("a")), fcntl.LOCK_EX)
        return super().load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk costs only the next start's time
            super().save_overload(signature, compiled)

    def _files_in(self, folder: str) -> _CheckedFiles:
        return _CheckedFiles(folder, self._impl.filename_base, self._digest)


@functools.cache
def source_digest(path: Path) -> str:
    """A hash of a file and of every module of kernels that it imports, however indirectly."""
    texts: dict[Path, bytes] = {}
    pending = [path, Path(__file__)]
    while pending:
        if (current := pending.pop()) not in texts:
            texts[current], imports = _read_source(current)
            pending += imports
    return hashlib.sha256(b"".join(sorted(texts.values()))).hexdigest()


@functools.cache
def _read_source(path: Path) -> tuple[bytes, list[Path]]:
    text = path.read_bytes()
    candidates = []
    for package, module, names in _IMPORT.findall(text.decode()):
        location = _FOLDERS[package].joinpath(*module.split("."))
        candidates += [location.with_suffix(".py"), location / "__init__.py"]
        candidates += [location / f"{name}.py" for name in re.findall(r"\w+", names)]
    return text, [candidate for candidate in candidates if candidate.is_file()]
