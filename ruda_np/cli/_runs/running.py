"""What `train` and `distill` do: turn their settings into a `Trainer`, and run it."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import typer

from ruda_np import models, training
from ruda_np.autograd import manual_seed
from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.checkpoint.run_state import RunState
from ruda_np.cli._errors import CommandError, InputError, bad_input, in_flags
from ruda_np.cli._runs import opening
from ruda_np.cli._runs.building import build_objective, with_balance_weight
from ruda_np.cli._runs.optimizers import build_optimizer, build_schedule
from ruda_np.cli._runs.setting_fields import blaming
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.cli._runs.settings_file import gather_settings
from ruda_np.comm import Communicator, world
from ruda_np.comm.console import say, stream
from ruda_np.models.runs import needed_models

_SAMPLE_TEMPERATURE = 0.7


def run(
    kind: type[RunSettings],
    flags: dict[str, Any],
    out: Path,
    config: Path | None,
    *,
    resume: bool,
    overwrite: bool,
    stop_after: int | None,
) -> None:
    if resume and overwrite:
        raise InputError("--resume does not go with --overwrite; leave one out")
    with bad_input():
        comm = world()
        # Before models are fetched and text is read, which can take long.
        with RunFolder(out) as folder:
            comm.run_on_root(lambda: folder.claim(resume=resume, overwrite=overwrite))
        with comm.shared_errors():
            settings = _settings(kind, flags, config, folder, comm.size, resume=resume)
        trainer = _trainer(settings, folder, comm, stop_after, resume=resume, overwrite=overwrite)
        _sample(trainer.model, settings)  # checks what the end will need, and generates nothing yet
        if stop_after and stop_after <= trainer.step:
            raise ValueError(f"--stop-after is {stop_after}, but the run is at step {trainer.step}")
    was_finished = trainer.step == trainer.steps
    launcher = ["mpirun", "-n", str(comm.size)] if comm.size > 1 else []
    resuming = shlex.join([*launcher, "ruda-np", kind.command, "--out", str(out), "--resume"])
    how_to_resume = f"To go on, on any number of ranks: {resuming}"
    _train(trainer, how_to_resume)
    if trainer.step < trainer.steps:
        say(f"Saved step {trainer.step}. {how_to_resume}")
        return
    if was_finished:
        say("The run is finished; a larger --steps extends it.")
    say(f"Saved in {out}.")
    if settings.sample_tokens:
        stream(f"\nA sample:\n\n{settings.prompt}")
        for piece in _sample(trainer.model, settings):
            stream(piece)
        say()


def _settings(
    kind: type[RunSettings],
    flags: dict[str, Any],
    config: Path | None,
    folder: RunFolder,
    ranks: int,
    *,
    resume: bool,
) -> RunSettings:
    if resume:
        state = RunState.read(folder)
        state.require_command(kind.command, folder)
        earlier = opening.saved_settings(state, folder)
        assert earlier
        settings = gather_settings(kind, flags, config, folder.settings_file, ranks)
        settings.require_continues(earlier)
        return settings
    settings = gather_settings(kind, flags, config)
    for name in ("model", "teacher", "student"):
        value = getattr(settings, name, None)
        for needed in filter(folder.would_replace, needed_models(value) if value else ()):
            what = f"--{name}" if needed == value else f"the base model of --{name}"
            raise ValueError(f"{what} is in --out, where the new run goes; choose another --out")
    return settings


def _trainer(
    settings: RunSettings,
    folder: RunFolder,
    comm: Communicator,
    stop_after: int | None,
    *,
    resume: bool,
    overwrite: bool,
) -> training.Trainer:
    if settings.exact and settings.device != "cpu":
        raise ValueError(
            f"--exact cannot promise the same bits on --device {settings.device}; leave one out"
        )
    opening.require_device(settings.device, comm)
    mesh = opening.build_mesh(comm, settings.tensor_parallel)
    manual_seed(settings.seed)
    read: list[Any] = []

    def read_data(model: models.Decoder) -> training.Dataset:
        assert model.tokenizer
        opening.require_length(model, settings.seq_len)
        if not read:
            read[:] = training.load_text(
                settings.data or None,
                model.tokenizer,
                settings.seq_len,
                held_out=settings.held_out,
                eval_data=settings.eval_data,
                text_field=settings.text_field,
                special_tokens=settings.special_tokens,
                cache_dir=settings.cache_dir,
                exclude=folder.contents,
                comm=comm,
            )
        for windows in read if settings.eval_data else read[:1]:
            opening.require_tokens(model, windows.corpus)
        return read[0]

    objective = build_objective(settings, mesh, folder.path if resume else None, read_data)
    model = objective.model
    if not resume:
        settings = with_balance_weight(replace(settings, **objective.chosen or {}), model)
    for decoder in objective.decoders:
        read_data(decoder)
    data, held_out = read
    with blaming("tensor_parallel"):
        for decoder in objective.decoders:
            models.parallelize(decoder, mesh)
    model.recompute = settings.recompute

    def stop_if_due(trainer: training.Trainer, _: object) -> None:
        if trainer.step == stop_after:
            trainer.stop()

    return training.Trainer(
        model,
        objective.loss,
        data,
        build_optimizer(model, settings),
        steps=settings.steps,
        batch_size=settings.batch_size,
        schedule=build_schedule(settings),
        micro_batch_size=settings.micro_batch_size,
        mesh=mesh,
        balance_weight=settings.balance_weight or 0.0,
        eval_data=held_out,
        eval_every=settings.eval_every,
        eval_rows=settings.eval_rows,
        eval_first=settings.is_pretrained,
        on_step=stop_if_due if stop_after else None,
        out=folder.path,
        resume=resume,
        overwrite=overwrite,
        save_every=settings.save_every,
        settings=asdict(settings),
        command=settings.command,
        frozen=objective.frozen,
        loss_name=objective.loss_name,
        exact=settings.exact,
    )


def _sample(model: Any, settings: RunSettings) -> Iterator[str]:
    """What the model makes of the prompt."""
    count, limit = settings.sample_tokens, model.config.max_length
    if limit:
        count = min(count, limit - len(model.tokenizer.encode(settings.prompt)) - 1)
    if count <= 0:
        return iter(())
    return models.generate_text(
        model, settings.prompt, count, temperature=_SAMPLE_TEMPERATURE, seed=settings.seed
    )


def _train(trainer: training.Trainer, how_to_resume: str) -> None:
    def what_is_left() -> str:
        if trainer.saved_step:
            return f"The checkpoint of step {trainer.saved_step} is intact. {how_to_resume}"
        return "No checkpoint was saved; --overwrite starts again"

    try:
        trainer.run()
    except training.Interrupted as stop:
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
