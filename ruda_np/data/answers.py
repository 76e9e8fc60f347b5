"""From a conversation to its tokens, and to which of them the assistant has written."""

import itertools
import os
from collections.abc import Callable, Sequence

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.data.conversations import Conversation
from ruda_np.data.records import Tokens
from ruda_np.models import Tokenizer
from ruda_np.models.chat_templates import STAND_IN, ChatTemplate, Rendered
from ruda_np.models.messages import Message


def examples_of(
    template: ChatTemplate, conversations: Sequence[Conversation], *, special_tokens: bool
) -> list[Tokens]:
    """Each one's ids, of which the assistant's turns and their end tokens are targets."""
    found = [_with_answers(template, each, special_tokens) for each in conversations]
    texts, literal = [each.text for each, _ in found], [each.literal for each, _ in found]
    encoded = template.tokenizer._encode_marked(texts, literal)
    return [
        _example(template.tokenizer, ids, offsets, rendered.text, answers)
        for (ids, offsets), (rendered, answers) in zip(encoded, found, strict=True)
    ]


def _with_answers(
    template: ChatTemplate, conversation: Conversation, special_tokens: bool
) -> tuple[Rendered, list[tuple[int, int]]]:
    """The text, and where the answers lie in it.

    Templates move, trim and rewrite what they are given, so this asks the template itself: an
    answer is what changes if another takes its place. It begins earlier if the prompt for it
    ends earlier, since generation has to write all that follows the prompt.
    """
    given = [conversation.messages, conversation.variables]
    hide, show = template._disguise(given, special_tokens)
    turns, variables = hide(given)

    def render(messages: list[Message], prompts: bool = False) -> str:
        return show(template._text(messages, prompts, variables)).text

    try:
        whole = show(template._text(turns, False, variables))
        return whole, [
            _span(whole.text, turns, turn, render, template) for turn in conversation.answers()
        ]
    except ValueError as error:
        raise ValueError(f"{conversation.fields.place}: {error}") from None


def _span(
    text: str, turns: list[Message], turn: int, render: Callable[..., str], template: ChatTemplate
) -> tuple[int, int]:
    earlier, later, calls = turns[:turn], turns[turn + 1 :], turns[turn].get("tool_calls")
    stand_in, is_whole = {"role": "assistant", "content": STAND_IN}, True
    try:
        other = render([*earlier, stand_in, *later])
    except ValueError:
        if not calls:
            raise
        # Some templates take no tool's result without its call.
        later = list(itertools.dropwhile(lambda message: message["role"] != "user", later))
        other, is_whole = render([*earlier, stand_in, *later]), False
    before, shown, after = other.rpartition(STAND_IN)
    if not shown:
        raise ValueError(f"the chat template leaves out the answer in turn {turn}")
    if (
        calls
        and is_whole
        and text == render([*earlier, {**stand_in, "content": turns[turn]["content"]}, *later])
    ):
        raise ValueError(
            f"turn {turn} calls a tool, which the chat template does not show; choose one that "
            "does with `chat_template`, such as plain"
        )
    prompt = render(earlier, True)
    if not text.startswith(prompt):  # a template may write the last turn differently
        prompt = before.rstrip() + prompt[len(prompt.rstrip()) :]
    start = _shared_length(text, prompt)
    if is_whole:
        return start, len(text) - _shared_length(text[start:][::-1], after[::-1])
    ending = template._turn_end
    return start, text.find(ending, start) if ending and ending in text[start:] else len(text)


def _example(
    tokenizer: Tokenizer,
    ids: HostArray,
    offsets: HostArray,
    text: str,
    answers: list[tuple[int, int]],
) -> Tokens:
    ignored, ends = np.ones(len(ids), bool), np.maximum.accumulate(offsets[:, 1])
    end_ids = {*tokenizer._markers.values(), tokenizer.eos_id}
    for start, stop in answers:
        first, last = np.searchsorted(ends, [start, stop], side="right")
        ending = last
        while ending < len(ids) and ids[ending] not in end_ids:
            if text[max(stop, offsets[ending, 0]) : ends[ending]].strip():
                break
            ending += 1
        is_ended = ending < len(ids) and ids[ending] in end_ids
        # Without an end token, the answer's last token is the one that holds its last letter.
        last = ending + 1 if is_ended else np.searchsorted(ends, stop) + 1
        ignored[first:last] = False
    if not is_ended and tokenizer.eos_id is not None:
        # A template that ends no turn would teach a model never to stop.
        ids = np.append(ids[:last], tokenizer.eos_id)
        ignored = np.append(ignored[:last], False)
    ignored[0] = True
    return Tokens(ids, ignored=ignored)


def _shared_length(first: str, second: str) -> int:
    return len(second) if first.startswith(second) else len(os.path.commonprefix([first, second]))  # noqa: RUF071
