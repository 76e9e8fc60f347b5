"""Fitting a student's new mixers to the attention that they replace, one layer at a time.

This is the hidden-state alignment of RADLADS (Goldstein et al., arXiv 2505.03005). A mixer gets the
teacher's own inputs, so no gradient crosses a block, and a step costs a small part of a model's.
"""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from ruda_np import checkpoint, losses, models, nn, ops, optim
from ruda_np.autograd import Parameter, data_of
from ruda_np.autograd.seeds import get_random_state
from ruda_np.backend import FLOAT64, backend_of, is_exact, work_dtype
from ruda_np.comm import Mesh
from ruda_np.common.checks import integer, kind_of, number, optional
from ruda_np.common.exact_math import exact_sum
from ruda_np.data.datasets import as_dataset
from ruda_np.data.shuffling import stable_hash
from ruda_np.distributed import gathered
from ruda_np.models.configs import ATTENTION
from ruda_np.models.hf.weights import whole
from ruda_np.models.parallelize import is_divided
from ruda_np.models.students import replaced_layers
from ruda_np.training import exactness, passes, teacher_states
from ruda_np.training.accumulation import Accumulation
from ruda_np.training.objectives import require_text
from ruda_np.training.preparation import checked_mesh, prepare
from ruda_np.training.recording import TrainingFailed
from ruda_np.training.teacher_states import Rows

Progress = Callable[[float], object]

LEARNING_RATE = 0.05

# The teacher costs more than the mixers do, so each batch of its activations serves several steps.
_USES_OF_A_BATCH = 4
_TOKENS_HELD = 2**15

# Early gradients soon go out of date, so little momentum fits better than the usual 0.9.
_BETAS = (0.6, 0.95)
_MATRIX_RATE = 0.5


class Alignment(NamedTuple):
    """A mixer's squared error over its attention's mean square, on the rows that it is fitted to.

    An output of zero has an error of 1.
    """

    before: float
    after: float
    """The mean of the last tenth of the steps."""


class Batches:
    """This rank's micro-batches of training rows, in an order of the stage's own."""

    def __init__(
        self, caller: str, data: Any, batch_size: int, micro_batch_size: int | None, mesh: Mesh
    ) -> None:
        self.mesh, self._caller, self._data = mesh, caller, as_dataset(data)
        self._size = integer(1)(caller, "batch_size", batch_size)
        self._limit = optional(integer(1))(caller, "micro_batch_size", micro_batch_size)
        if is_exact():
            self._limit = exactness.micro_batch_size(self._size, self._limit)
        self._seed = stable_hash(get_random_state().seed, caller)
        self.tokens = self._size * self.read(0)[0].batch.text.tokens.shape[1]
        """In a whole batch."""

    def read(self, step: int) -> list[passes.MicroBatch]:
        def read_rows(rows: range) -> Rows:
            text = self._data.training_batch(self._seed, step, self._size, rows)
            require_text(self._caller, text)
            return Rows(text)

        return list(passes.micro_batches(self._size, self.mesh.batch, self._limit, read_rows))


def align_layers(
    student: models.Decoder,
    teacher: models.Decoder,
    data: Any,
    *,
    steps: int = 120,
    batch_size: int = 4,
    lr: float = LEARNING_RATE,
    micro_batch_size: int | None = None,
    mesh: Mesh | None = None,
    on_progress: Progress | None = None,
) -> dict[int, Alignment]:
    """Train each mixer that `models.build_student` put in to give its attention's output.

    Each takes `steps` steps of AdamW on `data`, which gives `TextBatch`es. Gains, biases and
    filters move at the rate `lr`, and matrices at half of that times the size of the attention's
    weights, or of their own if that is more. Tokens that no labelled token sees do not count.
    Activations are held for one layer and about 32,000 tokens, or one batch if that is more.

    All ranks of `mesh` call this. A model that is still whole is first divided over it, so pass the
    same mesh to the `Trainer`. `on_progress` gets the share of the work that is done.
    """
    options = batch_size, lr, micro_batch_size, mesh
    return Fits.for_student(student, teacher, data, steps, *options).align(on_progress)


def divide(student: models.Decoder, teacher: models.Decoder, mesh: Mesh) -> None:
    """Each new mixer is a block of its own, so that a step gathers no other weights."""
    mixers = [student.blocks[layer].mixer for layer in replaced_layers(student, teacher)]
    for model, own in ((student, mixers), (teacher, [])):
        if not is_divided(model):
            models.parallelize(model, mesh, blocks=[*model.blocks, *own])


