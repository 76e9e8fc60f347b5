"""Norms, embeddings and activations as layers, with PyTorch's state dicts loaded into them."""

import numpy as np
import pytest
import torch

from ruda_np import nn
from tests.support.compare import assert_all_close, assert_close
from tests.support.differentiate import normals

(IMAGES,) = normals((4, 3, 2, 5))


def randomized(module):
    torch.manual_seed(0)
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter)
    return module


def state_of(module):
    return {name: value.numpy() for name, value in module.state_dict().items()}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LayerNorm", (5,)),
        ("RMSNorm", (5, 1e-3)),
        ("Embedding", (7, 3)),
        ("GELU", ("none",)),
        ("LayerNorm", ((2, 5),)),
        ("LeakyReLU", (0.2, True)),
        ("ELU", (0.5,)),
        *((name, ()) for name in ("SiLU", "ReLU", "Tanh", "Sigmoid", "Mish", "Softplus")),
        ("Flatten", ()),
        ("Identity", ()),
    ],
)
def test_layer_equals_its_namesake(name, arguments):
    theirs, ours = randomized(getattr(torch.nn, name)(*arguments)), getattr(nn, name)(*arguments)
    ours.to("float64").load_state_dict(state_of(theirs))
    x = np.array([[6, 0], [2, 2]]) if name == "Embedding" else IMAGES
    assert_close(ours(x), theirs(torch.tensor(x)).detach(), 1e-12)


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}])
def test_batch_norm_tracks_and_evaluates_as_pytorch_does(options):
    theirs = randomized(torch.nn.BatchNorm2d(3, **options))
    ours = nn.BatchNorm2d(3, **options, unbiased_running_var=True, dtype="float64")
    ours.load_state_dict(state_of(theirs))
    for training, x in [(True, IMAGES), (True, IMAGES**2), (False, IMAGES)]:
        expected = theirs.train(training)(torch.tensor(x)).detach()
        assert_close(ours.train(training)(x), expected, 1e-12)
        assert_all_close(ours.state_dict(), state_of(theirs), 1e-12)


def test_short_conv_loads_a_depthwise_conv1d():
    theirs = randomized(torch.nn.Conv1d(5, 5, 3, padding=2, groups=5))
    ours = nn.ShortConv(5, 3, bias=True, dtype="float64")
    ours.load_state_dict(state_of(theirs))
    x = IMAGES.reshape(4, 6, 5)
    expected = torch.nn.functional.silu(theirs(torch.tensor(x).mT)[..., :6]).mT
    assert_close(ours(x).output, expected.detach(), 1e-12)
