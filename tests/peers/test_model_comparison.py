import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from ruda_np import models, nn, reference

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
