"""Turn documents of any length into tokens, in bounded memory."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ruda_np.data.answers import examples_of
from ruda_np.data.conversations import Conversation, Pair
from ruda_np.data.documents import Document, Item, Reading
from ruda_np.data.records import Tokens
from ruda_np.models import Tokenizer
from ruda_np.models.chat_templates import ChatTemplate
from ruda_np.models.framing import Framing

_CONVERSATIONS_AT_ONCE = 32
_SPAN_CHARACTERS = 1 << 14
_BATCH_CHARACTERS = 1 << 18
_CONTEXT_CHARACTERS = 64
# Tokenizers merge within words and within runs of space, but not from a word's end onwards.
# The second pattern is for scripts without spaces, and for numbers.
_LAST_WORD_ENDS = (
    re.compile(r".*[^\W_](?=\s)", re.DOTALL),
    re.compile(r".*[^\W_](?=[.,;:!?。、，])", re.DOTALL),
)


class _Span(NamedTuple):
    text: str
    context: str
    """The end of the span before it. Empty at the start of a document."""
    ends_document: bool


def tokenize(
    items: Iterable[Item], tokenizer: Tokenizer, framing: Framing, reading: Reading
) -> Iterator[Tokens]:
    group: Any
    for kind, group in itertools.groupby(items, _kind):
        if kind is Tokens:
            yield from group
        elif kind:
            yield from _chat_tokens(group, tokenizer, reading)
        else:
            end = framing.end if reading.special_tokens and reading.run_format > 1 else None
            spelling = None if end is None else tokenizer.decode([end])
            spans = (span for text in group for span in _spans(text, spelling))
            yield from _text_tokens(spans, tokenizer, framing, reading.special_tokens)


def _kind(item: Item) -> type | None:
    return type(item) if isinstance(item, Tokens | Conversation | Pair) else None


def _chat_tokens(
    items: Iterable[Conversation | Pair], tokenizer: Tokenizer, reading: Reading
) -> Iterator[Tokens]:
    template = ChatTemplate.of(tokenizer, date=reading.chat_date)
    rest = (side for item in items for side in (item if isinstance(item, Pair) else [item]))
    while batch := list(itertools.islice(rest, _CONVERSATIONS_AT_ONCE)):
        yield from examples_of(template, batch, special_tokens=reading.special_tokens)


def _text_tokens(
    all_spans: Iterable[_Span], tokenizer: Tokenizer, framing: Framing, special_tokens: bool
) -> Iterator[Tokens]:
    """A document has the tokens that it would get as one string, in its frame."""
    for spans in _batched(all_spans):
        texts = [span.context + span.text for span in spans]
        encoded = tokenizer.encode_batch(texts, special_tokens=special_tokens)
        for span, tokens in zip(spans, encoded, strict=True):
            if span.context:
                # Some tokenizers add a space at the start of a string. The context takes it.
                lead = tokenizer.encode(span.context, special_tokens=special_tokens)
                if np.array_equal(tokens[: len(lead)], lead):
                    tokens = tokens[len(lead) :]
                else:
                    tokens = tokenizer.encode(span.text, special_tokens=special_tokens)
            else:
                tokens = framing.started(tokens)
            yield Tokens(framing.ended(tokens) if span.ends_document else tokens, not span.context)


def _spans(document: Document, end_spelling: str | None) -> Iterator[_Span]:
    """A document that spells its own end has nothing after it, not even a file's last line end."""
    context = rest = ""
    for piece in document:
        text, start = rest + piece, 0
        while len(text) - start > _SPAN_CHARACTERS:
            limit = start + _SPAN_CHARACTERS
            ends = (pattern.match(text, start, limit) for pattern in _LAST_WORD_ENDS)
            cut = next((end.end() for end in ends if end), limit)
            yield _Span(text[start:cut], context, False)
            context, start = text[max(start, cut - _CONTEXT_CHARACTERS) : cut], cut
        rest = text[start:]
    is_ended = end_spelling and rest.rstrip().endswith(end_spelling)
    yield _Span(rest.rstrip() if is_ended else rest, context, True)


def _batched(spans: Iterable[_Span]) -> Iterator[list[_Span]]:
    batch, characters = [], 0
    for span in spans:
        batch.append(span)
        characters += len(span.text) + _CONTEXT_CHARACTERS
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
