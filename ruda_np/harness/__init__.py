"""Decoders as a backend of lm-evaluation-harness. Importing this registers it as "ruda-np"."""

from ruda_np.common.extras import import_extra

import_extra("lm_eval", "lm-eval")

from ruda_np.harness.model import HarnessModel  # noqa: E402

__all__ = ["HarnessModel"]
