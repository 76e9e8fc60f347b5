"""Continuing prompts, one token at a time, through the model's own `forward`."""

import contextlib
import itertools
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda_np import nn
from ruda_np.autograd import no_grad
from ruda_np.backend import HostArray, backend_of
from ruda_np.common.checks import brief, is_integer, kind_of
from ruda_np.models.decoder import Decoder, DecoderCache
from ruda_np.models.framing import Framing, end_tokens
from ruda_np.models.hf.weights import ranks_of
from ruda_np.models.sampling import Sampler, log_probabilities_of
from ruda_np.ops import checks as check

# The cache is allocated for this many new tokens at most, and grows if more come.
_MAX_RESERVED = 4096
_MAX_PROMPT_TOKENS = 8192  # in one pass, unless a single prompt is longer
_FREE_PADDING = 128  # tokens a row, which are never worth a second batch


class Generations(NamedTuple):
    """What `generate_batch` gives. Each field has one item for each prompt."""

    ids: list[list[int]]
    """The new tokens, without the one that stopped them."""

    log_probabilities: list[list[float]]
    """Of those tokens under the model itself, before temperature, `top_k` and `top_p`."""

    stopped_by: list[int | None]
    """The stop token that ended the row, or None if it reached `max_new_tokens`."""


def generate(
    model: Decoder,
    prompt_ids: Any,
    max_new_tokens: int = 64,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_ids: Collection[int] | None = None,
) -> Iterator[int]:
    """The ids that follow one prompt, each as soon as it is chosen. Temperature 0 is greedy.

    It ends before any of `stop_ids`, which default to the model's end tokens. Dropout is off.
    On a sharded model all ranks iterate, and all get the same tokens.
    """
    _check_decoder(model)
    sampler = Sampler(temperature, top_k, top_p)
    count = check.integer("generate", "max_new_tokens", max_new_tokens, minimum=0)
    prompt = _checked_prompt("generate", "prompt_ids", model, prompt_ids, count)
    stops = _stop_tokens("generate", model, stop_ids)
    if seed is None:
        seed = ranks_of(model).broadcast_value(secrets.randbits(63))
    rng = np.random.default_rng(check.integer("generate", "seed", seed, minimum=0))

    def tokens() -> Iterator[int]:
        cache = model.new_cache(len(prompt) + min(count, _MAX_RESERVED))
        modules, ids = list(model.modules()), prompt[None]
        for _ in range(count):
            with no_grad(), _evaluating(modules):
                logits = model(ids, cache=cache, last_only=True).numpy()[0, 0]
            token = sampler.choose(logits, rng)
            if token in stops:
                return
            yield token
            ids = np.array([[token]])

    return tokens()


def generate_batch(
    model: Decoder,
    prompts: Iterable[Any],
    max_new_tokens: int = 64,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | Iterable[int] | None = None,
    stop_ids: Collection[int] | None = None,
) -> Generations:
    """Continue prompts of any lengths together. Each row is what `generate` gives for its prompt.

    `seed` is one for all rows, or one for each. To sample a prompt many times, repeat it with a
    seed for each row, or with none: it is then read only once. Finished rows leave the batch.
    On a sharded model all ranks pass the same prompts, and get the same result.
    """
    where = "generate_batch"
    _check_decoder(model, where)
    sampler = Sampler(temperature, top_k, top_p, where)
    count = check.integer(where, "max_new_tokens", max_new_tokens, minimum=0)
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise ValueError(
            f"{where}: prompts is a {kind_of(prompts)}, expected a list of sequences of ids"
        )
    rows = [
        _checked_prompt(where, f"prompts[{n}]", model, prompt, count)
        for n, prompt in enumerate(prompts)
    ]
    stops = _stop_tokens(where, model, stop_ids)
    rngs = [np.random.default_rng(each) for each in _seeds(model, seed, len(rows))]
    result = Generations([[] for _ in rows], [[] for _ in rows], [None] * len(rows))

    with no_grad(), _evaluating(list(model.modules())):
        for active in _batches([len(row) + count for row in rows]) if count else ():
            cache, logits = _read_prompts(model, [rows[row] for row in active], count)
            for step in range(1, count + 1):
                logits = backend_of(logits).widen(logits)
                tokens = sampler.choose_rows(logits, [rngs[row] for row in active])
                scores = log_probabilities_of(logits, tokens)
                for row, token, score in zip(active, tokens, scores, strict=True):
                    if token in stops:
                        result.stopped_by[row] = token
                    else:
                        result.ids[row].append(token)
                        result.log_probabilities[row].append(score)
                going = [n for n, token in enumerate(tokens) if token not in stops]
                if not going or step == count:
                    break
                if len(going) < len(active):
                    cache.select(going)
                    active[:] = [active[n] for n in going]
                ids = np.array([[tokens[n]] for n in going])
                logits = model(ids, cache=cache, last_only=True).numpy()[:, 0]
    return result


