"""Keeping a run in its folder: the checks before it starts or resumes, its log and its saves."""

import errno
import json
import logging
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ruda_np import checkpoint, models, nn, optim
from ruda_np.backend import to_host
from ruda_np.checkpoint import checksums, kept
from ruda_np.checkpoint.run_folder import RunFolder, to_toml
from ruda_np.checkpoint.run_state import SCRIPT, VERSION, ExactTerms, RunState
from ruda_np.comm import Communicator
from ruda_np.common.files import sync
from ruda_np.data.datasets import Dataset
from ruda_np.models.hf.origin import as_path
from ruda_np.models.hf.weights import Model, adapted_layers
from ruda_np.models.runs import needed_models
from ruda_np.training.description import describing_config, require_described
from ruda_np.training.exactness import require_same_terms
from ruda_np.training.frozen import FrozenModel
from ruda_np.training.metrics import Metrics, MetricsLog, last_kept
from ruda_np.training.retention import Retention
from ruda_np.training.tensorboard import EventLog, require_library

_logger = logging.getLogger("ruda_np")


class TrainingFailed(RuntimeError):
    """The run cannot go on, and its last checkpoint is intact. It is raised on all ranks."""


def folder_of(
    out: str | os.PathLike[str], resume_from: int | str | None, comm: Communicator
) -> RunFolder:
    """With the checkpoint chosen that a resume would go on from."""
    folder = RunFolder(as_path(out))
    if resume_from is not None:
        folder.choose(comm.run_on_root(lambda: kept.starting_point(folder, resume_from)))
    return folder


def version_of(folder: RunFolder, comm: Communicator) -> int:
    """That of the run which a resume would go on with."""
    return comm.run_on_root(
        lambda: RunState.read(folder).version if folder.has_checkpoint else VERSION
    )


def describe_run(
    command: str | None,
    settings: Mapping[str, Any],
    model: nn.Module,
    data: Dataset,
    frozen: FrozenModel | None,
) -> RunState:
    """The state at step 0."""
    base = frozen.name if frozen and frozen.model is model else None
    values = {**settings, "model": base} if base else settings
    try:
        values = json.loads(json.dumps(values, default=_plain, allow_nan=False))
        tomllib.loads(to_toml(command, values))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Trainer: settings cannot be recorded ({error}); expected finite numbers, strings, "
            "paths, and lists and dicts of them"
        ) from None
    scales = {path: layer.scale for path, layer in adapted_layers(model)}
    digests = data.digest, frozen.digest if frozen else None
    return RunState(command or SCRIPT, values, 0, *digests, list(data.shape), scales, base)


