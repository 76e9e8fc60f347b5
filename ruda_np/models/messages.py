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
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def checked_messages(turns: Any, what: str) -> list[Message]:
    """New ones, each with a `role` that templates know and a string as its `content`."""
    return [
        _message(turn, f"{what}[{number}]") for number, turn in enumerate(checked_list(turns, what))
    ]


def _message(turn: Any, what: str) -> Message:
    """ShareGPT says `from` and `value`."""
    given = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    role = given.pop("role", None) or given.pop("from", None)
    if not isinstance(role, str) or not {*turn} & {
        "content",
        "value",
        "tool_calls",
        "function_call",
    }:
        raise ValueError(f'{what} is {shown(turn)}, expected {{"role": ..., "content": ...}}')
    if role.strip().lower() not in _ROLES:
        raise ValueError(
            f"{what} has the role {role!r:.40}, expected system, user, assistant or tool"
        )
    role = role.strip().lower()
    content = given.pop("content") if "content" in given else given.pop("value", "")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(checked_string(part, f"{what}: the text of a part") for part in parts)
    calls = given.pop("tool_calls", None) or given.pop("function_call", None)
    if role.endswith("_call") and not calls:
        calls, content = content, ""
    if calls:
        given["tool_calls"] = _tool_calls(calls, f"{what}'s call")
    return {**given, "role": _ROLES[role], "content": checked_string(content, f"{what}'s content")}


def _tool_calls(value: Any, what: str) -> list[Any]:
    """As templates expect them: each with a `function`, whose `arguments` are an object."""
    calls, value = [], _parsed(value, what)
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict):
            raise ValueError(f'{what} is {shown(call)}, expected {{"name": ..., "arguments": ...}}')
        if isinstance(arguments := function.get("arguments"), str):
            function = {**function, "arguments": _parsed(arguments or "{}", f"{what}'s arguments")}
        calls.append(
            {**(call if "function" in call else {"type": "function"}), "function": function}
        )
    return calls


def _parsed(value: Any, what: str, expected: str = "an object") -> Any:
    """A string stands for what it spells in JSON, as a table's cell must."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{what} is {shown(value)}, expected {expected} in JSON") from None


def checked_list(value: Any, what: str) -> list[Any]:
    value = [] if value == "" else _parsed(value, what, "a list")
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
