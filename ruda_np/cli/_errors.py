"""Failures that get one message and no traceback. Any other exception is a bug, and shows one."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ruda_np.backend import BackendError
from ruda_np.comm import CommunicationError, world
from ruda_np.comm.console import is_root, printable
from ruda_np.comm.faults import abort_job
from ruda_np.comm.lost_output import guarding_output

_PATIENCE_SECONDS = 20
_ARGUMENT = re.compile(
    r"`(out|resume|overwrite|data|eval_data|text_field|cache_dir|seq_len|steps|batch_size|seed|lr"
    r"|chat_template|data_format|encoding|exact|micro_batch_size|tensor_parallel"
    r"|resume_from|context_parallel|replicas|recompute|dtype)(?:=True)?`"
)


class CommandError(Exception):
    """The command could not finish, for a reason outside the program."""

    status = 1


class InputError(CommandError):
    """The command was given something that it cannot use."""

    status = 2


@contextmanager
def bad_input() -> Iterator[None]:
    """Put this round the reading of the user's input, and not round the real work."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (ValueError, OSError, ImportError, BackendError, CommunicationError) as error:
        raise InputError(_describe(error)) from error


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return in_flags(str(error))


def in_flags(message: str) -> str:
    """The library's message, with flags in place of the arguments that have one."""
    message = re.sub(r"`resume_from=(\w+)`", r"--resume-from \1", message)
    return _ARGUMENT.sub(lambda found: "--" + found[1].replace("_", "-"), message)


def say_error(message: str) -> None:
    with guarding_output():  # the exit status must tell what the message cannot
        print(f"error: {printable(message)}", file=sys.stderr, flush=True)


def fail_together(message: str | None = None) -> None:
    """Show the message once for the whole job. If this rank fails alone, end the others."""
    line = f"error: {printable(message or 'stopped')}\n"
    try:
        comm = world()
    except (CommunicationError, ValueError):
        # With no way to talk, the others leave rank 0 time to speak before the launcher ends it.
        time.sleep(0 if is_root() else 1)
    else:
        if comm.size > 1 and not _all_ranks_arrive():
            abort_job(f"rank {comm.rank}: {line}")
    if message and is_root():
        say_error(message)


def _all_ranks_arrive() -> bool:
    """Nothing else uses MPI's own world, so this barrier cannot match another collective."""
    from mpi4py import MPI

    request, deadline = MPI.COMM_WORLD.Ibarrier(), time.monotonic() + _PATIENCE_SECONDS
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
