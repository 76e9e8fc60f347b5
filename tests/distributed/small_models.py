"""The modules that the checks of fully_shard share, and one step on them."""

import numpy as np

import ruda_np as rn
from ruda_np import nn, ops
from tests.distributed.harness import (
    EXACT,
    F64,
    assert_same_gradients,
    backward,
    normal,
    share,
    total,
)
from tests.support.compare import assert_close


class Block(nn.Module):
    def __init__(self, recompute=False):
        self.recompute = recompute
        self.norm = nn.LayerNorm(3, **F64)
        self.linear = nn.Linear(3, 3, **F64)
        self.gain = rn.Parameter(np.float64(0.7))
        self.dropout = nn.Dropout(0.3)

    def branch(self, x):
        return self.dropout(ops.tanh(self.linear(self.norm(x)))) * self.gain

    def forward(self, x):
        return x + (rn.recompute(self.branch, x) if self.recompute else self.branch(x))


class Stack(nn.Module):
    """Three blocks between the two uses of a tied 5×3 table."""

    def __init__(self, recompute=None):
        self.recompute = recompute
        self.table = nn.Embedding(5, 3, **F64)
        self.blocks = nn.ModuleList(Block(recompute in ("inside", "both")) for _ in range(3))
        self.head = nn.TransformerHead(3, 5, tied_to=self.table.weight)

    def features(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = rn.recompute(block, x) if self.recompute in ("outside", "both") else block(x)
        return x

    def forward(self, ids):
        whole = self.recompute == "all blocks"
        return self.head(rn.recompute(self.features, ids) if whole else self.features(ids))


class Bypass(nn.Module):
    def __init__(self):
        self.gain, self.column = rn.Parameter(np.float64(0.7)), rn.Parameter(normal(2, 1))

    def forward(self, x, used):
        return ops.matmul(x, self.column) * self.gain if used else x[:, :1]


IDS = np.random.default_rng(0).integers(5, size=(5, 4))
COTANGENT = normal(5, 4, 5)


def stack_step(model, rows, call=None):
    with rn.random_step(0, rows=rows):
        return backward(lambda: total((call or model)(IDS[rows]) * COTANGENT[rows]))


def assert_same_stack(comm, sharded, dense, call=None, steps=2):
    """From the second step on, gathers are prefetched and gradients accumulate."""
    for _ in range(steps):
        loss = comm.all_reduce(stack_step(sharded, share(5, comm), call))
        assert_close(loss, stack_step(dense, range(5)), EXACT)
        assert_same_gradients(sharded, dense)
