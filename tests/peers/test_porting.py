"""Code written for torch.nn means the same here, or docs/coming-from.md says how it differs."""

import inspect
import typing
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

import ruda_np as rn
from ruda_np import nn
from tests.support.compare import assert_close
from tests.support.differentiate import normals

PAGE = (Path(__file__).parents[2] / "docs/coming-from.md").read_text(encoding="utf-8")
DIFFERENCES = PAGE.partition("### Differences that raise no error")[2].partition("\n## ")[0]
NAMESAKES = [name for name in nn.__all__ if hasattr(getattr(torch.nn, name, None), "forward")]
METHODS = [name for name in vars(nn.Module) if name[0] != "_" and name in vars(torch.nn.Module)]


def their_constructor(name):
    """PyTorch may spell out the arguments of RNN and GRU in an overload only."""
    constructor = getattr(torch.nn, name).__init__
    return next(iter(typing.get_overloads(constructor)), constructor)


def positional(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def assert_same_arguments(ours, theirs, name):
    assert positional(ours) == positional(theirs)[: len(positional(ours))]
    others = inspect.signature(theirs).parameters
    for argument, own in inspect.signature(ours).parameters.items():
        shared = argument in others and argument not in ("dtype", "device")
        if shared and own.default not in (own.empty, others[argument].default):
            rows = [row for row in DIFFERENCES.splitlines() if f"nn.{name}`" in row]
            assert any(f"{argument}=" in row for row in rows), argument


@pytest.mark.parametrize("name", NAMESAKES)
def test_a_layers_arguments_have_pytorchs_names_places_and_defaults(name):
    ours, theirs = getattr(nn, name), getattr(torch.nn, name)
    assert_same_arguments(ours.__init__, their_constructor(name), name)
    options = positional(ours.forward)[2:]
    assert options == positional(theirs.forward)[2:][: len(options)]


@pytest.mark.parametrize("name", METHODS)
def test_a_modules_methods_have_pytorchs_arguments(name):
    assert_same_arguments(getattr(nn.Module, name), getattr(torch.nn.Module, name), "Module")


def edited_containers(package):
    """The names and the types of the children, after each of a series of edits."""
    named = package.Sequential(OrderedDict(first=package.Tanh(), second=package.ReLU()))
    named.append(package.SiLU())
    named.add_module("fourth", package.GELU())
    named.fifth = package.Mish()
    named[1] = package.ELU()
    numbered = package.ModuleList(named)
    states = [named, named[1:4], numbered[1:4], numbered]
    yield [[(k, type(m).__name__) for k, m in each.named_children()] for each in states]
    numbered += [package.Sigmoid()]
    numbered.insert(2, package.Identity())
    del numbered[0], named[1:3]
    yield type(numbered.pop(-2)).__name__, len(named)
    yield [[(k, type(m).__name__) for k, m in each.named_children()] for each in (named, numbered)]


def test_containers_are_edited_as_pytorchs_are():
    assert list(edited_containers(nn)) == list(edited_containers(torch.nn))


def test_a_tree_is_walked_as_pytorchs_is():
    def walks(package):
        norm, visited = package.BatchNorm2d(2), []
        model = package.Sequential(norm, package.Sequential(package.Linear(2, 2), norm))
        model.apply(lambda module: visited.append(type(module).__name__))
        named = [
            model.named_parameters("top"),
            model.named_buffers(),
            model.named_buffers("top", True, False),
            model.named_modules(prefix="top"),
            model.get_submodule("1.0").named_parameters("", False),
        ]
        return visited, [list(dict(each)) for each in named], len(list(model.buffers()))

    assert walks(nn) == walks(torch.nn)


def test_a_negative_padding_idx_counts_from_the_end():
    assert nn.Embedding(5, 2, -1).padding_idx == torch.nn.Embedding(5, 2, -1).padding_idx


def test_a_learned_attention_mask_gets_its_gradient():
    theirs = torch.nn.MultiheadAttention(4, 2, batch_first=True, dtype=torch.float64)
    ours = nn.MultiheadAttention(4, 2, dtype="float64")
    ours.load_state_dict(theirs.state_dict())
    x, bias = normals((2, 3, 4), (3, 3))
    bias[0, 1] = -np.inf
    their_bias = torch.tensor(bias, requires_grad=True)
    theirs(*[torch.tensor(x)] * 3, attn_mask=their_bias)[0].backward(torch.tensor(x))
    _, pullback = rn.vjp(lambda mask: ours(x, x, x, attn_mask=mask)[0], bias)
    assert_close(pullback(x)[0], their_bias.grad, 1e-10)
