"""A sharded step across hosts whose links have a delay and a rate, against the cost model.

A step takes only a few tokens. Its cost is its time less that of the same step on bare links.
"""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.cluster import Cluster, obstacle
from bench.row import Measurement

BYTES_A_SECOND = 10e6
DELAY_MS = 10
EAGER_BYTES = 65536
"""The longest message that Open MPI sends over TCP without first asking the receiver."""

WIDTHS = {"narrow": 16, "wide": 128}
"""Of 8 layers. The first model's cost is mostly latency, and the second's mostly bytes."""


def cost_model(
    traffic: Mapping[str, Sequence[float]], ranks: int, latency: float, rate: float
) -> tuple[float, float]:
    """The latency term and the bandwidth term of docs/clusters.md, in seconds."""
    trips = sent = 0.0
    for kind, (calls, size) in traffic.items():
        if kind in ("all_gather", "reduce_scatter"):
            trips += calls * (3 if size / calls / ranks > EAGER_BYTES else 1)
            sent += size * (ranks - 1) / ranks
        else:
            trips += calls * math.ceil(math.log2(ranks))
    return trips * latency, sent / rate


def probe(
    small: bool, count: int, lines: Sequence[tuple[slice, float]], replicas: Sequence[int] = (1,)
) -> dict[str, Any]:
    """Run both models on that many hosts. Each of `lines` has the hosts behind it and its delay."""
    sizes = {"layers": 1 if small else 8, "repeats": 1 if small else 3}
    plans = {
        f"{name} {each}": {"width": width, "replicas": each, **sizes}
        for name, width in WIDTHS.items()
        for each in replicas
    }
    with Cluster(count) as cluster, tempfile.TemporaryDirectory() as folder:
        for hosts, delay_ms in lines:
            cluster.slow_down(cluster.hosts[hosts], delay_ms, BYTES_A_SECOND)
        results = Path(folder, "results.json")
        cluster.run(cluster.hosts, "-m", "bench.link_probe", json.dumps(plans), results)
        return json.loads(results.read_text())


def describe(link: Mapping[str, float]) -> dict[str, float | str]:
    return {"α, ms": 1e3 * link["latency"], "β, MB/s": link["rate"] / 1e6}


def against_the_model(small: bool, count: int) -> dict[str, float | str]:
    """Each host has a line of its own to the bridge, so a message crosses two."""
    if reason := obstacle():
        return {"not run": reason}
    bare = probe(small, count, [])
    slow = probe(small, count, [(slice(host, host + 1), DELAY_MS / 2) for host in range(count)])
    figures = describe(slow["link"])
    for name in WIDTHS:
        step = slow["steps"][f"{name} 1"]
        traffic = step["traffic"]["shards"]
        calls, size = map(sum, zip(*traffic.values(), strict=True))
        latency, bandwidth = cost_model(traffic, count, **slow["link"])
        measured = step["seconds"] - bare["steps"][f"{name} 1"]["seconds"]
        figures[name] = (
            f"{calls:g} collectives of {size / 1e6:.1f} MB: latency term {latency:.2f} s, "
            f"bandwidth term {bandwidth:.2f} s, measured {measured:.2f} s, "
            f"or {measured / (latency + bandwidth):.2f} of their sum"
        )
    return figures


def two_sites(small: bool) -> dict[str, float | str]:
    if reason := obstacle():
        return {"not run": reason}
    found = probe(small, 4, [(slice(2, 4), DELAY_MS)], replicas=(1, 2))
    figures = describe(found["link"])
    for name in WIDTHS:
        one, two = (found["steps"][f"{name} {replicas}"]["seconds"] for replicas in (1, 2))
        figures[name] = f"{one:.2f} s a step, and {two:.2f} s with 2 replicas: {one / two:.1f}×"
    return figures


ROWS = [
    Measurement(
        "links_2", "What slow links add to a step on 2 hosts", lambda s: against_the_model(s, 2)
    ),
    Measurement(
        "links_4", "What slow links add to a step on 4 hosts", lambda s: against_the_model(s, 4)
    ),
    Measurement("two_sites", "A step on two pairs of hosts, with one slow line between", two_sites),
]