class Recorder:
    """All ranks call every method. Nothing in the folder changes before `open`."""

    _model: nn.Module
    _optimizer: optim.Optimizer

    def __init__(
        self,
        folder: RunFolder,
        state: RunState,
        comm: Communicator,
        *,
        resume: bool,
        overwrite: bool,
        tensorboard: bool,
        keep_checkpoints: int,
        keep_best: bool,
    ) -> None:
        if resume and overwrite:
            raise ValueError("`resume` does not go with `overwrite`; leave one out")
        self.folder, self._state, self._comm = folder, state, comm
        self._logs: list[MetricsLog | EventLog] = []
        self._tensorboard = tensorboard and comm.run_on_root(lambda: bool(require_library()))
        self._keep_checkpoints, self._keep_best = keep_checkpoints, keep_best
        self._retention: Retention | None = None
        self._stack = ExitStack()
        self.earlier_terms: ExactTerms | None = None
        self.is_open, self.saved_step, self._saved_is_routine = False, 0, False
        self.log_failure: str | None = None
        """Why a log has been given up."""
        self._unlogged: Metrics | None = None
        self._is_finished = True
        self._resumes = resume and comm.run_on_root(folder.has_saved)
        self._may_resume, self._overwrite = resume, overwrite
        with self.folder:
            comm.run_on_root(self._claim)

    @property
    def unfinished(self) -> Metrics | None:
        """The saved step's metrics, if its evaluation and `on_step` are still to come."""
        return None if self._is_finished else self._unlogged

    def restore(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        data: Dataset,
        frozen: str | None,
        exact: ExactTerms | None,
    ) -> Metrics:
        """Take what is to be saved, load a resume's checkpoint, and give its step's metrics."""
        self._model, self._optimizer = model, optimizer
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._state = replace(self._state, built_rates=rates, exact=exact)
        with self._comm.shared_errors():
            if not self._resumes:
                for name in needed_models(frozen) if frozen else ():
                    if self.folder.would_replace(name):
                        raise ValueError(f"the frozen model {name} is in `out`; choose another")
                    if self._comm.rank == 0:
                        _warn_if_kept(name)
                return {}
            earlier = RunState.read(self.folder)
            self._require_continues(earlier, data.name, frozen)
            require_same_terms(exact, earlier.exact)
            if earlier.command == SCRIPT:  # a command builds the model from the run itself
                self._require_same_scales(earlier)
                require_described(model, self.folder)
        path = self.folder.metrics_file
        last = self._comm.run_on_root(lambda: last_kept(path, earlier.step)[1])
        base_id = self._state.base_id and (earlier.base_id or self._state.base_id)
        checkpoint.load(self.folder.checkpoint, model, optimizer, comm=self._comm, base_id=base_id)
        if rates != earlier.built_rates:  # else the saved ones, which `on_step` may have lowered
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        self.saved_step, self.earlier_terms = earlier.step, earlier.exact
        self._state = replace(self._state, version=earlier.version)
        self._unlogged, self._is_finished = earlier.unlogged, earlier.is_finished
        return earlier.unlogged or last

    def would_replace_a_checkpoint(self) -> bool:
        return bool(not self._resumes and self._comm.run_on_root(self.folder.has_saved))

    def open(self, step: int) -> None:
        """Take the folder over, for the steps after `step`."""
        with _failing(f"{self.folder.path} cannot be written"):
            self._comm.run_on_root(lambda: self._take_over(step))
        self.folder.choose(None)
        self.is_open, self.log_failure = True, None
        if self._unlogged and self._is_finished:
            self.write(self._unlogged)

    def close(self) -> None:
        self.is_open = False
        self._stack.close()

    def write(self, metrics: Metrics) -> bool:
        """Log a step, and say whether it is the best so far. An error becomes `log_failure`."""
        is_best = False
        if self._retention:
            self._retention.note(metrics)
            is_best = self._retention.is_best(metrics.get("eval_loss"))
            self._for_each_log(lambda log: log.write(metrics))
        self.log_failure, is_best = self._comm.all_gather_values([self.log_failure, is_best])[0]
        self._unlogged, self._is_finished = metrics if self.log_failure else None, True
        return is_best

    def save(self, metrics: Metrics, *, is_routine: bool, is_finished: bool) -> None:
        """A routine checkpoint is one that nobody has asked for."""
        step, comm = metrics["step"], self._comm
        trained = (to_host(parameter.data) for parameter in self._optimizer.parameters)
        if not comm.all_reduce(np.array(all(np.isfinite(x).all() for x in trained)), "min"):
            raise TrainingFailed(f"the weights are not finite after step {step}; lower `lr`")
        with _failing(f"step {step} cannot be saved"):
            self.log_failure = comm.run_on_root(lambda: self._before_save(metrics))
            state = replace(
                self._state,
                step=step,
                eval_loss=metrics.get("eval_loss"),
                unlogged=metrics if self.log_failure or not is_finished else None,
                is_finished=is_finished,
            )
            self._write_checkpoint(state)
        is_routine &= self._saved_is_routine or step != self.saved_step
        self._resumes, self.saved_step, self._saved_is_routine = True, step, is_routine
        self._unlogged, self._is_finished = state.unlogged, is_finished
        if self._retention:
            self._retention.after_save(state.eval_loss)

    def _take_over(self, step: int) -> None:
        folder, state = self._stack.enter_context(self.folder), self._state
        self._claim()
        if self._resumes:
            self._require_alone(RunState.read(folder))
            if folder.checkpoint != folder.latest and (place := kept.rewind(folder, step)):
                _logger.info("The run as it was, with its later steps, is now in %s", place)
        else:
            if self._may_resume and (place := folder.set_aside()):
                _logger.warning(
                    "%s is missing, so the run starts again; the earlier one is now in %s",
                    folder.manifest_file,
                    place,
                )
            folder.start(overwrite=self._may_replace())
        folder.write_settings(None if state.command == SCRIPT else state.command, state.settings)
        if not self._resumes and _has_config(self._model):
            models.save_config(self._model, folder.architecture)  # type: ignore[arg-type]
        if folder.architecture.is_dir():
            checksums.record(folder.architecture)
        step -= bool(self._unlogged)
        self._logs = [self._stack.enter_context(closing(MetricsLog(folder.metrics_file, step)))]
        if self._tensorboard:
            self._logs.append(self._stack.enter_context(closing(EventLog(folder, step))))
        self._retention = Retention(folder, self._keep_checkpoints, keep_best=self._keep_best)

    def _for_each_log(self, act: Callable[[MetricsLog | EventLog], None]) -> None:
        for log in self._logs:
            try:
                act(log)
            except OSError as error:
                self.log_failure = f"{log.path} cannot be written: {error.strerror}"

    def _before_save(self, metrics: Metrics) -> str | None:
        assert self._retention
        # A checkpoint must not outlast the lines of its steps.
        self._for_each_log(lambda log: sync(log.path))
        self._retention.note(metrics)
        if self.saved_step and (latest := kept.state_of(self.folder)):
            self._require_alone(latest)  # where locks do not reach the other job
            if latest.step != metrics["step"]:
                self._retention.before_save(latest.step, is_routine=self._saved_is_routine)
        return self.log_failure

    def _write_checkpoint(self, state: RunState) -> None:
        def make_room() -> bool:
            return bool(self._retention and self._retention.make_room(self.saved_step))

        place, comm = (self.folder.latest, self._model, self._optimizer), self._comm
        while True:
            try:
                return checkpoint.save(
                    *place, comm=comm, extra=state.to_json(), base_id=state.base_id
                )
            except (OSError, checkpoint.CheckpointError) as error:
                # Another rank's error has only its message.
                is_full = any(os.strerror(n) in str(error) for n in (errno.ENOSPC, errno.EDQUOT))
                if not (is_full and comm.run_on_root(make_room)):
                    raise

    def _require_alone(self, found: RunState) -> None:
        if self.saved_step and found.step != self.saved_step:
            raise ValueError(f"another job has trained in {self.folder.path} in the meantime")

    def _claim(self) -> None:
        self.folder.claim(resume=self._resumes, overwrite=self._may_replace())

    def _may_replace(self) -> bool:
        """A run that never saved has nothing to resume from, so it starts again."""
        return self._overwrite or (self._may_resume and not self.folder.has_saved())

    def _require_same_scales(self, earlier: RunState) -> None:
        for path, scale in (self._state.lora_scales or {}).items():
            if scale != (saved := (earlier.lora_scales or {}).get(path, scale)):
                raise ValueError(
                    f"the adapter of {path} has the scale {scale:g}, but the run to resume has "
                    f"{saved:g}; use its `alpha` and `rslora`, or start a new run"
                )

    def _require_continues(self, earlier: RunState, data: str, frozen: str | None) -> None:
        now = self._state
        earlier.require_command(now.command, self.folder)
        for name in ("batch_size", "seed"):
            if now.settings[name] != earlier.settings.get(name):
                raise ValueError(
                    f"`{name}` is {now.settings[name]}, but the run to resume has "
                    f"{earlier.settings.get(name)}; use that, or start a new run"
                )
        if (steps := now.settings["steps"]) < earlier.step:
            raise ValueError(f"`steps` is {steps}, but the run is at step {earlier.step}")
        if earlier.frozen_digest and not frozen:
            raise ValueError("the run to resume has a frozen model; pass it as `frozen` again")
        earlier.require_same_frozen_model(frozen or "", now.frozen_digest)
        problem = None
        if earlier.data_digest != now.data_digest:
            problem = "is not what the run was trained on"
        elif earlier.data_shape not in (None, now.data_shape):
            problem = f"has the shape {now.data_shape}, but the run's had {earlier.data_shape}"
        if problem:
            raise ValueError(
                f"{data} {problem}; restore it, or start a new run from this one's weights"
            )


def _warn_if_kept(name: str) -> None:
    if (run := RunFolder.find(name)) and run.checkpoint != run.latest:
        _logger.warning(
            "this run will always need %s, which the run in %s removes or replaces if it trains "
            "on; to be safe, start from an export of it",
            *(name, run.path),
        )


def _has_config(model: nn.Module) -> bool:
    if not isinstance(model, Model):
        return False
    try:
        describing_config(model)
    except ValueError as error:
        _logger.warning("models.load will not open this run: %s", error)
        return False
    return True


def _plain(value: object) -> Any:
    return value.item() if isinstance(value, np.generic) else os.fspath(value)  # type: ignore[call-overload]


@contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise TrainingFailed(f"{what}: {error}") from error
