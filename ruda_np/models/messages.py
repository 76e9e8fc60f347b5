"""Messages, in the spellings that people give them."""

import json
import re
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
    **{name: name for name in ("system", "developer", "ipython")},
    "function_call": "assistant",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def checked_messages(turns: Any, what: str) -> list[Message]:
    """New ones, each with a `role` that templates know and a string as its `content`."""
    return [
        _message(turn, f"{what}[{number}]") for number, turn in enumerate(checked_list(turns, what))
    ]


def _message(turn: Any, what: str) -> Message:
    """ShareGPT says `from` and `value`. Parquet fills the keys that a turn lacks with nulls."""
    given = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    role = given.pop("role", None) or given.pop("from", None)
    if not isinstance(role, str) or not {*turn} & {"content", "value", "tool_calls"}:
        raise ValueError(f'{what} is {shown(turn)}, expected {{"role": ..., "content": ...}}')
    if role.strip().lower() not in _ROLES:
        raise ValueError(
            f"{what} has the role {role!r:.40}, expected system, user, assistant or tool"
        )
    content = given.pop("content") if "content" in given else given.pop("value", "")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(checked_string(part, f"{what}: the text of a part") for part in parts)
    return {
        **given,
        "role": _ROLES[role.strip().lower()],
        "content": checked_string(content, f"{what}'s content"),
    }


def checked_list(value: Any, what: str) -> list[Any]:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value or "[]", strict=False)
        except (ValueError, RecursionError):
            raise ValueError(f"{what} is {shown(value)}, expected a list in JSON") from None
    if not isinstance(value, list):
        raise ValueError(f"{what} is {shown(value)}, expected a list")
    return value


def checked_string(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} is {shown(value)}, expected a string")
    if half := _SURROGATE.search(value):
        raise ValueError(
            f"{what} holds \\u{ord(half[0]):x}, which is half a character; mend or remove it"
        )
    return value


def shown(value: Any) -> str:
    return f"{json.dumps(value, default=repr):.60}"
