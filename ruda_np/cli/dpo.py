"""`ruda-np dpo`"""

from typing import Any

from ruda_np.cli._flags import with_flags
from ruda_np.cli._options import Config, Out, Overwrite, Resume, ResumeFrom, StopAfter
from ruda_np.cli._runs.dpo_settings import DpoSettings

_OTHERWISE = {
    "data": {"help": "Records of prompt, chosen and rejected. Required.", "shown": ""},
    "steps": {"shown": "those of --epochs"},
    "epochs": {"shown": "1"},
    "batch_size": {"help": "Pairs in a step, over all ranks.", "shown": "8"},
    "seq_len": {"help": "The most tokens of a prompt and its answer.", "shown": "fits the data"},
    "optimizer": {"shown": "adamw"},
    "lr": {"shown": "5e-6; 5e-5 for LoRA"},
    "weight_decay": {"shown": "0"},
    "eval_rows": {"help": "The most held-out pairs that an evaluation reads.", "shown": "64"},
    "sample_tokens": {"shown": "48"},
}


@with_flags(DpoSettings, otherwise=_OTHERWISE)
def command(
    out: Out,
    config: Config = None,
    resume: Resume = False,
    resume_from: ResumeFrom = None,
    overwrite: Overwrite = False,
    stop_after: StopAfter = None,
    **flags: Any,
) -> None:
    """Tune a chat model to prefer chosen answers to rejected ones.

    This is direct preference optimization. The loss starts at ln 2; accuracy is the share of pairs
    whose chosen answer has gained more likelihood than the rejected one.
    """
    from ruda_np.cli._runs.running import run

    run(
        DpoSettings,
        flags,
        out,
        config,
        resume=resume,
        resume_from=resume_from,
        overwrite=overwrite,
        stop_after=stop_after,
    )
