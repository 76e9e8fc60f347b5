"""NumPy's functions on tensors, and the price of the guard against overwritten arrays."""

import statistics
import time
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import ruda_np as rn
from bench.row import Comparison, Measurement
from bench.rows._nodes import node_row
from ruda_np import nn, ops, optim
from ruda_np.autograd.overwrites import Overwrites


def _einsum(name: str, equation: str, *shapes: tuple[int, ...]) -> Comparison:
    def theirs(torch: Any, *arrays: Any) -> Any:
        return torch.einsum(equation, *arrays)

    ours = partial(np.einsum, equation, optimize=True)  # which also serves to find the shape
    title = f"np.einsum {equation}, {' and '.join('×'.join(map(str, s)) for s in shapes)}"
    return replace(node_row(name, title, shapes, ours, theirs), must=1 / 1.3, aim=1, group=None)


def _guard_share(steps: int, batch: int, *widths: int) -> str:
    """Timed inside the step, since two runs differ by more than the guard costs."""
    first, hidden, classes = widths
    model = nn.Sequential(nn.Linear(first, hidden), nn.ReLU(), nn.Linear(hidden, classes))
    optimizer, rng = optim.AdamW(model.parameters()), np.random.default_rng(0)
    x, labels = rng.standard_normal((batch, first), np.float32), rng.integers(classes, size=batch)
    spent, shares = [], []

    def timed(method: Any) -> Any:
        def call(*args: Any) -> Any:
            start = time.perf_counter()
            result = method(*args)
            spent.append(time.perf_counter() - start)
            return result

        return call

    names = ("note_node", "note_handed_out", "first_spoiled")
    with mock.patch.multiple(Overwrites, **{n: timed(getattr(Overwrites, n)) for n in names}):
        for _ in range(steps):
            spent.clear()
            start = time.perf_counter()
            with rn.Tape() as tape:
                loss = ops.cross_entropy(model(x), labels)
            tape.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            shares.append(sum(spent) / (time.perf_counter() - start))
    return f"{statistics.median(shares):.1%}"


def _guard_shares(small: bool) -> dict[str, str]:
    """Shallow models on a batch that is a plain array: the most guard for the least work."""
    return {
        f"share of a step, {'-'.join(map(str, widths))} perceptron, batch {batch}": _guard_share(
            3 if small else 1000, batch, *widths
        )
        for batch, *widths in [(16, 16, 16, 10), (64, 784, 128, 10), (512, 784, 512, 10)]
    }


ROWS = [
    _einsum("einsum_scores", "bhqd,bhkd->bhqk", (2, 12, 512, 64), (2, 12, 512, 64)),
    _einsum("einsum_values", "bhqk,bhkd->bhqd", (2, 12, 512, 512), (2, 12, 512, 64)),
    _einsum("einsum_scores_by_token", "bqhd,bkhd->bhqk", (2, 512, 12, 64), (2, 512, 12, 64)),
    _einsum("einsum_values_by_token", "bhqk,bkhd->bqhd", (2, 12, 512, 512), (2, 512, 12, 64)),
    _einsum("einsum_grouped", "bqhgd,bkhd->bhgqk", (2, 512, 3, 3, 64), (2, 512, 3, 64)),
    Measurement("overwrite_guard", "The guard against overwritten arrays", _guard_shares),
]
