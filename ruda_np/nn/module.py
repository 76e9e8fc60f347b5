"""Module: a tree of parameters, buffers and other modules."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from ruda_np.autograd import Parameter, Tensor, data_of
from ruda_np.autograd.recording import warn
from ruda_np.backend import (
    Array,
    DTypeLike,
    as_float_dtype,
    backend_for,
    backend_of,
    is_float,
    to_backend,
    to_host,
)
from ruda_np.comm import labels
from ruda_np.common.checks import kind_of
from ruda_np.nn.unregistered import CONTAINERS, items_in
from ruda_np.ops.conversion import dtype_and_device

_CallWrapper: TypeAlias = Callable[..., Any]
_HIDING = (Tensor, *CONTAINERS)


class _KeyReport(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Subclass it, assign Parameters and Modules as attributes, and define `forward`."""

    training = True
    _buffers: Mapping[str, bool] = {}
    _wrappers: tuple[_CallWrapper, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} defines no forward, so it cannot be called")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._wrapped(self.forward) if self._wrappers else self.forward
        return call(*args, **kwargs)

    def _wrapped(self, call: Callable[..., Any]) -> Callable[..., Any]:
        for wrapper in self._wrappers:
            call = functools.partial(wrapper, call)
        return call

    def wrap_calls(self, wrapper: _CallWrapper) -> Callable[[], None]:
        """Send this module's calls through `wrapper(call, *args, **kwargs)`.

        The wrapper added last is the outermost. Returns the function that removes it again.
        """
        self._wrappers = (*self._wrappers, wrapper)

        def remove() -> None:
            self._wrappers = tuple(other for other in self._wrappers if other is not wrapper)

        return remove

    def __setattr__(self, name: str, value: Any) -> None:
        layer, replaced = type(self).__name__, vars(self).get(name)
        if isinstance(replaced, Parameter) and not isinstance(value, Parameter | None):
            raise ValueError(
                f"{layer}.{name} is given a {kind_of(value)}, which would be neither trained "
                f"nor saved; expected an rn.Parameter or None, or set {name}.data"
            )
        if isinstance(value, list) and any(isinstance(item, Module) for item in value):
            raise ValueError(
                f"{layer}.{name} is a list of modules, whose parameters would not be found; wrap "
                "it in nn.ModuleList"
            )
        # Names are for error messages. The outermost module that adopts a parameter has the say.
        if isinstance(value, Parameter):
            value.name = value.name or name
        elif isinstance(value, Module):
            for path, parameter in _unique(value._all_parameters(name, True)):
                parameter.name = path
        elif name in self._buffers and not isinstance(value, Tensor | None):
            value = Tensor(value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: "Module") -> None:
        """Assign a module under a name that need not be an identifier."""
        layer = type(self).__name__
        if not isinstance(module, Module):
            raise ValueError(f"{layer}: item {name} is a {kind_of(module)}, expected a Module")
        self._check_name(name)
        setattr(self, name, module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._check_name(name)
        if not isinstance(param, Parameter | None):
            raise ValueError(
                f"register_parameter: param is a {kind_of(param)}, expected a Parameter"
            )
        setattr(self, name, param)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Add state that is not trained. It moves with `to`, and is saved if `persistent`."""
        self._check_name(name)
        setattr(self, name, None if tensor is None else Tensor(tensor))
        self._buffers = {**self._buffers, name: persistent}

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise ValueError(
                f"{type(self).__name__}: the name is {name!r}, expected a string that has no dot "
                "and is not taken by the class"
            )

    def get_submodule(self, target: str) -> "Module":
        """The module at a dotted path."""
        modules = dict(self.named_modules(remove_duplicate=False))
        if target not in modules:
            raise AttributeError(f"{type(self).__name__} has no submodule {target!r}")
        return modules[target]

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return ((name, child) for name, child in vars(self).items() if isinstance(child, Module))

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        """This module, named `prefix`, and all below it, parents first."""

        def walk(path: str, module: Module) -> Iterator[tuple[str, Module]]:
            yield path, module
            for name, child in module.named_children():
                yield from walk(_join(path, name), child)

        return _unique(walk(prefix, self)) if remove_duplicate else walk(prefix, self)

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Parameters by dotted name. A tied one comes once, under its first name."""
        named = self._all_parameters(prefix, recurse, warns=recurse)
        return _unique(named) if remove_duplicate else named

    def _all_parameters(
        self, prefix: str, recurse: bool, *, warns: bool = False
    ) -> Iterator[tuple[str, Parameter]]:
        for path, module in self._owners(prefix, recurse):
            for name, value in vars(module).items():
                if isinstance(value, Parameter):
                    yield _join(path, name), value
                elif warns and isinstance(value, _HIDING) and self._misses(value):
                    warn(
                        f"{type(module).__name__}.{name} is a {kind_of(value)}, and the "
                        "weights in it are neither trained nor saved; use nn.ModuleList, "
                        "nn.ModuleDict, nn.ParameterList or rn.Parameter, or freeze them"
                    )

    def _misses(self, value: Any) -> bool:
        """Whether an attribute holds a trainable leaf that is none of this module's parameters."""
        held = [
            leaf
            for item in ([value] if isinstance(value, Tensor) else items_in(value))
            for leaf in _leaves_of(item)
            if leaf.requires_grad
        ]
        return bool(held) and not {*held} <= {*_leaves_of(self)}

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        named = ((name, buffer) for name, buffer, _ in self._all_buffers(prefix, recurse))
        return _unique(named) if remove_duplicate else named

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _owners(self, prefix: str, recurse: bool) -> Iterable[tuple[str, "Module"]]:
        if not recurse:
            return [(prefix, self)]
        return self.named_modules(prefix=prefix, remove_duplicate=False)

    def _all_buffers(self, prefix: str, recurse: bool) -> Iterator[tuple[str, Tensor, bool]]:
        """Every name of every buffer, with the buffer and whether it is persistent."""
        for path, module in self._owners(prefix, recurse):
            for name, persistent in module._buffers.items():
                if (buffer := getattr(module, name, None)) is not None:
                    yield _join(path, name), buffer, persistent

    def _named_state(self) -> dict[str, Tensor]:
        """What `state_dict` copies: every name of every parameter, and the persistent buffers."""
        return {
            **dict(self.named_parameters(remove_duplicate=False)),
            **{name: buffer for name, buffer, saved in self._all_buffers("", True) if saved},
        }

    def state_dict(self) -> dict[str, Array]:
        """A copy of the weights and buffers. A sharded module gives this rank's slices."""
        state = self._named_state()
        copies = {id(t): backend_of(t.data).copy(t.data) for _, t in _unique(iter(state.items()))}
        return labels.labelled({name: copies[id(t)] for name, t in state.items()}, state.values())

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> _KeyReport:
        """Copy values in, converted to each tensor's dtype and device. All checks come first.

        One name is enough for a tied parameter. Returns the missing and the unexpected keys,
        which are errors if `strict`.
        """
        own = self._named_state()
        labels.require_own(state_dict, own.values())
        given: dict[int, tuple[str, Array]] = {}
        for name in (name for name in own if name in state_dict):
            value = backend_of(data_of(state_dict[name])).asarray(data_of(state_dict[name]))
            if value.shape != own[name].shape:
                raise ValueError(
                    f"load_state_dict: {name} has shape {list(value.shape)}, expected "
                    f"{list(own[name].shape)}"
                )
            first_name, first = given.setdefault(id(own[name]), (name, value))
            if first is not value and not _same_values(first, value):
                raise ValueError(
                    f"load_state_dict: {first_name} and {name} are tied in this module but hold "
                    "different values; untie them, or leave one out"
                )
        report = _KeyReport(
            [name for name, target in own.items() if id(target) not in given],
            [name for name in state_dict if name not in own],
        )
        if strict and any(report):
            raise ValueError(
                f"load_state_dict: missing keys {report.missing_keys}, unexpected keys "
                f"{report.unexpected_keys}; pass strict=False to load the rest"
            )
        for name, value in given.values():
            backend = backend_for(own[name].device)
            own[name]._load(backend.copy(to_backend(value, backend), own[name].dtype))
        return report

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set `training`, and call each child's `train`, which may be its own."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            parameter._clear_grad(set_to_none)

    def to(
        self, *targets: DTypeLike, dtype: DTypeLike | None = None, device: str | None = None
    ) -> Self:
        """Change the float dtype, the device or both, in place. Ties are kept."""
        dtype, device = dtype_and_device(targets, dtype, device)
        dtype = None if dtype is None else as_float_dtype(dtype)
        for parameter in self.parameters():
            parameter._convert(dtype=dtype, device=device)
        for buffer in self.buffers():
            backend = backend_for(device or buffer.device)
            buffer.data = to_backend(
                buffer.data, backend, dtype if is_float(buffer.dtype) else None
            )
        return self

    def extra_repr(self) -> str:
        """The options that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self.named_children()]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *lines])).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"


def _leaves_of(item: Any) -> list[Tensor]:
    if isinstance(item, Module):
        leaves: list[Tensor] = [parameter for _, parameter in item._all_parameters("", True)]
    else:
        leaves = [item] if isinstance(item, Tensor) and item._slot is None else []
    return [getattr(leaf, "shard", leaf) for leaf in leaves]  # which a gathered weight stands for


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _unique(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, value in named:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value


def _same_values(a: Array, b: Array) -> bool:
    return np.array_equal(to_host(a), to_host(b), equal_nan=True)
