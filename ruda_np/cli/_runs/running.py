"""What `train`, `distill` and `dpo` do: turn their settings into a `Trainer`, and run it."""

import shlex
import shutil
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import typer

from ruda_np import models, training
from ruda_np.autograd import manual_seed
from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.checkpoint.run_state import VERSION, RunState
from ruda_np.cli._errors import CommandError, InputError, bad_input, in_flags
from ruda_np.cli._runs import opening, preflight
from ruda_np.cli._runs.building import build_objective, with_balance_weight
from ruda_np.cli._runs.distill_settings import DistillSettings
from ruda_np.cli._runs.objective import Objective
from ruda_np.cli._runs.optimizers import build_optimizer, build_schedule
from ruda_np.cli._runs.reading import RunData, with_commits
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.cli._runs.settings_file import gather_settings
from ruda_np.comm import Communicator, Mesh, world
from ruda_np.comm.console import say, stream
from ruda_np.comm.lost_output import guarding_output
from ruda_np.comm.shared_files import require_shared
from ruda_np.models.hf.same_files import require_same_run
from ruda_np.models.runs import needed_models
from ruda_np.training.recording import folder_of

_SAMPLE_TEMPERATURE = 0.7
_GREETING = "Hello!"


@guarding_output()
def run(
    kind: type[RunSettings],
    flags: dict[str, Any],
    out: Path,
    config: Path | None,
    *,
    resume: bool,
    resume_from: int | str | None,
    overwrite: bool,
    stop_after: int | None,
) -> None:
    with bad_input():
        comm, modes = world(), {"resume": resume, "overwrite": overwrite, "stop_after": stop_after}
        preflight.require_same_command(
            kind.command, comm, out=str(out), resume_from=resume_from, **modes
        )
        if (resume := resume or bool(resume_from)) and overwrite:
            named = "--resume-from" if resume_from else "--resume"
            raise InputError(f"{named} does not go with --overwrite; leave one out")
        # Before models are fetched and text is read, which can take long.
        with folder_of(out, resume_from, comm) as folder:
            comm.run_on_root(lambda: folder.claim(resume=resume, overwrite=overwrite))
        require_shared(out, comm, name="`out`")
        if resume:
            require_same_run(out, comm)
        with comm.shared_errors():
            given = _given(kind, flags, config, folder, comm.size, resume=resume)
            run_format = RunState.read(folder).version if resume else VERSION
        preflight.require_same_settings(given, comm)
        if not resume:
            given |= with_commits(given, comm)
        settings = kind.resolve(given)
        if resume and settings.chat_template:  # the run has its own copy
            settings = replace(settings, chat_template=str(folder.path))
        data = RunData(settings, comm, folder.contents, run_format, has_length="seq_len" in given)
        mesh, objective = _objective(settings, data, folder, comm, resume=resume)
        given |= data.decided()
        is_chat = data.training.corpus.has_conversations
        if not resume:
            given = (
                ({"prompt": _GREETING} if is_chat else {}) | given | _chosen(settings, objective)
            )
        settings = kind.resolve(given)
        settings = settings if resume else with_balance_weight(settings, objective.model)
        place = {"out": folder.path, "resume": resume, "overwrite": overwrite}
        place["resume_from"] = resume_from
        trainer = _trainer(settings, objective, data, mesh, stop_after, **place)
        # This checks what the end will need, and generates nothing yet.
        _sample(trainer.model, settings, is_chat)
        if stop_after and stop_after <= trainer.step:
            raise ValueError(f"--stop-after is {stop_after}, but the run is at step {trainer.step}")
    was_finished = trainer.step == trainer.steps
    launcher = ["mpirun", "--bind-to", "none", "-n", str(comm.size)] if comm.size > 1 else []
    resuming = shlex.join([*launcher, "ruda-np", kind.command, "--out", str(out), "--resume"])
    how_to_resume = f"To go on, on any number of ranks: {resuming}"
    try:
        _train(trainer, how_to_resume)
    finally:
        if kind is DistillSettings and trainer.saved_step and comm.rank == 0:
            shutil.rmtree(folder.stages, ignore_errors=True)
    if trainer.step < trainer.steps:
        say(f"Saved step {trainer.step}. {how_to_resume}")
        return
    if was_finished:
        length = "--epochs" if settings.epochs else "--steps"
        say(f"The run is finished; a larger {length} extends it.")
    say(f"Saved in {out}.")
    if settings.sample_tokens:
        start = f"> {settings.prompt}\n" if is_chat else settings.prompt
        stream(f"\nA sample:\n\n{start}")
        for piece in _sample(trainer.model, settings, is_chat):
            stream(piece)
        say()


