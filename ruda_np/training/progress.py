"""Progress: a bar on a terminal, and plain lines anywhere else."""

import math
import sys
import time
from typing import Self

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

from ruda_np import nn
from ruda_np.comm import Mesh, world
from ruda_np.comm.console import console, interject, is_root, is_terminal, say
from ruda_np.common import cpus
from ruda_np.data.batches import Rows
from ruda_np.data.datasets import Dataset
from ruda_np.training.metrics import BUILT_IN, DIGEST, Metrics

_LINE_SECONDS = 10


class Bar:
    """Counts up to `total`. It draws nothing off a terminal."""

    def __init__(self, done: int, total: int, *, shown: bool = True) -> None:
        self.is_drawn = shown and is_root() and is_terminal()
        self._progress = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(compact=True),
            console=console(),
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._progress.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        if self.is_drawn:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_drawn:
            self._progress.stop()

    def update(self, done: int, text: str = "") -> None:
        self._progress.update(self._task, completed=done, description=text)


class StepDisplay(Bar):
    """The last step and those that evaluate get a line. Without a bar, so does one now and then."""

    def __init__(self, done: int, total: int, loss_name: str, *, shown: bool = True) -> None:
        super().__init__(done, total, shown=shown)
        self._total, self._loss_name, self._is_shown = total, loss_name, shown
        self._next_line = 0.0

    def show(self, metrics: Metrics, *, is_last: bool = False) -> None:
        step, parts = metrics["step"], []
        own = [name for name in metrics if name not in BUILT_IN and not name.startswith("initial_")]
        held_out = [name for name in own if name.startswith("eval_")]
        if "loss" in metrics:
            parts += [self._part(n, metrics[n]) for n in ("loss", *own) if n not in held_out]
            if "max_expert_load" in metrics:
                least, most = metrics["min_expert_load"], metrics["max_expert_load"]
                parts.append(f"expert load {least:.2f} to {most:.2f}")
            for unit in ("tokens", "rows"):
                if rate := metrics.get(f"{unit}_per_second"):
                    parts.append(f"{rate:,.0f} {unit}/s")
            self.update(step, "  ".join(parts))
        if held_out:
            values = (self._part(name.removeprefix("eval_"), metrics[name]) for name in held_out)
            parts.append(f"held-out {', '.join(values)}")
        elif not (is_last or step == self._total) and (
            self.is_drawn or time.monotonic() < self._next_line
        ):
            return
        if DIGEST in metrics:
            parts.append(f"digest {metrics[DIGEST]}")
        self._next_line = time.monotonic() + _LINE_SECONDS
        self.say("  ".join([f"step {step:{len(str(self._total))}}/{self._total}", *parts]))

    def say(self, text: str) -> None:
        if self._is_shown:
            say(text)

    def note(self, text: str) -> None:
        if self._is_shown and is_root():
            print(text, file=sys.stderr, flush=True)

    def announce_stop(self) -> None:
        unless = "the launcher ends the job first" if world().size > 1 else "you press Ctrl-C again"
        if self._is_shown:
            interject(f"Saving at the end of this step, unless {unless}.")

    def _part(self, name: str, value: float) -> str:
        return f"{self._loss_name} {value:.4f}" if name == "loss" else f"{name} {value:.4g}"


def banner(
    model: nn.Module,
    mesh: Mesh,
    hardware: str | None,
    data: Dataset,
    held_out: Dataset | None,
    batch_size: int,
    done: int,
    steps: int,
) -> str:
    sizes, first = {True: 0, False: 0}, next(model.parameters())
    for parameter in model.parameters():
        sizes[parameter.requires_grad] += math.prod(parameter.whole_shape)
    trained = f" ({sizes[True]:,} of them trained)" if sizes[False] else ""
    ranks = f"{mesh.world.size} rank{'s' * (mesh.world.size > 1)}"
    if mesh.data is not mesh.world:
        axes = (f"{n} {axis}" for axis, n in mesh._sizes.items() if n > 1 or axis == "data")
        ranks += f" ({' x '.join(axes)})"
    rows = f"x {data.row_tokens} tokens" if data.row_tokens else "rows"
    epochs = (
        f", {steps / data.steps_per_epoch(batch_size):.3g} epoch(s)"
        if isinstance(data, Rows)
        else ""
    )
    idle = cpus.idleness() if first.device == "cpu" else None
    return (
        f"Model: {sum(sizes.values()):,} parameters{trained}, {first.dtype}, on {first.device}, "
        f"{ranks}\n"
        + (f"Cores: {hardware}\n" if hardware else "")
        + (f"Warning: {idle.problem}; {idle.remedy}.\n" if idle else "")
        + f"Data:  {data.describe()}"
        + ("" if held_out is None else f", and {held_out.shape[0]:,} held out")
        + f"\nSteps: {steps:,} of {batch_size} {rows}{epochs}"
        + (f", resuming after step {done}" if done else "")
    )
