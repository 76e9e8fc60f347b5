"""A task's `generation_kwargs`, and batched generation that ends at its stop strings."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from ruda_np.common.checks import brief, integer
from ruda_np.models import Decoder, Tokenizer, generate_batch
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
        # A token has a byte at least, and the first one's text can depend on what came before.
        recent = 2 + max((len(stop.encode()) for stop in self.until), default=0)

        def is_done(row: list[int]) -> bool:
            text = tokenizer.decode(row[-recent:])
            return any(stop in text for stop in self.until)

        rows = generate_batch(
            model,
            prompts,
            self.max_new_tokens,
            temperature=self.sampler.temperature,
            top_k=self.sampler.top_k,
            top_p=self.sampler.top_p,
            seed=[random.getrandbits(63) for _ in prompts],  # the harness seeds `random`
            until=is_done,
        ).ids
        special = set(tokenizer._markers.values())
        texts = (tokenizer.decode(token for token in row if token not in special) for row in rows)
        return [postprocess_generated_text(text, list(self.until), None) for text in texts]
