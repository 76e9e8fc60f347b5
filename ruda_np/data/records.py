"""What a record holds: a text, a conversation, a pair of answers, or token ids."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.common.checks import listing
from ruda_np.data.formats import Record
from ruda_np.data.streams import NotData
from ruda_np.models.messages import Message, checked_list, checked_messages, checked_string, shown

IGNORED = -100

_TURNS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question")
_ANSWERS = ("completion", "output", "response", "answer")
_MASKS = ("completion_mask", "assistant_masks")
FIELDS = (
    *(*_TURNS, *_QUESTIONS, *_ANSWERS, "system", "input", "context", "history", "tools"),
    *("chosen", "rejected", "input_ids", "labels", "attention_mask", *_MASKS),
)
"""All that are read, beside the one with the text."""


class Tokens(NamedTuple):
    """A document's ids, or the next of them."""

    ids: HostArray
    starts_document: bool = True
    ignored: HostArray | None = None
    """The tokens that are no target. A document that has this is an example, and is never cut."""


class Conversation(NamedTuple):
    place: str
    messages: list[Message]
    tools: list[Any] | None = None
    prompt_turns: int = 0
    """The first messages, which are context even where they are the assistant's."""

    def answers(self) -> list[int]:
        """The turns to learn. A `weight` of 0 leaves one out, as in OpenAI's format."""
        return [
            turn
            for turn, message in enumerate(self.messages)
            if turn >= max(self.prompt_turns, 1)
            and message["role"] == "assistant"
            and message.get("weight") != 0
            and (message["content"].strip() or message.get("tool_calls"))
        ]


class Pair(NamedTuple):
    chosen: Conversation
    rejected: Conversation


def interpret(record: Record, text_field: str, *, chat: bool) -> str | Conversation | Tokens | None:
    """None if its fields are null. A `text_field` of the user's own is all that is read."""
    place, value = record.place, _object(record)
    if text_field != "text":
        return text_of(record, text_field)
    has = {name for name in value if value[name] is not None}
    # A question and its answer are often mere notes on a text.
    is_text = "text" in has and not has & {"prompt", "instruction"}
    if chat and (turns := next((name for name in _TURNS if name in has), None)):
        if "text" not in has or isinstance(value[turns], list):
            return _conversation(record, checked_messages(value[turns], f"{place}: {turns}"))
    elif chat and not is_text and has & {*_QUESTIONS} and has & {*_ANSWERS}:
        prompt, answer = _prompt(record), _answer(record, *(n for n in _ANSWERS if n in has))
        return _conversation(record, prompt + answer, len(prompt))
    elif chat and not is_text and has >= {"chosen", "rejected"}:
        return pair(record).chosen  # type: ignore[union-attr]
    if "input_ids" in has and ("text" not in has or has & {"labels", *_MASKS}):
        return _tokens(record)
    names = value.keys()
    is_known = names & {*_TURNS, "chosen"} or (names & {*_QUESTIONS} and names & {*_ANSWERS})
    if "text" not in names and ((chat and is_known) or "input_ids" in names):
        return None
    return _text(record, text_field, ", messages, prompt and completion, or instruction and output")


def pair(record: Record) -> Pair | None:
    """`chosen` and `rejected` each follow the prompt, or are whole conversations."""
    value = _object(record)
    if not value.keys() >= {"chosen", "rejected"}:
        raise NotData(
            f"{record.place}: the fields are {listing(value, 12)}; expected prompt, chosen and "
            "rejected"
        )
    if value["chosen"] is None or value["rejected"] is None:
        return None
    sides = [_answer(record, name) for name in ("chosen", "rejected")]
    if sides[0] and sides[0][0]["role"] == "assistant":
        sides = [_prompt(record) + side for side in sides]
    same = [first == second for first, second in zip(*sides, strict=False)]
    shared = [*same, False].index(False)
    return Pair(*(_conversation(record, side, shared) for side in sides))


