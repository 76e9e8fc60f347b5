"""Modules that hold other modules in order."""

from collections.abc import Iterable, Iterator
from typing import Any, Self, overload

from ruda_np.nn.module import Module


class ModuleList(Module):
    """A list of modules, named "0", "1" and so on."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def append(self, module: Module) -> Self:
        self._put(len(self), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __iter__(self) -> Iterator[Any]:
        return (child for name, child in self.named_children() if name.isdigit())

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "ModuleList": ...
    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        part = Sequential() if isinstance(self, Sequential) else ModuleList()
        # Not through `append`, which would rename the parameters.
        vars(part).update((str(place), child) for place, child in enumerate(list(self)[index]))
        return part

    def __setitem__(self, index: int, module: Module) -> None:
        self._put(range(len(self))[index], module)

    def _put(self, index: int, module: Module) -> None:
        if not isinstance(module, Module):
            raise ValueError(
                f"{type(self).__name__}: item {index} is a {type(module).__name__}, expected a "
                "Module"
            )
        setattr(self, str(index), module)


class Sequential(ModuleList):
    """Calls its modules in order, each on the result of the one before."""

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
