"""Checks on a file that a command is about to write."""

from pathlib import Path


def require_free(path: Path, *, overwrite: bool) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder, expected the name of a file")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists; choose another name, or pass --overwrite")


def require_png(flag: str, path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise ValueError(f"{flag} is {path}, expected a name that ends in .png")
