"""Packed and cached scoring, judged by the whole logits of each pair alone."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

import ruda_np as rn
from ruda_np import models
from ruda_np.models.scoring import score_continuations
from tests.support.configs import GROUPED, HYBRID

LEARNED = replace(HYBRID, positions="learned", max_position_embeddings=24)


def alone(model, context, continuation):
    if not continuation:
        return 0.0, True
    logits = model(np.array([context + continuation[:-1]])).numpy()[0, len(context) - 1 :]
    chosen = log_softmax(logits, axis=-1)[range(len(continuation)), continuation]
    return chosen.sum(), logits.argmax(-1).tolist() == continuation


def tokens_read(model):
    """A list that gets the number of tokens in each call."""
    sizes = []
    model.wrap_calls(lambda call, ids, **options: sizes.append(ids.size) or call(ids, **options))
    return sizes


@pytest.mark.parametrize("room", [1, 50, 8192])
@pytest.mark.parametrize("config", [HYBRID, GROUPED, LEARNED], ids=["hybrid", "grouped", "learned"])
def test_each_pair_scores_as_it_does_alone(config, room):
    rn.manual_seed(0)
    model, rng, pairs = models.Decoder(config, dtype="float64"), np.random.default_rng(0), []
    # The longest context and the longest continuation do not fit the learned positions together.
    for size, lengths in [
        (22, (3, 2, 1)),
        (9, (8, 7, 8, 6)),
        (1, (2, 3)),
        (5, (1, 1, 0)),
        (3, (20,)),
    ]:
        context = rng.integers(257, size=size).tolist()
        pairs += [(context, rng.integers(257, size=n).tolist()) for n in lengths]
        greedy = list(models.generate(model, context, 2, stop_ids=[]))
        pairs += [(context, greedy), (context, [greedy[0], (greedy[1] + 1) % 257])]
    pairs += [(pairs[0][0][:4], rng.integers(257, size=20).tolist()) for _ in range(14)]
    pairs = [pairs[n] for n in rng.permutation(len(pairs))]

    expected = [alone(model, *pair) for pair in pairs]
    sizes = tokens_read(model)
    found = score_continuations(model, pairs, tokens_at_once=room)
    assert [each.log_probability for each in found] == pytest.approx(
        [e[0] for e in expected], 1e-10
    )
    assert [each.is_greedy for each in found] == [each[1] for each in expected]
    assert sum(each.is_greedy for each in found) >= 6
    assert max(sizes) <= max(room, 24)


@pytest.mark.parametrize(("length", "tokens"), [(1, 40), (3, 39 + 4 * 3)])
def test_a_shared_context_is_read_once(length, tokens):
    model = models.Decoder(HYBRID)
    sizes = tokens_read(model)
    score_continuations(model, [(list(range(40)), [choice] * length) for choice in range(4)])
    assert sum(sizes) == tokens
