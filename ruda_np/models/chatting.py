"""A model's answer in a conversation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ruda_np.models.chat_templates import ChatTemplate
from ruda_np.models.decoder import Decoder
from ruda_np.models.framing import end_tokens
from ruda_np.models.generation import generate


def chat(
    model: Decoder,
    messages: Sequence[Mapping[str, Any]],
    max_new_tokens: int = 256,
    *,
    special_tokens: bool = False,
    variables: Mapping[str, Any] | None = None,
    **options: Any,
) -> Iterator[str]:
    """The assistant's next turn, in pieces as it is made. Takes the options of `generate`.

    `variables` go to the model's chat template, as `tools` and `enable_thinking` do. The answer
    also ends where the model runs out of positions.
    """
    if not isinstance(model, Decoder) or model.tokenizer is None:
        raise ValueError("chat: expected a Decoder with a tokenizer, as models.load gives")
    template = ChatTemplate.of(model.tokenizer)
    ids = template.encode(messages, True, special_tokens=special_tokens, **variables or {})
    if limit := model.config.max_length:
        if len(ids) > limit:
            raise ValueError(
                f"the conversation has {len(ids)} tokens, and the model only {limit} positions; "
                "start a new one"
            )
        max_new_tokens = min(max_new_tokens, limit - len(ids) + 1)
    options.setdefault("stop_ids", [*end_tokens(model), template.end_id])
    tokens = generate(model, ids, max_new_tokens, **options)
    return _without_leading_space(model.tokenizer.stream(tokens, after=ids))


def _without_leading_space(pieces: Iterator[str]) -> Iterator[str]:
    """A template may leave the space after "Assistant:" to the model, and add it again later."""
    for piece in pieces:
        if start := piece.lstrip(" "):
            yield start
            break
    yield from pieces
