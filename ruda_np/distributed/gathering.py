"""Putting whole weights in the place of flat slices, for a call or for a `gathered` block."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, TypeVar

from ruda_np import ops
from ruda_np.autograd import Parameter, Tape, Tensor, current_tape, is_replaying, trees
from ruda_np.autograd.record import Record
from ruda_np.backend import DType, is_float
from ruda_np.distributed.buckets import Bucket, WholeWeight
from ruda_np.nn import Module

ModuleT = TypeVar("ModuleT", bound=Module)

whole_weights: "weakref.WeakValueDictionary[int, WholeWeight]" = weakref.WeakValueDictionary()
"""The whole form of every sharded parameter, by the parameter's `id`."""


@dataclass(frozen=True)
class _Scope:
    """The modules whose attributes hold whole weights. `recompute` restores it for its replay."""

    modules: frozenset[int] = frozenset()
    tape: Tape | None = None
    in_call: bool = False


_scope = ContextVar("scope", default=_Scope())  # noqa: B039  (it is immutable)


class _Site(NamedTuple):
    attributes: dict[str, Any]
    name: str
    weight: WholeWeight


@contextmanager
def gathered(module: ModuleT, *, lazy: bool = False) -> Iterator[ModuleT]:
    """Inside the block, a sharded module's weights are whole. Other modules are left as they are.

    They are gathered once, so any number of calls need no communication, and their gradients add
    up locally for one reduction. With `lazy` they come and go block by block, as during a call:
    that suits a method other than `forward`. All ranks must enter, inside the tape if there is one.
    Update weights outside the block.
    """
    with _opened(module) as (buckets, kept):
        held = [] if lazy else buckets
        if current_tape():
            kept += held
        for bucket in held:
            bucket.holders += 1
        try:
            for bucket in held:
                bucket.weights[0].fetch()
            yield module
        finally:
            for bucket in held:
                bucket.holders -= 1


