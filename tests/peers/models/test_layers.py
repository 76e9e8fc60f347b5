"""nn.MultiheadAttention against PyTorch's."""

import numpy as np
import pytest
import torch

import ruda_np as rn
from ruda_np import nn
from tests.peers.models.checkpoints import shaken
from tests.support.compare import assert_close

RNG = np.random.default_rng(0)
PADDING = np.arange(5) >= np.array([[5], [3]])
FUTURE = np.triu(np.ones((5, 5), bool), 1)


@pytest.mark.parametrize(
    ("options", "queries", "call"),
    [
        ({}, None, {}),
        ({"bias": False, "batch_first": False}, None, {"key_padding_mask": PADDING}),
        ({}, None, {"is_causal": True}),
        ({}, 3, {"is_causal": True}),
        ({}, 5, {"attn_mask": FUTURE, "key_padding_mask": PADDING, "need_weights": True}),
        ({"kdim": 4, "vdim": 7}, 3, {"key_padding_mask": RNG.normal(size=(2, 5))}),
        (
            {"batch_first": False},
            3,
            {"attn_mask": RNG.normal(size=(6, 3, 5))}
            | {"need_weights": True, "average_attn_weights": False},
        ),
    ],
)
def test_multihead_attention(options, queries, call):
    options = {"batch_first": True, **options}
    peer = shaken(torch.nn.MultiheadAttention(6, 3, **options, dtype=torch.float64))
    layer = nn.MultiheadAttention(6, 3, **options, dtype="float64")
    layer.load_state_dict(peer.state_dict())
    assert list(layer.state_dict()) == list(peer.state_dict())

    sizes = [(queries, 6), (5, peer.kdim), (5, peer.vdim)] if queries else [(5, 6)]
    arrays = [RNG.normal(size=(2, *size)) for size in sizes]
    arrays = [array if peer.batch_first else array.swapaxes(0, 1) for array in arrays]
    ours = [rn.tensor(array, requires_grad=True) for array in arrays]
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    peer_call = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in call.items()}
    if peer_call.pop("is_causal", False):
        peer_call["attn_mask"] = torch.tensor(FUTURE[:queries])

    with rn.Tape() as tape:
        output, weights = layer(*(ours * 3)[:3], **call)
    expected, expected_weights = peer(*(theirs * 3)[:3], **{"need_weights": False, **peer_call})
    assert_close(output, expected.detach(), 1e-10)
    assert (weights is None) == (expected_weights is None)
    if weights is not None:
        assert_close(weights, expected_weights.detach(), 1e-10)

    cotangent = RNG.normal(size=output.shape)
    tape.backward(output, cotangent)
    expected.backward(torch.tensor(cotangent))
    for mine, other in zip(
        [*ours, *layer.parameters()], [*theirs, *peer.parameters()], strict=True
    ):
        assert_close(mine.grad, other.grad, 1e-10)
