"""The harness's three kinds of request, tokenised and cut as its transformers backend does."""

import functools
import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ruda_np import models
from ruda_np.backend import DTypeLike
from ruda_np.common.checks import FLAG, brief, integer, kind_of, optional
from ruda_np.common.extras import import_extra
from ruda_np.harness.generation import Generation
from ruda_np.models.scoring import TOKENS_AT_ONCE, Likelihood, require_finite, score_continuations
from ruda_np.training.passes import eval_mode

_WHERE = "HarnessModel"
_logger = logging.getLogger("ruda_np")


@register_model("ruda-np")
class HarnessModel(TemplateLM):  # type: ignore[misc]
    """A Decoder, or anything that `models.load` opens, for `lm_eval.simple_evaluate`.

    `dtype` and `device` are for loading. `max_length`, `add_bos_token` and `prefix_token_id` mean
    what they do to the harness's `hf` backend. A batch holds about `tokens_at_once` tokens,
    whatever the `batch_size` and `max_batch_size` that the harness passes to every backend.
    `trust_remote_code`, which it passes too, has no effect: no model's code is ever run.
    """

    def __init__(
        self,
        pretrained: models.Decoder | str | os.PathLike[str],
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        tokens_at_once: int = TOKENS_AT_ONCE,
        batch_size: object = None,
        max_batch_size: object = None,
        trust_remote_code: object = None,
    ) -> None:
        super().__init__()
        model = pretrained
        if isinstance(model, str | os.PathLike):
            model = models.load(model, dtype=dtype, device="cuda" if device == "cuda:0" else device)
        if not isinstance(model, models.Decoder) or model.tokenizer is None:
            is_decoder = isinstance(model, models.Decoder)
            fault = "has no tokenizer" if is_decoder else f"is a {kind_of(model)}"
            raise ValueError(f"{_WHERE}: the model {fault}, expected a Decoder with a tokenizer")
        self.model, self._tokenizer, config = model, model.tokenizer, model.config

        lengths = integer(1, config.max_length) if config.max_length else integer(1)
        self.max_length: int = (
            optional(lengths)(_WHERE, "max_length", max_length) or config.max_position_embeddings
        )
        self._room = integer(1)(_WHERE, "tokens_at_once", tokens_at_once)
        self._adds_bos = optional(FLAG)(_WHERE, "add_bos_token", add_bos_token)
        # A tokenizer may name a start token which it does not add, as GPT-2's does.
        named = self._tokenizer._special_tokens.get("bos_token")
        self._bos_id = self._tokenizer._markers.get(named or "", self._tokenizer.bos_id)
        if prefix_token_id is None:
            prefix_token_id = self.eot_token_id if self._bos_id is None else self._bos_id
        token_ids = integer(0, config.vocab_size - 1)
        self._prefix_id = token_ids(_WHERE, "prefix_token_id", prefix_token_id)

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        """What stands for an empty context."""
        return self._prefix_id

    @functools.cached_property
    def _template(self) -> models.ChatTemplate:
        return models.ChatTemplate.of(self._tokenizer)

    @property
    def tokenizer_name(self) -> str:
        """The harness keeps the prompts that it has rendered under this name."""
        described = self._tokenizer.fingerprint + self._template.source
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if chat_template not in (None, False, True, "default"):
            raise ValueError(
                f"{_WHERE}: apply_chat_template is {brief(chat_template)}, expected no name, as "
                "only the model's default template is used"
            )
        return self._template.source if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        try:
            return self._template.render(
                chat_history,
                add_generation_prompt,
                continue_final_message=not add_generation_prompt,
            )
        except ValueError as error:
            others = [message for message in chat_history if message["role"] != "system"]
            if len(others) == len(chat_history):
                raise
            # Some templates take no system message, and the transformers backend then drops it.
            _logger.warning("%s; leaving out the system's message", error)
            return self.apply_chat_template(others, add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        framed = add_special_tokens
        if framed is None:
            has_start = string.startswith(self._tokenizer.decode([self._prefix_id]))
            framed = self._adds_bos is not False and not has_start
        ids: list[int] = self._tokenizer.encode(string, special_tokens=True, framed=framed).tolist()
        if framed and self._adds_bos and self._bos_id is not None and ids[:1] != [self._bos_id]:
            ids.insert(0, self._bos_id)
        return ids

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[tuple[str, str], list[int], list[int]]],
        disable_tqdm: bool = False,
    ) -> list[tuple[float, bool]]:
        for texts, _, continuation in requests:
            if not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"{_WHERE}: the continuation {brief(texts[1])} adds {len(continuation)} tokens "
                    f"to its context, expected 1 to the max_length of {self.max_length}"
                )
        # The last token is not read, so it needs no position.
        limits = [self.max_length + 1 - len(continuation) for *_, continuation in requests]
        contexts = self._fitted([context for _, context, _ in requests], limits)

        def keep(number: int, found: Likelihood) -> None:
            self.cache_hook.add_partial("loglikelihood", requests[number][0], tuple(found))

        pairs = list(zip(contexts, (continuation for *_, continuation in requests), strict=True))
        return [(each[0], each[1]) for each in self._score(pairs, disable_tqdm, keep)]

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, pairs = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self._prefix_id, self.max_length, 1):
                owners.append(number)
                pairs.append(make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for number, found in zip(owners, self._score(pairs, disable_tqdm), strict=True):
            totals[number] += found.log_probability
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        generations = [Generation.of(request.args[1]) for request in requests]
        limits = [self.max_length - generation.max_new_tokens for generation in generations]
        if (least := min(limits, default=1)) < 1:
            raise ValueError(
                f"{_WHERE}: max_gen_toks is {self.max_length - least}, expected less than the "
                f"max_length of {self.max_length}; lower it with --gen_kwargs max_gen_toks=N"
            )
        prompts = self._fitted([self.tok_encode(request.args[0]) for request in requests], limits)
        alike = defaultdict[Generation, list[int]](list)
        for number in sorted(range(len(prompts)), key=lambda number: -len(prompts[number])):
            alike[generations[number]].append(number)

        texts = [""] * len(requests)
        with eval_mode(self.model), _bar("Generating", len(requests), disable_tqdm) as bar:
            for generation, waiting in alike.items():
                while waiting:
                    width = len(prompts[waiting[0]]) + generation.max_new_tokens
                    rows = max(1, self._room // width)
                    batch, waiting = waiting[:rows], waiting[rows:]
                    made = generation.run(self.model, self._tokenizer, [prompts[n] for n in batch])
                    for number, text in zip(batch, made, strict=True):
                        texts[number] = text
                        self.cache_hook.add_partial("generate_until", requests[number].args, text)
                    bar.update(len(batch))
        return texts

    def _fitted(self, contexts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        """The end of each context, of at least one token and at most its limit."""
        pairs = list(zip(contexts, limits, strict=True))
        if cut := sum(len(context) > limit for context, limit in pairs):
            _logger.warning(
                "%d of %d contexts lose their start, to fit the max_length of %d",
                *(cut, len(pairs), self.max_length),
            )
        return [context[-limit:] or [self._prefix_id] for context, limit in pairs]

    def _score(
        self,
        pairs: Sequence[tuple[list[int], list[int]]],
        quiet: bool,
        keep: Callable[[int, Likelihood], None] | None = None,
    ) -> list[Likelihood]:
        def scored(number: int, found: Likelihood) -> None:
            require_finite("a log-likelihood", found.log_probability)
            if keep:
                keep(number, found)
            bar.update()

        with eval_mode(self.model), _bar("Scoring", len(pairs), quiet) as bar:
            return score_continuations(
                self.model, pairs, tokens_at_once=self._room, on_scored=scored
            )


def _bar(title: str, total: int, quiet: bool) -> Any:
    return import_extra("tqdm", "lm-eval").tqdm(desc=title, total=total, disable=quiet)
