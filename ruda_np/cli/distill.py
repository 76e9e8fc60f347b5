"""`ruda-np distill`"""

from typing import Any

from ruda_np.cli._flags import with_flags
from ruda_np.cli._options import Config, Out, Overwrite, Resume, ResumeFrom, StopAfter
from ruda_np.cli._runs.distill_settings import DistillSettings

_OTHERWISE = {
    "batch_size": {"shown": "4"},
    "optimizer": {"shown": "muon"},
    "eval_rows": {"shown": "16"},
    "sample_tokens": {"shown": "48"},
}


@with_flags(DistillSettings, otherwise=_OTHERWISE)
def command(
    out: Out,
    config: Config = None,
    resume: Resume = False,
    resume_from: ResumeFrom = None,
    overwrite: Overwrite = False,
    stop_after: StopAfter = None,
    **flags: Any,
) -> None:
    """Distil a model into a student with linear attention layers.

    The student is --student, or the teacher with some attention layers replaced: those that it
    misses least, by layers that are first fitted to their output. It then learns the frozen
    teacher's distribution over the next token; the loss is in nats a token.
    """
    from ruda_np.cli._runs.running import run

    run(
        DistillSettings,
        flags,
        out,
        config,
        resume=resume,
        resume_from=resume_from,
        overwrite=overwrite,
        stop_after=stop_after,
    )
