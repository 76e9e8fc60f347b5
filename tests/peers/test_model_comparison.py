import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from ruda_np import models, nn, reference
from tests.peers.models.checkpoints import IDS as LONG_IDS
from tests.peers.models.checkpoints import saved_and_loaded
from tests.peers.test_ranks import LAUNCH
from tests.support.small_llama import faulty_modules, small_llama

IDS = np.random.default_rng(0).integers(256, size=(2, 9))


@pytest.fixture
def pair(tmp_path):
    config = models.DecoderConfig(hidden_size=32, intermediate_size=48)
    ours = models.Decoder(config).eval()
    models.save(ours, tmp_path / "model")
    return ours, AutoModelForCausalLM.from_pretrained(tmp_path / "model")


def test_transformers_agrees_module_by_module_and_nothing_is_left_behind(pair):
    ours, theirs = pair
    report = reference.compare_models(ours, theirs, IDS)
    assert report.passed, report
    compared = {difference.point[:2] for difference in report.differences}
    for what in ("output", "gradient of the input", "gradient of A_log"):
        assert ("model.layers.2.linear_attn", what) in compared
    assert all(p.grad is None for p in (*ours.parameters(), *theirs.parameters()))
    assert not any(module._wrappers for module in ours.modules())
    assert "No gradient" not in str(report)
    assert "No gradient" in str(reference.compare_models(ours, theirs.requires_grad_(False), IDS))


def test_a_changed_weight_is_found(pair):
    ours, theirs = pair
    theirs.model.layers[2].mlp.up_proj.weight.data *= 1.01
    report = reference.compare_models(ours, theirs, IDS)
    assert report.first_module == "model.layers.2.mlp.up_proj"
    assert "the first module to depart is model.layers.2.mlp.up_proj" in str(report)


def test_a_fault_between_children_is_laid_to_their_parent(pair):
    ours, theirs = pair
    theirs.model.layers[1].mlp.act_fn = torch.nn.GELU()
    assert reference.compare_models(ours, theirs, IDS).first_module == "model.layers.1.mlp"


def test_a_fault_in_the_backward_alone_is_found(pair):
    ours, theirs = pair
    norm = theirs.model.layers[3].input_layernorm
    norm.forward = lambda x, forward=norm.forward: forward(x + 0.01 * (x - x.detach()))
    report = reference.compare_models(ours, theirs, IDS)
    assert report.departure.point[:2] == ("model.layers.3.input_layernorm", "gradient of the input")


def test_modules_are_paired_by_the_names_given():
    ours = nn.Sequential(nn.Linear(3, 4, dtype="float64"), nn.Tanh())
    theirs = torch.nn.Sequential(
        torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU())
    ).double()
    theirs[0].load_state_dict({k: torch.tensor(v) for k, v in ours.state_dict().items()})
    report = reference.compare_models(ours, theirs, np.eye(3), names={"0": "0.0", "1": "0.1"})
    assert report.first_module == "1"


@pytest.mark.parametrize("fault", [torch.Tensor.detach, lambda x: x[:, :-1]])
def test_a_cut_gradient_or_a_result_of_another_shape_does_not_pass(fault):
    ours = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    theirs.load_state_dict({k: torch.tensor(v) for k, v in ours.state_dict().items()})
    x = np.ones((2, 5, 3), np.float32)
    assert reference.compare_models(ours, theirs, x)
    theirs.forward = lambda x: theirs[1](fault(theirs[0](x)))
    assert reference.compare_models(ours, theirs, x).first_module == ""


def loaded(name, folder, dtype, **options):
    """Ours in float32, and transformers' with the same weights rounded to the dtype."""
    peer, ours = saved_and_loaded(name, folder)
    return ours, type(peer).from_pretrained(folder, dtype=dtype, **options)


def decoded(theirs, prompt, count):
    with reference.TorchRecorder(theirs) as recorder:
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        ids = torch.tensor(prompt)
        ids = theirs.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return recorder.trace(ids[:, :-1], steps=[prompt.shape[1]] + [1] * (count - 1))


def change_output(module, change):
    def hook(_, __, result):
        return (change(result[0]), *result[1:]) if isinstance(result, tuple) else change(result)

    module.register_forward_hook(hook)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("qwen3_5_moe", torch.float32),
        ("qwen3_5_moe", torch.bfloat16),
        ("qwen3_next", torch.float16),
        ("olmo_hybrid", torch.bfloat16),
    ],
    ids=str,
)
def test_other_architectures_pass_in_training_and_in_decoding(name, dtype, tmp_path):
    ours, theirs = loaded(name, tmp_path, dtype)
    report = reference.compare_models(ours, theirs, LONG_IDS, labels=LONG_IDS)
    assert report.passed, report
    report = reference.compare_trace(ours, decoded(theirs, LONG_IDS[:, :9], 4))
    assert report.passed, report


