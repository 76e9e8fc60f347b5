"""Finding layers and weights that a module holds where `parameters()` does not look."""

import itertools
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

CONTAINERS = (list, tuple, dict, set, frozenset, deque, SimpleNamespace)

# A module may also keep long lists of data, which are not worth a search at each step.
_MAX_ITEMS, _MAX_DEPTH = 16, 3


def items_in(container: Any, depth: int = 1) -> Iterator[Any]:
    """The first items of nested containers."""
    container = vars(container) if isinstance(container, SimpleNamespace) else container
    items = container.values() if isinstance(container, dict) else container
    for item in itertools.islice(items, _MAX_ITEMS):
        if not isinstance(item, CONTAINERS):
            yield item
        elif depth < _MAX_DEPTH:
            yield from items_in(item, depth + 1)
