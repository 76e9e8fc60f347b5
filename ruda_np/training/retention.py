"""Which of a run's checkpoints are kept. Rank 0 alone does this."""

import logging
import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ruda_np.checkpoint import kept
from ruda_np.checkpoint.run_folder import RunFolder, kept_name
from ruda_np.training.metrics import Metrics, read_metrics

_logger = logging.getLogger("ruda_np")

# Saves by the clock can be seconds apart, and a trouble is seldom noticed within seconds.
_SPACING_SHARE, _SPACING_SECONDS = 0.1, 1800
_JUMP, _JUMP_STEPS = 0.2, 10


class Retention:
    """Keeps `count` earlier checkpoints and, with `keep_best`, that of the least held-out loss.

    A failure to keep one is only a warning, since it must not cost the run its next save.
    """

    def __init__(self, folder: RunFolder, count: int, *, keep_best: bool) -> None:
        self._folder, self._count, self._keep_best = folder, count, keep_best
        self._losses = array("d")
        """By step, and NaN where the metrics have none."""
        best = kept.state_of(folder, "best")
        self._best_loss = math.inf if not best or best.eval_loss is None else best.eval_loss
        for metrics in read_metrics(folder.metrics_file) if folder.metrics_file.exists() else ():
            self.note(metrics)
        if latest := kept.state_of(folder):  # a kill may have come between its save and this
            self.after_save(latest.eval_loss)

    def note(self, metrics: Metrics) -> None:
        step, loss = metrics["step"], metrics.get("loss")
        if step > 0 and isinstance(loss, int | float):
            self._losses.extend([math.nan] * (step + 1 - len(self._losses)))
            self._losses[step] = loss

    def is_best(self, eval_loss: float | None) -> bool:
        return self._keep_best and eval_loss is not None and eval_loss < self._best_loss

    def before_save(self, latest: int, *, is_routine: bool) -> None:
        """The checkpoint of step `latest` is about to be replaced. The clock made a routine one."""
        folder = self._folder
        with _warning(f"the checkpoint of step {latest} is not kept"):
            if self._count and (not is_routine or self._is_far_from_the_last(latest)):
                kept.clone(folder.latest, folder.kept / kept_name(latest))
        with _warning("an old checkpoint is not removed"):
            staying = {kept_name(step) for step in self._staying(folder.kept_steps())}
            for path in folder.kept_folders():  # also those that a kill has left unfinished
                if path.name not in ("best", *staying):
                    folder.remove_checkpoint(path)

    def after_save(self, eval_loss: float | None) -> None:
        if eval_loss is not None and self.is_best(eval_loss):
            with _warning("the best checkpoint is not kept"):
                kept.clone(self._folder.latest, self._folder.kept / "best")
                self._best_loss = eval_loss

    def make_room(self, latest: int) -> bool:
        """On a full disk, give up the oldest one and keep fewer. False if none can be spared."""
        steps = self._folder.kept_steps()
        needed = latest, *(s for i, s in enumerate(steps) if self._precedes_jump(s, steps[i + 1 :]))
        if not (spare := [step for step in steps if step not in needed]):
            return False
        self._folder.remove_checkpoint(self._folder.kept / kept_name(spare[0]))
        self._count = len(steps) - 1
        _logger.warning(
            "the disk is full, so the checkpoint of step %d is removed, and this job keeps only "
            "%d earlier one(s)",
            *(spare[0], self._count),
        )
        return True

    def _is_far_from_the_last(self, latest: int) -> bool:
        if not (steps := self._folder.kept_steps()):
            return True
        last = RunFolder(self._folder.path, kept_name(steps[-1]))
        seconds = self._folder.manifest_file.stat().st_mtime - last.manifest_file.stat().st_mtime
        return latest - steps[-1] >= _SPACING_SHARE * steps[-1] or seconds >= _SPACING_SECONDS

    def _staying(self, steps: list[int]) -> list[int]:
        """The newest. But checkpoints of a run that has diverged must not push out all others."""
        if not self._count:
            return []
        older, newest = steps[: -self._count], steps[-self._count :]
        good = [step for step in older if self._precedes_jump(step, newest)]
        return [good[-1], *newest[1:]] if good else newest

    def _precedes_jump(self, step: int, later: Sequence[int]) -> bool:
        """Whether each later checkpoint's loss is far above all those that led up to this one.

        A checkpoint's own loss is that of the step after it.
        """
        losses = self._losses
        if not later or later[-1] + 1 >= len(losses):
            return False
        top = max(losses[max(step + 2 - _JUMP_STEPS, 1) : step + 2])
        return all(losses[each + 1] > top + _JUMP * abs(top) for each in later)


@contextmanager
def _warning(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        _logger.warning("%s: %s", what, error)
