"""manifest.json: what a checkpoint holds and where. docs/checkpoints.md defines the format."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ruda_np.backend import Shape, as_dtype
from ruda_np.checkpoint.errors import CheckpointError, remedy
from ruda_np.checkpoint.shards import DTYPE_NAMES, Shard
from ruda_np.comm import Partition
from ruda_np.common import checks
from ruda_np.common.json_files import JsonObject

FILE_NAME = "manifest.json"
FORMAT, VERSION = "ruda-np checkpoint", 1
SHARD_NAME = re.compile(r"shard-([0-9]{1,18})-([0-9]{1,9})\.safetensors")
RANDOM_KEYS = ("seed", "parameters_drawn", "masks_drawn")

_DTYPE = checks.one_of(*DTYPE_NAMES)
_WHOLE_NUMBER = checks.Constraint[int]("a whole number", checks.is_integer)
_MAX_COUNT = 2**63 - 1


@dataclass(frozen=True)
class StoredState:
    step: int
    arrays: dict[str, str]
    """Each array's dtype. They are cut as the tensor is."""

    replicated: dict[str, tuple[str, Shape]] = field(default_factory=dict)
    """The dtype and the shape of each array that lies whole in the shard of part 0."""


@dataclass(frozen=True)
class TensorRecord:
    """What the manifest says of a parameter or a buffer."""

    dtype: str
    trainable: bool
    partition: Partition
    files: list[int]
    """The shard that holds each part. Empty if an adapter-only checkpoint leaves it to its base."""
    optimizer: StoredState | None


@dataclass(frozen=True)
class StoredOptimizer:
    parameters: list[str]
    record: dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    shards: tuple[Shard, ...]
    tensors: dict[str, TensorRecord]
    optimizer: StoredOptimizer | None
    random: dict[str, int]
    base_id: str | None
    extra: Any


def shard_name(generation: int, rank: int) -> str:
    return f"shard-{generation}-{rank:05}.safetensors"


def array_key(tensor: str, state: str | None = None) -> str:
    """The key in a shard of a tensor's values, or of one array of its optimizer state."""
    return f"model/{tensor}" if state is None else f"optimizer/{state}/{tensor}"


def encode(manifest: Manifest) -> bytes:
    content = asdict(manifest)
    for name, tensor in content["tensors"].items():
        tensor["partition"] = manifest.tensors[name].partition.to_json()
        if (state := tensor["optimizer"]) and (replicated := state.pop("replicated")):
            state["replicated"] = {
                key: {"dtype": dtype, "shape": shape} for key, (dtype, shape) in replicated.items()
            }
    return seal({"format": FORMAT, "version": VERSION, **content})


def seal(content: dict[str, Any]) -> bytes:
    return json.dumps({**content, "sha256": _checksum(content)}, indent=1).encode() + b"\n"


def _checksum(content: Mapping[str, Any]) -> str:
    fields = {key: value for key, value in content.items() if key != "sha256"}
    canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; expected a folder that checkpoint.save wrote")
    try:
        return _manifest(JsonObject.parse(path.read_bytes(), str(path)))
    except ValueError as error:
        is_damaged = str(error).startswith((f"{path} is damaged", f"{path} is not valid JSON"))
        raise CheckpointError(f"{error}; {remedy(path)}" if is_damaged else str(error)) from None
    except RecursionError:
        raise CheckpointError(f"{path} is damaged: it is nested too deeply") from None


def _manifest(file: JsonObject) -> Manifest:
    if file.get("format") != FORMAT:
        raise ValueError(f'{file.where} is not a checkpoint\'s manifest: no "format": "{FORMAT}"')
    if file.get("version") != VERSION:
        raise file.refusal("version", f"{VERSION}; a newer ruda-np may read it")
    root = JsonObject(file, f"{file.where} is damaged")
    if root.get("sha256") != _checksum(root):
        raise ValueError(f"{root.where}: it fails its checksum")

    shards = tuple(map(_shard, root.sections("shards")))
    base_id = root.value("base_id", checks.optional(checks.TEXT))
    records = root.section("tensors")
    tensors = {name: _tensor(records.section(name), len(shards), base_id) for name in records}
    declared = sum(map(_stored_bytes, tensors.values()))
    if declared > (present := sum({shard.file: shard.bytes for shard in shards}.values())):
        raise ValueError(
            f"{root.where}: its tensors take {declared} bytes, but its shards have {present}"
        )
    optimizer = None
    if root.get("optimizer") is not None:
        stored = root.section("optimizer")
        names = list(stored.value("parameters", checks.each(checks.TEXT)))
        if not tensors.keys() >= {*names}:
            raise stored.refusal("parameters", "the names of tensors")
        optimizer = StoredOptimizer(names, dict(stored.section("record")))
    random = {key: root.section("random").value(key, _WHOLE_NUMBER) for key in RANDOM_KEYS}
    return Manifest(shards, tensors, optimizer, random, base_id, root.get("extra"))


def _shard(fields: JsonObject) -> Shard:
    if not SHARD_NAME.fullmatch(fields.value("file", checks.TEXT)):
        raise fields.refusal("file", f"a name such as {shard_name(1, 0)}")
    size, block = fields.integer("bytes", 0), fields.integer("block_bytes", 1)
    hashes = list(fields.value("sha256", checks.each(checks.TEXT)))
    if len(hashes) != -(-size // block):
        raise fields.refusal("sha256", "a checksum for each block")
    return Shard(fields["file"], size, block, hashes)


def _tensor(fields: JsonObject, shard_count: int, base_id: str | None) -> TensorRecord:
    try:
        partition = Partition.from_json(fields.get("partition"))
    except ValueError as error:
        raise fields.refusal("partition", f"a valid one: {error}") from None
    state = None
    if fields.get("optimizer") is not None:
        stored = fields.section("optimizer")
        arrays = stored.section("arrays")
        dtypes = {key: arrays.value(key, _DTYPE) for key in arrays}
        whole = stored.section("replicated")
        replicated = {key: _dtype_and_shape(whole.section(key)) for key in whole}
        state = StoredState(stored.integer("step", 0, _MAX_COUNT), dtypes, replicated)
    files = list(fields.value("files", checks.each(checks.integer(0, shard_count - 1))))
    if (files or state or not base_id) and not len(files) == len(set(files)) == partition.parts:
        raise fields.refusal("files", f"a different shard for each of {partition.parts} parts")
    trainable = fields.value("trainable", checks.FLAG)
    return TensorRecord(fields.value("dtype", _DTYPE), trainable, partition, files, state)


def _dtype_and_shape(fields: JsonObject) -> tuple[str, Shape]:
    shape = fields.value("shape", checks.each(checks.integer(0, _MAX_COUNT)))
    return fields.value("dtype", _DTYPE), shape


def _stored_bytes(tensor: TensorRecord) -> int:
    dtypes = [tensor.dtype, *(tensor.optimizer.arrays.values() if tensor.optimizer else ())]
    elements = sum(map(tensor.partition.stored_size, range(len(tensor.files))))
    replicated = tensor.optimizer.replicated.values() if tensor.optimizer else ()
    whole = sum(as_dtype(dtype).itemsize * math.prod(shape) for dtype, shape in replicated)
    return whole + elements * sum(as_dtype(dtype).itemsize for dtype in dtypes)
