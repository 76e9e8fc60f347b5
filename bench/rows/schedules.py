"""FSDP's schedule: what routines save of votes, and what overlap hides of a slow link."""

import functools
import json
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import numpy as np

import ruda_np as rn
from bench.cluster import Cluster, obstacle
from bench.row import Comparison, Measurement, Run
from bench.rows.sharding import our_training, traffic_of
from ruda_np import distributed as dist
from ruda_np import models
from ruda_np.backend.transport import MpiTransport
from ruda_np.distributed.fsdp.voting import Routine

DELAY_MS, BYTES_A_SECOND = 2, 25e6


def always_voting(is_on: bool) -> AbstractContextManager[Any]:
    return mock.patch.object(Routine, "is_due", False) if is_on else nullcontext()


def step_on_one_host(small: bool, votes: bool = False) -> Run:
    *_, step = our_training(small, dist.Mesh(dist.world()), rows=2)

    def run() -> dict[str, Any]:
        with always_voting(votes):
            return {"loss": step()}

    return run


def collectives(small: bool) -> dict[str, float | str]:
    world, found = dist.world(), dict[str, float | str]()
    *_, step = our_training(small, dist.Mesh(world), rows=2)
    for name, votes in (("always voting", True), ("with routines", False)):
        world.traffic.clear()
        with always_voting(votes):
            step()
        found[f"collectives, {name}"] = world.traffic.calls.total()
        found[f"of which votes, {name}"] = world.traffic.calls["vote"]
    return found


def replica_traffic(small: bool) -> dict[str, float | str]:
    """Of step 3, as the replicas also compare their weights in steps 1, 2, 4, 8, …."""
    world = dist.world()
    *_, step = our_training(small, dist.Mesh(world, replicate=2), rows=2)
    for _ in range(3):
        world.traffic.clear()
        step()
    return traffic_of(world)


def passes(small: bool, mesh: dist.Mesh, count: int) -> Callable[[], None]:
    """Forward and backward over `count` micro-batches, of a model of 2.5M parameters."""
    rn.manual_seed(0)
    config = models.DecoderConfig(layer_types=("full_attention",) * (2 if small else 12))
    model = models.parallelize(models.Decoder(config), mesh)
    ids = np.random.default_rng(0).integers(257, size=(1, 16) if small else (16 // count, 256))

    def step() -> None:
        model.zero_grad()
        with dist.accumulating(model, count):
            for _ in range(count):
                with rn.Tape() as tape:
                    loss = model(ids, labels=ids).loss_sum()
                tape.backward(loss)

    return step


def best_seconds(step: Callable[[], None]) -> float:
    times = []
    for _ in range(5):
        dist.world().barrier()
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


def on_each_host(small: bool) -> dict[str, float]:
    """A transport settles whether to overlap when it is made, so each case has new groups."""
    world = dist.world()
    found = {"no traffic, s": best_seconds(passes(small, dist.Mesh(dist.Communicator()), 1))}
    for name, replicas, count in (("shards", 1, 1), ("replicas", 2, 1), ("replicas", 2, 4)):
        for how, spans in (("without overlap", False), ("with", True)):
            with mock.patch.object(MpiTransport, "_spans_hosts", spans):
                step = passes(small, dist.Mesh(world.split(0), replicate=replicas), count)
                found[f"2 {name}, {count} micro-batch(es), {how}, s"] = best_seconds(step)
    return found


def over_a_slow_link(small: bool) -> dict[str, float | str]:
    if reason := obstacle():
        return {"not run": reason}
    with Cluster(2) as cluster:
        cluster.slow_down(cluster.hosts[1:], DELAY_MS, BYTES_A_SECOND)
        output = cluster.run(cluster.hosts, "-m", "bench.rows.schedules", int(small))
    return json.loads(output[output.index("{") : output.rindex("}") + 1])


ROWS = [
    Comparison(
        "routine_step",
        "Training step, SmolLM2-135M, 2×256, AdamW, on 2 ranks, by routine",
        step_on_one_host,
        functools.partial(step_on_one_host, votes=True),
        "a vote before each collective",
        ranks=2,
    ),
    Measurement("routine_counts", "Collectives of that step", collectives, ranks=2),
    Measurement(
        "replica_counts", "Collectives of that step on 2 replicas", replica_traffic, ranks=2
    ),
    Measurement(
        "overlap",
        f"Forward and backward on 2 hosts, {DELAY_MS} ms apart at {BYTES_A_SECOND / 1e6:g} MB/s",
        over_a_slow_link,
    ),
]

if __name__ == "__main__":
    figures = on_each_host(bool(int(sys.argv[1])))
    if dist.world().rank == 0:
        print(json.dumps(figures))
