"""How a bfloat16 parameter follows its float32 master."""

from pathlib import Path

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import checkpoint, nn, optim
from ruda_np.backend import BFLOAT16, get_backend
from ruda_np.backend.portable.updates import working_copy
from tests.support.rounding import OPTIMIZERS, check_rounding, check_special_values


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_dithered_rounding_shows_what_the_nearest_hides(name, backend):
    with rn.use_backend(backend):
        check_rounding(name, "cpu")


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_zeros_infinities_and_nans_stay_what_they_are(backend):
    with rn.use_backend(backend):
        check_special_values("cpu")


@pytest.mark.parametrize("first", [0x3F80, 0xBE00, 0x3A00])
def test_over_a_binade_the_share_that_is_rounded_away_from_zero_is_the_distance_covered(first):
    below, distances = np.arange(first, first + 128, dtype=np.uint32), np.arange(0, 2**16, 512)
    masters = ((below << 16) + distances[:, None].astype(np.uint32)).view(np.float32)
    places = working_copy(get_backend("cpu"), masters, BFLOAT16, True).view(np.uint16) - below
    assert set(places.ravel()) == {0, 1}
    assert (np.diff(places.astype(int), axis=0) >= 0).all()  # so last-bit noise moves few weights
    np.testing.assert_allclose(places.mean(axis=1), distances / 2**16, atol=3 / 128)


def trained(steps, rounding="dithered"):
    rn.manual_seed(0)
    layer = nn.Linear(40, 30, dtype="bfloat16")
    layer.bias.data = layer.bias.data.astype(np.float32)
    optimizer = optim.Fp32MasterOptimizer(optim.AdamW(layer.parameters(), 1e-4), rounding=rounding)
    return layer, advanced(layer, optimizer, steps)


def advanced(layer, optimizer, steps):
    for _ in range(steps):
        for parameter in layer.parameters():
            parameter.grad = np.sin(1000 * parameter.data.astype(np.float32))
        optimizer.step()
    return optimizer


def test_a_float32_parameter_among_them_is_its_master():
    layer, optimizer = trained(2)
    np.testing.assert_array_equal(layer.bias.data, optimizer.state[layer.bias].arrays["master"])


def test_loading_the_weights_as_they_are_leaves_the_masters_their_low_bits():
    layer, optimizer = trained(2)
    before = optimizer.weight_digest()
    layer.load_state_dict(layer.state_dict())
    assert optimizer.weight_digest() == before


@pytest.mark.parametrize("rounding", ["nearest", "dithered"])
def test_weights_that_are_rolled_back_stay_so(rounding):
    start, (layer, optimizer) = trained(0)[0].state_dict(), trained(5, rounding)
    layer.load_state_dict(start)
    optimizer.step(0.0)
    np.testing.assert_array_equal(layer.weight.data, start["weight"])


def test_a_stored_checkpoints_weights_are_still_their_masters_roundings():
    """Loading them again would otherwise replace some masters."""
    layer, optimizer = trained(0)
    checkpoint.load(Path(__file__).with_name("dithered_checkpoint"), layer, optimizer)
    layer.load_state_dict(layer.state_dict())
    assert optimizer.weight_digest() == "fa71c0ac343d1b44"


def test_a_checkpoint_goes_on_with_the_same_bits_and_only_with_the_same_rounding(tmp_path):
    checkpoint.save(tmp_path / "saved", *trained(2))
    layer, optimizer = trained(0)
    checkpoint.load(tmp_path / "saved", layer, optimizer)
    assert advanced(layer, optimizer, 2).weight_digest() == trained(4)[1].weight_digest()
    with pytest.raises(ValueError, match="rounding is 'dithered'"):
        checkpoint.load(tmp_path / "saved", *trained(0, "nearest"))


@pytest.mark.parametrize(
    ("dtype", "rounding", "message"),
    [("float16", "dithered", "expected bfloat16 or float32"), ("bfloat16", "up", "'nearest'")],
)
def test_what_is_refused(dtype, rounding, message):
    inner = optim.AdamW([rn.Parameter(np.ones(3, dtype))])
    with pytest.raises(optim.InvalidConfig, match=message):
        optim.Fp32MasterOptimizer(inner, rounding=rounding)
