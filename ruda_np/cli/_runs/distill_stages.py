"""The stages of `distill` that come before its first step: what they save, and what they say."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import typer

import ruda_np
from ruda_np import checkpoint, models, nn, training
from ruda_np.backend import exact_mode
from ruda_np.checkpoint.manifest import FILE_NAME
from ruda_np.cli._errors import CommandError
from ruda_np.cli._runs.distill_settings import DistillSettings
from ruda_np.comm import Mesh
from ruda_np.comm.console import say
from ruda_np.models.students import attention_layers, replaced_layers
from ruda_np.training import exactness
from ruda_np.training.alignment import Fits, Progress
from ruda_np.training.damage import layer_damage
from ruda_np.training.progress import Bar
from ruda_np.training.saving import SaveClock
from ruda_np.training.signals import Save, SignalRequests

_LINE_SECONDS = 30
_logger = logging.getLogger("ruda_np")


class Stages:
    """They keep their work in `folder`, under a digest of all that it depends on.

    So the same command goes on from there, on any ranks, and another one loses nothing.
    """

    def __init__(
        self,
        teacher: training.FrozenModel,
        data: training.Dataset,
        settings: DistillSettings,
        mesh: Mesh,
        folder: Path,
    ) -> None:
        self._teacher, self._data, self._settings, self._mesh = teacher, data, settings, mesh
        self._folder = folder
        self._options: dict[str, Any] = {
            "batch_size": settings.batch_size,
            "micro_batch_size": settings.micro_batch_size,
            "lr": settings.align_lr,
            "mesh": mesh,
        }

    def choose(self, share: float) -> list[int]:
        teacher, mixer, comm = self._teacher.model, self._settings.mixer, self._mesh.world
        count, place = len(attention_layers(teacher.config)), self._place("choice")
        damage: dict[int, float] = {}
        say(f"Choosing: the KL that {mixer} costs in each of {count} layers, after a short fit")

        def load(folder: Path) -> None:
            damage.update(comm.run_on_root(lambda: checkpoint.read_extra(folder)))
            say(f"  as measured before, in {folder}")

        def save() -> bool:
            if damage:
                checkpoint.save(place, nn.ModuleList(), comm=comm, extra=list(damage.items()))
            return bool(damage)

        self._restore(place, load)
        if not damage:
            with self._running(save) as report:
                found = layer_damage(
                    teacher, self._data, mixer=mixer, on_progress=report, **self._options
                )
                if not any(map(math.isfinite, found.values())):
                    raise CommandError(
                        "no layer's KL is finite; lower --align-lr, or check the teacher with "
                        "`ruda-np eval`"
                    )
                damage.update(found)
        layers = models.least_damaging_layers(damage, share)
        ranked = sorted(damage, key=damage.__getitem__)
        for verb, is_chosen in (("replace", True), ("keep", False)):
            costs = [f"{n} ({damage[n]:.3f})" for n in ranked if (n in layers) == is_chosen]
            for first in range(0, len(costs), 7):
                say(f"  {'' if first else verb:7} {'  '.join(costs[first : first + 7])}")
        return layers

    def align(self, student: models.Decoder) -> None:
        teacher, steps = self._teacher.model, self._settings.align_steps
        assert steps
        layers = replaced_layers(student, teacher)
        say(
            f"Aligning: {len(layers)} new layer(s) learn their attention's output, in {steps:,} "
            "steps each"
        )
        place = self._place("alignment", layers, steps)
        with self._own_mode():
            fits = Fits.for_student(student, teacher, self._data, steps, **self._options)
            for layer, fit in fits.layers.items():
                self._restore(place / f"layer-{layer}", fit.load)
        if fits.share_done:
            say(f"  going on from {fits.share_done:.0%}, in {place}")

        def save() -> bool:
            for layer, fit in fits.layers.items():
                fit.save(place / f"layer-{layer}")
            return fits.share_done > 0

        try:
            with self._running(save) as report:
                found = fits.align(report)
        except training.TrainingFailed as error:
            raise CommandError(f"{error}, --align-lr") from error
        for layer, (before, after) in found.items():
            say(f"  layer {layer:2}  relative squared error {before:.3f} -> {after:.3f}")
        say("Distilling: the student learns the teacher's predictions")

    def _place(self, stage: str, *more: object) -> Path:
        s, data = self._settings, self._data
        terms = [ruda_np.__version__, self._teacher.digest, data.digest, list(data.shape), *more]
        terms += [s.mixer, s.dtype, s.seed, s.batch_size, s.align_lr]
        if s.exact:
            rows = exactness.micro_batch_size(s.batch_size, s.micro_batch_size)
            terms += [rows, s.tensor_parallel, s.context_parallel]
        return self._folder / f"{stage}-{hashlib.sha256(repr(terms).encode()).hexdigest()[:12]}"

    def _restore(self, place: Path, load: Callable[[Path], None]) -> None:
        if self._mesh.world.run_on_root((place / FILE_NAME).exists):
            with self._warning("saved work cannot be read, and is done again"):
                load(place)

    @contextmanager
    def _running(self, save: Callable[[], bool]) -> Iterator[Progress]:
        """It saves as a run does, and at its end. A signal to any rank stops all together."""
        requests, bar, last_line = SignalRequests(lambda: None), Bar(0, 100), time.monotonic()
        clock, outcome = SaveClock(), ""

        def attempt() -> None:
            nonlocal outcome
            outcome = "This stage is not saved."
            with self._warning("a save has failed"):
                if save():
                    outcome = f"Saved in {self._folder}; the same command goes on from there."

        def report(share: float, *, is_due: bool = False) -> None:
            nonlocal last_line
            own = requests.stop, max(requests.take_save(), Save(is_due or clock.is_due))
            number, wish = self._mesh.world.all_reduce(np.array(own), "max").tolist()
            if number or wish:
                clock.time(attempt)
            if number:
                say(f"Stopped before the first step. {outcome}")
                raise typer.Exit(128 + number)
            if wish == Save.ASKED:
                say(outcome)
            bar.update(int(100 * share))
            if not bar.is_drawn and time.monotonic() > last_line + _LINE_SECONDS:
                say(f"  {share:.0%}")
                last_line = time.monotonic()

        with requests, bar, self._own_mode():
            yield report
            report(1.0, is_due=True)
            report(1.0)  # for a signal that came during that save

    def _own_mode(self) -> AbstractContextManager[object]:
        return exact_mode() if self._settings.exact else nullcontext()

    @contextmanager
    def _warning(self, what: str) -> Iterator[None]:
        """The stages' files only spare work, so no trouble with them ends the run."""
        try:
            yield
        except (OSError, ValueError) as error:
            if self._mesh.world.rank == 0:
                _logger.warning("%s: %s", what, error)
