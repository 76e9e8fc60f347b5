"""How likely a model finds given continuations. Logits are formed only where they are scored."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ruda_np import losses, ops
from ruda_np.autograd import Tensor, data_of, no_grad
from ruda_np.backend import HostArray, backend_of, to_host
from ruda_np.models.decoder import Decoder

Ids: TypeAlias = tuple[int, ...]

TOKENS_AT_ONCE = 8192
_LOGIT_ROWS = 256


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """Whether each token of the continuation is the likeliest in its place."""


class _Fork(NamedTuple):
    """A context, and what is read after it: continuations without their last tokens."""

    context: Ids
    tails: list[Ids]

    @property
    def longest_tail(self) -> int:
        return max(map(len, self.tails))

    @property
    def is_worth_a_cache(self) -> bool:
        """Whether reading the context once spares more tokens than padding the tails adds."""
        padding = sum(self.longest_tail - len(tail) for tail in self.tails)
        return (len(self.tails) - 1) * (len(self.context) - 1) > padding


def score_continuations(
    model: Decoder,
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]],
    *,
    tokens_at_once: int = TOKENS_AT_ONCE,
    on_scored: Callable[[int, Likelihood], object] | None = None,
) -> list[Likelihood]:
    """A result for each pair of a context, which is not empty, and a continuation, both as ids.

    A pass, or its cache, holds at most `tokens_at_once` tokens, unless one pair is longer.
    `on_scored` gets a pair's number and its result as soon as that is known. The ranks of a sharded
    model must make equally many passes, as they do for the same pairs.
    """
    asking = defaultdict[Ids, dict[Ids, list[int]]](lambda: defaultdict(list))
    for number, (context, continuation) in enumerate(pairs):
        if continuation:
            asking[tuple(context)][tuple(continuation[:-1])].append(number)
    forks = [_Fork(context, list(tails)) for context, tails in asking.items()]

    results = [Likelihood(0.0, True)] * len(pairs)
    with no_grad():
        for batch, (hidden, starts) in _passes(model, forks, tokens_at_once):
            rows = (asking[fork.context][tail] for fork in batch for tail in fork.tails)
            firsts = {n: start for row, start in zip(rows, starts, strict=True) for n in row}
            found = _score(model, hidden, firsts.values(), [pairs[n][1] for n in firsts])
            for number, likelihood in zip(firsts, found, strict=True):
                results[number] = likelihood
                if on_scored:
                    on_scored(number, likelihood)
    return results


_States: TypeAlias = tuple[Tensor, list[int]]
"""Hidden states [B, T, H], and for each tail the one of the B·T that ends its context."""


def _passes(model: Decoder, forks: list[_Fork], room: int) -> Iterator[tuple[list[_Fork], _States]]:
    cached, packed = list[_Fork](), list[_Fork]()
    for fork in forks:
        most = max(1, room // (len(fork.context) + fork.longest_tail))
        for first in range(0, len(fork.tails), most):
            part = _Fork(fork.context, fork.tails[first : first + most])
            (cached if part.is_worth_a_cache else packed).append(part)

    batch: list[_Fork] = []
    tokens = 0
    for fork in packed:
        more = sum(len(fork.context) + len(tail) for tail in fork.tails)
        if batch and tokens + more > room:
            yield batch, _read_packed(model, batch)
            batch, tokens = [], 0
        batch.append(fork)
        tokens += more
    if batch:
        yield batch, _read_packed(model, batch)

    batch, positions = [], model.config.max_length or math.inf
    for fork in sorted(cached, key=lambda fork: (fork.longest_tail, len(fork.context))):
        grown = [*batch, fork]
        width = max(len(each.context) for each in grown) + fork.longest_tail
        if batch and (width > positions or width * sum(len(each.tails) for each in grown) > room):
            yield batch, _read_through_cache(model, batch)
            batch = []
        batch.append(fork)
    if batch:
        yield batch, _read_through_cache(model, batch)


def _read_packed(model: Decoder, forks: list[_Fork]) -> _States:
    rows = [(fork.context, tail) for fork in forks for tail in fork.tails]
    ids, edges = _packed([context + tail for context, tail in rows])
    starts = [int(edge) + len(context) - 1 for edge, (context, _) in zip(edges, rows, strict=False)]
    return model(ids, cu_seqlens=edges, features=True).hidden, starts


def _read_through_cache(model: Decoder, forks: list[_Fork]) -> _States:
    rows = [fork.context[-1:] + tail for fork in forks for tail in fork.tails]
    width = max(map(len, rows))
    cache = model.new_cache(max(len(fork.context) for fork in forks) + width)
    ids, edges = _packed([fork.context[:-1] for fork in forks])
    model(ids, cu_seqlens=edges, cache=cache, features=True)
    cache.select([number for number, fork in enumerate(forks) for _ in fork.tails])
    # No token sees the padding, which comes after it.
    ids = np.array([row + row[-1:] * (width - len(row)) for row in rows])
    return model(ids, cache=cache, features=True).hidden, list(range(0, ids.size, width))


def _packed(documents: list[Ids]) -> tuple[HostArray, HostArray]:
    return np.concatenate(documents)[None], np.cumsum([0, *map(len, documents)])


def _score(
    model: Decoder, hidden: Tensor, starts: Iterable[int], continuations: list[Sequence[int]]
) -> list[Likelihood]:
    labels, states = np.concatenate(continuations), ops.reshape(hidden, (-1, hidden.shape[-1]))
    sizes = [len(continuation) for continuation in continuations]
    places = np.concatenate([at + np.arange(n) for at, n in zip(starts, sizes, strict=True)])
    surprises, likeliest = np.empty(len(labels)), np.empty_like(labels)
    for first in range(0, len(labels), _LOGIT_ROWS):
        chunk = slice(first, first + _LOGIT_ROWS)
        logits = data_of(model.lm_head(states[places[chunk]]))
        terms = losses.CrossEntropyLoss().forward_terms(logits, labels[chunk])
        surprises[chunk] = to_host(data_of(terms.values))
        likeliest[chunk] = to_host(backend_of(logits).widen(logits).argmax(axis=1))
    firsts = np.cumsum([0, *sizes[:-1]])
    sums = -np.add.reduceat(surprises, firsts)
    greedy = np.logical_and.reduceat(likeliest == labels, firsts)
    return list(map(Likelihood, sums.tolist(), greedy.tolist()))


def require_finite(what: str, value: float) -> None:
    if not math.isfinite(value):
        raise FloatingPointError(
            f"{what} is {value}; the weights are damaged, or their dtype is too narrow for this "
            "model"
        )
