"""Whether all ranks find the same model under a name."""

import hashlib
from contextlib import suppress
from pathlib import Path

from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.comm import Communicator
from ruda_np.comm.shared_files import digests_of, require_same_files
from ruda_np.common.safetensors import TensorEntry
from ruda_np.models.hf.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ruda_np.models.hf.origin import CONFIG_FILE, OTHER_FILES, TOKENIZER_FILES
from ruda_np.models.hf.weight_files import open_file, open_weights

_SMALL_FILES = (CONFIG_FILE, ADAPTER_CONFIG, *TOKENIZER_FILES, *OTHER_FILES)
_SAMPLED_BYTES = 512


def require_same_run(folder: Path, comm: Communicator) -> None:
    """Or that it is a run for no rank. A manifest has the checksums of its weights."""
    run = RunFolder.find(folder) or RunFolder(folder)
    names = [str(path.relative_to(run.path)) for path in (run.manifest_file, run.settings_file)]
    require_same_files(run.path, lambda path: digests_of(path, names), comm)


def require_same_model(folder: Path, comm: Communicator, *, weights: bool) -> None:
    """Weights are compared by the start of each tensor, which any training changes."""

    def digests(path: Path) -> dict[str, str]:
        return digests_of(path, _SMALL_FILES) | (_sampled_weights(path) if weights else {})

    require_same_files(folder, digests, comm)


def _sampled_weights(folder: Path) -> dict[str, str]:
    tensors, samples = list[TensorEntry](), dict[str, list[bytes]]()
    # The loader says what is wrong with a file.
    with suppress(OSError, ValueError):
        tensors += open_weights(folder).values()
    with suppress(OSError, ValueError):
        tensors += open_file(folder / ADAPTER_WEIGHTS).values()
    for tensor in tensors:
        sample = bytearray(min(_SAMPLED_BYTES, tensor.file.size - tensor.offset))
        tensor.file.read_into(tensor.offset, memoryview(sample))
        samples.setdefault(str(tensor.file.path.relative_to(folder)), []).append(bytes(sample))
    return {name: hashlib.sha256(b"".join(each)).hexdigest() for name, each in samples.items()}
