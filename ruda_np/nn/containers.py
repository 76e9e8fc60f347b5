"""Modules that hold other modules, or parameters."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self, overload

from ruda_np.autograd import Parameter, trees
from ruda_np.common.checks import kind_of, listing
from ruda_np.nn.module import Module


class ModuleList(Module):
    """A list of modules, named "0", "1" and so on. Every child is an item, whatever its name."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def append(self, module: Module) -> Self:
        place = len(self)
        while str(place) in vars(self):  # A slice of a Sequential does not start at "0".
            place += 1
        self.add_module(str(place), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def insert(self, index: int, module: Module) -> Self:
        modules = list(self.append(module))
        modules.insert(index, modules.pop())
        self._renumber(modules)
        return self

    def pop(self, key: int | slice) -> Any:
        taken = self[key]
        del self[key]
        return taken

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __iter__(self) -> Iterator[Any]:
        return self.children()

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "ModuleList": ...
    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        # Not through `append`, which would rename the parameters.
        part = Sequential() if isinstance(self, Sequential) else ModuleList()
        for place, (name, child) in enumerate(list(self.named_children())[index]):
            vars(part)[name if isinstance(self, Sequential) else str(place)] = child
        return part

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(list(dict(self.named_children()))[index], module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def _renumber(self, modules: list[Module]) -> None:
        for name in dict(self.named_children()):
            delattr(self, name)
        self.extend(modules)


class Sequential(ModuleList):
    """Calls its modules in order, each on the result of the one before.

    Give one dict in their place to name them. A slice keeps the names.
    """

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        named: Iterable[tuple[Any, Any]] = ((str(i), module) for i, module in enumerate(modules))
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            named = modules[0].items()
        for name, module in named:
            self.add_module(name, module)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class ModuleDict(Module):
    """Modules by name, in the order of their insertion. Each is an attribute too."""

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        self.update(modules or ())

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for name, module in dict(modules).items():
            self[name] = module

    def keys(self) -> KeysView[str]:
        return dict(self.named_children()).keys()

    def values(self) -> ValuesView[Any]:
        return dict(self.named_children()).values()

    def items(self) -> ItemsView[str, Any]:
        return dict(self.named_children()).items()

    def pop(self, key: str) -> Any:
        module = self[key]
        delattr(self, key)
        return module

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(f"ModuleDict has no module {key!r}; it has {listing(self.keys())}")
        return vars(self)[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __contains__(self, key: str) -> bool:
        return isinstance(vars(self).get(key), Module)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())


class ParameterList(Module):
    """A list of parameters, named "0", "1" and so on. Arrays and Tensors become Parameters."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self.extend(() if values is None else values)

    def append(self, value: Any) -> Self:
        setattr(self, str(len(self)), _as_parameter(value))
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        for value in list(values):
            self.append(value)
        return self

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def __iter__(self) -> Iterator[Parameter]:
        return (value for value in vars(self).values() if isinstance(value, Parameter))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index]

    def __setitem__(self, index: int, value: Any) -> None:
        setattr(self, str(range(len(self))[index]), _as_parameter(value))

    def extra_repr(self) -> str:
        return ", ".join(str(list(parameter.whole_shape)) for parameter in self)


def _as_parameter(value: Any) -> Parameter:
    if not trees.is_array(value):
        raise ValueError(f"ParameterList: an item is a {kind_of(value)}, expected a Parameter")
    return value if isinstance(value, Parameter) else Parameter(value)
