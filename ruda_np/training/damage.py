"""What a model loses when one attention layer is replaced, which tells the layers to replace.

As in Li et al., arXiv 2512.20569, a layer is judged by the KL from the teacher after a little
training. They restore one layer of a student with none. This replaces one layer of the teacher,
which needs no more training than a few steps of alignment.
"""

import gc
from collections.abc import Mapping
from typing import Any

from ruda_np import losses, models
from ruda_np.autograd import no_grad
from ruda_np.autograd.seeds import get_random_state, set_random_state
from ruda_np.comm import Mesh
from ruda_np.common.checks import integer, number
from ruda_np.models.configs import GATED_DELTA
from ruda_np.models.parallelize import vocabulary_split
from ruda_np.models.students import attention_layers, frozen_copy
from ruda_np.training import passes, teacher_states
from ruda_np.training.alignment import LEARNING_RATE, Batches, Fits, Progress, divide
from ruda_np.training.preparation import checked_mesh

_BLANK_BATCHES = 1000


def layer_damage(
    teacher: models.Decoder,
    data: Any,
    *,
    mixer: str = GATED_DELTA,
    options: Mapping[str, Any] | None = None,
    steps: int = 12,
    batch_size: int = 4,
    lr: float = LEARNING_RATE,
    micro_batch_size: int | None = None,
    mesh: Mesh | None = None,
    on_progress: Progress | None = None,
) -> dict[int, float]:
    """For each attention layer, the KL in nats a token that replacing it alone costs.

    `mixer` and `options` are as for `models.build_student`. Each new mixer is first aligned for
    `steps` steps, as by `align_layers`, and then judged on another batch of `data`. There the
    second half of each document repeats the first, since ordinary text hardly shows which layers
    recall earlier tokens.

    All ranks of `mesh` call this, before sharding the teacher. It is left as it is, and so is the
    random state. `on_progress` gets the share of the work that is done.
    """
    who, random_state = "layer_damage", get_random_state()
    integer(0)(who, "steps", steps), number(at_least=0)(who, "lr", lr)
    batches = Batches(who, data, batch_size, micro_batch_size, checked_mesh(who, mesh))
    report = on_progress or (lambda _: None)
    try:
        judge = frozen_copy(teacher).eval()
        layers = attention_layers(judge.config)
        trial = models.build_student(judge, layers, mixer=mixer, options=options).eval()
    finally:
        set_random_state(random_state)
    divide(trial, judge, batches.mesh)
    if steps:
        Fits(trial, judge, batches, steps, lr).run(lambda share: report(share / 2))
    damage = _measure(trial, judge, _probe(batches, steps), batches.mesh, report)
    del trial, judge
    gc.collect()  # sharded models hold cycles, and the real ones are about to need the memory
    return damage


def _probe(batches: Batches, first: int) -> list[passes.MicroBatch]:
    for step in range(first, first + _BLANK_BATCHES):
        parts = batches.read(step)
        if batches.mesh.batch.exact_sum(p.batch.target_count * p.weighed_rows for p in parts):
            return [part._replace(batch=part.batch.echoed()) for part in parts]
    raise ValueError(
        f"layer_damage: {_BLANK_BATCHES} batches in a row have no label, expected text to predict"
    )


def _measure(
    trial: models.Decoder,
    judge: models.Decoder,
    batch: list[passes.MicroBatch],
    mesh: Mesh,
    report: Progress,
) -> dict[int, float]:
    layers, parts = attention_layers(judge.config), [part.batch for part in batch]
    layout, comm = vocabulary_split(judge) or (None, None)
    teacher_states.embed(judge, parts)
    targets = [teacher_states.finish(judge, 0, rows).hidden for rows in parts]
    damage: dict[int, float] = {}
    for layer in range(layers[-1] + 1):
        if layer in layers:
            means = passes.Means()
            for part, target in zip(batch, targets, strict=True):
                mixer, rows = trial.blocks[layer].mixer, part.batch
                hidden, head = teacher_states.finish(judge, layer, rows, mixer)
                visible = rows.counted.reshape(hidden.shape[:2]) & bool(part.weighed_rows)
                with no_grad():
                    terms = losses.linear_distillation(
                        hidden, head, target, head, visible=visible, layout=layout, comm=comm
                    )
                means.add({"kl": terms}, part.weighed_rows)
            damage[layer] = passes.quotients(means.totals(mesh.batch))["kl"]
            report(0.5 + len(damage) / len(layers) / 2)
        teacher_states.advance(judge.blocks[layer], parts)
    return damage
