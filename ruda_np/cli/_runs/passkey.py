"""The passkey test, from the flags of `eval`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ruda_np import models
from ruda_np.cli._runs import opening, preflight
from ruda_np.cli._runs.setting_fields import blaming
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.comm import Communicator
from ruda_np.training.passkey import Recall, check_lengths, draw_keys, passkey_recall
from ruda_np.training.preflight.room import require_memory_to_evaluate
from ruda_np.training.preparation import read_weights


class PasskeyTest:
    """All ranks build it together, which checks all input. `flags` are settings, or None."""

    def __init__(
        self,
        name: str,
        flags: Mapping[str, Any],
        comm: Communicator,
        *,
        lengths: Sequence[int],
        depths: Sequence[float],
        trials: int,
    ) -> None:
        own = {"lengths": lengths, "depths": depths, "trials": trials}
        preflight.require_same_command("eval --passkey", comm, **own)
        with comm.shared_errors():
            given = RunSettings.check_flags(flags)
        preflight.require_same_settings({"model": name, **given}, comm)
        settings = RunSettings(**given)
        self._lengths, self._depths = lengths, depths
        self.trials, self.seed = trials, settings.seed
        self.prompts = len(lengths) * len(depths) * trials
        self._mesh = opening.build_mesh(comm, settings)
        self._model = model = opening.open_decoder(name, settings, comm).model
        with blaming("lengths"):
            check_lengths(model, lengths, draw_keys(trials, self.seed))
        with blaming("tensor_parallel"):
            models.parallelize(model, self._mesh)
        require_memory_to_evaluate(model, self._mesh)
        read_weights(model, comm)

    def run(self, on_progress: Callable[[int], None]) -> list[Recall]:
        return passkey_recall(
            self._model,
            self._lengths,
            self._depths,
            trials=self.trials,
            seed=self.seed,
            mesh=self._mesh,
            on_progress=on_progress,
        )

    def table(self, results: Sequence[Recall]) -> str:
        """A row for each length, and a column for each depth."""
        cells = iter(f"{each.accuracy:.0%} ({each.loss:.2f})" for each in results)
        rows = [["tokens", *(f"depth {depth:g}" for depth in self._depths)]]
        rows += [[f"{length:,}", *(next(cells) for _ in self._depths)] for length in self._lengths]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.rjust, row, widths)) for row in rows)
        return "\n".join([f"Keys recalled, of {self.trials} (and a key's loss in nats)", *lines])
