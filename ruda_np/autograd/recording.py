"""Which tape is recording, and the warning for a value that leaves it without its gradient."""

import linecache
import sys
import threading
import traceback
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ruda_np.autograd.tape import Tape

# A warning points at the first line outside these packages.
_LIBRARIES = frozenset(
    ("ruda_np", "numpy", "scipy", "copy", "einops", "matplotlib", "pandas", "sklearn", "torch")
)


class GradientWarning(UserWarning):
    """The program goes on, but some gradient or update is not what it seems to ask for."""


class _OpenTapes(threading.local):
    def __init__(self) -> None:
        self.stack: list[Tape | None] = []
        """Innermost last. None stands for a `no_grad` block."""


open_tapes = _OpenTapes()


def current_tape() -> "Tape | None":
    """The tape that receives this thread's nodes."""
    return open_tapes.stack[-1] if open_tapes.stack else None


def is_recorded(value: object) -> bool:
    """Whether this is a Tensor that would get a gradient from an op that used it now."""
    tape = current_tape()
    return tape is not None and tape._records(value)


def is_in_module_call() -> bool:
    """By a look at the stack, which is for rare paths: a count would slow every call."""
    return any(
        frame.f_code.co_qualname == "Module.__call__"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def warn(message: str) -> None:
    """Warn at the user's line. `{call}` in the message stands for what that line called."""
    frame, level, entry = sys._getframe(), 1, ""
    while (module := frame.f_globals.get("__name__", "")).partition(".")[0] in _LIBRARIES:
        if frame.f_back is None:
            break
        package = ".".join(part for part in module.split(".") if not part.startswith("_"))
        name = frame.f_code.co_name
        is_public = not package.startswith("ruda_np") and name[0] not in "_<" and name != "wrapper"
        entry = f"{package}.{name}" if is_public else ""
        frame, level = frame.f_back, level + 1
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    call = " in ".join(filter(None, [entry, line and f"`{line}`"])) or "this line"
    warnings.warn(message.replace("{call}", call), GradientWarning, stacklevel=level)


def warn_of_escape(what: str, instead: str = "") -> None:
    """`what` took a recorded tensor off the tape. `instead` is a way to keep the gradient."""
    warn(
        f"{what}, so no gradient will pass through it; "
        + (f"{instead}, or " if instead else "")
        + "call .detach() on the tensor first if none is wanted"
    )
