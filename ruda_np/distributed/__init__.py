"""Training on many ranks: communicators, full sharding and tensor parallelism."""

from ruda_np.comm import (
    CommunicationError,
    Communicator,
    Mesh,
    Placement,
    copy_to_region,
    gather_from_region,
    placement_of,
    reduce_from_region,
    scatter_to_region,
    world,
)
from ruda_np.distributed.fsdp.replicas import accumulating
from ruda_np.distributed.fsdp.shard import ShardingContext, fully_shard
from ruda_np.distributed.fsdp.unshard import gathered
from ruda_np.distributed.state import full_state_dict, load_full_state_dict
from ruda_np.distributed.tensor.layers import tensor_parallel
from ruda_np.distributed.tensor.linear import column_parallel, row_parallel
from ruda_np.distributed.tensor.vocabulary import vocab_parallel_embedding, vocab_parallel_head
from ruda_np.ops.stretches import Stretch

__all__ = [
    "CommunicationError",
    "Communicator",
    "Mesh",
    "Placement",
    "ShardingContext",
    "Stretch",
    "accumulating",
    "column_parallel",
    "copy_to_region",
    "full_state_dict",
    "fully_shard",
    "gather_from_region",
    "gathered",
    "load_full_state_dict",
    "placement_of",
    "reduce_from_region",
    "row_parallel",
    "scatter_to_region",
    "tensor_parallel",
    "vocab_parallel_embedding",
    "vocab_parallel_head",
    "world",
]
