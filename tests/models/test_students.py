import json

import numpy as np
import pytest

from ruda_np import models, nn
from tests.models.support import IDS, gradients, tiny
from tests.support.compare import assert_close
from tests.support.configs import GROUPED

GATES = {
    "linear_attention": "linear_attn.in_proj_z",
    "kda": "mixer.o_norm",
    "mamba2": "mixer.norm",
    "mamba3": "mixer.in_proj",
}


@pytest.mark.parametrize("mixer", ["linear_attention", "kda", "mamba2", "mamba3"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "qwen3_next"])
def test_a_student_starts_as_its_teacher_without_the_replaced_attention(kind, mixer):
    teacher = tiny(kind)
    student = models.build_student(teacher, [1], mixer=mixer)
    assert all(each.is_deferred for each in [*student.parameters(), *teacher.parameters()])
    assert student.config.layer_types[1] == mixer
    expected = student(IDS).numpy()
    for parameter in teacher.blocks[1].self_attn.o_proj.parameters():
        parameter.data[...] = 0
    assert_close(teacher(IDS), expected, 1e-12)
    found = gradients(student, lambda: student(IDS, labels=IDS).mean())
    assert found[f"model.layers.1.{GATES[mixer]}.weight"].any()


def test_the_new_layer_has_the_attention_s_matrices_with_shared_heads_repeated():
    teacher = tiny("llama")
    old = teacher.blocks[0].self_attn.state_dict()
    new = models.build_student(teacher, [0]).blocks[0].linear_attn.state_dict()
    k, v = (old[f"{x}_proj.weight"].reshape(2, 8, 12).repeat(2, 0).reshape(32, 12) for x in "kv")
    assert np.array_equal(new["in_proj_qkv.weight"], np.vstack([old["q_proj.weight"], k, v]))
    assert np.array_equal(new["out_proj.weight"], old["o_proj.weight"])


@pytest.mark.parametrize("mixer", ["kda", "mamba2", "mamba3"])
def test_the_other_mixers_have_them_too(mixer):
    teacher = tiny("llama", hidden_size=16)
    old = teacher.blocks[0].self_attn.state_dict()
    new = models.build_student(teacher, [0], mixer=mixer).blocks[0].mixer.state_dict()
    k, v = (old[f"{x}_proj.weight"].reshape(2, 8, 16).repeat(2, 0).reshape(32, 16) for x in "kv")
    if mixer == "kda":
        found, out = np.vstack([new[f"{x}_proj.weight"] for x in "vkq"]), new["o_proj.weight"]
    else:  # z comes before x, b and c
        found, out = new["in_proj.weight"][32:128], new["out_proj.weight"]
    assert np.array_equal(found, np.vstack([v, k, old["q_proj.weight"]]))
    assert np.array_equal(out, old["o_proj.weight"])


@pytest.mark.parametrize("mixer", GROUPED.layer_types)
def test_a_mixer_that_the_teacher_has_keeps_its_sizes_and_a_new_one_takes_options(mixer):
    options = GROUPED.mixer_options[mixer]
    teacher = tiny(layer_types=(mixer, "full_attention"), mixer_options={mixer: options})
    student = models.build_student(teacher, [1], mixer=mixer)
    assert student.config.mixer_options == teacher.config.mixer_options
    assert np.isfinite(student(IDS).numpy()).all()
    with pytest.raises(ValueError, match="none for a mixer that the teacher has already"):
        models.build_student(teacher, [1], mixer=mixer, options=options)
    student = models.build_student(tiny("llama"), [1], mixer=mixer, options=options)
    assert student.config.mixer_options[mixer].items() >= options.items()
    assert np.isfinite(student(IDS).numpy()).all()


def test_the_least_damaging_layers_come_in_order_and_one_that_diverged_comes_last():
    damage = {0: np.nan, 2: 0.3, 3: 0.2, 5: 0.1}
    assert models.least_damaging_layers(damage) == [5]
    assert models.least_damaging_layers(damage, 0.75) == [2, 3, 5]


def test_a_student_is_a_snapshot_with_lora_merged():
    teacher = tiny("llama")
    nn.attach_lora(teacher, ["up_proj"], 2, 2.0)
    layer = teacher.blocks[0].mlp.up_proj
    layer.lora_b.data[...] = 1
    expected, norm = layer.merged().weight.numpy(), teacher.model.norm.weight.data
    student = models.build_student(teacher, [0])
    layer.lora_b.data[...] = norm[...] = 0
    assert_close(student.blocks[0].mlp.up_proj.weight, expected, 1e-12)
    assert student.model.norm.weight.data.all()
    assert all(parameter.requires_grad for parameter in student.parameters())


@pytest.mark.parametrize(("kind", "saved_as"), [("gpt2", "ruda_np"), ("qwen3_next", "qwen3_next")])
def test_a_student_is_saved_in_transformers_terms_if_they_fit(kind, saved_as, tmp_path):
    models.save(tiny(kind), tmp_path / "teacher")
    student = models.build_student(models.load(tmp_path / "teacher"), [1])
    models.save(student, tmp_path / "student")
    assert json.loads((tmp_path / "student/config.json").read_text())["model_type"] == saved_as
    assert np.array_equal(models.load(tmp_path / "student")(IDS), student(IDS))


def test_a_head_that_was_untied_by_hand_is_kept():
    teacher = tiny("llama")
    teacher.lm_head.weight = nn.init.normal((257, 12), dtype="float64")
    assert np.array_equal(models.build_student(teacher, [0]).lm_head.weight, teacher.lm_head.weight)


def test_layers_are_spread_over_the_attention_layers():
    config = models.DecoderConfig(layer_types=["full_attention"] * 8)
    assert models.spread_layers(config) == [2, 6]
    assert models.spread_layers(config, 1.0) == list(range(8))
    assert models.spread_layers(models.DecoderConfig(), 0.1) == [3]
    with pytest.raises(ValueError, match="config has type Decoder, expected a DecoderConfig"):
        models.spread_layers(tiny())


@pytest.mark.parametrize("layers", [[], [0], [2], [-1]])
def test_only_attention_layers_can_be_replaced(layers):
    with pytest.raises(ValueError, match=r"expected some of the teacher's attention layers, \[1\]"):
        models.build_student(tiny(), layers)
