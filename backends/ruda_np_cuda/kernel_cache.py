"""A place for CuPy's compiled kernels. It checksums them itself, but fails if it cannot write."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_VARIABLE = "CUPY_CACHE_DIR"


def make_writable() -> None:
    """Before CuPy is imported: swap a read-only cache for a folder with links to its kernels."""
    chosen = Path(os.environ.get(_VARIABLE) or _in_home(".cupy/kernel_cache"))
    if _is_writable(chosen):
        return
    folder = _spare_folder()
    with suppress(OSError):
        for kernel in chosen.absolute().iterdir():
            with suppress(FileExistsError):  # an earlier link, or the kernel that has replaced it
                (folder / kernel.name).symlink_to(kernel)
    os.environ[_VARIABLE] = str(folder)


def _spare_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or _in_home(".cache"), "ruda_np/cupy")
    if not _is_writable(folder):
        folder = Path(tempfile.mkdtemp(prefix="ruda-np-cupy-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _in_home(name: str) -> str:
    return os.path.expanduser(f"~/{name}")  # noqa: PTH111  (as CuPy does; Path's would raise)


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
