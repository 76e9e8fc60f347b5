"""Turning NumPy's floating-point warnings off, for a fraction of what `np.errstate` costs.

`get` the settings, and then `set` IGNORE_ALL inside the `try` that sets them back. A token would be
lost to a KeyboardInterrupt that came just after `set`.

NumPy keeps these settings in a private context variable. Where it does not, `np.seterr` serves.
"""

from contextvars import Context, copy_context
from typing import Any

import numpy as np


class _BySeterr:
    """The two methods of a context variable, on NumPy's public API."""

    def get(self) -> Any:
        return np.geterr()

    def set(self, settings: Any) -> None:
        np.seterr(**settings)


def _find_settings() -> tuple[Any, Any]:
    """The variable that `np.errstate` sets in an empty context, if that alone has the effect."""
    with np.errstate(all="ignore"):
        changed = list(copy_context().items())
    for variable, value in changed:
        with np.errstate(all="raise"):
            token = variable.set(value)
            is_quiet = set(np.geterr().values()) == {"ignore"}
            variable.reset(token)
        if is_quiet:
            return variable, value
    return _BySeterr(), {"all": "ignore"}


ERROR_SETTINGS, IGNORE_ALL = Context().run(_find_settings)
