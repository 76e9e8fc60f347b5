"""A task's `generation_kwargs`, and batched generation that ends at its stop strings."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from ruda_np.autograd import no_grad
from ruda_np.backend import backend_of
from ruda_np.common.checks import brief, integer
from ruda_np.models import Decoder, Tokenizer
from ruda_np.models.framing import end_tokens
from ruda_np.models.generation import _read_prompts
from ruda_np.models.sampling import Sampler

_WHERE = "generation_kwargs"
_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0}


@dataclass(frozen=True)
class Generation:
    until: tuple[str, ...]
    max_new_tokens: int
    sampler: Sampler

    @classmethod
    def of(cls, kwargs: Mapping[str, Any]) -> Self:
        options = dict(normalize_gen_kwargs(dict(kwargs)))
        until = tuple(filter(None, options.pop("until")))
        count = integer(1)(_WHERE, "max_gen_toks", options.pop("max_gen_toks"))
        temperature = float(options.pop("temperature", 1.0)) * bool(options.pop("do_sample"))
        top_k, top_p = options.pop("top_k", None) or None, options.pop("top_p", None)
        for name, value in options.items():
            if value is not None and value != _WITHOUT_EFFECT.get(name):
                raise ValueError(
                    f"{_WHERE}: {name} is {brief(value)}, which is not supported; expected only "
                    "until, max_gen_toks, do_sample, temperature, top_k and top_p"
                )
        return cls(until, count, Sampler(temperature, top_k, top_p, _WHERE))

    def run(
        self, model: Decoder, tokenizer: Tokenizer, prompts: Sequence[Sequence[int]]
    ) -> list[str]:
        """The text after each prompt, without special tokens, up to the first stop string."""
        ends, rows = end_tokens(model), [list[int]() for _ in prompts]
        rng = np.random.default_rng(random.getrandbits(63))  # the harness seeds `random`
        # A token has a byte at least, and the first one's text can depend on what came before.
        recent = 2 + max((len(stop.encode()) for stop in self.until), default=0)

        def goes_on(row: list[int]) -> bool:
            text = tokenizer.decode(row[-recent:])
            return len(row) < self.max_new_tokens and not any(stop in text for stop in self.until)

        with no_grad():
            cache, logits = _read_prompts(model, list(map(np.array, prompts)), self.max_new_tokens)
            active = rows
            while True:
                logits, going = backend_of(logits).widen(logits), []
                for place, token in enumerate(
                    self.sampler.choose_rows(logits, [rng] * len(active))
                ):
                    if token not in ends:
                        active[place].append(token)
                        if goes_on(active[place]):
                            going.append(place)
                if not going:
                    break
                if len(going) < len(active):
                    cache.select(going)
                    active = [active[place] for place in going]
                ids = np.array([row[-1:] for row in active])
                logits = model(ids, cache=cache, last_only=True).numpy()[:, 0]

        special, size = set(tokenizer._markers.values()), tokenizer.vocab_size
        texts = (
            tokenizer.decode(token for token in row if token not in special and token < size)
            for row in rows
        )
        return [postprocess_generated_text(text, list(self.until), None) for text in texts]
