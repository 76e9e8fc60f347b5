"""The stages of distillation, as a script calls them."""

import numpy as np
import pytest
from scipy.special import log_softmax

from ruda_np import models, training
from ruda_np.training import alignment
from ruda_np.training.alignment import align_layers
from ruda_np.training.damage import layer_damage
from tests.models.support import gradients, tiny
from tests.support.compare import assert_close

IDS = np.random.default_rng(0).integers(257, size=(3, 10))
EDGES = np.array([0, 4, 10, 17, 20, 30])
"""Two documents; an example with a prompt, and padding; and a blank row."""
LABELLED = np.array([[1] * 10, [0, 0, 0, 1, 1, 1, 0, 0, 0, 0], [0] * 10], bool)
SEEN = np.array([[1] * 10, [1] * 6 + [0] * 4, [0] * 10], bool)


class Fixed(training.Dataset):
    """The same three rows at every step."""

    def __init__(self, ids=IDS, labelled=LABELLED):
        self.batch = training.TextBatch(ids, np.where(labelled, IDS[:, ::-1], -100), EDGES)

    def __len__(self):
        return 3

    def take(self, indices):
        assert len(indices) == 3
        return self.batch


def log_probabilities(model):
    """Where each document's second half repeats its first."""
    ids = IDS.copy()
    ids[0], ids[1, :6] = IDS[0, [0, 1, 0, 1, 4, 5, 6, 4, 5, 6]], IDS[1, [0, 1, 2, 0, 1, 2]]
    return log_softmax(model(ids, cu_seqlens=EDGES).numpy(), axis=-1)[SEEN]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_next", {}),
        ("gpt2", {}),
        ("llama", {"post_norm_layers": (0, 2), "sliding_window": 3}),
    ],
)
def test_the_damage_of_a_layer_is_the_kl_of_the_student_that_replaces_it(kind, changes):
    teacher = tiny(kind, layer_types=("full_attention", "kda", "full_attention"), **changes)
    damage = layer_damage(teacher, Fixed(), steps=0, batch_size=3)
    assert all(each.is_deferred and not each.placement for each in teacher.parameters())
    assert damage.keys() == {0, 2}
    for layer, found in damage.items():
        p, q = map(log_probabilities, (teacher, models.build_student(teacher, [layer])))
        assert found == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), 1e-9)
    fitted = layer_damage(teacher, Fixed(), batch_size=3)
    assert all(fitted[layer] < damage[layer] for layer in damage)


def test_the_error_is_that_of_the_mixer_s_output_on_the_teacher_s_inputs():
    teacher, seen = tiny("llama"), []
    student = models.build_student(teacher, [1])
    mixer = student.blocks[1].mixer
    mixer.in_proj_z.weight.data[...] = 0.1
    remove = teacher.blocks[1].mixer.wrap_calls(
        lambda call, x, **rest: seen.extend([x, call(x, **rest)]) or seen[1]
    )
    teacher(IDS, cu_seqlens=EDGES)
    remove()
    found, target = (
        y.numpy()[0, SEEN.ravel()] for y in (mixer(seen[0], cu_seqlens=EDGES), seen[1])
    )
    errors = align_layers(student, teacher, Fixed(), steps=40, batch_size=3)
    assert errors[1].before == pytest.approx(((found - target) ** 2).sum() / (target**2).sum())
    assert errors[1].after < errors[1].before / 10


def aligned(data, **options):
    teacher = tiny("llama")
    student = models.build_student(teacher, [0, 1])
    align_layers(student, teacher, data, steps=9, batch_size=3, **options)
    return np.concatenate([each.data for each in student.parameters()])


def test_prompts_count_and_padding_does_not():
    expected = aligned(Fixed())
    assert_close(aligned(Fixed(np.where(SEEN, IDS, 7))), expected, 1e-12)
    assert_close(aligned(Fixed(labelled=SEEN)), expected, 1e-12)


def test_blank_batches_leave_the_student_as_it_was():
    assert np.array_equal(aligned(Fixed(labelled=False)), aligned(Fixed(), lr=0))


def test_rounds_that_hold_fewer_activations_give_the_same_student(monkeypatch):
    expected, done = aligned(Fixed()), []
    monkeypatch.setattr(alignment, "_TOKENS_HELD", 1)
    assert_close(aligned(Fixed(), on_progress=done.append), expected, 1e-9)
    assert (done[-1], done) == (1, sorted(done))


def test_the_gradient_with_cross_entropy_is_the_mix_of_the_two():
    teacher, student, batch = tiny("qwen2").requires_grad_(False), tiny("llama"), Fixed().batch
    mixed = training.distillation_loss(teacher, cross_entropy=0.3)
    found = gradients(student, lambda: mixed(student, batch)[0].mean())
    kl, nll = (
        gradients(student, lambda loss=loss: loss(student, batch).mean())
        for loss in (training.distillation_loss(teacher), training.next_token_loss)
    )
    for name in found:
        assert_close(found[name], 0.7 * kl[name] + 0.3 * nll[name], 1e-10)


def test_bad_input_is_refused():
    teacher = tiny("llama")
    student = models.build_student(teacher, [0])
    with pytest.raises(ValueError, match=r"expected one from models\.build_student"):
        align_layers(teacher, student, Fixed(), batch_size=3)
    with pytest.raises(ValueError, match="expected a TextBatch"):
        align_layers(student, teacher, IDS)
    with pytest.raises(ValueError, match="have no label"):
        layer_damage(teacher, Fixed(labelled=False), batch_size=3)
    teacher.model.embed_tokens.weight.data[...] = np.nan
    with pytest.raises(training.TrainingFailed, match="the error of layer 0 is nan"):
        align_layers(student, teacher, Fixed(), steps=2, batch_size=3)
    teacher.blocks[0].self_attn.v_proj.weight.data[0] = np.nan
    with pytest.raises(ValueError, match=r"v_proj\.weight' holds nan"):
        align_layers(student, teacher, Fixed(), steps=2, batch_size=3)
