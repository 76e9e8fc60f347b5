"""From text files to rows of tokens, on all ranks together."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ruda_np.comm import Communicator, world
from ruda_np.common.checks import integer, kind_of, number
from ruda_np.data.batches import Windows, split, whole
from ruda_np.data.corpus import Corpus, open_corpus

if TYPE_CHECKING:
    from ruda_np.models import Tokenizer

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def load_text(
    data: Paths | None,
    tokenizer: "Tokenizer",
    seq_len: int,
    *,
    held_out: float = 0.05,
    eval_data: Paths | None = None,
    text_field: str = "text",
    special_tokens: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    exclude: Paths = (),
    comm: Communicator | None = None,
) -> tuple[Windows, Windows | None]:
    """The Datasets for training and for evaluation, whose batches are `TextBatch`es.

    `data` names text or JSON Lines files, folders or globs; None is Python's language reference.
    Its last `held_out` share is kept for evaluation, unless `eval_data` names other files. With
    neither, the second Dataset is None. Folders and globs pass over what lies in `exclude`.

    All ranks of `comm` call this; the default is all of the job's. Rank 0 tokenises into a cache.
    """
    seq_len = integer(1)("load_text", "seq_len", seq_len)
    held_out = number(at_least=0, below=1)("load_text", "held_out", held_out)
    if not hasattr(tokenizer, "encode_batch") or not hasattr(tokenizer, "fingerprint"):
        raise ValueError(
            f"load_text: tokenizer is a {kind_of(tokenizer)}, expected a models.Tokenizer, "
            "such as models.ByteTokenizer() or models.load_tokenizer(name)"
        )
    patterns, comm = _names(data), comm or world()
    if data is not None and not patterns:
        raise ValueError("load_text: data is empty, expected files, folders or globs")
    options = {
        "text_field": text_field,
        "special_tokens": special_tokens,
        "cache_dir": cache_dir and os.path.expanduser(cache_dir),  # noqa: PTH111
        "outside": list(map(Path, _names(exclude))),
    }
    corpus = shared_corpus("data", patterns, tokenizer, comm, **options)
    if eval_patterns := _names(eval_data):
        other = shared_corpus("eval_data", eval_patterns, tokenizer, comm, **options)
        return split(corpus, seq_len, 0)[0], whole(other, seq_len)
    training, rest = split(corpus, seq_len, held_out)
    return training, rest if held_out else None


def shared_corpus(
    argument: str, patterns: list[str], tokenizer: "Tokenizer", comm: Communicator, **options: Any
) -> Corpus:
    """Rank 0 tokenises. The others then find its cache, or fill their own if they share none."""
    for is_my_turn in (comm.rank == 0, comm.rank > 0):
        # Tokenising takes as long as the text is, so it is no sign of a rank that hangs.
        time_limit, comm.time_limit = comm.time_limit, None
        try:
            with comm.shared_errors():
                if is_my_turn:
                    corpus = open_corpus(patterns, tokenizer, **options)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"`{argument}`: {error}") from None
        finally:
            comm.time_limit = time_limit
    if len(set(comm.all_gather_values(corpus.digest))) > 1:
        raise ValueError(f"{corpus.name} is not the same text on all ranks; copy it to every node")
    return corpus


def _names(paths: Paths | None) -> list[str]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths or ()
    return list(map(os.path.expanduser, listed))
