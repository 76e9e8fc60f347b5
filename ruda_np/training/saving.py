"""When a run saves and stops: on a signal, on lost output, by its steps or by the clock."""

import errno
import signal
import statistics
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

import numpy as np

from ruda_np.comm import Communicator
from ruda_np.comm.lost_output import guarding_output
from ruda_np.training.metrics import Metrics
from ruda_np.training.progress import StepDisplay
from ruda_np.training.recording import Recorder, TrainingFailed
from ruda_np.training.signals import Interrupted, Save, SignalRequests

_SHARE_OF_TIME = 0.02
_FIRST_SECONDS = 5.0
_LEAST_SECONDS, _MOST_SECONDS = 2.0, 1800.0


class SaveClock:
    """Spaces saves by what they cost. The first comes early, which measures that."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now, self._due = now, now() + _FIRST_SECONDS
        self._costs: deque[float] = deque(maxlen=3)

    @property
    def is_due(self) -> bool:
        return self._now() >= self._due

    def time(self, save: Callable[[], None]) -> None:
        started = self._now()
        save()
        self._costs.append(self._now() - started)
        # One save that met a busy disk must not leave the run unsaved for long.
        pause = statistics.median_low(self._costs) * (1 / _SHARE_OF_TIME - 1)
        self._due = self._now() + min(max(pause, _LEAST_SECONDS), _MOST_SECONDS)


class Saver:
    """One call of `Trainer.run`. All ranks call every method, and act on what any has met.

    Without a recorder it saves nothing, and leaves signals and output alone. `require_finite`
    refuses the metrics of a step that must not be saved.
    """

    def __init__(
        self,
        recorder: Recorder | None,
        comm: Communicator,
        display: StepDisplay,
        require_finite: Callable[[Metrics], None],
        *,
        by_clock: bool,
    ) -> None:
        self._recorder, self._comm, self._display = recorder, comm, display
        self._require_finite, self._by_clock = require_finite, by_clock and recorder is not None
        self._requests, self._clock = SignalRequests(display.announce_stop), SaveClock()
        self._losses: list[OSError] = []
        self._stack = ExitStack()
        # What the ranks have agreed on.
        self._signal, self._save, self._has_lost_output = 0, Save.NONE, False

    def __enter__(self) -> Self:
        if self._recorder:
            self._losses = self._stack.enter_context(guarding_output())
            self._stack.enter_context(self._requests)
            self._stack.callback(self._recorder.close)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def agree(self, *values: float) -> list[float]:
        """Share what each rank has been asked for. The same all-reduce gives the values' maxima."""
        is_due = self._by_clock and self._clock.is_due
        save = max(self._save, self._requests.take_save(), Save.ROUTINE if is_due else Save.NONE)
        own = [self._requests.stop, save, bool(self._losses), *values]
        number, save, lost, *maxima = self._comm.all_reduce(np.array(own, float), "max").tolist()
        self._signal, self._save, self._has_lost_output = int(number), Save(int(save)), bool(lost)
        return list(maxima)

    def pause(self, metrics: Metrics) -> None:
        """Before or during a step's evaluation, which may outlast the time until a kill.

        A resume evaluates and finishes that step. The first cannot be saved until it is finished.
        """
        recorder, step = self._recorder, metrics["step"]
        if not (recorder and recorder.is_open and (self._must_stop or self._save)):
            return
        if recorder.saved_step != step:
            try:
                self._require_finite(metrics)
            except TrainingFailed:
                return  # `record` logs the step before it raises this
            self._save_step(metrics, is_routine=self._is_routine, is_finished=False)
        self._answer(step)
        self.stop_if_asked(step)

    def record(self, metrics: Metrics, *, is_due: bool) -> None:
        """Log a finished step, and save it if it `is_due` or if anything else calls for that."""
        if not (recorder := self._recorder):
            self._require_finite(metrics)
            return
        if not recorder.is_open:  # only a run that works, and is wanted, may replace an earlier one
            self._require_finite(metrics)
            if self._signal and recorder.would_replace_a_checkpoint():
                self._display.say("Stopped in the first step. The earlier run is as it was.")
                raise Interrupted(128 + self._signal)
            recorder.open(0)
        is_best = recorder.write(metrics)
        self._require_finite(metrics)
        is_due = is_due or bool(recorder.log_failure)
        if is_due or is_best or self._must_stop or self._save:
            self._save_step(metrics, is_routine=self._is_routine and not is_due, is_finished=True)
            self._answer(metrics["step"])
        if recorder.log_failure:
            raise TrainingFailed(recorder.log_failure)

    def rescue(self, metrics: Metrics) -> bool:
        """Keep a step after which something else failed. A first step must replace no run."""
        if not (self._recorder and self._recorder.is_open):
            return False
        try:
            self.record(metrics, is_due=True)
        except TrainingFailed as error:
            if self._recorder.saved_step != metrics["step"]:
                self._display.note(f"Step {metrics['step']} is not saved: {error}")
                return False
        self._display.note(f"Saved step {metrics['step']}")
        return True

    def stop_if_asked(self, step: int) -> None:
        """Whatever asks to stop has had `record` save the step."""
        if self._signal:
            self._display.say(f"Saved step {step}.")
            raise Interrupted(128 + self._signal)
        if self._has_lost_output:
            own = [(error.errno, f"{error.filename}: {error.strerror}") for error in self._losses]
            number, cause = next(filter(None, self._comm.all_gather_values(own)))[0]
            if number != errno.EPIPE:
                raise TrainingFailed(f"the output cannot be written ({cause})")
            self._display.note(f"Saved step {step}, and stopped ({cause}).")
            raise Interrupted(128 + signal.SIGPIPE)

    @property
    def _must_stop(self) -> bool:
        return bool(self._signal or self._has_lost_output)

    @property
    def _is_routine(self) -> bool:
        return not self._must_stop and self._save != Save.ASKED

    def _save_step(self, metrics: Metrics, *, is_routine: bool, is_finished: bool) -> None:
        recorder = self._recorder
        assert recorder
        self._clock.time(
            lambda: recorder.save(metrics, is_routine=is_routine, is_finished=is_finished)
        )
        self.agree()  # a signal during the save needs no further step

    def _answer(self, step: int) -> None:
        if self._save == Save.ASKED:
            self._display.note(f"Saved step {step}")
        self._save = Save.NONE
