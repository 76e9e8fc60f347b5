"""KL from logits and the fused head losses, each with its backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import ruda_np as rn
from bench.compiling import compiled_if
from bench.row import Comparison, Run
from ruda_np import losses

_WIDTH, _CLASSES = 576, 49152


def _normal(seed: int, *shape: int, scale: float = 1.0) -> Any:
    array = np.random.default_rng(seed).standard_normal(shape, np.float32)
    array *= scale
    return array


def _with_backward(loss: Callable[..., Any], **arrays: Any) -> Run:
    def run() -> dict[str, Any]:
        value, pullback = rn.vjp(loss, *arrays.values())
        return {"loss": value, **dict(zip(arrays, pullback(np.float32(1)), strict=True))}

    return run


def _with_torch_backward(loss: Callable[..., Any], compiled: bool, **arrays: Any) -> Run:
    import torch

    loss = compiled_if(compiled, loss)
    leaves = [torch.from_numpy(array).requires_grad_() for array in arrays.values()]

    def run() -> dict[str, Any]:
        value = loss(*leaves)
        return {"loss": value, **dict(zip(arrays, torch.autograd.grad(value, leaves), strict=True))}

    return run


def _kl_inputs(small: bool) -> tuple[Any, Any]:
    shape = (8, 300) if small else (1024, _CLASSES)
    targets = np.exp(_normal(1, *shape))
    targets /= targets.sum(axis=1, keepdims=True)
    return _normal(0, *shape), targets


def _kl(small: bool) -> Run:
    logits, targets = _kl_inputs(small)
    loss = losses.KLDivLoss()
    return _with_backward(lambda z: loss.forward_logits_terms(z, targets).mean(), logits=logits)


def _torch_kl(small: bool, compiled: bool = False) -> Run:
    import torch
    from torch.nn import functional as F

    logits, targets = _kl_inputs(small)
    masses = torch.from_numpy(targets)
    return _with_torch_backward(
        lambda z: F.kl_div(F.log_softmax(z, -1), masses, reduction="batchmean"),
        compiled,
        logits=logits,
    )


def _head(small: bool, tokens: int, classes: int, seed: int = 0) -> dict[str, Any]:
    tokens, classes = (8, 300) if small else (tokens, classes)
    weight = _normal(seed + 1, classes, _WIDTH, scale=0.05)
    return {"hidden": _normal(seed, tokens, _WIDTH), "weight": weight}


def _labels(head: dict[str, Any]) -> Any:
    return np.random.default_rng(2).integers(len(head["weight"]), size=len(head["hidden"]))


def _fused_head(small: bool, tokens: int = 4096, classes: int = _CLASSES) -> Run:
    head = _head(small, tokens, classes)
    labels = _labels(head)
    return _with_backward(
        lambda h, w: losses.linear_cross_entropy(h, w, labels, shift=False).mean(), **head
    )


def _torch_head(small: bool, compiled: bool = False) -> Run:
    import torch
    from torch.nn import functional as F

    head = _head(small, 4096, _CLASSES)
    labels = torch.from_numpy(_labels(head))
    return _with_torch_backward(
        lambda h, w: F.cross_entropy(F.linear(h, w), labels), compiled, **head
    )


def _distillation(small: bool, tokens: int, classes: int) -> Run:
    teacher = _head(small, tokens, classes, seed=3).values()
    return _with_backward(
        lambda h, w: losses.linear_distillation(h, w, *teacher).mean(),
        **_head(small, tokens, classes),
    )


def _ten_times(name: str, title: str, side: Callable[..., Run]) -> Comparison:
    return Comparison(
        name,
        f"{title}, 11520×576×8192, with backward",
        partial(side, tokens=11520, classes=8192),
        partial(side, tokens=1152, classes=8192),
        "a tenth of the length",
        must=1 / 12,
        max_extra_memory=12,
        tolerance=None,
        peer_is_torch=False,
    )


ROWS = [
    Comparison(
        "kl_from_logits",
        "KL from logits, 1024×49152, with backward",
        _kl,
        _torch_kl,
        "log_softmax + kl_div",
        compiles=True,
        must=3.5,
        aim=8,
        bytes_moved=5 * 4 * 1024 * _CLASSES,
    ),
    Comparison(
        "fused_head",
        "Fused head and cross entropy, 4096×576×49152, with backward",
        _fused_head,
        _torch_head,
        "linear + cross_entropy",
        compiles=True,
        must=1.2,
        aim=1.6,
        max_extra_memory=1 / 5,
        flops=6 * 4096 * _WIDTH * _CLASSES,
    ),
    _ten_times("fused_head_length", "Fused head and cross entropy", _fused_head),
    _ten_times("distillation_length", "Fused distillation", _distillation),
]
