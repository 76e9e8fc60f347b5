"""A block's call of its mixer, which makes up for what the mixer does not do itself."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.autograd import Tensor
from ruda_np.autograd.seeds import get_random_state, set_random_state, state_for_document
from ruda_np.common.checks import kind_of
from ruda_np.nn.caches import Cache, InputCache, KeyValueCache
from ruda_np.nn.mixers.base import Mixer, RecurrentMixer
from ruda_np.nn.module import Module
from ruda_np.nn.sequences import SequenceContext


def call_mixer(mixer: Module, x: Tensor, sequence: SequenceContext, cache: Cache | None) -> Tensor:
    if sequence.stretch and not _handles_context(mixer):
        return sequence._on_all_tokens(functools.partial(call_mixer, mixer, cache=None), x)
    if type(cache) is KeyValueCache and cache.length != sequence._earlier:
        sequence = SequenceContext(x.shape, cache=cache)  # it has been wound back by hand
    if type(cache) is InputCache:
        y = _by_full_pass(mixer, x, sequence, cache)
    elif not _takes_sequence(mixer):
        y = mixer(x, cu_seqlens=sequence.cu_seqlens, cache=cache)
    elif sequence.cu_seqlens is None:
        y = _checked_call(mixer, x, sequence, cache)
    else:
        handles_documents = sequence.stretch or getattr(mixer, "handles_documents", False)
        mix = _checked_call if handles_documents else _by_document
        y = ops.reshape(mix(mixer, ops.reshape(x, (1, -1, x.shape[2])), sequence, cache), x.shape)
    for each in cache._with_inner() if cache else ():
        sequence._count_into(each)
    return y


def _checked_call(
    mixer: Module, x: Tensor, sequence: SequenceContext, cache: Cache | None
) -> Tensor:
    y = mixer(x, sequence=sequence, cache=cache)
    if isinstance(y, Tensor) and y.shape == x.shape:
        return y
    found = f"shape {list(y.shape)}" if isinstance(y, Tensor) else f"a {kind_of(y)}"
    raise ValueError(
        f"{type(mixer).__name__}.forward returned {found}, expected a Tensor of its input's "
        f"shape, {list(x.shape)}, and nothing else: a cache is changed in place"
    )


def _handles_context(mixer: Any) -> bool:
    """A class's promise does not cover code that a subclass or a patch has put in its place."""
    if not getattr(mixer, "handles_context", False) or not _takes_sequence(mixer):
        return False
    convolution = getattr(mixer, "conv1d", None) if isinstance(mixer, RecurrentMixer) else None
    if convolution and "context" not in _parameters(getattr(convolution, "forward", convolution)):
        return False
    for owner in (mixer, *type(mixer).__mro__):
        if "handles_context" in vars(owner):
            return True
        if vars(owner).keys() & {"forward", "_mix", "_attend"}:
            return False
    return False


def _takes_sequence(mixer: Any) -> bool:
    """False for a layer, or a patch, with the keywords `cu_seqlens` and `cache` instead."""
    method = getattr(mixer.forward, "__func__", None)
    names = _parameters_of_method(method) if method else _parameters(mixer.forward)
    if "sequence" in names:
        return True
    if "cu_seqlens" in names or not isinstance(mixer, Mixer):
        return False
    # It passes **options on. If they reach a layer that knows those keywords, it may read them.
    forwards = (kind.forward for kind in type(mixer).__mro__ if issubclass(kind, Mixer))
    knows_keywords = any("cu_seqlens" in _parameters_of_method(each) for each in forwards)
    return not (knows_keywords and mixer.handles_documents)


def _parameters(function: Callable[..., Any]) -> Collection[str]:
    return inspect.signature(function).parameters


_parameters_of_method = functools.lru_cache(maxsize=64)(_parameters)


def _by_document(
    mixer: Module, packed: Tensor, sequence: SequenceContext, cache: Cache | None
) -> Tensor:
    outputs, caches, random_state, start = [], [], get_random_state(), 0
    try:
        for row, document in enumerate(ops.split(packed, sequence.lengths, dim=1)):
            own, length = copy.copy(cache), document.shape[1]
            if own is not None:
                own.select([row if len(own.lengths) > 1 else 0])
                caches.append(own)
            set_random_state(state_for_document(random_state, start, length, packed.shape[1]))
            outputs.append(call_mixer(mixer, document, SequenceContext(document.shape), own))
            start += length
    finally:  # as after one call, however many documents this rank has
        set_random_state(random_state._replace(masks_drawn=get_random_state().masks_drawn))
    if cache is not None:
        caches[0].join(caches[1:])
        vars(cache).update(vars(caches[0]))
    return ops.concat(outputs, 1)


def _by_full_pass(mixer: Module, x: Tensor, sequence: SequenceContext, cache: InputCache) -> Tensor:
    """Mix each row from its start, and keep the results for x."""
    width, lengths = x.shape[2], sequence.lengths
    counts = [length - past for length, past in zip(lengths, sequence.past, strict=True)]
    rows = ops.split(ops.reshape(x, (1, -1, width)), counts, dim=1)
    if cache.inputs:
        rows = tuple(ops.concat(pair, 1) for pair in zip(cache.inputs, rows, strict=True))
    ends = list(itertools.accumulate(lengths))
    shape = (len(rows), lengths[0], width) if len(set(lengths)) == 1 else (1, ends[-1], width)
    whole = ops.reshape(ops.concat(rows, 1), shape)
    y = call_mixer(mixer, whole, SequenceContext(shape, cu_seqlens=[0, *ends]), None)
    cache.inputs = rows
    new = [np.arange(end - count, end) for end, count in zip(ends, counts, strict=True)]
    return ops.reshape(ops.reshape(y, (-1, width))[np.concatenate(new)], x.shape)