class Fits:
    """The training of all new mixers. None depends on another, so each is saved by itself."""

    def __init__(
        self,
        student: models.Decoder,
        teacher: models.Decoder,
        batches: Batches,
        steps: int,
        lr: float,
    ) -> None:
        divide(student, teacher, batches.mesh)
        self._student, self._teacher, self._batches, self._steps = student, teacher, batches, steps
        schedule = optim.WarmupDecay(lr, steps, warmup_steps=steps // 20, decay="linear")
        self.layers = {
            n: _Fit(student.blocks[n].mixer, teacher.blocks[n].mixer, schedule, batches.mesh)
            for n in replaced_layers(student, teacher)
        }

    @classmethod
    def for_student(
        cls,
        student: models.Decoder,
        teacher: models.Decoder,
        data: Any,
        steps: int,
        batch_size: int,
        lr: float,
        micro_batch_size: int | None,
        mesh: Mesh | None,
    ) -> Self:
        who = "align_layers"
        _check_student(student, teacher)
        integer(1)(who, "steps", steps), number(at_least=0)(who, "lr", lr)
        batches = Batches(who, data, batch_size, micro_batch_size, checked_mesh(who, mesh))
        return cls(student, teacher, batches, steps, lr)

    @property
    def share_done(self) -> float:
        done = sum(fit.steps_done for fit in self.layers.values())
        return done / (self._steps * len(self.layers))

    def align(self, on_progress: Progress | None) -> dict[int, Alignment]:
        self.run(on_progress)
        found = {layer: fit.result() for layer, fit in self.layers.items()}
        if failed := [layer for layer in found if not math.isfinite(found[layer].after)]:
            raise TrainingFailed(
                f"the error of layer {failed[0]} is {found[failed[0]].after} after its alignment; "
                "lower that stage's learning rate"
            )
        return found

    def run(self, on_progress: Progress | None) -> None:
        """Take the steps that are left."""
        count = -(-self._steps // _USES_OF_A_BATCH)
        rounds = -(-count // max(_TOKENS_HELD // self._batches.tokens, 1))
        report = on_progress or (lambda _: None)
        with passes.eval_mode(self._teacher), passes.eval_mode(self._student):
            for turn in range(rounds):
                self._round(_share(count, turn, rounds), _share(self._steps, turn, rounds), report)

    def _round(self, batches: range, steps: range, report: Progress) -> None:
        if not (fits := {n: fit for n, fit in self.layers.items() if fit.steps_done < steps.stop}):
            return
        held = list(map(self._batches.read, batches))
        parts = [part.batch for batch in held for part in batch]
        teacher_states.embed(self._teacher, parts)
        for layer in range(max(fits) + 1):
            teacher_states.advance(self._teacher.blocks[layer], parts, tap=layer in fits)
            report(self.share_done)
            for step in range(fits[layer].steps_done, steps.stop) if layer in fits else ():
                fits[layer].step(held[step % len(held)])
                report(self.share_done)


class _Fit:
    """One mixer's training. Its optimizer lives from its first step to its last."""

    def __init__(
        self, mixer: nn.Module, attention: Any, schedule: optim.WarmupDecay, mesh: Mesh
    ) -> None:
        self._mixer, self._attention, self._schedule, self._mesh = mixer, attention, schedule, mesh
        self._optimizer: optim.Optimizer | None = None
        self._errors: list[float] = []
        self.steps_done = self._steps_saved = 0

    def step(self, batch: Sequence[passes.MicroBatch]) -> None:
        optimizer = self._optimizer or prepare(self._mixer, self._new_optimizer(), self._mesh)
        # Errors in units of the targets suit float16 and AdamW's eps, whatever the layer.
        if unit := self._mean_square(batch):
            loss = functools.partial(_squared_error, unit=unit)
            accumulation = Accumulation(self._mixer, loss, self._mesh, self.steps_done, [], 0)
            accumulation.run(batch, optimizer.gradient_scale)
            optimizer.step(self._schedule(self.steps_done))
            optimizer.zero_grad()
            self._errors.append(accumulation.metrics()["loss"])
        self.steps_done += 1
        self._optimizer = optimizer if self.steps_done < self._schedule.total_steps else None

    def save(self, folder: Path) -> None:
        """Unless it has taken no step since its last save."""
        if self.steps_done > self._steps_saved:
            extra = {"steps": self.steps_done, "errors": self._errors}
            state = self._mixer, self._optimizer
            checkpoint.save(folder, *state, comm=self._mesh.world, extra=extra)
            self._steps_saved = self.steps_done

    def load(self, folder: Path) -> None:
        """Before any step, as the optimizer's rates follow the mixer's first weights."""
        comm, optimizer = self._mesh.world, None
        extra = comm.run_on_root(lambda: checkpoint.read_extra(folder))
        if extra["steps"] < self._schedule.total_steps:
            optimizer = prepare(self._mixer, self._new_optimizer(), self._mesh)
        checkpoint.load(folder, self._mixer, optimizer, comm=comm)
        self._optimizer, self._errors = optimizer, extra["errors"]
        self.steps_done = self._steps_saved = extra["steps"]

    def result(self) -> Alignment:
        errors = self._errors or [1.0]
        last = errors[-max(len(errors) // 10, 1) :]
        return Alignment(errors[0], sum(last) / len(last))

    def _mean_square(self, batch: Sequence[passes.MicroBatch]) -> float:
        """Of the length of a target that counts, or 0 if none does."""
        sums, counts = [], []
        for rows in (part.batch for part in batch if part.weighed_rows):
            backend = backend_of(target := data_of(rows.mixer_output))
            squares = (backend.cast(target, FLOAT64) ** 2).sum(axis=2).reshape(-1)
            sums.append(passes.number(squares[backend.asarray(rows.counted)].sum()))
            counts.append(rows.target_count)
        total, count = map(self._mesh.batch.exact_sum, (sums, counts))
        return count and total / count

    def _new_optimizer(self) -> optim.Optimizer:
        """Teachers' weights differ tenfold in size, and AdamW's steps do not follow that."""
        least = weight_size([self._attention])
        groups = [
            {"params": [each], "lr_ratio": _MATRIX_RATE * max(_size(each), least)}
            if each.role in ("matrix", "stack", "table")
            else {"params": [each]}
            for each in self._mixer.parameters()
            if each.requires_grad
        ]
        return optim.AdamW(groups, 1.0, betas=_BETAS, weight_decay=0.0)


def _squared_error(mixer: nn.Module, rows: Rows, unit: float) -> losses.LossTerms:
    with gathered(mixer):  # which spares backward a second gather
        output = rows.mixed(mixer, rows.mixer_input)
    dtype = work_dtype(output.dtype)
    error = ops.cast(output, dtype) - ops.cast(rows.mixer_output, dtype)
    squares = ops.reshape(ops.sum(error * error, 2), (-1,))
    return losses.LossTerms(squares / unit, valid=rows.counted)


def weight_size(attentions: Sequence[Any]) -> float:
    """How large the weights of these layers' projections are. Collective."""
    sizes = [_size(getattr(each, f"{x}_proj").weight) for each in attentions for x in "qkvo"]
    return exact_sum(sizes) / len(sizes)


def _size(weight: Parameter) -> float:
    """The root mean square of all of it. Collective."""
    size = math.sqrt((whole(weight).astype(FLOAT64) ** 2).mean())
    if not math.isfinite(size):
        raise ValueError(f"{weight._describe()} holds {size}, expected finite weights")
    return size


def _share(count: int, part: int, parts: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


def _check_student(student: models.Decoder, teacher: models.Decoder) -> None:
    for name, model in (("student", student), ("teacher", teacher)):
        if not isinstance(model, models.Decoder):
            raise ValueError(f"align_layers: {name} is a {kind_of(model)}, expected a Decoder")
    sizes = {
        (each.config.num_hidden_layers, each.config.hidden_size) for each in (student, teacher)
    }
    layers = replaced_layers(student, teacher) if len(sizes) == 1 else []
    if not layers or any(teacher.config.layer_types[n] != ATTENTION for n in layers):
        raise ValueError(
            "align_layers: the student is not the teacher with some attention layers replaced; "
            "expected one from models.build_student(teacher, layers)"
        )
    for layer in layers:
        if not any(each.requires_grad for each in student.blocks[layer].mixer.parameters()):
            raise ValueError(
                f"align_layers: the mixer of layer {layer} has no trainable parameter; call "
                "requires_grad_() on it"
            )
