"""Decorators that compile a function at its first call, for the types of that call."""

import functools
import importlib
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar, cast

from numba import extending, types
from numba.core import cgutils
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from ruda_np_cpu.runtime.caching import KernelCache, external_symbol

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath: the compiler may neither reorder nor fuse, so the source alone decides the bits.
_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

# A child must not inherit the compiler in the middle of another thread's work.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


@functools.cache
def _announce_compiling() -> None:
    logging.getLogger("ruda_np").info("Compiling CPU kernels; later runs load them from a cache")


class _Dispatcher(CPUDispatcher):  # type: ignore[misc]
    def compile(self, signature: Any) -> Any:
        cached = isinstance(self._cache, KernelCache)
        with global_compiler_lock, self._cache.filling() if cached else nullcontext():
            return super().compile(signature)


class Pipeline(Compiler):  # type: ignore[misc]
    """Numba's compiler, which runs only when the cache has no entry."""

    def define_pipelines(self) -> Any:
        _announce_compiling()
        return super().define_pipelines()


def compile_lazily(
    function: Callable[..., Any], pipeline: type[Pipeline] = Pipeline, **options: Any
) -> Any:
    """A cached Numba dispatcher with this package's options."""
    dispatcher = _Dispatcher(function, targetoptions=_OPTIONS | options, pipeline_class=pipeline)
    with suppress(RuntimeError, OSError):  # no source file: compile in every process
        dispatcher._cache = KernelCache(function)
    return dispatcher


def jit(function: Function) -> Function:
    """A serial function, for Python or kernels to call."""
    return cast(Function, compile_lazily(function))


def inline(function: Function) -> Function:
    """A small helper, merged into the kernels that call it. Python cannot call it."""
    return cast(Function, extending.register_jitable(forceinline=True, **_OPTIONS)(function))


def inline_or(substitute: Callable[..., Any]) -> Callable[[Function], Function]:
    """An `inline` helper, whose place `substitute` takes if the first argument is None.

    Only the one that runs is compiled, so they may differ in the types that they take and give.
    """

    def decorate(function: Function) -> Function:
        def choose(first: Any, *_: Any) -> Any:
            return substitute if first == types.none else function

        extending.overload(function, {"forceinline": True, **_OPTIONS}, strict=False)(choose)
        return function

    return decorate


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's `intrinsic`: `definition` maps argument types to a signature and an IR emitter."""
    return cast(Callable[..., Any], extending.intrinsic(definition))


def routine(function: Function) -> Function:
    """A large helper, compiled once and called by address. Its arguments are positional."""
    return _routine(function, lambda kind: kind)


def strided_routine(function: Function) -> Function:
    """A `routine` with one compiled form for all array layouts."""

    def any_layout(kind: Any) -> Any:
        return kind.copy(layout="A", readonly=False) if isinstance(kind, types.Array) else kind

    return _routine(function, any_layout)


def call_routine(context: Any, builder: Any, callee: Any, kinds: Any, values: Any) -> Any:
    """Emit a call of a routine from an intrinsic."""
    kind = context.typing_context.resolve_value_type(callee)
    signature = kind.get_call_type(context.typing_context, tuple(kinds), {})
    packed = context.make_tuple(builder, signature.args[0], values)
    return context.get_function(kind, signature)(builder, [packed])


def borrow(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """An argument whose arrays hold no reference, so that slicing them is free of atomics."""
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return array._getvalue()
    if isinstance(kind, types.BaseTuple):
        items = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
        return context.make_tuple(
            builder, kind, [borrow(context, builder, *item) for item in items]
        )
    return value


_routines: dict[tuple[str, str], Any] = {}


def _compiled_routine(module: str, name: str, kinds: tuple[Any, ...]) -> Any:
    importlib.import_module(module)
    dispatcher = _routines[module, name]
    dispatcher.compile(kinds)
    return dispatcher.overloads[kinds]


def _routine_address(module: str, name: str, kinds: tuple[Any, ...]) -> int:
    compiled = _compiled_routine(module, name, kinds)
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def _routine(function: Function, generalise: Callable[[Any], Any]) -> Function:
    key = function.__module__, function.__qualname__
    _routines[key] = compile_lazily(function, no_cpython_wrapper=True)

    def call(_typing: Any, *given: Any) -> Any:
        given = tuple(map(types.unliteral, given))
        kinds = tuple(map(generalise, given))
        result = _compiled_routine(*key, kinds).signature.return_type

        def emit(context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
            convention = context.call_conv
            callee = cgutils.get_or_insert_function(
                builder.module,
                convention.get_function_type(result, kinds),
                external_symbol(_routine_address, *key, kinds),
            )
            values = cgutils.unpack_tuple(builder, packed[0])
            if isinstance(result, types.NoneType | types.Number):
                values = [
                    borrow(context, builder, *pair) for pair in zip(kinds, values, strict=True)
                ]
            status, value = convention.call_function(builder, callee, result, kinds, values)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return value

        return result(types.StarArgTuple.from_types(given)), emit

    call.__name__, call.__doc__ = function.__name__, function.__doc__
    return cast(Function, intrinsic(call))