def _seeds(model: Decoder, seed: int | Iterable[int] | None, rows: int) -> list[int]:
    if seed is None:
        first = ranks_of(model).broadcast_value(secrets.randbits(63))
        return [first + row for row in range(rows)]
    if not isinstance(seed, Iterable):
        return [check.integer("generate_batch", "seed", seed, minimum=0)] * rows
    seeds = [check.integer("generate_batch", "a seed", each, minimum=0) for each in seed]
    if len(seeds) != rows:
        raise ValueError(
            f"generate_batch: seed has {len(seeds)} items, expected one integer, or one for each "
            f"of the {rows} prompts"
        )
    return seeds


def _batches(lengths: Sequence[int]) -> list[list[int]]:
    """The rows in as few batches as keep a key-value cache's padding below what its tokens take."""
    batches: list[list[int]] = []
    start, order = 0, sorted(range(len(lengths)), key=lambda row: -lengths[row])
    while start < len(order):
        stop, longest, held = start, lengths[order[start]], 0
        # A short row that does not fit takes all like it along, to a batch of their own.
        for _, group in itertools.groupby(order[start:], lambda row: lengths[row].bit_length()):
            sizes = [lengths[row] for row in group]
            rows, held = stop - start + len(sizes), held + sum(sizes)
            if rows * (longest - _FREE_PADDING) > 2 * held:
                break
            stop = start + rows
        batches.append(order[start:stop])
        start = stop
    return batches


def _read_prompts(
    model: Decoder, prompts: Sequence[HostArray], count: int
) -> tuple[DecoderCache, HostArray]:
    """A cache with a row for each prompt, and the logits after each. Prompts are read packed."""
    distinct = {prompt.tobytes(): prompt for prompt in prompts}
    passes: list[list[HostArray]] = []
    room = 0
    for prompt in distinct.values():
        if len(prompt) > room:
            passes.append([])
            room = _MAX_PROMPT_TOKENS
        passes[-1].append(prompt)
        room -= len(prompt)

    caches, parts = [], []
    for documents in passes:
        caches.append(model.new_cache(max(map(len, documents)) + min(count, _MAX_RESERVED)))
        ids, offsets = np.concatenate(documents)[None], np.cumsum([0, *map(len, documents)])
        logits = model(ids, cu_seqlens=offsets, cache=caches[-1], last_only=True)
        parts.append(logits.numpy()[:, 0])
    cache, *others = caches
    if others:
        cache.join(others)
    places = {key: place for place, key in enumerate(distinct)}
    rows = [places[prompt.tobytes()] for prompt in prompts]
    if len(rows) > len(distinct):
        cache.select(rows)
    return cache, np.concatenate(parts)[rows]


def generate_text(
    model: Decoder,
    prompt: str,
    max_new_tokens: int = 64,
    *,
    special_tokens: bool = False,
    **options: Any,
) -> Iterator[str]:
    """The text that follows a prompt, in pieces as it is made. Takes the options of `generate`.

    With `special_tokens`, their spellings in the prompt stand for them, as a chat format needs.
    """
    _check_decoder(model)
    tokenizer = model.tokenizer
    if tokenizer is None:
        raise ValueError(
            "the model has no tokenizer: its folder needs a tokenizer.json, or set model.tokenizer"
        )
    ids = (
        Framing.of(tokenizer)
        .prompt(tokenizer.encode(prompt, special_tokens=special_tokens))
        .tolist()
    )
    return tokenizer.stream(generate(model, ids, max_new_tokens, **options), after=ids)


def _check_decoder(model: object, where: str = "generate") -> None:
    if not isinstance(model, Decoder):
        raise ValueError(f"{where}: the model has type {type(model).__name__}, expected a Decoder")


def _checked_prompt(where: str, name: str, model: Decoder, ids: Any, count: int) -> HostArray:
    if isinstance(ids, str):
        raise ValueError(f"{where}: {name} is a str, expected ids; use model.tokenizer.encode")
    prompt, config = check.host_integers(where, name, ids), model.config
    if prompt.ndim == 2 and len(prompt) == 1:
        prompt = prompt[0]
    if prompt.ndim != 1 or not prompt.size:
        raise ValueError(
            f"{where}: {name} has shape {list(prompt.shape)}, expected one sequence of at least "
            "one token"
        )
    which = "the prompt" if where == "generate" else name
    if (unknown := prompt[(prompt < 0) | (prompt >= config.vocab_size)]).size:
        raise ValueError(
            f"{where}: {which} holds {unknown[0]}, expected 0 to {config.vocab_size - 1}"
        )
    # The last token is never fed back, so it needs no position.
    if config.max_length and len(prompt) + max(count - 1, 0) > config.max_length:
        raise ValueError(
            f"{where}: the {len(prompt)} tokens of {which} and {count} new ones exceed the model's "
            f"{config.max_length} positions; shorten the prompt or ask for fewer tokens"
        )
    return prompt


def _stop_tokens(where: str, model: Decoder, given: Any) -> set[int]:
    if given is None:
        return set(end_tokens(model))
    # A tokenizer without an end token gives None for its id.
    ids = [each for each in given if each is not None] if isinstance(given, Iterable) else None
    if ids is None or not all(map(is_integer, ids)):
        raise ValueError(
            f"{where}: stop_ids is {brief(given)}, expected a list of token ids, such as "
            "[model.tokenizer.eos_id]"
        )
    return set(ids)


_end_tokens = end_tokens


@contextlib.contextmanager
def _evaluating(modules: list[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
