"""Run the `ruda-np` command in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from ruda_np.cli import main

BRIEF = ("--batch-size", 3, "--seq-len", 16, "--eval-rows", 5, "--sample-tokens", 0)
"""Flags for steps that take milliseconds."""

TINY = ("--hidden-size", 32, *BRIEF)
"""The same, with a narrow model of the default kind."""


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def run_cli(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit:
            return Outcome(exit.code, out.getvalue(), err.getvalue())


def succeed(*arguments):
    outcome = run_cli(*arguments)
    assert outcome.code == 0, outcome.err
    return outcome.out


def refusal(*arguments, code=2):
    """The message of a command that must fail with exactly one."""
    outcome = run_cli(*arguments)
    errors = [line for line in outcome.err.splitlines() if line.startswith("error: ")]
    assert (outcome.code, len(errors)) == (code, 1), outcome
    return errors[0]


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def column(run, name):
    return [line[name] for line in metrics(run) if name in line]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(run):
    """The bytes of a run's shards: its weights and its optimizer's state."""
    return [path.read_bytes() for path in sorted(Path(run).glob("checkpoint/*.safetensors"))]
