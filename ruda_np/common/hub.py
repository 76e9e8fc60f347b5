"""Names on the Hugging Face Hub, for models and data sets alike, and fetching by them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ruda_np.common.extras import import_extra

_PART = r"\w[\w.+-]*"
_NAME = re.compile(rf"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@({_PART}(?:/{_PART})*))?", re.ASCII)
_STATUS_LINE = re.compile(r"\d+ Client Error\.(.*Request ID.*)?\n")


class HubName(NamedTuple):
    """`owner/name`, or `owner/name@revision` with a branch, a tag or a commit."""

    repository: str
    revision: str | None = None

    @classmethod
    def parse(cls, name: object) -> "HubName | None":
        """None for anything that is not spelled as such a name, a Path included."""
        match = _NAME.fullmatch(name) if isinstance(name, str) else None
        return cls(match[1], match[2]) if match else None

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository


@contextmanager
def fetching(name: object, what: str = "it", *, instead_of: str = "folder") -> Iterator[None]:
    """Turn whatever the hub's client raises into a FileNotFoundError with the hub's own reason."""
    try:
        yield
    except Exception as error:  # The client's errors and its HTTP library's share no other base.
        reason = " ".join(_STATUS_LINE.sub("", str(error), count=1).split())
        raise FileNotFoundError(
            f"{str(name)!r} is no {instead_of} here, and {what} could not be fetched from the "
            f"Hugging Face Hub: {reason}"
        ) from None


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """The bar over a snapshot's files would show on every load, also from the cache."""
    utils = import_extra("huggingface_hub.utils", "hf")
    were_shown = not utils.are_progress_bars_disabled()
    if were_shown:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            utils.enable_progress_bars()
