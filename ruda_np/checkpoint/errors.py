from pathlib import Path

from ruda_np.checkpoint.run_folder import RunFolder


class CheckpointError(ValueError):
    """A checkpoint cannot be saved or loaded. No weight has changed, and no earlier save."""


def remedy(path: Path) -> str:
    """What to do about a checkpoint's file that is damaged or missing."""
    run = RunFolder.find(path.parent)
    other = run and run.way_out()
    return "restore it from a copy of the checkpoint" + (f", {other}" if other else "")
