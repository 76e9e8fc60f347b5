"""`ruda-np train`"""

from typing import Any

from ruda_np.cli._flags import with_flags
from ruda_np.cli._options import Config, Out, Overwrite, Resume, ResumeFrom, StopAfter
from ruda_np.cli._runs.train_settings import TrainSettings


@with_flags(TrainSettings)
def command(
    out: Out,
    config: Config = None,
    resume: Resume = False,
    resume_from: ResumeFrom = None,
    overwrite: Overwrite = False,
    stop_after: StopAfter = None,
    **flags: Any,
) -> None:
    """Train a new language model, or fine-tune one.

    With only --out, it trains a byte-level Gated DeltaNet of about a million parameters on the
    English text that ships with Python. The batch size is global, so any number of ranks gives the
    same run up to rounding, which training magnifies: in bfloat16, to a fifth of the weights' norm
    within 60 steps. With --exact it gives the same bits.
    """
    from ruda_np.cli._runs.running import run

    run(
        TrainSettings,
        flags,
        out,
        config,
        resume=resume,
        resume_from=resume_from,
        overwrite=overwrite,
        stop_after=stop_after,
    )
