"""Records of conversations, instructions and preferences, in the layouts of public data sets."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ruda_np.common.checks import listing
from ruda_np.data.records import Fields
from ruda_np.data.streams import NotData
from ruda_np.models.messages import Message, checked_list, checked_messages, shown

_TURNS = ("messages", "conversations", "conversation")
# Where there are both, the prompt is the instruction in some template.
_QUESTIONS = ("instruction", "prompt", "question", "query", "input")
_ANSWERS = ("completion", "output", "response", "answer")
FIELDS = (
    *(*_TURNS, *_QUESTIONS, *_ANSWERS, "chosen", "rejected", "label"),
    *("system", "system_prompt", "context", "history", "tools", "chat_template_kwargs"),
)

_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # as in the transcripts of HH-RLHF


class Conversation(NamedTuple):
    fields: Fields
    """Its record."""
    messages: list[Message]
    variables: dict[str, Any]
    """For the template, such as `tools`."""
    prompt_turns: int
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


def is_layout(names: Collection[str]) -> bool:
    has = set(names).intersection
    return bool(
        has(_TURNS) or len(has(("chosen", "rejected"))) == 2 or (has(_QUESTIONS) and has(_ANSWERS))
    )


def conversation_of(fields: Fields) -> Conversation | None:
    """None if the record has none. Of a preference it is the chosen one."""
    has = fields.given.intersection
    has_text = bool(has(["text"]) and str(fields.value["text"]).strip())
    has_turns = any(isinstance(fields.value[name], list) for name in has(_TURNS))
    # Beside a text, a question and its answer are mostly notes on it.
    if has_text and not (has_turns or has(("prompt", "instruction"))):
        return None
    if len(has(("chosen", "rejected"))) == 2 and (pair := pair_of(fields)):
        return pair.chosen
    if has(_TURNS):
        prompt, answers = [], _messages(fields, *_TURNS)
    elif has(_QUESTIONS) and has(_ANSWERS):
        prompt, answers = _prompt(fields), _answer(fields, *_ANSWERS)
    else:
        return None
    if (label := str(fields.value.get("label")).lower()) in ("true", "false"):
        fields.take("label")
    if label == "false":  # as KTO's data sets mark a bad answer
        prompt, answers = prompt + answers, []
    return _conversation(fields, prompt + answers, len(prompt))


def pair_of(fields: Fields) -> Pair | None:
    """`chosen` and `rejected` each follow the prompt, or are whole conversations."""
    if not fields.value.keys() >= {"chosen", "rejected"}:
        raise NotData(
            f"{fields.place}: the fields are {listing(fields.value, 12)}; expected prompt, chosen "
            "and rejected"
        )
    if not fields.given >= {"chosen", "rejected"}:
        return None
    sides = [_answer(fields, name) for name in ("chosen", "rejected")]
    if sides[0] and sides[0][0]["role"] == "assistant":
        prompt = _prompt(fields) if fields.given & {*_QUESTIONS} else _messages(fields, *_TURNS)
        if not prompt:
            raise ValueError(
                f"{fields.place}: there is no prompt; add one, or give whole conversations"
            )
        sides = [prompt + side for side in sides]
    same = [first == second for first, second in zip(*sides, strict=False)]
    shared = [*same, False].index(False)
    return Pair(*(_conversation(fields, side, shared) for side in sides))


def _conversation(fields: Fields, messages: list[Message], prompt_turns: int) -> Conversation:
    system = fields.string("system", "system_prompt")
    if system and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
        prompt_turns += 1
    variables = fields.take("chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise ValueError(
            f"{fields.place}: chat_template_kwargs is {shown(variables)}, expected an object"
        )
    if tools := checked_list(fields.take("tools") or [], f"{fields.place}: tools"):
        variables = {**variables, "tools": tools}
    return Conversation(fields, messages, variables, prompt_turns)


def _messages(fields: Fields, *names: str) -> list[Message]:
    name = fields.first(*names)
    return checked_messages(fields.take(name), f"{fields.place}: {name}") if name else []


def _prompt(fields: Fields) -> list[Message]:
    if isinstance(fields.take(*_QUESTIONS), list):
        return _messages(fields, *_QUESTIONS)
    question = fields.string(*_QUESTIONS)
    if transcript := _transcript(fields, question.removesuffix("\n\nAssistant:")):
        return transcript
    is_ready = fields.first(*_QUESTIONS) in ("prompt", "input")  # and so may hold the rest already
    for name in ("input", "context"):
        if (part := fields.string(name)) and not (is_ready and part in question):
            question = f"{question}\n\n{part}" if question else part
    what = f"{fields.place}: history"
    earlier = checked_list(fields.take("history") or [], what)
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in earlier):
        raise ValueError(f"{what} is {shown(earlier)}, expected pairs of a question and an answer")
    texts = [*(text for exchange in earlier for text in exchange), question]
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return checked_messages(turns, what)


def _answer(fields: Fields, *names: str) -> list[Message]:
    value, what = fields.take(*names), f"{fields.place}: {fields.first(*names)}"
    if isinstance(value, list | dict):
        return checked_messages(value if isinstance(value, list) else [value], what)
    text = fields.string(*names)
    return _transcript(fields, text) or [{"role": "assistant", "content": text}]


def _transcript(fields: Fields, text: str) -> list[Message]:
    parts = _SPEAKER.split(text)[1:] if text.startswith("\n\nHuman:") else []
    turns = [{"role": r, "content": t} for r, t in zip(parts[::2], parts[1::2], strict=True)]
    return checked_messages(turns, fields.place)
