"""JSON objects from files, with errors that name the file and the key."""

import itertools
import json
import reprlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 80


def brief(value: object) -> str:
    """A value from a file, short enough for a message."""
    return _BRIEF.repr(value)


def listing(names: Collection[str], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(brief, itertools.islice(names, most))) + more


class Settings(Mapping[str, Any]):
    def __init__(self, values: Mapping[str, Any], where: str, prefix: str = "") -> None:
        self._values, self.where, self._prefix = values, where, prefix

    @classmethod
    def parse(cls, data: bytes, where: str) -> Self:
        """From JSON in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
        try:
            values = json.loads(data, object_pairs_hook=_without_contradictions)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ValueError(f"{where} holds {brief(values)}, expected a JSON object")
        return cls(values, where)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes(), str(path))

    def section(self, key: str) -> "Settings":
        """The object under a key; an empty one if the key is absent or null."""
        values = {} if self.get(key) is None else self[key]
        if not isinstance(values, dict):
            raise self.refusal(key, "a JSON object")
        return Settings(values, self.where, f"{self._prefix}{key}.")

    def over(self, defaults: Mapping[str, Any]) -> "Settings":
        return Settings({**defaults, **self}, self.where, self._prefix)

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        return Settings({**self, **changes}, self.where, self._prefix)

    def integer(self, key: str, minimum: int, maximum: int) -> int:
        value = self.get(key)
        if type(value) is not int or not minimum <= value <= maximum:
            raise self.refusal(key, f"an integer from {minimum} to {maximum}")
        return value

    def require(self, key: str, *supported: Any) -> None:
        """Refuse a setting that is present with any other value."""
        if key in self and self[key] not in supported:
            raise self.refusal(
                key, f"{' or '.join(map(json.dumps, supported))}: no other is supported"
            )

    def refusal(self, key: str, expected: str) -> ValueError:
        found = brief(self[key]) if key in self else "missing"
        return ValueError(f"{self.where}: {self._prefix}{key} is {found}, expected {expected}")

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def as_json(values: Mapping[str, Any]) -> bytes:
    return json.dumps(dict(values), indent=2, sort_keys=True).encode() + b"\n"


def _without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"{brief(key)} is given twice, with different values")
        values[key] = value
    return values
