"""SmolLM2-135M's shape over several ranks: a training step against FSDP2, and what a rank holds."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

import ruda_np as rn
from bench import memory
from bench.compiling import compiled_if
from bench.row import ANY_UNIT, Comparison, Measurement, Run, init_gloo, rank
from ruda_np import distributed as dist
from ruda_np import models, optim

MEGABYTE = 1e6
LEARNING_RATE = 1e-4


def sizes(small: bool) -> dict[str, int]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "head_dim")
    values = (101, 72, 48, 8) if small else (49152, 576, 1536, 64)
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return {**dict(zip(names, values, strict=True)), **heads}


def layer_count(small: bool) -> int:
    return 2 if small else 30


def batch(small: bool, rows: int) -> Any:
    shape = (rows, 16 if small else 256)
    return np.random.default_rng(0).integers(sizes(small)["vocab_size"], size=shape)


def weights(name: str, start: int, stop: int) -> Any:
    """Any stretch of a parameter, the same on both sides, without drawing the rest of it."""
    if "norm" in name:
        return np.ones(stop - start, np.float32)
    bits = np.random.PCG64(zlib.crc32(name.encode())).advance(start)
    return np.random.Generator(bits).uniform(-0.03, 0.03, stop - start).astype(np.float32)


def our_training(
    small: bool, mesh: dist.Mesh, rows: int, dtype: str = "float32"
) -> tuple[Any, Any, Callable[[], float]]:
    """The model, its optimizer, and a step that leaves the gradients in place."""
    config = models.DecoderConfig(
        **sizes(small),
        layer_types=("full_attention",) * layer_count(small),
        norm="rms",
        partial_rotary_factor=1.0,
        qk_norm=False,
        attention_gate=False,
    )
    model = models.Decoder(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        parameter._defer(functools.partial(weights, name))
    is_half = dtype == "bfloat16"  # has float32 masters and gradients, as in `ruda-np train`
    models.parallelize(model, mesh, grad_dtype="float32" if is_half else None)
    optimizer: optim.Optimizer = optim.AdamW(model.parameters(), LEARNING_RATE)
    if is_half:
        optimizer = optim.Fp32MasterOptimizer(optimizer)
    ids = batch(small, rows)[mesh.batch.rows(rows)]

    def step() -> float:
        optimizer.zero_grad()
        with rn.Tape() as tape:
            loss = model(ids, labels=ids).global_mean(mesh.loss)
        tape.backward(loss)
        optimizer.step()
        return loss.item()

    return model, optimizer, step


def ours(small: bool, dtype: str = "float32") -> Run:
    *_, step = our_training(small, dist.Mesh(dist.world()), rows=2, dtype=dtype)
    return lambda: {"loss": step()}


def fsdp2(small: bool, dtype: str = "float32", compiled: bool = False) -> Run:
    """Compiling goes block by block, because FSDP2's hooks between them stay eager."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    init_gloo()
    options = {"num_hidden_layers": layer_count(small), "tie_word_embeddings": True}
    model = LlamaForCausalLM(LlamaConfig(**sizes(small), **options, use_cache=False))
    for name, parameter in model.named_parameters():
        parameter.data.view(-1).copy_(torch.from_numpy(weights(name, 0, parameter.numel())))
    for module in (*model.model.layers, model.model.norm):
        module.forward = compiled_if(compiled, module.forward)
    model.loss_function = compiled_if(compiled, model.loss_function)
    mesh = init_device_mesh("cpu", (2,))
    policy = MixedPrecisionPolicy(param_dtype=getattr(torch, dtype), reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    ids = torch.from_numpy(batch(small, 2)[rank(), None])

    def run() -> dict[str, Any]:
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        total = loss.detach().clone()
        torch.distributed.all_reduce(total)
        return {"loss": total.item() / 2}

    return run


def footprint(small: bool, tensor: int) -> dict[str, float | str]:
    """One row of tokens for each data rank. Memory is the largest rank's, and traffic rank 0's."""
    world = dist.world()
    mesh = dist.Mesh(world, tensor=tensor)
    our_training(True, mesh, mesh.data.size)[2]()
    at_start = memory.reset_peak()
    model, optimizer, step = our_training(small, mesh, mesh.data.size)
    groups = {"data": mesh.data, "tensor": mesh.tensor}
    for _ in range(3):
        for comm in groups.values():
            comm.traffic.clear()
        step()
    traffic = {
        f"{group} {name}": text
        for group, comm in groups.items()
        for name, text in traffic_of(comm).items()
    }

    parameters = list(model.parameters())
    arrays = [array for parameter in parameters for array in (parameter.data, parameter.grad)]
    arrays += [array for state in optimizer.state.values() for array in state.arrays.values()]
    # A view keeps all of its base alive, so bases are what counts.
    owners = {id(owner): owner for owner in map(_owner, arrays)}.values()
    own = [sum(owner.nbytes for owner in owners), memory.peak_bytes(), at_start]
    persistent, peak, at_start = world.all_reduce(own, "max")
    count = sum(math.prod(dist.placement_of(parameter).shape) for parameter in parameters)
    return {
        "parameters, millions": count / 1e6,
        "weights, gradients and AdamW state, MB": persistent / MEGABYTE,
        "the same, over 1/W of the whole model's": persistent * world.size / (16 * count),
        "peak resident memory, MB": peak / MEGABYTE,
        "of which there before the model, MB": at_start / MEGABYTE,
        **traffic,
    }


def traffic_of(comm: dist.Communicator) -> dict[str, float | str]:
    return {
        name: f"{calls} calls, {comm.traffic.bytes[name] / MEGABYTE:.3f} MB"
        for name, calls in comm.traffic.calls.items()
    }


def _owner(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


ROWS = [
    Comparison(
        "sharded_step",
        "Training step, SmolLM2-135M, 2×256, AdamW, on 2 ranks",
        ours,
        fsdp2,
        "FSDP2 on gloo",
        compiles=True,
        must=1.8,
        aim=2.5,
        max_peak_memory=0.55,
        ranks=2,
    ),
    Comparison(
        "sharded_step_bfloat16",
        "Training step, SmolLM2-135M, 2×256, bfloat16, AdamW, on 2 ranks",
        functools.partial(ours, dtype="bfloat16"),
        functools.partial(fsdp2, dtype="bfloat16"),
        "FSDP2 on gloo, mixed precision",
        compiles=True,
        must=1.5,
        aim=2.5,
        tolerance=2**-7,  # the loss, to one step of bfloat16
        ranks=2,
        units=ANY_UNIT,
    ),
    *(
        Measurement(
            f"footprint_{data}x{tensor}",
            f"Memory and traffic of a step, SmolLM2-135M, {data} data × {tensor} tensor ranks",
            functools.partial(footprint, tensor=tensor),
            ranks=data * tensor,
        )
        for data, tensor in ((1, 1), (2, 1), (4, 1), (2, 2))
    ),
]