class ShardedCalls:
    """The call wrapper of each module in a sharded tree. A block's has that block's buckets."""

    def __init__(self, module: Module, compute_dtype: DType | None, *, is_root: bool) -> None:
        self.module = module
        self.compute_dtype = compute_dtype
        self.is_root = is_root
        self.buckets: list[Bucket] = []
        self.borrowed: list[WholeWeight] = []
        """Tied weights in other modules' buckets, which must live as long as this module does."""

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scope, tape = _scope.get(), current_tape()
        if self.compute_dtype is not None and (self.is_root or not scope.in_call):
            call = functools.partial(_call_in_dtype, self.compute_dtype, call)
        if self.buckets:
            call = functools.partial(self._call_block, call)
        if id(self.module) in scope.modules and (tape in (None, scope.tape) or is_replaying()):
            return call(*args, **kwargs)
        with _opened(self.module, all_sharded=tape is not None) as (_, returned):
            result = call(*args, **kwargs)
            returned += _buckets_in(result)
            return result

    def _call_block(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        buckets = [bucket for bucket in self.buckets if not bucket.holders]
        exchange = self.buckets[0].exchange
        if is_replaying():
            # The block that is replayed last keeps its weights, as its backward comes next.
            _release(bucket for bucket in exchange.last_replayed if bucket not in buckets)
            exchange.last_replayed = buckets
            return call(*args, **kwargs)
        if tape := current_tape():
            tape.on_backward(functools.partial(exchange.finish, buckets))
        result = call(*args, **kwargs)
        _release_after_forward(buckets, _buckets_in(result))
        return result

    def __deepcopy__(self, _: object) -> NoReturn:
        raise ValueError("a sharded module cannot be copied; copy it before fully_shard")


@contextmanager
def _opened(
    module: Module, *, all_sharded: bool = False
) -> Iterator[tuple[list[Bucket], list[Bucket]]]:
    """Swap whole weights in. Gives their buckets, and a list for those that must stay."""
    modules = list(module.modules())
    sites, weights = _find_weights(modules, all_sharded)
    buckets = list(dict.fromkeys(weight.bucket for weight in weights))
    outer, tape = _scope.get(), current_tape()
    kept: list[Bucket] = []
    with ExitStack() as stack:
        if not is_replaying():
            for exchange in dict.fromkeys(bucket.exchange for bucket in buckets):
                stack.enter_context(exchange.forward_pass())
            own = dict.fromkeys(site.weight.bucket for site in sites)
            stack.callback(_release_after_forward, own, kept)
        if tape and weights:
            stack.callback(_swap_in_replays, tape, len(tape.entries), sites)
            for weight in weights:
                tape.alias(weight, weight.shard)
        stack.enter_context(_swapped(sites))
        stack.callback(_scope.set, outer)
        _scope.set(replace(outer, modules=outer.modules | set(map(id, modules)), tape=tape))
        yield buckets, kept


def _find_weights(
    modules: Iterable[Module], all_sharded: bool
) -> tuple[list[_Site], list[WholeWeight]]:
    """The attributes that hold flat slices, and all whole weights, swapped in already or not."""
    sites, weights = [], []
    for module in modules:
        for name, value in vars(module).items():
            if isinstance(value, WholeWeight):
                weights.append(value)
            elif not isinstance(value, Parameter):
                continue
            elif (weight := whole_weights.get(id(value))) is not None:
                sites.append(_Site(vars(module), name, weight))
                weights.append(weight)
            elif all_sharded and value.requires_grad:
                raise ValueError(
                    f"{value.describe()} was added after fully_shard, so its gradient would not "
                    "be summed over ranks; call fully_shard on the module again"
                )
    return sites, weights


@contextmanager
def _swapped(sites: Sequence[_Site]) -> Iterator[None]:
    flat = [site for site in sites if site.attributes.get(site.name) is site.weight.shard]
    for attributes, name, weight in flat:
        weight.follow_shard()
        attributes[name] = weight
    try:
        yield
    finally:
        for attributes, name, weight in flat:
            if attributes.get(name) is weight:
                attributes[name] = weight.shard


def _swap_in_replays(tape: Tape, first_entry: int, sites: Sequence[_Site]) -> None:
    """A function that `recompute` runs again must find whole weights again."""

    def replay_swapped(replay: Callable[[], None]) -> None:
        with _swapped(sites):
            replay()

    for entry in tape.entries[first_entry:]:
        if isinstance(entry, Record) and entry.replay:
            entry.replay = functools.partial(replay_swapped, entry.replay)


def _release(buckets: Iterable[Bucket]) -> None:
    for bucket in buckets:
        bucket.release()


def _release_after_forward(buckets: Iterable[Bucket], kept: Sequence[Bucket]) -> None:
    recording = current_tape() is not None
    _release(b for b in buckets if b not in kept and (b.reshards or not recording))


def _buckets_in(result: Any) -> list[Bucket]:
    """A weight that a call returns is about to be used, so freeing it would cost another gather."""
    values = result if isinstance(result, tuple) else (result,)
    return [value.bucket for value in values if isinstance(value, WholeWeight)]


def _call_in_dtype(dtype: DType, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Cast the float arguments to `dtype`, and the results back to the first one's dtype."""
    given: list[DType] = []

    def cast_in(value: Any) -> Any:
        if not trees.is_array(value) or not is_float(value.dtype):
            return value
        given.append(value.dtype)
        return value if value.dtype == dtype else ops.cast(value, dtype)

    def cast_out(_: str, value: Any) -> Any:
        is_result = isinstance(value, Tensor) and not isinstance(value, Parameter)
        return ops.cast(value, given[0]) if is_result and value.dtype == dtype else value

    outer = _scope.get()
    _scope.set(replace(outer, in_call=True))
    try:
        result = call(*map(cast_in, args), **{key: cast_in(arg) for key, arg in kwargs.items()})
    finally:
        _scope.set(outer)
    return trees.map_arrays(cast_out, result) if given and given[0] != dtype else result
