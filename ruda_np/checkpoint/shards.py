"""Shards: safetensors files, hashed in blocks so that any range can be read and trusted alone."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruda_np.backend import Array, as_dtype, to_host
from ruda_np.checkpoint.errors import CheckpointError, remedy
from ruda_np.common import safetensors
from ruda_np.common.files import new_file

BLOCK_BYTES = 1 << 20
DTYPE_NAMES = [dtype.name for dtype, code in safetensors.CODES.items() if "F8" not in code]


@dataclass(frozen=True)
class Shard:
    """What the manifest says of a file."""

    file: str
    bytes: int
    block_bytes: int
    sha256: list[str]


def write_shard(path: Path, arrays: Mapping[str, Array]) -> Shard:
    """Write arrays, flattened, to a new file and onto the disk. One at a time goes to the host."""
    keys = sorted(arrays, key=lambda key: -arrays[key].dtype.itemsize)
    layout = {key: (arrays[key].dtype, (arrays[key].size,)) for key in keys}
    hashes: list[Any] = []
    written = 0
    with new_file(path) as file:
        for content in safetensors.encode(layout, (to_host(arrays[key]) for key in keys)):
            file.write(content)
            while content:
                room = BLOCK_BYTES - written % BLOCK_BYTES
                if room == BLOCK_BYTES:
                    hashes.append(hashlib.sha256())
                hashes[-1].update(content[:room])
                written, content = written + len(content[:room]), content[room:]
    return Shard(path.name, written, BLOCK_BYTES, [block.hexdigest() for block in hashes])


def require_present(folder: Path, shard: Shard) -> None:
    path = folder / shard.file
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; {remedy(path)}")
    if (size := path.stat().st_size) != shard.bytes:
        raise _damaged(path, f"it has {size} bytes, expected {shard.bytes}")


def hold(folder: Path, shard: Shard) -> safetensors.OpenFile:
    """The shard's file, which stays readable when a later save removes it."""
    require_present(folder, shard)
    return safetensors.OpenFile(folder / shard.file)


class ShardReader:
    """A source of a shard's bytes, which gives out none that it has not checked."""

    def __init__(
        self, folder: Path, shard: Shard, held: safetensors.OpenFile | None = None
    ) -> None:
        if not held:
            require_present(folder, shard)
        self._held = held
        self.path, self.size, self._shard = folder / shard.file, shard.bytes, shard
        self._block_index, self._block = -1, memoryview(b"")
        try:
            self._entries, _ = safetensors.read_header(self)
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(f"{error}; {remedy(self.path)}") from None

    def entry(self, key: str, dtype: str, count: int) -> safetensors.TensorEntry:
        entry = self._entries.get(key)
        if not entry or (entry.code, entry.shape) != (safetensors.CODES[as_dtype(dtype)], (count,)):
            raise _damaged(self.path, f"it does not hold {key} as {count} values of {dtype}")
        return entry

    def read_into(self, offset: int, target: memoryview) -> None:
        while target:
            index, start = divmod(offset, self._shard.block_bytes)
            piece = self._checked_block(index)[start : start + len(target)]
            target[: len(piece)] = piece
            offset, target = offset + len(piece), target[len(piece) :]

    def _checked_block(self, index: int) -> memoryview:
        if index != self._block_index:
            start = index * self._shard.block_bytes
            count = min(self._shard.block_bytes, self.size - start)
            block = self._read(start, count)
            if (
                len(block) != count
                or hashlib.sha256(block).hexdigest() != self._shard.sha256[index]
            ):
                raise _damaged(self.path, f"bytes {start} to {start + count} fail their checksum")
            self._block_index, self._block = index, memoryview(block)
        return self._block

    def _read(self, start: int, count: int) -> bytes | bytearray:
        if self._held:
            self._held.read_into(start, memoryview(block := bytearray(count)))
            return block
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(count)


def _damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {how}; {remedy(path)}")
