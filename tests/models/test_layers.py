import numpy as np
import pytest

import ruda_np as rn
from ruda_np import nn
from tests.models.support import gradients
from tests.support.compare import assert_all_close, assert_close

X = np.random.default_rng(0).normal(size=(2, 7, 6))


def test_attention_follows_its_formula():
    layer = nn.Attention(6, 2, 1, 4, gated=True, scale=0.7, dtype="float64")
    weights = layer.state_dict()
    q, gate = np.split((X @ weights["q_proj.weight"].T).reshape(2, 7, 2, 8), 2, -1)
    k, v = X @ weights["k_proj.weight"].T, X @ weights["v_proj.weight"].T
    odds = np.tril(np.exp(0.7 * np.einsum("bihd,bjd->bhij", q, k)))
    y = np.einsum("bhij,bjd->bihd", odds / odds.sum(-1, keepdims=True), v) / (1 + np.exp(-gate))
    assert_close(layer(X), y.reshape(2, 7, 8) @ weights["o_proj.weight"].T, 1e-12)


def test_attention_takes_a_key_mask_together_with_documents():
    layer, mask = nn.Attention(6, 2, causal=False, dtype="float64"), np.ones((2, 7), bool)
    mask[1, 5:] = False
    y = layer(X, cu_seqlens=[0, 10, 14], key_mask=mask)
    assert_close(y[1:, 3:5], layer(X[1:, 3:5]), 1e-12)


def test_gated_mlp_follows_its_formula():
    layer = nn.GatedMLP(6, 5, dtype="float64")
    gate, up, down = layer.state_dict().values()
    inner = X @ gate.T / (1 + np.exp(-X @ gate.T)) * (X @ up.T)
    assert_close(layer(X), inner @ down.T, 1e-12)


def test_gradients_pass_through_a_gated_delta_cache():
    layer, x = nn.GatedDeltaNet(6, 1, 4, num_value_heads=2, dtype="float64"), rn.tensor(X)

    def in_pieces():
        cache = nn.GatedDeltaCache()
        return sum((layer(x[:, a:b], cache=cache) ** 2).sum() for a, b in [(0, 4), (4, 5), (5, 7)])

    whole = gradients(layer, lambda: (layer(x) ** 2).sum())
    assert_all_close(gradients(layer, in_pieces), whole, 1e-9)


def test_multihead_attention_hides_alike_with_and_without_weights():
    layer = nn.MultiheadAttention(6, 3, dtype="float64")
    hidden = np.arange(7) >= np.array([[7], [4]])
    fused, nothing = layer(X, X, X, hidden, is_causal=True)
    plain, weights = layer(X, X, X, hidden, True, np.triu(np.ones((7, 7), bool), 1))
    assert nothing is None
    assert_close(fused, plain, 1e-12)
    assert not weights.numpy()[1, :, 4:].any()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: nn.Attention(6, 4), "hidden_size is 6, expected a multiple of num_heads"),
        (lambda: nn.Attention(6, 3, 2), "num_kv_heads is 2, expected a divisor"),
        (lambda: nn.Attention(6, 3)(X[0]), r"x has shape \[7, 6\], expected \[B, T, 6\]"),
        (lambda: nn.GatedDeltaNet(6, 2, 4, num_value_heads=3), "num_value_heads is 3"),
        (lambda: nn.GatedDeltaNet(5, 2, 4)(X), r"expected \[B, T, 5\]"),
        (lambda: nn.GatedMLP(6, 4, activation="swiglu"), "activation is 'swiglu'"),
        (lambda: nn.MultiheadAttention(6, 4), "embed_dim is 6, expected a multiple"),
        (
            lambda: nn.MultiheadAttention(6, 3, dtype="float64")(X, X, X, np.ones((2, 7), int)),
            "key_padding_mask has dtype int64, expected booleans or floats",
        ),
    ],
)
def test_bad_input(action, message):
    with pytest.raises(ValueError, match=message):
        action()
