"""The teacher, the student and the loss of `distill`."""

import logging
from pathlib import Path
from typing import Any

from ruda_np import models, training
from ruda_np.autograd.seeds import get_random_state, set_random_state
from ruda_np.cli._runs.distill_settings import DistillSettings
from ruda_np.cli._runs.distill_stages import Stages
from ruda_np.cli._runs.objective import Objective, ReadData, RequireRoom, pretrained, untrained
from ruda_np.cli._runs.setting_fields import blaming
from ruda_np.comm import Mesh
from ruda_np.models import students
from ruda_np.training.alignment import weight_size

_logger = logging.getLogger("ruda_np")

_SHARE = 0.25

# Over the size of the teacher's weights. Three times as much undoes some of the alignment.
_RELATIVE_LR = {"muon": 0.005, "adamw": 0.0015}


def build_distillation(
    settings: DistillSettings,
    mesh: Mesh,
    resumed: Path | None,
    stages_folder: Path,
    read_data: ReadData,
    require_room: RequireRoom,
) -> Objective:
    comm = mesh.world
    frozen = pretrained(settings.teacher, settings, comm)
    teacher, chosen = frozen.model, dict[str, Any]()

    def stages() -> Stages:
        return Stages(frozen, read_data(teacher), settings, mesh, stages_folder)

    if resumed:
        student = untrained(str(resumed), settings, comm)
    elif settings.student:
        student = pretrained(settings.student, settings, comm).model.requires_grad_()
        _require_same_vocabulary(student, teacher)
    else:
        students.check_student_mixer(None, "--mixer", settings.mixer)
        layers, is_open = _layers(settings, teacher)
        if is_open or settings.align_steps:
            trial = _stand_in(settings, frozen, layers)
            require_room(trial, None)
            require_room(trial, read_data(teacher))
            del trial
        if is_open:
            layers = stages().choose(settings.replace_share or _SHARE)
        listed = settings.replace_layers or ",".join(map(str, layers))
        chosen = {"replace_layers": listed, "align_steps": settings.align_steps}
        with blaming("replace_layers"):
            student = models.build_student(teacher, layers, mixer=settings.mixer)

    if not settings.student and not settings.train_all:
        _freeze_all_but_new(student, teacher)
    if settings.align_steps:
        # Dropout, which the teacher runs without, would drown the little divergence that is left.
        student.train().model.eval()
    loss = training.distillation_loss(
        teacher,
        divergence=settings.divergence,
        temperature=settings.temperature,
        cross_entropy=settings.cross_entropy,
    )
    parts = student, loss, "loss" if settings.cross_entropy else "divergence", frozen
    if resumed or not settings.align_steps:
        return Objective(*parts, chosen)
    stages().align(student)
    size = weight_size([teacher.blocks[layer].mixer for layer in layers])
    lr = float(f"{_RELATIVE_LR[settings.optimizer] * size:.1e}")
    if settings.lr is None:
        chosen["lr"] = lr
    elif settings.lr > 3 * lr and comm.rank == 0:
        _logger.warning(
            "--lr %g may undo the alignment; the default is %g, or leave that stage out with "
            "--align-steps 0",
            *(settings.lr, lr),
        )
    return Objective(*parts, chosen)


def _freeze_all_but_new(student: models.Decoder, teacher: models.Decoder) -> None:
    # Not a thaw of the mixers: one may hold constants in frozen parameters.
    new = (student.blocks[n].mixer for n in students.replaced_layers(student, teacher))
    trained = {parameter for mixer in new for parameter in mixer.parameters()}
    for parameter in student.parameters():
        parameter.requires_grad &= parameter in trained


def _stand_in(
    settings: DistillSettings, frozen: training.FrozenModel, layers: list[int]
) -> Objective:
    """Models of the run's sizes, whose weights are never made. It uses up no seeds."""
    random_state = get_random_state()
    teacher = students.frozen_copy(frozen.model)
    with blaming("replace_layers"):
        student = models.build_student(teacher, layers, mixer=settings.mixer)
    set_random_state(random_state)
    if not settings.train_all:
        _freeze_all_but_new(student, teacher)
    return Objective(student, frozen=frozen._replace(model=teacher))


def _layers(settings: DistillSettings, teacher: models.Decoder) -> tuple[list[int], bool]:
    """Those to replace, and whether they are yet to be chosen. Then these are the last ones."""
    with blaming("teacher"):
        candidates = students.attention_layers(teacher.config)
    share = settings.replace_share or _SHARE
    count = students.layer_count("distill", share, len(candidates))
    if settings.replace_layers:
        layers = list(map(int, settings.replace_layers.split(",")))
        # A run's settings hold both, as it records its choice.
        if settings.replace_share and len(set(layers)) != count:
            raise ValueError(
                f"--replace-share {share} is {count} of the teacher's {len(candidates)} attention "
                f"layers, but --replace-layers names {len(set(layers))}; leave one out"
            )
        return layers, False
    return candidates[-count:], count < len(candidates)


def _require_same_vocabulary(student: models.Decoder, teacher: models.Decoder) -> None:
    """Their tables may differ, by rows that stand for no token."""
    assert student.tokenizer
    assert teacher.tokenizer
    sizes = student.tokenizer.vocab_size, teacher.tokenizer.vocab_size
    rows = student.config.vocab_size, teacher.config.vocab_size
    if sizes[0] != sizes[1] and rows[0] != rows[1] and max(sizes) > min(rows):
        raise ValueError(
            f"--student has a tokenizer of {sizes[0]} tokens and --teacher one of {sizes[1]}; they "
            "must share a tokenizer"
        )
    # Files may differ in what does not matter, such as their layout, so compare the tokens.
    ids = range(min(sizes))
    if student.tokenizer.decode(ids) != teacher.tokenizer.decode(ids):
        raise ValueError(
            "--student and --teacher number their tokens differently; they must share a tokenizer"
        )
