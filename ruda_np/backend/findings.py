"""What `ruda-np doctor` reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One fact about this machine, and what to do about it."""

    subject: str
    text: str
    status: Literal["ok", "absent", "warning", "broken"] = "ok"
    """"absent" is for something optional, and "warning" for something that works badly."""

    remedy: str = ""
