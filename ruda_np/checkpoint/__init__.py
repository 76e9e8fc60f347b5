"""Save a model and its optimizer from any ranks, and load them on any others."""

from ruda_np.checkpoint._errors import CheckpointError
from ruda_np.checkpoint._loading import load, read_extra
from ruda_np.checkpoint._saving import save

__all__ = ["CheckpointError", "load", "read_extra", "save"]
