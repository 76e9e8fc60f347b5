"""`ruda-np eval`"""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from ruda_np.cli._errors import bad_input
from ruda_np.cli._flags import with_flags
from ruda_np.cli._options import ModelName
from ruda_np.cli._runs.settings import READING, RunSettings
from ruda_np.comm.console import say

_SETTINGS = (*READING, "seq_len", "batch_size", "eval_rows", "dtype", "device", "tensor_parallel")
_OTHERWISE = {
    "data": {"shown": "the held-out part of a run's data, or of Python's language reference"},
    "seq_len": {"shown": "a run's own, or 128", "group": "Data"},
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
    "dtype": {"help": "The dtype of weights and activations."},
}


@with_flags(RunSettings, only=_SETTINGS, otherwise=_OTHERWISE)
def command(
    model: ModelName,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    **flags: Any,
) -> None:
    """Measure a model's loss and perplexity on text.

    The text is cut into rows, and each token is predicted from those before it in its row and its
    document. The loss is the mean cross entropy, in nats a token.
    """
    from ruda_np.cli._runs.evaluation import Evaluation
    from ruda_np.comm import world
    from ruda_np.training.metrics import finite_or_null
    from ruda_np.training.progress import Bar

    with bad_input():
        evaluation = Evaluation(model, flags, world())
    with Bar(0, evaluation.rows) as bar:
        score = evaluation.run(bar.update)
    if as_json:
        say(json.dumps(finite_or_null(asdict(score))))
    else:
        say(f"loss {score.loss:.4f}  perplexity {score.perplexity:.4f}  tokens {score.tokens:,}")
