import numpy as np
import pytest

import ruda_np as rn
from tests.models.support import IDS, gradients, tiny
from tests.support.compare import assert_close


@pytest.mark.parametrize("output", ["mean", "max", "first", "last", "pooler", "logits"])
def test_padding_changes_nothing(output):
    model, mask = tiny("bert"), np.arange(11) < np.array([[11], [6]])
    assert_close(model(IDS, mask, output=output)[1:], model(IDS[1:, :6], output=output), 1e-12)


def test_recomputation_gives_the_same_gradients():
    model, results = tiny("bert").train(), []
    for model.recompute in (False, True):
        with rn.random_step(0):
            results.append(gradients(model, lambda: (model(IDS) ** 2).sum()))
    for name, plain in results[0].items():
        assert np.array_equal(results[1][name], plain), name


def test_empty_batch():
    assert tiny("bert")(IDS[:0], IDS[:0]).shape == (0, 2)


def test_bad_calls():
    model = tiny("bert", classifier=None)
    with pytest.raises(ValueError, match="output is 'logits', expected one of 'hidden'"):
        model(IDS, output="logits")
    with pytest.raises(ValueError, match="attention_mask holds -inf, expected 1 or 0"):
        model(IDS, np.where(IDS > 9, 0, -np.inf))
    with pytest.raises(ValueError, match="22 tokens, expected at most the 16"):
        model(np.tile(IDS, 2))
