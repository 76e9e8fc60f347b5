"""Putting whole weights in the place of flat slices, for a call or for a `gathered` block."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar

from ruda_np import ops
from ruda_np.autograd import Parameter, Tape, Tensor, current_tape, is_replaying, trees
from ruda_np.autograd.record import Record
from ruda_np.backend import DType, is_float
from ruda_np.distributed.fsdp.anchoring import call_anchored
from ruda_np.distributed.fsdp.buckets import Bucket, UnshardedParameter, release
from ruda_np.nn import Module

ModuleT = TypeVar("ModuleT", bound=Module)

unsharded_parameters = weakref.WeakValueDictionary[int, UnshardedParameter]()
"""The whole form of every sharded parameter, by the parameter's `id`."""


_Site: TypeAlias = tuple[dict[str, Any], str, UnshardedParameter]
"""Where a sharded parameter is held: a module's attributes, a name, and the whole form."""


@dataclass(eq=False)
class _Scope:
    """A tree of modules whose attributes hold whole weights while the scope is open."""

    modules: set[int]
    sites: list[_Site]
    buckets: list[Bucket]
    tape: Tape | None

    def take_in(self, module: Module, all_sharded: bool) -> None:
        """Add a tree of modules, parents first. It is walked anew each time, as it may change."""
        self.modules.add(id(module))
        attributes = module.__dict__
        for name, value in attributes.items():
            match value:
                case UnshardedParameter():
                    self.sites.append((attributes, name, value))
                case Parameter():
                    if (weight := unsharded_parameters.get(id(value))) is not None:
                        self.sites.append((attributes, name, weight))
                    elif all_sharded and value.requires_grad:
                        raise ValueError(
                            f"{value._describe()} was added after fully_shard, so its gradient "
                            "would not be summed over ranks; call fully_shard on the module again"
                        )
        for _, child in module.named_children():
            if id(child) not in self.modules:
                self.take_in(child, all_sharded)

    @contextmanager
    def swapped(self) -> Iterator[list[_Site]]:
        """Open the scope. Gives the sites that no outer scope had swapped yet."""
        flat = [
            (attributes, name, weight)
            for attributes, name, weight in self.sites
            if attributes.get(name) is weight.shard
        ]
        for attributes, name, weight in flat:
            weight.sync_with_shard()
            attributes[name] = weight
        _open_scopes.append(self)
        try:
            yield flat
        finally:
            _open_scopes.remove(self)
            for attributes, name, weight in flat:
                if attributes.get(name) is weight:
                    attributes[name] = weight.shard

    def reopen_in_replays(self, records: Iterable[Record]) -> None:
        """A function that `recompute` runs again must find whole weights again."""
        for record in records:
            if record.node is None:
                record.replay = functools.partial(self._replay, record.replay)

    def _replay(self, replay: Callable[[], None]) -> None:
        with self.swapped():
            replay()


_open_scopes: list[_Scope] = []

# A context variable, so that a replay casts exactly where the first call did.
_in_cast_call = ContextVar("in_cast_call", default=False)


@contextmanager
def gathered(module: ModuleT, *, lazy: bool = False) -> Iterator[ModuleT]:
    """Inside the block, a sharded module's weights are whole. Other modules are left as they are.

    They are gathered once, so any number of calls need no communication, and their gradients add
    up locally for one reduction. With `lazy` they come and go block by block, as during a call:
    that suits a method other than `forward`. All ranks must enter, inside the tape if there is one.
    Whole weights are read-only: change them outside the block, or through an optimizer.
    """
    with _opened(module) as (scope, kept):
        buckets = scope.buckets
        held = [] if lazy else buckets
        if current_tape():
            kept += held
        for bucket in held:
            bucket.pins += 1
        for bucket in buckets:
            bucket.read_only_blocks += 1
        try:
            for bucket in held:
                bucket.weights[0].unshard()
            yield module
        finally:
            for bucket in held:
                bucket.pins -= 1
            for bucket in buckets:
                bucket.read_only_blocks -= 1


