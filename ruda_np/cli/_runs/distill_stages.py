"""The stages of `distill` that come before its first step, and what they say as they run."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import typer

from ruda_np import models, training
from ruda_np.backend import exact_mode
from ruda_np.cli._errors import CommandError
from ruda_np.cli._runs.distill_settings import DistillSettings
from ruda_np.comm import Mesh
from ruda_np.comm.console import say
from ruda_np.models.students import attention_layers, replaced_layers
from ruda_np.training.alignment import align_layers
from ruda_np.training.damage import layer_damage
from ruda_np.training.progress import Bar
from ruda_np.training.signals import SignalRequests

_LINE_SECONDS = 30
_STOPPED = "Stopped before the first step. Nothing was saved, and --out is as it was."


def choose(
    teacher: models.Decoder,
    share: float,
    data: training.Dataset,
    settings: DistillSettings,
    mesh: Mesh,
) -> list[int]:
    count = len(attention_layers(teacher.config))
    say(
        f"Choosing: the KL that {settings.mixer} costs in each of {count} layers, after a short fit"
    )
    with _stage(settings, mesh) as options:
        damage = layer_damage(teacher, data, mixer=settings.mixer, **options)
    if not any(map(math.isfinite, damage.values())):
        raise CommandError(
            "no layer's KL is finite; lower --align-lr, or check the teacher with `ruda-np eval`"
        )
    layers = models.least_damaging_layers(damage, share)
    ranked = sorted(damage, key=damage.__getitem__)
    for verb, is_chosen in (("replace", True), ("keep", False)):
        costs = [f"{n} ({damage[n]:.3f})" for n in ranked if (n in layers) == is_chosen]
        for first in range(0, len(costs), 7):
            say(f"  {'' if first else verb:7} {'  '.join(costs[first : first + 7])}")
    return layers


def align(
    student: models.Decoder,
    teacher: models.Decoder,
    data: training.Dataset,
    settings: DistillSettings,
    mesh: Mesh,
) -> None:
    count, steps = len(replaced_layers(student, teacher)), settings.align_steps
    assert steps
    say(f"Aligning: {count} new layer(s) learn their attention's output, in {steps:,} steps each")
    layers = ",".join(map(str, replaced_layers(student, teacher)))
    shortcut = "" if settings.replace_layers else f" --replace-layers {layers} skips the choosing."
    with _stage(settings, mesh, shortcut) as options:
        found = align_layers(student, teacher, data, steps=steps, **options)
    for layer, (before, after) in found.items():
        say(f"  layer {layer:2}  relative squared error {before:.3f} -> {after:.3f}")
    say("Distilling: the student learns the teacher's predictions")


@contextmanager
def _stage(settings: DistillSettings, mesh: Mesh, shortcut: str = "") -> Iterator[dict[str, Any]]:
    """Gives the arguments that both stages take. A signal to any rank stops them all together."""
    requests, bar, last_line = SignalRequests(lambda: None), Bar(0, 100), time.monotonic()

    def on_progress(share: float) -> None:
        nonlocal last_line
        if number := int(mesh.world.all_reduce(np.array(requests.stop), "max")):
            say(_STOPPED + shortcut)
            raise typer.Exit(128 + number)
        bar.update(int(100 * share))
        if not bar.is_drawn and time.monotonic() > last_line + _LINE_SECONDS:
            say(f"  {share:.0%}")
            last_line = time.monotonic()

    try:
        with requests, bar, exact_mode() if settings.exact else nullcontext():
            yield {
                "batch_size": settings.batch_size,
                "micro_batch_size": settings.micro_batch_size,
                "lr": settings.align_lr,
                "mesh": mesh,
                "on_progress": on_progress,
            }
            on_progress(1.0)
    except training.TrainingFailed as error:
        raise CommandError(f"{error}, --align-lr. Nothing was saved") from error
