"""The teacher, the student and the loss of `distill`."""

from pathlib import Path

from ruda_np import models, training
from ruda_np.cli._runs.distill_settings import DistillSettings
from ruda_np.cli._runs.objective import Objective, ReadData, pretrained, untrained
from ruda_np.cli._runs.setting_fields import blaming
from ruda_np.comm import Mesh


def build_distillation(
    settings: DistillSettings, mesh: Mesh, resumed: Path | None, read_data: ReadData
) -> Objective:
    comm = mesh.world
    frozen = pretrained(settings.teacher, settings, comm)
    teacher = frozen.model
    if resumed:
        student = untrained(str(resumed), settings, comm)
    elif settings.student:
        student = pretrained(settings.student, settings, comm).model.requires_grad_()
        _require_same_vocabulary(student, teacher)
    elif settings.replace_layers:
        with blaming("replace_layers"):
            student = models.build_student(teacher, map(int, settings.replace_layers.split(",")))
    else:
        with blaming("teacher"):
            student = models.build_student(teacher, models.spread_layers(teacher.config))

    if not settings.student and not settings.train_all:
        student.requires_grad_(False)
        kinds = zip(student.config.layer_types, teacher.config.layer_types, strict=True)
        for block, (kind, teachers) in zip(student.blocks, kinds, strict=True):
            if kind != teachers:
                block.mixer.requires_grad_()
    loss = training.distillation_loss(
        teacher, divergence=settings.divergence, temperature=settings.temperature
    )
    return Objective(student, loss, "divergence", frozen)


def _require_same_vocabulary(student: models.Decoder, teacher: models.Decoder) -> None:
    assert student.tokenizer
    assert teacher.tokenizer
    sizes = student.config.vocab_size, teacher.config.vocab_size
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"--student has a vocabulary of {sizes[0]} and --teacher one of {sizes[1]}; they "
            "must share a tokenizer"
        )
    # Files may differ in what does not matter, such as their layout, so compare the tokens.
    ids = range(min(student.tokenizer.vocab_size, teacher.tokenizer.vocab_size))
    if student.tokenizer.decode(ids) != teacher.tokenizer.decode(ids):
        raise ValueError(
            "--student and --teacher number their tokens differently; they must share a tokenizer"
        )
