"""`ruda-np generate`"""

from typing import Annotated

import typer

from ruda_np.cli._errors import InputError, bad_input
from ruda_np.cli._options import (
    Device,
    DType,
    ModelName,
    Seed,
    SpecialTokens,
    Temperature,
    TopK,
    TopP,
)
from ruda_np.comm.console import say, stream

_NEW_TOKENS = 128


def command(
    model: ModelName,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")] = "",
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="The most tokens to add.  [default: 128, or as many as fit]"
        ),
    ] = None,
    temperature: Temperature = 0.8,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = 0,
    special_tokens: SpecialTokens = False,
    dtype: DType = "float32",
    device: Device = "cpu",
) -> None:
    """Continue a prompt, printing the text as it is made."""
    from ruda_np import models
    from ruda_np.cli._runs.opening import open_model, require_language_model
    from ruda_np.comm import world
    from ruda_np.training.preparation import read_weights

    with bad_input():
        comm = world()
        decoder = open_model(model, dtype=dtype, device=device, comm=comm).model
        require_language_model(decoder, model)
        if max_new_tokens is None:
            max_new_tokens = _NEW_TOKENS
            if limit := decoder.config.max_length:
                # One position is left for a start token.
                used = len(decoder.tokenizer.encode(prompt, special_tokens=special_tokens)) + 1
                max_new_tokens = max(1, min(max_new_tokens, limit - used))
        pieces = models.generate_text(
            decoder,
            prompt,
            max_new_tokens,
            special_tokens=special_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        read_weights(decoder, comm)
    stream(prompt)
    try:
        for piece in pieces:
            stream(piece)
    except FloatingPointError as error:
        raise InputError(str(error)) from None
    finally:
        say("")
