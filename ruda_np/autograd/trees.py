"""Arrays inside nested tuples, lists and dicts, each named by its dotted path."""

from collections.abc import Callable
from typing import Any


def is_array(value: object) -> bool:
    """Whether this is a Tensor, or an array of any library."""
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type)


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """The same structure, with `function(path, leaf)` in place of each leaf."""

    def visit(key: object, child: Any) -> Any:
        return map_leaves(function, child, f"{path}.{key}" if path else str(key))

    if isinstance(tree, dict):
        return {key: visit(key, child) for key, child in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*map(visit, tree._fields, tree))
    if isinstance(tree, tuple | list):
        return type(tree)(visit(index, child) for index, child in enumerate(tree))
    return function(path, tree)


def map_arrays(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """Like `map_leaves`, for the leaves that are arrays."""
    return map_leaves(lambda path, leaf: function(path, leaf) if is_array(leaf) else leaf, tree)


def leaves(tree: Any) -> dict[str, Any]:
    """Every leaf, by path, in order."""
    found: dict[str, Any] = {}
    map_leaves(found.__setitem__, tree)
    return found


def arrays(tree: Any) -> dict[str, Any]:
    """Every array, by path, in order."""
    return {path: leaf for path, leaf in leaves(tree).items() if is_array(leaf)}
