"""Modules that hold other modules in order."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, overload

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
