"""Progress: a bar on a terminal, and plain lines anywhere else."""

import time
from typing import Self

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

from ruda_np.cli._console import console, is_root, is_terminal, say
from ruda_np.training.metrics import Metrics

_LINE_SECONDS = 10


class Bar:
    """Counts up to `total`. It draws nothing off a terminal."""

    def __init__(self, done: int, total: int) -> None:
        self.is_drawn = is_root() and is_terminal()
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
    """Steps that evaluate get a line that stays. Without a bar, so does one every few seconds."""

    def __init__(self, done: int, total: int, loss_name: str) -> None:
        super().__init__(done, total)
        self._total, self._loss_name = total, loss_name
        self._next_line = 0.0

    def show(self, metrics: Metrics) -> None:
        step, parts = metrics["step"], []
        if "loss" in metrics:
            parts.append(f"{self._loss_name} {metrics['loss']:.4f}")
            parts.append(f"{metrics['tokens_per_second']:,.0f} tokens/s")
            self.update(step, "  ".join(parts))
        if "eval_loss" in metrics:
            parts.append(f"held-out {self._loss_name} {metrics['eval_loss']:.4f}")
        elif self.is_drawn or time.monotonic() < self._next_line:
            return
        self._next_line = time.monotonic() + _LINE_SECONDS
        say("  ".join([f"step {step:{len(str(self._total))}}/{self._total}", *parts]))
