"""Convolution, pooling, recurrent and attention layers. tests/peers has PyTorch judge them."""

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import nn
from tests.support.compare import assert_close
from tests.support.differentiate import normals


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Conv2d(4, 6, 3, groups=4), "Conv2d: groups is 4, expected a divisor of both"),
        (lambda: nn.Conv1d(4, 6, (3, 3)), r"Conv1d: kernel_size is \(3, 3\), expected an integer"),
        (lambda: nn.Conv2d(4, 6, 3, padding="full"), "Conv2d: padding is 'full'"),
        (lambda: nn.ConvTranspose2d(4, 6, 3, output_padding=-1), "output_padding is -1"),
        (lambda: nn.MaxPool2d(3, padding=2), "MaxPool2d: padding is 2, expected at most half"),
        (lambda: nn.AdaptiveAvgPool2d(0), "AdaptiveAvgPool2d: output_size is 0"),
        (lambda: nn.Upsample(scale_factor=2, mode="area"), "Upsample: mode is 'area'"),
        (lambda: nn.GRU(4, 6, dropout=1), "GRU: dropout is 1"),
        (lambda: nn.RNN(4, 6, 1, "relu"), "RNN: nonlinearity is 'relu'"),
        (lambda: nn.RNN(4, 6, 0), "RNN: num_layers is 0"),
        (lambda: nn.GRU(4, 6)(np.ones((2, 4), "f")), r"GRU: x has .* expected \[B, S, 4\]"),
        (
            lambda: nn.GRU(4, 6, 2)(np.ones((3, 5, 4), "f"), np.ones((3, 6), "f")),
            r"GRU: hx has shape \[3, 6\], expected \[2, 3, 6\]",
        ),
        (lambda: nn.RNNCell(4, 6)(np.ones((2, 3), "f")), r"RNNCell: x has .* expected \[B, 4\]"),
    ],
)
def test_bad_settings_name_the_layer(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Conv1d(3, 4, 3), (0, 3, 5)),
        (lambda: nn.ConvTranspose2d(3, 4, 3), (0, 3, 5, 5)),
        (lambda: nn.GRU(3, 4, 2, bidirectional=True, dropout=0.5), (0, 5, 3)),
        (lambda: nn.RNNCell(3, 4), (0, 3)),
    ],
)
def test_an_empty_batch_gives_zero_gradients(build, shape):
    layer = build()
    with rn.Tape() as tape:
        result = layer(np.zeros(shape, np.float32))
    output = result[0] if isinstance(result, tuple) else result
    tape.backward(output, output.data)
    for parameter in layer.parameters():
        np.testing.assert_array_equal(parameter.grad, 0 * parameter.data, strict=True)


def test_a_sequence_can_be_fed_in_pieces():
    layer, (x,) = nn.GRU(3, 4, 2, dtype="float64"), normals((2, 7, 3))
    whole, last = layer(x)
    rest, resumed_last = layer(x[:, 3:], layer(x[:, :3])[1])
    assert_close(rest, whole[:, 3:], 1e-12)
    assert_close(resumed_last, last, 1e-12)


def test_dropout_acts_between_layers_and_in_training_only():
    layer, (x,) = nn.RNN(3, 8, 2, dropout=0.5, dtype="float64"), normals((2, 7, 3))
    (dropped, last), (plain, plain_last) = layer(x), layer.eval()(x)
    assert np.all(dropped.numpy() != 0)
    assert not np.allclose(dropped, plain)
    np.testing.assert_array_equal(last[0], plain_last[0])
    np.testing.assert_array_equal(layer(x)[0], plain)


def test_repr_shows_the_settings():
    assert repr(nn.Conv1d(2, 4, 3, padding="same", bias=False)) == (
        "Conv1d(2, 4, kernel_size=(3,), stride=(1,), padding='same', dilation=(1,), groups=1, "
        "bias=False)"
    )
    assert repr(nn.AvgPool2d(2)) == "AvgPool2d(kernel_size=(2, 2), stride=(2, 2), padding=(0, 0))"


def test_a_wrong_key_mask_leaves_the_cache_as_it_was():
    layer, cache, x = nn.Attention(4, 2), nn.KeyValueCache(), np.ones((2, 3, 4), np.float32)
    layer(x, cache=cache)
    with pytest.raises(ValueError, match=r"key_mask has shape \[2, 3\], expected \[2, 6\]"):
        layer(x, key_mask=np.ones((2, 3), bool), cache=cache)
    assert cache.length == 3


def test_an_empty_batch_has_attention_weights():
    x = np.ones((0, 3, 4), np.float32)
    assert nn.MultiheadAttention(4, 2)(x, x, x, need_weights=True)[1].shape == (0, 3, 3)
