import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

import ruda_np as rn
from ruda_np import models
from ruda_np.training.passkey import draw_keys, passkey_prompt, passkey_recall
from tests.support.configs import HYBRID


class Copier(models.Decoder):
    """It repeats what followed "key is " the first time within its last `window` bytes."""

    def __init__(self, window):
        super().__init__(replace(HYBRID, hidden_size=257))
        self.window = window
        self.lm_head.weight.data[...] = 20 * np.eye(257)

    def forward(self, ids, **_):
        text, guesses = bytes(ids[0].tolist()), np.zeros(ids.size, int)
        for end in range(ids.size - 6, ids.size + 1):
            seen = text[max(0, end - self.window) : end]
            cue = seen[seen.rindex(b"pass ke") :]
            guesses[end - 1] = (seen + b"?")[seen.index(cue) + len(cue)]
        return models.Features(rn.tensor(np.eye(257, dtype="float32")[guesses][None]), None)


@pytest.mark.parametrize("length", [260, 500, 2001])
@pytest.mark.parametrize("depth", [0, 0.3, 1])
def test_a_prompt_fills_its_length_with_the_key_at_its_depth(length, depth):
    tokenizer = models.ByteTokenizer()
    prompt, answer = map(tokenizer.decode, passkey_prompt(tokenizer, length, depth, 31415))
    sentence = len(" There and back again.")
    assert answer == "31415"
    assert length - sentence < len(prompt + answer) <= length
    parts = (
        "information there.(.*)The pass key is 31415. Remember it. 31415 is the pass key.(.*)What"
    )
    before, after = re.search(parts, prompt, re.DOTALL).groups()
    assert abs(len(before) - depth * len(before + after)) < sentence
    assert prompt.endswith("\nWhat is the pass key? The pass key is ")


def test_a_model_recalls_the_keys_that_its_window_reaches():
    found = passkey_recall(Copier(window=400), [400, 900], [0, 0.5, 0.9], trials=2)
    assert [each[:3] for each in found] == [
        *[(400, 0, 1), (400, 0.5, 1), (400, 0.9, 1)],
        *[(900, 0, 0), (900, 0.5, 0), (900, 0.9, 1)],
    ]
    assert all((each.loss < 1e-4) == each.accuracy for each in found)


def test_the_loss_is_that_of_the_whole_key_without_dropout():
    model = models.Decoder(replace(HYBRID, residual_dropout=0.5), dtype="float64")
    [found] = passkey_recall(model, [300], [0.5], trials=3, seed=7)
    assert model.training
    losses = []
    for key in draw_keys(3, 7):
        prompt, answer = passkey_prompt(model.tokenizer, 300, 0.5, key)
        logits = model.eval()(np.array([prompt + answer])).numpy()[0, len(prompt) - 1 : -1]
        losses.append(-log_softmax(logits, axis=-1)[range(5), answer].sum())
    assert found.loss == pytest.approx(np.mean(losses), 1e-10)
    assert passkey_recall(model, [300], [0.5], trials=3, seed=8) != [found]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"lengths": [100]}, r"a length is 100, expected at least the 2\d\d tokens"),
        ({}, {"lengths": 512}, "lengths is 512, expected a list"),
        ({}, {"depths": [50]}, "a number from 0 to 1"),
        ({}, {"trials": 0}, "trials is 0"),
        ({"positions": "learned", "max_position_embeddings": 600}, {}, "only 600 positions"),
        ({"vocab_size": 300}, {}, "the model has no tokenizer"),
    ],
)
def test_bad_input(changes, options, message):
    with pytest.raises(ValueError, match=message):
        passkey_recall(models.Decoder(replace(HYBRID, **changes)), **options)