class ShardedCalls:
    """The call wrapper of each module in a sharded tree. A block's has that block's buckets."""

    def __init__(self, module: Module, compute_dtype: DType | None, *, is_root: bool) -> None:
        self.module, self.key = module, id(module)
        self.compute_dtype = compute_dtype
        self.is_root = is_root
        self.buckets: list[Bucket] = []
        self.tied: list[UnshardedParameter] = []
        """Tied weights in other modules' buckets, which must live as long as this module does."""

    @property
    def _is_transparent(self) -> bool:
        """Whether it only swaps weights in, and cares nothing for a call's arguments or results."""
        return not self.is_root and (self.compute_dtype is None or _in_cast_call.get())

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tape = current_tape()
        for scope in _open_scopes:
            # Another tape needs a scope of its own.
            if self.key in scope.modules and (tape is scope.tape or not tape or is_replaying()):
                if self.is_root or self.buckets or self.compute_dtype is not None:
                    call = self._within(scope, call)
                return call(*args, **kwargs)
        with _opened(self.module, is_call=True) as (scope, returned):
            result = self._within(scope, call)(*args, **kwargs)
            returned += _buckets_in(result)
            return result

    def _within(self, scope: _Scope, call: Callable[..., Any]) -> Callable[..., Any]:
        """The call, with its casts, its anchor and the release of its block's weights."""
        if self.compute_dtype is not None and (self.is_root or not _in_cast_call.get()):
            call = functools.partial(_call_in_dtype, self.compute_dtype, call)
        if self.is_root and any(bucket.schedule.is_shared for bucket in scope.buckets):
            call = functools.partial(call_anchored, self.module, call)
        return functools.partial(self._call_block, call) if self.buckets else call

    def _call_block(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        buckets = [bucket for bucket in self.buckets if not bucket.pins]
        schedule = self.buckets[0].schedule
        if is_replaying():
            # The block that is replayed last keeps its weights, as its backward comes next.
            release(bucket for bucket in schedule.last_replayed if bucket not in buckets)
            schedule.last_replayed = buckets
            return call(*args, **kwargs)
        if tape := current_tape():
            schedule.hook_block(tape, buckets)
        result = call(*args, **kwargs)
        _release_after_forward(buckets, _buckets_in(result))
        return result

    def __deepcopy__(self, _: object) -> NoReturn:
        raise ValueError("a sharded module cannot be copied; copy it before fully_shard")


@contextmanager
def _opened(module: Module, *, is_call: bool = False) -> Iterator[tuple[_Scope, list[Bucket]]]:
    """Swap whole weights in. Gives the scope, and a list for the buckets that must stay."""
    scope = _Scope(set(), [], [], tape := current_tape())
    scope.take_in(module, all_sharded=is_call and tape is not None)
    scope.buckets = buckets = list({weight.bucket: None for _, _, weight in scope.sites})
    kept: list[Bucket] = []
    with ExitStack() as stack:
        swapped = stack.enter_context(scope.swapped())
        if not is_replaying():
            for schedule in dict.fromkeys(bucket.schedule for bucket in buckets):
                stack.enter_context(schedule.forward_pass(module if is_call else None))
            stack.callback(_release_after_forward, {weight.bucket for *_, weight in swapped}, kept)
        if tape and buckets:
            if tape._wanted is not None:
                for _, _, weight in scope.sites:
                    tape._register_alias(weight, weight.shard)
            first = len(tape._entries)
            stack.callback(lambda: scope.reopen_in_replays(tape._records_since(first)))
        yield scope, kept


def _release_after_forward(buckets: Iterable[Bucket], kept: Sequence[Bucket]) -> None:
    recording = current_tape() is not None
    release(b for b in buckets if b not in kept and (b.reshards or not recording))


def _buckets_in(result: Any) -> list[Bucket]:
    """A weight that a call returns is about to be used, so freeing it would cost another gather."""
    values = result if isinstance(result, tuple) else (result,)
    return [value.bucket for value in values if isinstance(value, UnshardedParameter)]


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

    token = _in_cast_call.set(True)
    try:
        result = call(*map(cast_in, args), **{key: cast_in(arg) for key, arg in kwargs.items()})
    finally:
        _in_cast_call.reset(token)
    return trees.map_arrays(cast_out, result) if given and given[0] != dtype else result
