"""NumPy's functions on tensors, and the price of the guard against overwritten arrays."""

from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import ruda_np as rn
from bench.row import Comparison, Run
from bench.rows._nodes import node_row
from ruda_np import nn, ops, optim
from ruda_np.autograd.overwrites import Overwrites


def _einsum(name: str, equation: str, *shapes: tuple[int, ...]) -> Comparison:
    def theirs(torch: Any, *arrays: Any) -> Any:
        return torch.einsum(equation, *arrays)

    ours = partial(np.einsum, equation, optimize=True)  # which also serves to find the shape
    title = f"np.einsum {equation}, {' and '.join('×'.join(map(str, s)) for s in shapes)}"
    return replace(node_row(name, title, shapes, ours, theirs), must=1 / 1.3, aim=1, group=None)


def _step(guarded: bool, _small: bool) -> Run:
    """A shallow model on a batch that is a plain array: the most guard for the least work."""
    rn.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer, rng = optim.AdamW(model.parameters()), np.random.default_rng(0)
    x, labels = rng.standard_normal((64, 784), np.float32), rng.integers(10, size=64)
    note_node = Overwrites.note_node if guarded else lambda *_: None

    def run() -> dict[str, Any]:
        with mock.patch.object(Overwrites, "note_node", note_node):
            for _ in range(100):
                with rn.Tape() as tape:
                    loss = ops.cross_entropy(model(x), labels)
                tape.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        return {"loss": loss}

    return run


ROWS = [
    _einsum("einsum_scores", "bhqd,bhkd->bhqk", (2, 12, 512, 64), (2, 12, 512, 64)),
    _einsum("einsum_values", "bhqk,bhkd->bhqd", (2, 12, 512, 512), (2, 12, 512, 64)),
    _einsum("einsum_scores_by_token", "bqhd,bkhd->bhqk", (2, 512, 12, 64), (2, 512, 12, 64)),
    _einsum("einsum_values_by_token", "bhqk,bkhd->bqhd", (2, 12, 512, 512), (2, 512, 12, 64)),
    Comparison(
        "overwrite_guard",
        "100 steps of a 784-128-10 perceptron, batch 64, with the guard against overwritten arrays",
        partial(_step, True),
        partial(_step, False),
        "ours without it",
        must=0.98,
        peer_is_torch=False,
    ),
]
