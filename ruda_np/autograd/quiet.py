"""Turning NumPy's floating-point warnings off, for a fraction of what `np.errstate` costs.

token = ERROR_SETTINGS.set(IGNORE_ALL)
...
ERROR_SETTINGS.reset(token)
"""

from contextvars import Context

import numpy as np

# NumPy keeps these settings in a context variable. Changing them in an empty context reveals it.
_context = Context()
_context.run(np.seterr, all="ignore")
[(ERROR_SETTINGS, IGNORE_ALL)] = _context.items()
