"""One rank of two, which compares transformers' Llama under FSDP2 and under tensor parallelism."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, parallel
from transformers import LlamaForCausalLM

from ruda_np import models, reference
from tests.support.small_llama import IDS, faulty_modules


def with_fsdp(port, mesh):
    for module in (*port.model.layers, port):
        fully_shard(module, mesh=mesh)


def with_tensor_parallelism(port, mesh):
    """Inside the MLPs the activations are DTensors, and inside attention each rank's own heads."""
    plan = {
        f"mlp.{n}_proj": parallel.ColwiseParallel(use_local_output=False) for n in ("gate", "up")
    }
    plan |= {f"self_attn.{n}_proj": parallel.ColwiseParallel() for n in "qkv"}
    plan |= dict.fromkeys(["mlp.down_proj", "self_attn.o_proj"], parallel.RowwiseParallel())
    for layer in port.model.layers:
        parallel.parallelize_module(layer, mesh, plan)


def outcomes(folder, shard):
    ours, port = models.load(folder), LlamaForCausalLM.from_pretrained(folder)
    shard(port, init_device_mesh("cpu", (2,)))
    weight = port.model.layers[1].mlp.up_proj.weight
    assert isinstance(weight, DTensor)
    for _ in ("clean", "with a fault in the second rank's shard"):
        report = reference.compare_models(ours, port, IDS, labels=IDS)
        yield {
            "passed": report.passed,
            "faults": sorted(faulty_modules(report)),
            "compared": [" ".join(difference.point[:2]) for difference in report.differences],
        }
        with torch.no_grad():
            weight.to_local().mul_(1 + 0.01 * dist.get_rank())


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    found = {
        shard.__name__: list(outcomes(folder / "model", shard))
        for shard in (with_fsdp, with_tensor_parallelism)
    }
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
