"""Models by name: the folder of a run, a Hugging Face folder or a name on the hub."""

import os
from typing import Any

from ruda_np.backend import DTypeLike, as_float_dtype, backend_for
from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.comm import Communicator
from ruda_np.models.hf import loading as hugging_face
from ruda_np.models.hf.origin import as_path
from ruda_np.models.runs import architecture_folder, open_model
from ruda_np.models.tokenization import Tokenizer


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    comm: Communicator | None = None,
) -> Any:
    """A trained Decoder or Encoder, in eval mode, from a run, a folder or a name on the hub.

    Names and shapes are checked now. Values are read when first used, so after `fully_shard` a
    rank reads only its own slices. With `comm` all ranks call this, and rank 0 downloads.
    A PEFT LoRA adapter, or a LoRA run, gives its base model with the adapter merged in. A run in
    half precision gives its float32 masters to any other `dtype`, as far as that holds them.
    """
    as_float_dtype(dtype), backend_for(device)
    comm = comm or Communicator()
    return open_model(name_or_folder, dtype, device, comm, masters_for=dtype).merged()


def from_config(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    comm: Communicator | None = None,
) -> Any:
    """The architecture and the tokenizer of anything that `load` opens, with new weights."""
    source = _with_config(name_or_folder)
    return hugging_face.from_config(source, dtype, device, comm or Communicator())


def load_tokenizer(
    name_or_folder: str | os.PathLike[str], *, comm: Communicator | None = None
) -> Tokenizer:
    """The tokenizer of a run, a folder or a name on the hub, whatever its model's architecture."""
    return hugging_face.load_tokenizer(_with_config(name_or_folder), comm or Communicator())


def _with_config(name: str | os.PathLike[str]) -> str | os.PathLike[str]:
    folder = RunFolder.find(as_path(name))
    return architecture_folder(folder) if folder else name