def require_known_ids(ids: HostArray, vocab_size: int, place: str) -> None:
    if (unknown := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise NotData(
            f"{place} holds the id {unknown[0]}, expected 0 to {vocab_size - 1}; was it made with "
            "another tokenizer, or are its numbers of another `data_format`?"
        )


def text_of(record: Record, field: str) -> str | None:
    _object(record)
    return _text(record, field)


def _object(record: Record) -> Mapping[str, Any]:
    if not isinstance(record.value, dict):
        raise NotData(
            f"{record.place}: found {shown(record.value)}; expected an object, such as "
            '{"text": "..."}, or another `data_format`, such as json for an array'
        )
    return record.value


def _text(record: Record, field: str, others: str = "") -> str | None:
    place, value = record
    if field not in value:
        way = "choose one with `text_field`"
        for sign, form in ((";", "semicolon-csv"), ("\t", "tsv"), (",", "csv"), ("{", "jsonl")):
            if any(sign in name for name in value):
                way = f"the file looks like {form}, so set `data_format` to that"
        raise NotData(
            f"{place}: there is no field {field!r}{others}, only {listing(value, 12)}; {way}"
        )
    return (
        None
        if value[field] is None
        else checked_string(value[field], f"{place}: the field {field!r}")
    )


def _field(record: Record, name: str) -> str:
    """An answer may well be a number."""
    value = record.value.get(name)
    value = str(value) if type(value) in (int, float) else "" if value is None else value
    return checked_string(value, f"{record.place}: the field {name!r}")


def _conversation(record: Record, messages: list[Message], prompt_turns: int = 0) -> Conversation:
    system = _field(record, "system")
    if system and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
        prompt_turns += 1
    tools = checked_list(record.value.get("tools") or [], f"{record.place}: tools")
    return Conversation(record.place, messages, tools or None, prompt_turns)


def _prompt(record: Record) -> list[Message]:
    place, value = record
    name = next((name for name in _QUESTIONS if value.get(name) is not None), None)
    if name is None:
        raise ValueError(f"{place}: there is no prompt; add one, or give whole conversations")
    if isinstance(value[name], list):
        return checked_messages(value[name], f"{place}: {name}")
    earlier = checked_list(value.get("history") or [], f"{place}: history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in earlier):
        raise ValueError(f"{place}: history is {shown(earlier)}, expected [question, answer]s")
    # A ready prompt holds its input already.
    parts = [name] if name == "prompt" else [name, "input", "context"]
    question = "\n\n".join(filter(None, (_field(record, part) for part in parts)))
    texts = [*(text for exchange in earlier for text in exchange), question]
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return checked_messages(turns, f"{place}: history")


def _answer(record: Record, name: str, *_: str) -> list[Message]:
    value = record.value[name]
    if isinstance(value, list | dict):
        return checked_messages(
            value if isinstance(value, list) else [value], f"{record.place}: {name}"
        )
    return [{"role": "assistant", "content": _field(record, name)}]


def _tokens(record: Record) -> Tokens | None:
    place, value = record

    def column(name: str, length: int | None = None) -> HostArray:
        items = checked_list(value[name], f"{place}: {name}")
        if not all(isinstance(item, int) and abs(item) < 1 << 63 for item in items):
            raise ValueError(f"{place}: {name} is {shown(items)}, expected a list of integers")
        if length not in (None, len(items)):
            raise ValueError(f"{place}: {name} has {len(items)} items, and input_ids {length}")
        return np.array(items, np.int64)

    ids, ignored = column("input_ids"), None
    # A single label is a class, of another task.
    if isinstance(value.get("labels"), list | str):
        labels = column("labels", len(ids))
        ignored = labels == IGNORED
        if (labels != ids)[~ignored].any():
            raise ValueError(
                f"{place}: labels differ from input_ids; expected each to be its own token or "
                f"{IGNORED}, not shifted"
            )
    for name in _MASKS:
        if value.get(name) is not None:
            ignored = (column(name, len(ids)) == 0) | (False if ignored is None else ignored)
    if value.get("attention_mask") is not None:
        real = column("attention_mask", len(ids)) != 0
        ids, ignored = ids[real], None if ignored is None else ignored[real]
    if ignored is not None and len(ignored):
        ignored[0] = True
    is_empty = not len(ids) or (ignored is not None and ignored.all())
    return None if is_empty else Tokens(ids, ignored=ignored)