def _given(
    kind: type[RunSettings],
    flags: dict[str, Any],
    config: Path | None,
    folder: RunFolder,
    ranks: int,
    *,
    resume: bool,
) -> dict[str, Any]:
    """The settings that the user, or the run to resume, has named."""
    if resume:
        state = RunState.read(folder)
        state.require_command(kind.command, folder)
        earlier = opening.saved_settings(state, folder)
        assert earlier
        state.tell_of_edits(folder)
        given = gather_settings(kind, flags, config, folder.settings_file, ranks)
        kind.resolve(given).require_continues(earlier)
        return given
    given = gather_settings(kind, flags, config)
    kind.resolve(given)
    for name in ("model", "teacher", "student"):
        value = given.get(name)
        for needed in filter(folder.would_replace, needed_models(value) if value else ()):
            what = f"--{name}" if needed == value else f"the base model of --{name}"
            raise ValueError(f"{what} is in --out, where the new run goes; choose another --out")
    return given


def _objective(
    settings: RunSettings, data: RunData, folder: RunFolder, comm: Communicator, *, resume: bool
) -> tuple[Mesh, Objective]:
    if settings.exact and settings.device != "cpu":
        raise ValueError(
            f"--exact cannot promise the same bits on --device {settings.device}; leave one out"
        )
    opening.require_device(settings.device, comm)
    mesh = opening.build_mesh(comm, settings)
    manual_seed(settings.seed)
    out = folder.path

    def require_room(objective: Objective, rows: training.Dataset | None) -> None:
        preflight.require_room(objective, settings, mesh, None if resume else out, rows)

    resumed = out if resume else None
    objective = build_objective(settings, mesh, resumed, folder.stages, data.read, require_room)
    require_room(objective, None)
    for decoder in objective.decoders:
        data.read(decoder)
    data.keep_template(objective.model)
    return mesh, objective


def _chosen(settings: RunSettings, objective: Objective) -> dict[str, Any]:
    """What building the models has decided, such as the commit that a hub name stood for."""
    name, frozen = settings.frozen_setting, objective.frozen
    return ({name: frozen.name} if name and frozen else {}) | (objective.chosen or {})


def _trainer(
    settings: RunSettings,
    objective: Objective,
    data: RunData,
    mesh: Mesh,
    stop_after: int | None,
    **place: Any,
) -> training.Trainer:
    model = objective.model

    def stop_if_due(trainer: training.Trainer, _: object) -> None:
        if trainer.step == stop_after:
            trainer.stop()

    return training.Trainer(
        model,
        objective.loss,
        data.training,
        build_optimizer(model, settings),
        steps=settings.steps,
        batch_size=settings.batch_size,
        schedule=build_schedule(settings),
        micro_batch_size=settings.micro_batch_size,
        mesh=mesh,
        balance_weight=settings.balance_weight or 0.0,
        eval_data=data.held_out,
        eval_every=settings.eval_every,
        eval_rows=settings.eval_rows,
        eval_first=settings.is_pretrained,
        on_step=stop_if_due if stop_after else None,
        save_every=settings.save_every,
        keep_checkpoints=settings.keep_checkpoints,
        keep_best=settings.keep_best,
        settings=asdict(settings),
        command=settings.command,
        frozen=objective.frozen,
        loss_name=objective.loss_name,
        exact=settings.exact,
        tensorboard=settings.tensorboard,
        **place,
    )


def _sample(model: Any, settings: RunSettings, is_chat: bool) -> Iterator[str]:
    """What the model makes of the prompt."""
    count, limit = settings.sample_tokens, model.config.max_length
    if limit:
        count = min(count, limit - len(model.tokenizer.encode(settings.prompt)) - 1)
    if count <= 0:
        return iter(())
    options: dict[str, Any] = {"temperature": _SAMPLE_TEMPERATURE, "seed": settings.seed}
    if is_chat:
        return models.chat(model, [{"role": "user", "content": settings.prompt}], count, **options)
    return models.generate_text(model, settings.prompt, count, **options)


def _train(trainer: training.Trainer, how_to_resume: str) -> None:
    def what_is_left() -> str:
        if trainer.saved_step:
            return f"The checkpoint of step {trainer.saved_step} is intact. {how_to_resume}"
        return "No checkpoint was saved; --overwrite starts again"

    try:
        trainer.run()
    except training.Interrupted as stop:
        if trainer.saved_step:
            say(how_to_resume)
        raise typer.Exit(stop.code) from None  # type: ignore[arg-type]
    except training.TrainingFailed as error:
        raise CommandError(f"{in_flags(str(error))}. {what_is_left()}") from error
    except MemoryError as error:
        raise CommandError(
            "out of memory; lower --micro-batch-size or --seq-len, add --recompute, or use more "
            f"ranks. {what_is_left()}"
        ) from error
    except KeyboardInterrupt:
        say(f"Stopped. {what_is_left()}")
        raise
