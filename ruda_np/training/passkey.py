"""The passkey test of recall (Mohtashami and Jaggi, arXiv 2305.16300), with the paper's prompt."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ruda_np.comm import Mesh
from ruda_np.common.checks import each, integer, kind_of, number
from ruda_np.models import Decoder, Tokenizer
from ruda_np.models.framing import Framing
from ruda_np.models.scoring import require_finite, score_continuations
from ruda_np.training.passes import eval_mode
from ruda_np.training.preparation import checked_mesh

_TASK = (
    "There is an important info hidden inside a lot of irrelevant text. Find it and memorize them. "
    "I will quiz you about the important information there."
)
_FILLER = (
    "The grass is green.",
    "The sky is blue.",
    "The sun is yellow.",
    "Here we go.",
    "There and back again.",
)
_STATEMENT = "The pass key is {key}. Remember it. {key} is the pass key."
_QUESTION = "What is the pass key? The pass key is"


class Recall(NamedTuple):
    """How a model did at one length and depth."""

    length: int
    depth: float
    accuracy: float
    """The share of the keys whose tokens greedy decoding gives."""
    loss: float
    """The mean cross entropy of a whole key, in nats. Guessing five digits costs 11.4."""


def passkey_recall(
    model: Decoder,
    lengths: Sequence[int] = (512, 1024),
    depths: Sequence[float] = (0.0, 0.25, 0.5, 0.75, 1.0),
    *,
    trials: int = 5,
    seed: int = 0,
    mesh: Mesh | None = None,
    on_progress: Callable[[int], None] | None = None,
) -> list[Recall]:
    """Hide a key of five digits in filler text, and ask for it: a result for each length and depth.

    A prompt and its answer fill `length` tokens, to within a sentence. The key comes before all
    the filler at depth 0, and after it at depth 1. The same `trials` keys, drawn from `seed`, serve
    everywhere. All ranks of `mesh` call this, and its data ranks divide the prompts.
    `on_progress` gets about how many prompts are done.
    """
    where = "passkey_recall"
    lengths = each(integer(1))(where, "lengths", lengths)
    depths = each(number(at_least=0, at_most=1))(where, "depths", depths)
    keys = draw_keys(integer(1)(where, "trials", trials), integer(0)(where, "seed", seed))
    ranks = checked_mesh(where, mesh).batch
    if not isinstance(model, Decoder) or (tokenizer := model.tokenizer) is None:
        fault = "has no tokenizer" if isinstance(model, Decoder) else f"is a {kind_of(model)}"
        raise ValueError(f"{where}: the model {fault}, expected a Decoder with a tokenizer")
    check_lengths(model, lengths, keys)

    cells = list(itertools.product(lengths, depths))
    cases = [(*cell, key) for cell in cells for key in keys]
    found = []
    with eval_mode(model):
        for first in range(0, len(cases), ranks.size):
            # Each pass is collective, so a rank with no prompt left repeats the last.
            case = cases[min(first + ranks.rank, len(cases) - 1)]
            own = score_continuations(model, [passkey_prompt(tokenizer, *case)])[0]
            for log_probability, is_greedy in ranks.all_gather_values(own):
                require_finite("the loss of a passkey", -log_probability)
                found.append((is_greedy, -log_probability))
            if on_progress:
                on_progress(min(len(found), len(cases)))
    means = np.reshape(found[: len(cases)], (len(cells), len(keys), 2)).mean(axis=1)
    return [Recall(*cell, *mean) for cell, mean in zip(cells, means.tolist(), strict=True)]


def draw_keys(count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(10_000, 100_000, count).tolist()


def check_lengths(model: Decoder, lengths: Sequence[int], keys: Sequence[int]) -> None:
    assert model.tokenizer
    least = max(len(_encode(model.tokenizer, _text(0, 0, key) + f" {key}")) for key in keys)
    most = model.config.max_length
    for length in lengths:
        if length < least:
            raise ValueError(
                f"passkey_recall: a length is {length}, expected at least the {least} tokens that "
                "the prompt takes with no filler"
            )
        if most and length > most:
            raise ValueError(
                f"passkey_recall: a length is {length}, but the model has only {most} positions"
            )


def passkey_prompt(
    tokenizer: Tokenizer, length: int, depth: float, key: int
) -> tuple[list[int], list[int]]:
    """The ids of the prompt and of its answer, with as much filler as fits in `length` tokens."""

    def answered(sentences: int) -> list[int]:
        return _encode(tokenizer, _text(sentences, depth, key) + f" {key}")

    # No sentence has fewer than three words.
    sentences = bisect.bisect(range(1, length // 3), length, key=lambda n: len(answered(n)))
    prompt = _encode(tokenizer, _text(sentences, depth, key))
    ids = answered(sentences)
    # A space that is a token of its own is given, or "is the ..." would count as a forgotten key.
    start = len(prompt) + tokenizer.decode(ids[len(prompt) : len(prompt) + 1]).isspace()
    return ids[:start], ids[start:]


def _text(sentences: int, depth: float, key: int) -> str:
    filler = list(itertools.islice(itertools.cycle(_FILLER), sentences))
    cut = round(depth * sentences)
    before, after = " ".join(filler[:cut]), " ".join(filler[cut:])
    return "\n".join(filter(None, [_TASK, before, _STATEMENT.format(key=key), after, _QUESTION]))


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return Framing.of(tokenizer).prompt(tokenizer.encode(text)).tolist()
