"""What the ranks of a `links` benchmark run: `python -m bench.link_probe PLANS FILE`.

PLANS has the arguments of `step_record` by name, as JSON. FILE gets those records, and the link
from rank 0 to the last rank.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import models, optim

LONG_MESSAGE_BYTES = 2 * 10**6


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """Each time starts together and ends with the slowest rank."""
    world, times = MPI.COMM_WORLD, []  # whose calls are not counted as traffic
    for _ in range(repeats):
        world.Barrier()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    slowest = np.array(times)
    world.Allreduce(MPI.IN_PLACE, slowest, MPI.MAX)
    return statistics.median(slowest)


def round_trip(size: int, repeats: int) -> float:
    """The least time for a message of that size from rank 0 to the last, and a byte back."""
    comm, message, times = MPI.COMM_WORLD, bytearray(size), []
    for _ in range(repeats):
        start = time.perf_counter()
        if comm.rank == 0:
            comm.Send(message, comm.size - 1)
            comm.Recv(bytearray(1), comm.size - 1)
        elif comm.rank == comm.size - 1:
            comm.Recv(message, 0)
            comm.Send(bytearray(1), 0)
        times.append(time.perf_counter() - start)
    return min(times)


def link() -> dict[str, float]:
    """The rate is from the difference of two lengths, which leaves out the handshake."""
    longer, long = (round_trip(count * LONG_MESSAGE_BYTES, 4) for count in (2, 1))
    return {"latency": round_trip(1, 21) / 2, "rate": LONG_MESSAGE_BYTES / max(longer - long, 1e-6)}


def step_record(width: int, layers: int, replicas: int, repeats: int) -> dict[str, Any]:
    """The seconds of a step on a few tokens, and each group's calls and bytes in it, by kind."""
    rn.manual_seed(0)
    mesh = dist.Mesh(dist.world(), replicate=replicas)
    config = models.DecoderConfig(
        hidden_size=width,
        intermediate_size=3 * width,
        head_dim=max(width // 4, 8),
        num_attention_heads=4,
        layer_types=("full_attention",) * layers,
    )
    model = models.parallelize(models.Decoder(config), mesh)
    optimizer = optim.AdamW(model.parameters(), 1e-4)
    ids = np.random.default_rng(mesh.batch.rank).integers(config.vocab_size, size=(1, 8))

    def step() -> None:
        with rn.Tape() as tape:
            loss = model(ids, labels=ids).global_mean(mesh.loss)
        tape.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()  # by now the schedule and the prefetches are settled
    groups = {"replicate": mesh.replicate, "shards": mesh.shards}
    groups |= {} if mesh.loss is mesh.shards else {"loss": mesh.loss}
    for comm in groups.values():
        comm.traffic.clear()
    seconds = median_seconds(step, repeats)
    traffic = {
        group: {
            kind: [calls / repeats, comm.traffic.bytes[kind] / repeats]
            for kind, calls in comm.traffic.calls.items()
        }
        for group, comm in groups.items()
    }
    return {"seconds": seconds, "traffic": traffic}


def main() -> None:
    world = dist.world()
    steps = {name: step_record(**plan) for name, plan in json.loads(sys.argv[1]).items()}
    found = {"link": link(), "steps": steps}
    if world.rank == 0:
        Path(sys.argv[2]).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
