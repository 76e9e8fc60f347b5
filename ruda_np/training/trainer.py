"""The training loop, which scripts and the commands share."""

import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

from ruda_np import nn, optim
from ruda_np.autograd.seeds import get_random_state
from ruda_np.backend import FLOAT16, backend_for, exact_mode, is_exact
from ruda_np.comm import Mesh
from ruda_np.comm.shared_files import require_shared
from ruda_np.common.checks import FLAG, Constraint, integer, number, optional
from ruda_np.data.datasets import as_dataset
from ruda_np.models.hf.origin import as_path
from ruda_np.training import exactness, passes
from ruda_np.training.accumulation import Accumulation
from ruda_np.training.evaluation import evaluate
from ruda_np.training.frozen import FrozenModel, require_as_loaded
from ruda_np.training.metrics import DIGEST, Metrics, as_numbers
from ruda_np.training.preflight import agreement, room
from ruda_np.training.preparation import checked_mesh, prepare, read_weights, require_agreement
from ruda_np.training.progress import StepDisplay, banner
from ruda_np.training.recording import Recorder, TrainingFailed, describe_run, folder_of, version_of
from ruda_np.training.rescue import rescuing
from ruda_np.training.saving import Saver

_MODULE = Constraint[nn.Module]("an nn.Module", lambda value: isinstance(value, nn.Module))
_FROZEN = Constraint[FrozenModel]("what load_frozen gave", lambda x: isinstance(x, FrozenModel))
_TABLE = Constraint[Mapping[str, Any]]("a dict", lambda value: isinstance(value, Mapping))
_KEPT = Constraint[int | str](
    'a step or "best"',
    lambda value: value == "best" if isinstance(value, str) else integer(1).accepts(value),
    lambda value: value if isinstance(value, str) else int(value),
)


def _function(form: str) -> Constraint[Callable[..., Any]]:
    return Constraint(f"a function {form}", callable)


