"""`ruda-np chat`"""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from ruda_np.cli._errors import InputError, bad_input, say_error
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

if TYPE_CHECKING:
    from ruda_np.comm import Communicator


def command(
    model: ModelName,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Answer this alone, and read no input.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system's message, which comes first.")
    ] = None,
    chat_template: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="plain, bare, a Jinja file or another model's.  [default: the model's, or plain]",
        ),
    ] = None,
    thinking: Annotated[
        bool | None,
        typer.Option(help="Tell a template that knows `enable_thinking`.", show_default=False),
    ] = None,
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most tokens in an answer.")
    ] = 512,
    temperature: Temperature = 0.7,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = 0,
    special_tokens: SpecialTokens = False,
    dtype: DType = "float32",
    device: Device = "cpu",
) -> None:
    """Talk to a model or a run, through its chat template.

    Each line of the input is a message, which goes on in the next if it ends in a backslash. /reset
    starts a new conversation, and /exit or the end of the input (Ctrl-D) leaves. At a terminal,
    Ctrl-C cuts an answer short, or drops what has been typed.
    """
    from ruda_np import models
    from ruda_np.cli._runs.opening import open_model, require_language_model
    from ruda_np.cli._runs.reading import use_template
    from ruda_np.comm import world
    from ruda_np.models.chat_templates import own_sources
    from ruda_np.training.preparation import read_weights

    with bad_input():
        comm = world()
        decoder = open_model(model, dtype=dtype, device=device, comm=comm).model
        require_language_model(decoder, model)
        use_template(decoder, chat_template, comm)
        if not own_sources(decoder.tokenizer) and comm.rank == 0:
            print(
                f"{model} has no chat template, so it may never have learnt to answer",
                file=sys.stderr,
            )
        read_weights(decoder, comm)
    is_live = prompt is None and comm.size == 1 and sys.stdin.isatty()
    opening = [{"role": "system", "content": system}] if system else []
    messages, answers = list(opening), 0
    for line in _lines(comm, is_live) if prompt is None else [prompt]:
        if prompt is None and line.strip() == "/reset":
            messages = list(opening)
            continue
        asked, answer = [*messages, {"role": "user", "content": line}], ""
        try:
            for piece in models.chat(
                decoder,
                asked,
                max_new_tokens,
                special_tokens=special_tokens,
                variables={} if thinking is None else {"enable_thinking": thinking},
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                seed=seed + answers,
            ):
                stream(piece)
                answer += piece
        except (ValueError, ImportError, FloatingPointError) as error:
            if not is_live:
                raise InputError(str(error)) from None
            say_error(str(error))
            continue
        except KeyboardInterrupt:
            if not is_live:
                raise
        say()
        messages, answers = [*asked, {"role": "assistant", "content": answer}], answers + 1


def _lines(comm: "Communicator", is_live: bool) -> Iterator[str]:
    """Rank 0 has the input."""
    if is_live:
        import readline  # noqa: F401 (importing it gives `input` its editing and history)

    comm.time_limit = None  # a person may think for long
    while True:
        line = comm.broadcast_value(_message(is_live) if comm.rank == 0 else "")
        if line.strip() == "/exit":
            return
        if line.strip():
            yield line


def _message(is_live: bool) -> str:
    lines: list[str] = []
    try:
        while not lines or lines[-1].endswith("\\"):
            sign = "  " if lines else "> "
            lines.append(input(sign if is_live else "").lstrip("\ufeff").rstrip("\r"))
    except EOFError:
        lines = lines or ["/exit"]
    except KeyboardInterrupt:
        if not is_live:
            raise
        say()
        return ""
    return "\n".join(line.removesuffix("\\") for line in lines)
