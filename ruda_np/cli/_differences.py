"""What `ruda-np diff` finds in two runs' metrics, settings and checkpoints."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

from ruda_np.checkpoint.comparing import compare
from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.checkpoint.run_state import SCRIPT, RunState
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.common.checks import brief
from ruda_np.training.metrics import BUILT_IN, DIGEST, MEASURED, Metrics, read_metrics

_LISTED = 20
# A script's own metrics may be times.
_COMPUTED = [name for name in BUILT_IN if name not in (*MEASURED, "step", DIGEST)]
_OCCASIONAL = (DIGEST, "eval_loss", "initial_eval_loss")
_WITHOUT_EFFECT = (
    *("data", "cache_dir", "model", "teacher"),  # their digests count instead
    *("save_every", "eval_every", "prompt", "sample_tokens", "recompute"),
    *("keep_checkpoints", "keep_best"),
)


class _Run(NamedTuple):
    folder: RunFolder
    steps: dict[int, Metrics]
    state: RunState | None

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunFolder.find(path) or RunFolder(path)
        if not folder.metrics_file.is_file():
            raise ValueError(f"{folder.metrics_file} is missing; expected the folder of a run")
        steps = {metrics["step"]: metrics for metrics in read_metrics(folder.metrics_file)}
        return cls(folder, steps, RunState.read(folder) if folder.has_checkpoint else None)

    def definition(self) -> dict[str, Any]:
        """What decides the run's numbers, as far as its checkpoint tells."""
        if not (state := self.state):
            return {}
        is_script = state.command == SCRIPT
        unused = () if is_script else _WITHOUT_EFFECT
        settings = state.settings if is_script else RunSettings.as_saved(state.settings)
        return {
            **{name: value for name, value in settings.items() if name not in unused},
            "command": state.command,
            "exact": state.exact is not None,
            **(asdict(state.exact) if state.exact else {}),
            "the data's digest": state.data_digest,
            "the frozen model's digest": state.frozen_digest,
        }


def report(first: Path, second: Path, *, everything: bool) -> tuple[list[str], bool]:
    """The lines to show, and whether the runs differ."""
    a, b = _Run.read(first), _Run.read(second)
    if not (steps := sorted(a.steps.keys() & b.steps.keys())):
        raise ValueError(f"{first} and {second} have no step in common; let both take one")
    parting = next((step for step in steps if _differing(a.steps[step], b.steps[step])), None)
    if parting is None:
        lacking = steps[-1] - steps[0] + 1 - len(steps)
        aside = f", but for {lacking} that a log lacks" * bool(lacking)
        lines = [f"Steps {steps[0]} to {steps[-1]} are the same{aside}."]
    else:
        lines = [f"Step {parting} is the first that differs."]
        lines += _differing(a.steps[parting], b.steps[parting])
    if a.state and b.state and (settings := _pairs(a.definition(), b.definition())):
        lines += ["The runs differ in what defines them:", *settings]
    step = parting or steps[-1]
    for run in (run for run in (a, b) if DIGEST not in run.steps[step]):
        lines.append(
            f"{run.folder.path} took step {step} without --exact: it has no digest of its weights, "
            "and other ranks, threads or processors change its rounding."
        )
    checkpoint_lines, tensors_differ = _checkpoints(a, b, parting, everything)
    return lines + checkpoint_lines, parting is not None or tensors_differ


def _differing(ours: Metrics, theirs: Metrics) -> list[str]:
    names = _COMPUTED + [name for name in _OCCASIONAL if name in ours and name in theirs]
    return _pairs(*({name: each.get(name) for name in names} for each in (ours, theirs)))


def _pairs(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return [
        f"  {name}: {brief(ours.get(name))} against {brief(theirs.get(name))}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]


def _checkpoints(a: _Run, b: _Run, parting: int | None, everything: bool) -> tuple[list[str], bool]:
    again = f"run both again, into new folders, with --stop-after {parting}"
    advice = [f"To see where it starts, {again}."] if parting else []
    if not a.state or not b.state:
        unsaved = " and ".join(str(run.folder.path) for run in (a, b) if not run.state)
        return [f"No tensors were compared, for want of a checkpoint in {unsaved}.", *advice], False
    if (step := a.state.step) != b.state.step:
        why = f"the checkpoints are of steps {step} and {b.state.step}"
        return [f"No tensors were compared: {why}.", *advice], False
    found = list(compare(a.folder.checkpoint, b.folder.checkpoint))
    differing = [each for each in found if each.problem]
    if not differing:
        lines = [f"All {len(found)} arrays of the checkpoints of step {step} are the same."]
        return lines + advice, False
    lines = [
        f"{len(differing)} of the {len(found)} arrays differ in the checkpoints of step {step}:"
    ]
    for tensor, state, problem in differing if everything else differing[:_LISTED]:
        lines.append(f"  {tensor}{f', its {state}' if state else ''}: {problem}")
    if len(differing) > _LISTED and not everything:
        lines.append(f"  and {len(differing) - _LISTED} more, which --all lists")
    return lines + (advice if parting != step else []), True
