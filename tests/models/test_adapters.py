"""LoRA: merged into a saved model, saved as a PEFT adapter, and loaded from one."""

import json

import numpy as np
import pytest
import safetensors.numpy

from ruda_np import models
from tests.models.support import IDS, adapted, edit_config, tiny
from tests.support.compare import assert_close

CONFIG = "adapter_config.json"
FACTOR = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def saved_adapter(root, kind="llama", **options):
    """A model with LoRA layers, whose base and adapter are in folders of those names."""
    models.save(tiny(kind), root / "base")
    model = adapted(models.load(root / "base", dtype="float64"), **options)
    models.save_adapter(model, root / "adapter")
    return model


def logits(folder):
    return models.load(folder, dtype="float64")(IDS)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"rslora": True}),
        ("qwen3_next", {"targets": ["in_proj_qkv", "in_proj_z", "in_proj_a", "down_proj"]}),
        ("gpt2", {"targets": ["q_proj", "v_proj", "o_proj", "up_proj"]}),
        ("bert", {}),
    ],
)
def test_the_merged_model_and_the_adapter_both_load_as_the_adapted_model(kind, options, tmp_path):
    model = saved_adapter(tmp_path, kind, **options)
    models.save(model, tmp_path / "merged")
    assert np.abs(model(IDS).numpy() - tiny(kind)(IDS).numpy()).max() > 0.01
    assert_close(logits(tmp_path / "merged"), model(IDS), 1e-12)
    assert_close(logits(tmp_path / "adapter"), model(IDS), 1e-12)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_any_slice_of_an_adapted_weight_is_read_alone(kind, tmp_path):
    expected = saved_adapter(tmp_path, kind).blocks[0].mlp.down_proj.merged().weight.numpy()
    read = models.load(tmp_path / "adapter", dtype="float64").blocks[0].mlp.down_proj.weight
    for start, stop in [(0, 1), (7, 9), (9, 37), (60, 120)]:
        assert_close(read._flat_source()(start, stop), expected.reshape(-1)[start:stop], 1e-12)


def test_an_adapter_has_the_architecture_and_the_tokenizer_of_its_base(tmp_path):
    model = saved_adapter(tmp_path)
    assert models.from_config(tmp_path / "adapter").config == model.config
    assert isinstance(models.load_tokenizer(tmp_path / "adapter"), models.ByteTokenizer)
    (tmp_path / "adapter/tokenizer_config.json").unlink()
    (tmp_path / "adapter/tokenizer.json").unlink()
    assert isinstance(models.load_tokenizer(tmp_path / "adapter"), models.ByteTokenizer)
    (tmp_path / "adapter/tokenizer.json").write_text("{}")
    assert models.load(tmp_path / "adapter").tokenizer.files == {"tokenizer.json": b"{}"}


def test_an_adapter_beside_a_model_is_applied_to_it(tmp_path):
    model = saved_adapter(tmp_path)
    for path in (tmp_path / "base").iterdir():
        path.rename(tmp_path / "adapter" / path.name)
    assert_close(logits(tmp_path / "adapter"), model(IDS), 1e-12)


def test_an_adapter_may_build_on_another_but_not_replace_it(tmp_path):
    saved_adapter(tmp_path)
    model = adapted(models.load(tmp_path / "adapter", dtype="float64"))
    with pytest.raises(ValueError, match="is the base model that the adapter needs"):
        models.save_adapter(model, tmp_path / "adapter", overwrite=True)
    models.save_adapter(model, tmp_path / "second")
    assert_close(logits(tmp_path / "second"), model(IDS), 1e-12)
    edit_config(tmp_path / "adapter", CONFIG, base_model_name_or_path=str(tmp_path / "second"))
    with pytest.raises(ValueError, match=r"base_model_name_or_path is .* with a config\.json"):
        models.load(tmp_path / "second")


def test_an_adapter_names_no_base_whose_weights_the_model_did_not_have(tmp_path):
    models.save(tiny(), tmp_path / "base")
    student = models.build_student(models.load(tmp_path / "base"), [1])
    for model in (student, models.from_config(tmp_path / "base")):
        models.save_adapter(adapted(model, ["down_proj"]), tmp_path / "adapter", overwrite=True)
        settings = json.loads((tmp_path / "adapter" / CONFIG).read_text())
        assert settings["base_model_name_or_path"] is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"use_dora": True}, "use_dora is True, expected plain LoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"lora_alpha": "3"}, "lora_alpha is '3'"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern is"),
        ({"r": 3}, r"shape \[2, \d+\], but adapter_config.json with its base model describes \[3,"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path is None"),
        ({"base_model_name_or_path": "/moved/base"}, "its base model: there is no folder /moved"),
    ],
)
def test_adapter_settings_that_are_not_honoured_are_refused_by_name(changes, message, tmp_path):
    saved_adapter(tmp_path)
    edit_config(tmp_path / "adapter", CONFIG, **changes)
    with pytest.raises(ValueError, match=message):
        models.load(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("new_name", "message"),
    [
        (None, r"lacks .*q_proj\.lora_A"),
        (FACTOR.replace("layers.0", "layers.2"), r"adapts .*layers\.2.*no matrix of its base"),
        (FACTOR.replace("lora_A", "base_layer"), "base_layer.*expected only the LoRA factors"),
    ],
)
def test_no_tensor_of_an_adapter_is_missed_or_dropped(new_name, message, tmp_path):
    saved_adapter(tmp_path)
    path = tmp_path / "adapter/adapter_model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes())
    if new_name:
        tensors[new_name] = tensors[FACTOR]
    else:
        del tensors[FACTOR]
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(ValueError, match=message):
        models.load(tmp_path / "adapter")


def test_no_adapter_is_saved_where_peft_would_give_another_model(tmp_path):
    with pytest.raises(ValueError, match="no LoRA layers"):
        models.save_adapter(tiny(), tmp_path)
    with pytest.raises(ValueError, match="transformers has no class"):
        models.save_adapter(adapted(tiny("ruda_np")), tmp_path)
    model = adapted(tiny())
    model.model.norm.weight.requires_grad = True
    with pytest.raises(ValueError, match=r"'model\.norm\.weight' can be trained too"):
        models.save_adapter(model, tmp_path)
