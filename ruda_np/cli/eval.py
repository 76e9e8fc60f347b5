"""`ruda-np eval`"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any, TypeVar

import typer

from ruda_np.cli._errors import InputError, bad_input
from ruda_np.cli._flags import with_flags
from ruda_np.cli._options import ModelName
from ruda_np.cli._runs.setting_fields import flag
from ruda_np.cli._runs.settings import READING, RunSettings
from ruda_np.comm.console import say
from ruda_np.common.checks import Constraint, integer, number

_Number = TypeVar("_Number", int, float)

_FOR_TEXT = (*READING, "seq_len", "batch_size", "eval_rows")
_SETTINGS = (*_FOR_TEXT, "seed", "dtype", "device", "tensor_parallel", "context_parallel")
_LENGTHS, _DEPTHS, _TRIALS = "512,1024", "0,0.25,0.5,0.75,1", 5
_OTHERWISE = {
    "data": {"shown": "the held-out part of a run's data, or of Python's language reference"},
    "seq_len": {
        "shown": "a run's own, or 128; enough for the conversations of --data",
        "group": "Data",
    },
    "batch_size": {
        "help": "Rows at a time, over all ranks.",
        "shown": "a run's own, or 12",
        "group": "Hardware",
    },
    "eval_rows": {
        "help": "Read at most this many rows, evenly spread.",
        "shown": "all",
        "group": "Data",
    },
    "seed": {"help": "Decides the keys.", "group": "Passkey"},
    "dtype": {"help": "The dtype of weights and activations."},
}


def _passkey_option(metavar: str, help: str, default: object, **bounds: Any) -> Any:
    text = f"{help}  [default: {default}]"
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Passkey", **bounds)


@with_flags(RunSettings, only=_SETTINGS, otherwise=_OTHERWISE)
def command(
    model: ModelName,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    passkey: Annotated[
        bool,
        typer.Option(help="Test recall instead.", show_default=False, rich_help_panel="Passkey"),
    ] = False,
    lengths: Annotated[
        str | None, _passkey_option("N,N", "Tokens in a prompt and its answer.", _LENGTHS)
    ] = None,
    depths: Annotated[
        str | None, _passkey_option("X,X", "The share of the filler before the key.", _DEPTHS)
    ] = None,
    trials: Annotated[
        int | None,
        _passkey_option("N", "Keys at each length and depth.", _TRIALS, min=1, max=10**4),
    ] = None,
    **flags: Any,
) -> None:
    """Measure a model's loss and perplexity on text, or its recall.

    The text is cut into rows, and each token is predicted from those before it in its row and its
    document. The loss is the mean cross entropy, in nats a token.

    --passkey hides a key of five digits in filler text, and asks the model for it.
    """
    if passkey:
        _refuse(
            {name: flags[name] for name in _FOR_TEXT}, "has no use with --passkey; leave it out"
        )
        _test_recall(model, flags, lengths, depths, trials or _TRIALS, as_json)
    else:
        unused = {"lengths": lengths, "depths": depths, "trials": trials, "seed": flags["seed"]}
        _refuse(unused, "needs --passkey")
        _measure_loss(model, flags, as_json)


def _measure_loss(model: str, flags: Mapping[str, Any], as_json: bool) -> None:
    from ruda_np.cli._runs.evaluation import Evaluation
    from ruda_np.comm import world
    from ruda_np.models.scoring import require_finite
    from ruda_np.training.progress import Bar

    with bad_input():
        evaluation = Evaluation(model, flags, world())
    with _broken(model), Bar(0, evaluation.rows) as bar:
        score = evaluation.run(bar.update)
        require_finite("the loss", score.loss)
        require_finite(f"at a loss of {score.loss:.4g}, the perplexity", score.perplexity)
    if as_json:
        say(json.dumps(asdict(score)))
    else:
        say(f"loss {score.loss:.4f}  perplexity {score.perplexity:.4f}  tokens {score.tokens:,}")


def _test_recall(
    model: str,
    flags: Mapping[str, Any],
    lengths: str | None,
    depths: str | None,
    trials: int,
    as_json: bool,
) -> None:
    from ruda_np.cli._runs.passkey import PasskeyTest
    from ruda_np.comm import world
    from ruda_np.training.progress import Bar

    with bad_input():
        test = PasskeyTest(
            model,
            flags,
            world(),
            lengths=_numbers("lengths", lengths, _LENGTHS, int, integer(1, 2**24)),
            depths=_numbers("depths", depths, _DEPTHS, float, number(at_least=0, at_most=1)),
            trials=trials,
        )
    with _broken(model), Bar(0, test.prompts) as bar:
        results = test.run(bar.update)
    if as_json:
        rows = [each._asdict() for each in results]
        say(json.dumps({"trials": test.trials, "seed": test.seed, "results": rows}))
    else:
        say(test.table(results))


def _numbers(
    name: str,
    text: str | None,
    default: str,
    parse: Callable[[str], _Number],
    accepted: Constraint[_Number],
) -> list[_Number]:
    try:
        words = (default if text is None else text).split(",")
        return [accepted(None, name, parse(word)) for word in words]
    except ValueError:
        raise ValueError(
            f"{flag(name)} is {text!r}, expected a list such as {default}, each item "
            f"{accepted.expected}"
        ) from None


def _refuse(flags: Mapping[str, Any], reason: str) -> None:
    for name, value in flags.items():
        if value not in (None, []):
            raise InputError(f"{flag(name)} {reason}")


@contextmanager
def _broken(model: str) -> Iterator[None]:
    try:
        yield
    except FloatingPointError as error:
        raise InputError(f"{model}: {error}") from None