def test_faults_in_a_hybrid_with_experts(tmp_path):
    ours, theirs = loaded("qwen3_5_moe", tmp_path, torch.bfloat16)
    first, second = theirs.model.layers
    first.linear_attn.dt_bias.data += 0.5
    second.mlp.experts.down_proj.data[2] *= 1.1
    report = reference.compare_models(ours, theirs, LONG_IDS)
    assert faulty_modules(report) == {"model.layers.0.linear_attn", "model.layers.1.mlp"}


def test_a_fault_in_the_loss_is_told_from_one_in_the_head(tmp_path):
    ours, theirs = loaded("llama", tmp_path, torch.bfloat16)
    theirs.loss_function = lambda logits, labels, **_: torch.nn.functional.cross_entropy(
        logits[:, :-1].float().mT, labels[:, 1:], label_smoothing=0.1
    )
    assert faulty_modules(reference.compare_models(ours, theirs, LONG_IDS, labels=LONG_IDS)) == {""}


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_port_that_recomputes_its_layers(use_reentrant, tmp_path):
    ours, theirs = loaded("llama", tmp_path, torch.float32)
    theirs.train().activation_checkpointing_enable({"use_reentrant": use_reentrant})
    report = reference.compare_models(ours, theirs, LONG_IDS, labels=LONG_IDS)
    assert report.passed, report


def test_a_model_of_other_names_needs_them_in_half_precision(tmp_path):
    ours, theirs = loaded("gpt2", tmp_path, torch.float32)
    assert reference.compare_models(ours, theirs, LONG_IDS)
    assert not reference.compare_models(ours, theirs, LONG_IDS, tolerance=1e-9)
    theirs.bfloat16()
    ours.load_state_dict({k: x.astype("bfloat16") for k, x in ours.state_dict().items()})
    report = reference.compare_models(ours, theirs, LONG_IDS)
    assert not report.passed
    assert "too little was compared" in str(report)
    assert reference.compare_models(ours, theirs, LONG_IDS, tolerance=0.1)
    assert reference.compare_models(
        ours, theirs, LONG_IDS, names=lambda name: name.replace("model.layers", "transformer.h")
    )


def test_recording_leaves_a_port_its_own_list_to_write_to():
    class Remembers(torch.nn.Module):
        def forward(self, cache):
            cache.append(cache[0] + 1)

    port, cache = Remembers(), [torch.ones(2, requires_grad=True)]
    with reference.TorchRecorder(port):
        port(cache)
    assert len(cache) == 2


def test_a_tensor_subclass_is_refused_and_the_hooks_are_removed():
    class Packed(torch.Tensor):
        pass

    theirs = torch.nn.Identity()
    with pytest.raises(TypeError, match="found a Packed"), reference.TorchRecorder(theirs):
        theirs(torch.ones(2).as_subclass(Packed))
    assert not theirs._forward_pre_hooks


def test_a_tolerance_replaces_the_budgets(pair):
    ours, theirs = pair
    theirs.model.layers[2].mlp.up_proj.weight.data *= 1.01
    assert reference.compare_models(ours, theirs, IDS, tolerance=0.02)
    departure = reference.compare_models(ours, theirs, IDS, tolerance=0.005).departure
    assert departure[1:] == (pytest.approx(0.01, rel=1e-3), 0.005, "model.layers.2.mlp.up_proj")


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_a_convolutional_net_in_training_keeps_its_statistics(dtype):
    def net(nn):
        layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(54, 5))

    ours, theirs = net(nn), net(torch.nn)
    theirs.load_state_dict({k: torch.tensor(v) for k, v in ours.state_dict().items()})
    ours, theirs = ours.to(dtype), theirs.to(getattr(torch, dtype))
    before, x = ours.state_dict(), np.random.default_rng(0).normal(size=(4, 3, 8, 8)).astype(dtype)
    report = reference.compare_models(ours, theirs, x)
    assert report.passed, report
    np.testing.assert_equal(ours.state_dict(), before)
    assert not any(theirs[1].get_buffer(n).any() for n in ("running_mean", "num_batches_tracked"))
    theirs[1].eps = 0.1
    assert faulty_modules(reference.compare_models(ours, theirs, x)) == {"1"}