class Trainer:
    """A run, which all ranks build and `run` together. Building it leaves the folder as it is.

    `loss(model, batch)` gives the batch's mean, a value for each row, or `LossTerms`, alone or in a
    pair with a dict of metrics. `data` and `eval_data` are anything that `as_dataset` takes. A step
    minimises the mean over `batch_size` rows, however ranks and micro-batches divide them.
    `rn.manual_seed` decides their order, as it does dropout.

    `optimizer` is a function that builds one from the model, which is then first sharded over
    `mesh`, by default all ranks as data ranks. Or it is an optimizer already, of a model that is
    sharded already or runs in one process. Half precision gets float32 masters and gradients, and
    float16 a dynamic loss scale. `schedule(step)` gives the base learning rate, from step 0.

    With `exact`, or if built in `rn.exact_mode`, the run gives the same bits on any number of
    ranks and threads, and logs a digest of its weights with each step. `micro_batch_size` is then
    a part of its definition, by default a quarter of the batch. docs/exact.md has the limits.

    The gradient includes that of the `nn.MoE` layers' mean balance loss, times `balance_weight`.
    With several micro-batches, all but the first then take a second forward pass.

    Evaluation reads at most `eval_rows` rows: every `eval_every` steps, by default a sixth of them
    and at least 10, at the end, and with `eval_first` at the start. `on_step(trainer, metrics)`
    runs on all ranks before a step is recorded, and may add to its metrics or call `stop`. After
    an error in either, `run` saves the step if it can, and raises the error.

    `out` is the run's folder, which gets a checkpoint at the end, on a signal, and every
    `save_every` steps or else as often as 2% of the time allows. It keeps `keep_checkpoints`
    earlier ones, and with `keep_best` that of the least held-out loss. `resume` goes on from its
    checkpoint if it has one, on any ranks, `resume_from` from that of a step or from the "best",
    and `overwrite` replaces its run. `settings` are recorded there, and `command` names the
    `ruda-np` command that they are for. A resume needs the same `frozen` model; if that is the one
    being trained, checkpoints leave its frozen weights out, which must be as loaded. With
    `tensorboard`, the folder also gets the metrics as event files.
    """

    model: nn.Module
    optimizer: optim.Optimizer
    """The one that is stepped, with any masters round it."""
    mesh: Mesh
    step: int
    """The steps done."""
    steps: int

    def __init__(
        self,
        model: nn.Module,
        loss: passes.Loss,
        data: Any,
        optimizer: optim.Optimizer | Callable[[Any], optim.Optimizer],
        *,
        steps: int,
        batch_size: int,
        schedule: Callable[[int], float] | None = None,
        micro_batch_size: int | None = None,
        mesh: Mesh | None = None,
        balance_weight: float = 0.1,
        eval_data: Any = None,
        eval_every: int | None = None,
        eval_rows: int | None = None,
        eval_first: bool = False,
        on_step: Callable[["Trainer", Metrics], object] | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        save_every: int = 0,
        keep_checkpoints: int = 2,
        keep_best: bool = False,
        resume_from: int | Literal["best"] | None = None,
        settings: Mapping[str, Any] | None = None,
        command: str | None = None,
        frozen: FrozenModel | None = None,
        progress: bool = True,
        loss_name: str = "loss",
        exact: bool = False,
        tensorboard: bool = False,
    ) -> None:
        self.mesh, who = checked_mesh("Trainer", mesh), "Trainer"
        comm, seed = self.mesh.world, get_random_state().seed
        agreement.require_same_version(comm)
        with comm.shared_errors():
            self.model = _MODULE(who, "model", model)
            self._loss = _function("loss(model, batch)")(who, "loss", loss)
            self._schedule = optional(_function("of the step"))(who, "schedule", schedule)
            self._on_step = optional(_function("(trainer, metrics)"))(who, "on_step", on_step)
            self.steps = integer(1)(who, "steps", steps)
            self._batch_size = integer(1)(who, "batch_size", batch_size)
            self._micro_batch_size = optional(integer(1))(who, "micro_batch_size", micro_batch_size)
            self._is_exact = FLAG(who, "exact", exact) or is_exact()
            if self._is_exact:
                self._micro_batch_size = exactness.micro_batch_size(
                    self._batch_size, self._micro_batch_size
                )
            self._balance_weight = number(at_least=0)(who, "balance_weight", balance_weight)
            every = max(10, math.ceil(steps / 6)) if eval_every is None else eval_every
            self._eval_every = integer(0)(who, "eval_every", every)
            self._eval_rows = optional(integer(1))(who, "eval_rows", eval_rows)
            self._eval_first = FLAG(who, "eval_first", eval_first)
            self._save_every = integer(0)(who, "save_every", save_every)
            frozen = optional(_FROZEN)(who, "frozen", frozen)
            settings = optional(_TABLE)(who, "settings", settings) or {}
            tensorboard = FLAG(who, "tensorboard", tensorboard)
            keeping: dict[str, Any] = {
                "keep_checkpoints": integer(0)(who, "keep_checkpoints", keep_checkpoints),
                "keep_best": FLAG(who, "keep_best", keep_best),
            }
            start = optional(_KEPT)(who, "resume_from", resume_from)
            resume = resume or start is not None
            if out is None and (resume or overwrite or save_every or tensorboard):
                raise ValueError("`resume`, `overwrite`, `save_every` and `tensorboard` need `out`")
            if keep_best and (out is None or eval_data is None):
                raise ValueError("`keep_best` needs `out` and `eval_data`")
            if eval_data is None and (eval_first or eval_rows or eval_every):
                raise ValueError("`eval_first`, `eval_rows` and `eval_every` need `eval_data`")
            self._data = as_dataset(data)
            self._eval_data = None if eval_data is None else as_dataset(eval_data)
            self._seed, self._progress, self._loss_name = seed, progress, loss_name
            shared = {"steps": self.steps, "batch_size": self._batch_size, "seed": seed}
            summary = self._summary() | {
                "out": None if out is None else str(as_path(out)),
                "resume": bool(resume),
                "resume_from": start,
                "tensorboard": tensorboard,
                "overwrite": bool(overwrite),
                "the frozen model's digest": frozen.digest if frozen else None,
            }
        require_agreement(shared | summary | keeping, comm)

        self._recorder, self._last = None, Metrics()
        if out is not None:
            folder = folder_of(out, start, comm)
            if resume and version_of(folder, comm) == 1:
                self._data = self._data._as_in_format_1()
                self._eval_data = self._eval_data and self._eval_data._as_in_format_1()
            with comm.shared_errors():
                dtype = next((parameter.dtype.name for parameter in model.parameters()), None)
                values = {**settings, **shared, "dtype": dtype}
                state = describe_run(command, values, model, self._data, frozen)
            self._recorder = Recorder(
                folder,
                state,
                comm,
                resume=resume,
                overwrite=overwrite,
                tensorboard=tensorboard,
                **keeping,
            )
            require_shared(as_path(out), comm, name="`out`")
        self.optimizer = prepare(model, optimizer, self.mesh)
        rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        require_agreement({"the optimizer's lr": rates}, comm)
        agreement.require_same_training(model, self.optimizer, schedule, comm)
        is_compared = comm.size == 1 or agreement.is_pure(schedule)
        self._common_rate = None if is_compared else agreement.CommonRate(comm)
        first = self.optimizer.parameters[0]
        with comm.shared_errors():
            self._backend = backend_for(first.device)
            self._hardware = self._backend.describe(first.dtype)
        self._terms = None
        if self._is_exact:
            used = [model, *([frozen.model] if frozen else [])]
            self._terms = exactness.terms_of(used, self.optimizer, self.mesh, self._rows_at_once())
        room.require_memory_to_train(
            model,
            frozen,
            self.optimizer,
            loss,
            self._data,
            self.mesh,
            steps=self.steps,
            batch_size=self._batch_size,
            seed=seed,
            micro_batch_size=self._micro_batch_size,
            exact=self._is_exact,
        )
        if self._recorder:
            if frozen and frozen.model is model:
                require_as_loaded(frozen, comm)
            name = frozen.name if frozen else None
            self._last = self._recorder.restore(
                model, self.optimizer, self._data, name, self._terms
            )
            path, left = self._recorder.folder.path, range(self.saved_step, self.steps)
            room.require_disk(path, model, frozen, self.optimizer, comm, left, self._save_every)
        for each in (model, frozen.model) if frozen else (model,):
            read_weights(each, comm)
        self.step, self._stopping = self.saved_step, False
        self._parameters = list(model.parameters())
        self._experts = [layer for layer in model.modules() if isinstance(layer, nn.MoE)]
        if not model.training:  # else a part that is in eval mode is meant to be
            model.train()

    @property
    def saved_step(self) -> int:
        """The step of the checkpoint in `out`, or 0."""
        return self._recorder.saved_step if self._recorder else 0

    def run(self) -> Metrics:
        """Train to the last step, or until `stop`, and return the metrics of the last step done.

        With `out`, a signal to stop or a closed pipe makes it save and raise `Interrupted`, and
        SIGUSR1 makes it save and go on. A loss that is not finite, a full disk or a log that
        cannot be written raises `TrainingFailed`.
        """
        with self._own_mode():
            return self._run()

    def _run(self) -> Metrics:
        display = StepDisplay(self.step, self.steps, self._loss_name, shown=self._progress)
        recorder, comm = self._recorder, self.mesh.world
        saver = Saver(recorder, comm, display, self._require_finite, by_clock=not self._save_every)
        self._stopping, before = False, {}

        def finish(metrics: Metrics) -> None:
            metrics = self._completed(metrics, saver)
            saver.record(metrics, is_due=self._stopping or self._is_due(self._save_every))
            self._last = metrics
            display.show(metrics, is_last=self._stopping and self._is_exact)
            if self.step < self.steps:
                saver.stop_if_asked(self.step)

        with saver:
            display.say(self._banner())
            with display:
                if recorder and self.step:
                    recorder.open(self.step)
                    if recorder.unfinished:
                        finish(dict(recorder.unfinished))
                elif not self.step:
                    before = self._before_the_first_step(display)
                while self.step < self.steps and not self._stopping:
                    finish(self._measured_step(saver) | before)
                    before = {}
        return self._last

    def _before_the_first_step(self, display: StepDisplay) -> Metrics:
        if self._eval_first:
            found = self._evaluate()
            display.show({"step": 0, **found})
            return {f"initial_{name}": value for name, value in found.items()}
        if self._eval_data is not None:
            # Bad held-out data shows now, and not after hours.
            rows = self._rows_at_once() * self.mesh.batch.size
            self.evaluate(rows=min(rows, self._eval_rows or rows))
        return {}

    def stop(self) -> None:
        """From `on_step`, on any rank: make this step the last of `run`, and save it."""
        self._stopping = True

    def evaluate(self, data: Any = None, *, rows: int | None = None) -> dict[str, float]:
        """`training.evaluate` on `data`, or on all of `eval_data`. All ranks call this."""
        if data is None and self._eval_data is None:
            raise ValueError("evaluate: data is missing, and the trainer has no `eval_data`")
        with self._own_mode():
            return self._means(self._eval_data if data is None else data, rows)

    def _own_mode(self) -> AbstractContextManager[object]:
        if is_exact() and not self._is_exact:
            raise ValueError(
                "Trainer: exact mode is on, but was off when the trainer was built; pass exact=True"
            )
        return exact_mode() if self._is_exact else nullcontext()

    def _means(
        self, data: Any, rows: int | None, on_progress: Callable[[int], None] | None = None
    ) -> dict[str, float]:
        return evaluate(
            self.model,
            self._loss,
            data,
            micro_batch_size=self._rows_at_once(),
            rows=rows,
            mesh=self.mesh,
            on_progress=on_progress,
        )

    def _rows_at_once(self) -> int:
        return self._micro_batch_size or -(-self._batch_size // self.mesh.batch.size)

    def _rate(self, step: int) -> float | None:
        if not self._schedule:
            return None
        return number(at_least=0)("Trainer", f"schedule({step})", self._schedule(step))

    def _measured_step(self, saver: Saver) -> Metrics:
        started = time.perf_counter()
        metrics = self._train_step()
        self._backend.synchronize()
        own = [time.perf_counter() - started, self._backend.peak_memory_bytes()]
        seconds, memory = saver.agree(*own)
        tokens = self._data.row_tokens
        rate = self._batch_size * (tokens or 1) / seconds
        metrics["tokens_per_second" if tokens else "rows_per_second"] = rate
        metrics["peak_memory_bytes"] = int(memory)
        return metrics

    def _train_step(self) -> Metrics:
        step, optimizer, ranks = self.step, self.optimizer, self.mesh.batch
        lr = self._rate(step)
        if lr is not None and self._common_rate:
            lr = self._common_rate(step, lr)

        def read(rows: range) -> Any:
            return self._data.training_batch(self._seed, step, self._batch_size, rows)

        parts = list(passes.micro_batches(self._batch_size, ranks, self._micro_batch_size, read))
        accumulation = Accumulation(
            self.model, self._loss, self.mesh, step, self._experts, self._balance_weight
        )
        self._drop_gradients()
        accumulation.run(parts, optimizer.gradient_scale)
        is_taken = optimizer.step(lr)
        self._drop_gradients()
        self.step += 1
        lr = optimizer.param_groups[0]["lr"] if lr is None else lr
        metrics = {"step": self.step, **accumulation.metrics(), "lr": lr}
        if not is_taken:
            metrics["skipped"] = True
        elif optimizer.gradient_norm is not None:
            metrics["grad_norm"] = passes.number(optimizer.gradient_norm)
        if self._is_exact:
            metrics[DIGEST] = optimizer.weight_digest()
        return metrics

    def _drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _completed(self, metrics: Metrics, saver: Saver) -> Metrics:
        """With those of an evaluation, if one is due, and those that `on_step` adds."""
        evaluates = self._eval_data is not None and self._is_due(self._eval_every)
        if not (evaluates or self._on_step):
            return metrics

        def between_batches(_: int) -> None:
            meet()
            saver.agree()
            saver.pause(metrics)

        def rescue() -> None:
            if saver.rescue(metrics):
                self._last = metrics

        if evaluates:
            saver.pause(metrics)
        with rescuing(self.mesh.world, rescue) as meet:
            if evaluates:
                metrics = metrics | self._evaluate(between_batches)
            completed = dict(metrics)
            if self._on_step:
                self._on_step(self, completed)
                completed = as_numbers(completed) | {"step": self.step}
        self._stopping = bool(saver.agree(self._stopping)[0])
        return completed

    def _evaluate(self, on_progress: Callable[[int], None] | None = None) -> Metrics:
        found = self._means(self._eval_data, self._eval_rows, on_progress)
        return {f"eval_{name}": value for name, value in found.items() if name != "count"}

    def _is_due(self, every: int) -> bool:
        return self.step == self.steps or (every > 0 and self.step % every == 0)

    def _require_finite(self, metrics: Metrics) -> None:
        for name in ("loss", "grad_norm", "eval_loss"):
            if not math.isfinite(metrics.get(name, 0)):
                advice = " or use bfloat16" if self._parameters[0].dtype == FLOAT16 else ""
                raise TrainingFailed(
                    f"{name} is {metrics[name]} at step {self.step}; lower `lr`{advice}"
                )

    def _summary(self) -> dict[str, Any]:
        """What decides which collectives a rank issues, and which rows it reads."""
        held_out = self._eval_data
        return {
            "the data": [self._data.shape, self._data.digest],
            "eval_data": None if held_out is None else [held_out.shape, held_out.digest],
            "micro_batch_size": self._micro_batch_size,
            "exact": self._is_exact,
            "balance_weight": self._balance_weight,
            "eval_every": self._eval_every,
            "eval_rows": self._eval_rows,
            "eval_first": self._eval_first,
            "save_every": self._save_every,
            "schedule(0)": self._rate(0),
            "whether there is an on_step": self._on_step is not None,
        }

    def _banner(self) -> str:
        data = self._data, self._eval_data
        text = banner(
            self.model, self.mesh, self._hardware, *data, self._batch_size, self.step, self.steps
        )
        if not self._terms:
            return text
        earlier = self._recorder.earlier_terms if self._recorder else None
        promise = exactness.promise(self._terms, earlier, self.model, self.mesh, self._batch_size)
        return f"{text}\n{promise}"
