"""The first float tensor among a call's arguments or results, which stands for them all."""

from collections.abc import Callable
from typing import Any, TypeAlias

from ruda_np.autograd import trees
from ruda_np.reference.frameworks import as_host_array

Args: TypeAlias = tuple[Any, ...]
Keywords: TypeAlias = dict[str, Any]


def is_float_array(value: object) -> bool:
    """Of any framework: each has "float" in the names of its float dtypes."""
    return trees.is_array(value) and "float" in str(getattr(value, "dtype", ""))


def on_host(tree: Any) -> Any:
    """The same structure, with a NumPy copy of each array."""
    return trees.map_arrays(lambda _, array: as_host_array(array), tree)


def count_floats(tree: Any) -> int:
    return sum(map(is_float_array, trees.leaves(tree).values()))


def first_float(result: Any) -> Any:
    return _search(result, (tuple, list, dict))[1]


def with_first_float(result: Any, change: Callable[[Any], Any]) -> Any:
    """A call's result, with `change` of its first float tensor if it has one."""
    path, value = _search(result, (tuple, list, dict))
    return result if value is None else _replaced(result, path, change(value))


def first_input(args: Args, kwargs: Keywords) -> Any:
    return _search((*args, *kwargs.values()), (tuple,))[1]


def with_first_input(
    args: Args, kwargs: Keywords, change: Callable[[Any], Any]
) -> tuple[Args, Keywords]:
    """The same for its arguments. A list or a dict may be a cache that the call writes to."""
    path, value = _search(values := (*args, *kwargs.values()), (tuple,))
    if value is not None:
        values = _replaced(values, path, change(value))
    return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))


def _search(tree: Any, containers: tuple[type, ...]) -> tuple[list[Any], Any]:
    """The keys that lead to the first float tensor, and that tensor; None if there is none."""
    if is_float_array(tree):
        return [], tree
    if any(isinstance(tree, kind) for kind in containers):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            path, found = _search(child, containers)
            if found is not None:
                return [key, *path], found
    return [], None


def _replaced(tree: Any, path: list[Any], value: Any) -> Any:
    if not path:
        return value
    changed = _replaced(tree[path[0]], path[1:], value)
    if changed is tree[path[0]]:
        return tree
    if type(tree) is dict:
        return {**tree, path[0]: changed}
    if isinstance(tree, dict):  # In place, to keep the class of a transformers result.
        tree[path[0]] = changed
        return tree
    items = [*tree[: path[0]], changed, *tree[path[0] + 1 :]]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