def padded(sides):
    ids = np.random.default_rng(0).integers(3, 30, size=(3, 12))
    mask = np.ones_like(ids)
    mask[1, :4] = 0
    mask[2, np.s_[7:] if sides == "both" else np.s_[:1]] = 0
    return ids, mask, np.where(mask & np.roll(mask, 1, axis=1), ids, -100)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", torch.bfloat16), ("llama", torch.float32), ("qwen3_5_moe", torch.bfloat16)],
    ids=str,
)
def test_a_padded_batch_in_training_and_in_decoding(name, dtype, tmp_path):
    ours, theirs = loaded(name, tmp_path, dtype)
    ids, mask, labels = padded("both")
    for keywords in ({}, {"labels": labels}, {"tolerance": 0.2}):
        report = reference.compare_models(ours, theirs, ids, attention_mask=mask, **keywords)
        assert report.passed, report

    ids, mask, _ = map(torch.tensor, padded("left"))
    with reference.TorchRecorder(theirs) as recorder:
        ids = theirs.generate(ids, attention_mask=mask, min_new_tokens=3, max_new_tokens=3)
    mask = np.pad(mask, [(0, 0), (0, 2)], constant_values=1)
    recorder.trace(ids[:, :-1], attention_mask=mask, steps=[12, 1, 1]).save(tmp_path / "trace")
    report = reference.compare_trace(ours, tmp_path / "trace")
    assert report.passed, report


def test_a_layer_that_attends_to_padding_is_named(tmp_path):
    ours, theirs = loaded("llama", tmp_path, torch.bfloat16)
    theirs.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    ids, mask, _ = padded("both")
    (fault,) = reference.compare_models(ours, theirs, ids, attention_mask=mask).faults
    assert (fault.module, fault.token) == ("model.layers.1.self_attn", 4)


def test_recording_does_not_hide_a_module_that_overwrites_its_input(tmp_path):
    ours, theirs = loaded("llama", tmp_path, torch.bfloat16)
    norm = theirs.model.layers[1].post_attention_layernorm
    norm.forward = lambda x, forward=norm.forward: (forward(x.clone()), x.mul_(0.5))[0]
    assert reference.compare_models(ours, theirs, LONG_IDS).first_module == "model.layers.1"


def test_weights_that_only_our_side_has_rounded_are_allowed_for(tmp_path):
    ours, theirs = loaded("llama", tmp_path, torch.float32)
    report = reference.compare_models(ours.to("bfloat16"), theirs, LONG_IDS)
    assert (report.passed, report.dtype) == (True, "bfloat16")
    assert "Our weights are rounded to bfloat16" in str(report)
    report = reference.compare_models(ours, theirs.bfloat16().float(), LONG_IDS)
    assert report.dtype == "float32"


def test_the_arguments_may_be_the_ports_own_tensors(pair):
    ids = torch.tensor(IDS)
    assert reference.compare_models(*pair, ids, labels=ids)


def test_mistaken_calls_are_refused_with_the_way_out(pair):
    ours, theirs = pair
    with pytest.raises(ValueError, match="the port comes second"):
        reference.compare_models(theirs, ours, IDS)
    with pytest.raises(ValueError, match=r"expected a torch\.nn\.Module"):
        reference.compare_models(ours, ours, IDS)
    with pytest.raises(ValueError, match="expected a dict or a function"):
        reference.compare_models(ours, theirs, IDS, names=["lm_head"])
    ids = torch.tensor(IDS)
    with reference.TorchRecorder(theirs) as recorder:
        theirs(ids, labels=ids).loss.backward()
        with pytest.raises(ValueError, match="ran again after its backward"):
            theirs(ids, labels=ids)
    with pytest.raises(ValueError, match="what a recorder's trace"):
        reference.compare_trace(ours, recorder)
    assert "give labels to both" in str(reference.compare_trace(ours, recorder.trace(IDS)))


def test_dtensors_are_gathered_under_fsdp_and_tensor_parallelism(tmp_path):
    models.save(small_llama(), tmp_path / "model")
    command = [sys.executable, "-m", "tests.peers.sharded_port", tmp_path]
    processes = [subprocess.Popen([*command, rank], **LAUNCH) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in "01":
        for clean, faulty in json.loads((tmp_path / f"{rank}.json").read_text()).values():
            assert (clean["passed"], clean["faults"]) == (True, [])
            for tensor in ("output", "gradient of the output", "gradient of weight"):
                assert f"model.layers.1.mlp.up_proj {tensor}" in clean["compared"]
            assert faulty["faults"] == ["model.layers.1.mlp.up_proj"]


def test_smollm2_in_bfloat16_has_just_the_faults_that_were_planted():
    """Modules are judged alone, so all the others show that the clean model passes."""
    name = "HuggingFaceTB/SmolLM2-135M"
    ours = models.load(name, dtype="bfloat16")
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    layers = theirs.model.layers
    layers[2].mlp.act_fn = torch.nn.GELU()
    layers[10].mlp.down_proj.weight.data *= 1.05
    change_output(layers[27].self_attn, lambda y: y * (1.1 if y.shape[1] == 1 else 1))
    prompt = ours.tokenizer.encode("The capital of France, as every schoolchild knows, is")
    report = reference.compare_trace(ours, decoded(theirs, prompt[None], 4))
    assert [(fault.module, fault.step) for fault in report.faults] == [
        ("model.layers.2.mlp", 0),
        ("model.layers.10.mlp.down_proj", 0),
        ("model.layers.27.self_attn", 1),
    ]
