"""Module: a tree of parameters, buffers and other modules."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from ruda_np.autograd import Parameter, Tensor, data_of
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
from ruda_np.ops._conversion import dtype_and_device

_CallWrapper: TypeAlias = Callable[..., Any]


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
        call = self.forward
        for wrapper in self._wrappers:
            call = functools.partial(wrapper, call)
        return call(*args, **kwargs)

    def wrap_calls(self, wrapper: _CallWrapper) -> Callable[[], None]:
        """Send this module's calls through `wrapper(call, *args, **kwargs)`.

        The wrapper added last is the outermost. Returns the function that removes it again.
        """
        self._wrappers = (*self._wrappers, wrapper)

        def remove() -> None:
            self._wrappers = tuple(other for other in self._wrappers if other is not wrapper)

        return remove

    def __setattr__(self, name: str, value: Any) -> None:
        # Names are for error messages. The outermost module that adopts a parameter has the say.
        if isinstance(value, Parameter):
            value.name = value.name or name
        elif isinstance(value, Module):
            for path, parameter in value.named_parameters():
                parameter.name = f"{name}.{path}"
        elif isinstance(value, list) and any(isinstance(item, Module) for item in value):
            raise ValueError(
                f"{type(self).__name__}.{name} is a list of modules, whose parameters would not "
                "be found; wrap it in nn.ModuleList"
            )
        super().__setattr__(name, value)

    def register_buffer(self, name: str, value: Any, *, persistent: bool = True) -> None:
        """Add state that is not trained. It moves with `to`, and is saved if `persistent`."""
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, None if value is None else Tensor(value))

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return ((name, child) for name, child in vars(self).items() if isinstance(child, Module))

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def named_modules(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, "Module"]]:
        """This module, named "", and all below it, parents first."""

        def walk(path: str, module: Module) -> Iterator[tuple[str, Module]]:
            yield path, module
            for name, child in module.named_children():
                yield from walk(_join(path, name), child)

        return _unique(walk("", self)) if remove_duplicate else walk("", self)

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def named_parameters(
        self, *, recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Parameters by dotted name. A tied one comes once, under its first name."""
        modules = self.named_modules(remove_duplicate=False) if recurse else [("", self)]
        named = (
            (_join(path, name), value)
            for path, module in modules
            for name, value in vars(module).items()
            if isinstance(value, Parameter)
        )
        return _unique(named) if remove_duplicate else named

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self, *, persistent_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        for path, module in self.named_modules(remove_duplicate=False):
            for name, persistent in module._buffers.items():
                if getattr(module, name) is not None and (persistent or not persistent_only):
                    yield _join(path, name), getattr(module, name)

    def _named_state(self) -> dict[str, Tensor]:
        """What `state_dict` copies: every name of every parameter, and the persistent buffers."""
        return {
            **dict(self.named_parameters(remove_duplicate=False)),
            **dict(self.named_buffers(persistent_only=True)),
        }

    def state_dict(self) -> dict[str, Array]:
        """A copy of the weights and buffers. A sharded module gives this rank's slices."""
        state = self._named_state()
        copies = {id(t): backend_of(t.data).copy(t.data) for _, t in _unique(iter(state.items()))}
        return {name: copies[id(value)] for name, value in state.items()}

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> _KeyReport:
        """Copy values in, converted to each tensor's dtype and device. All checks come first.

        One name is enough for a tied parameter. Returns the missing and the unexpected keys,
        which are errors if `strict`.
        """
        own = self._named_state()
        given: dict[int, tuple[str, Array]] = {}
        for name in (name for name in own if name in state):
            value = backend_of(data_of(state[name])).asarray(data_of(state[name]))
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
            [name for name in state if name not in own],
        )
        if strict and any(report):
            raise ValueError(
                f"load_state_dict: missing keys {report.missing_keys}, unexpected keys "
                f"{report.unexpected_keys}; pass strict=False to load the rest"
            )
        for name, value in given.values():
            backend = backend_for(own[name].device)
            own[name].data = backend.copy(to_backend(value, backend), own[name].dtype)
        return report

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def to(
        self, *targets: DTypeLike, dtype: DTypeLike | None = None, device: str | None = None
    ) -> Self:
        """Change the float dtype, the device or both, in place. Ties are kept."""
        dtype, device = dtype_and_device(targets, dtype, device)
        dtype = None if dtype is None else as_float_dtype(dtype)
        for parameter in self.parameters():
            parameter._convert(dtype=dtype, device=device)
        for _, buffer in self.named_buffers():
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
