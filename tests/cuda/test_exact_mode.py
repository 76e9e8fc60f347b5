"""Exact mode makes no promise on a GPU, and says so."""

import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import nn, optim
from tests.cuda.support import normal


def test_exact_mode_is_refused():
    model, x = (
        nn.Linear(3, 2, device="cuda"),
        rn.tensor(normal(2, 3), dtype="float32", device="cuda"),
    )
    optimizer, refusal = optim.AdamW(model.parameters()), 'the same bits on "cuda"'
    with rn.Tape() as tape:
        loss = model(x).sum()
    tape.backward(loss)
    with rn.exact_mode():
        with pytest.raises(rn.BackendError, match=refusal):
            optimizer.step()
        with pytest.raises(rn.BackendError, match=refusal):
            dist.fully_shard(model, dist.Communicator())(x)
