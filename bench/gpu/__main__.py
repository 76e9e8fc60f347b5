"""Time our kernels on this machine's GPU, against PyTorch and flash-linear-attention."""

import argparse
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ruda_np as rn
from bench.gpu import record
from bench.gpu.rows import FLA, Row, rows
from ruda_np.backend import BFLOAT16, BackendError, HostArray, get_backend, to_host
from ruda_np.reference.evaluation import relative_error

Work = Callable[[], list[Any]]
"""Gives the output, and then any gradients."""

# Both sides round to bfloat16 several times. A wrong kernel is far outside this.
TOLERANCE = 0.05


def our_work(row: Row, inputs: list[HostArray], backward: bool) -> Work:
    arrays = [get_backend("cuda").asarray(x) for x in inputs]
    if not backward:
        return lambda: [row.ours(*arrays)]

    def work() -> list[Any]:
        output, pullback = rn.vjp(row.ours, *arrays)
        return [output, *pullback(output)]

    return work


def peer_work(row: Row, inputs: list[HostArray], backward: bool, torch: Any, device: str) -> Work:
    tensors = [
        torch.from_numpy(x.astype(np.float32))
        .to(device, torch.bfloat16 if x.dtype == BFLOAT16 else torch.float32)
        .requires_grad_(backward)
        for x in inputs
    ]

    def work() -> list[Any]:
        output = row.peer(torch, *tensors)
        return [
            output,
            *(torch.autograd.grad(output, tensors, output.detach()) if backward else ()),
        ]

    return work


def milliseconds(work: Work, repeats: int) -> float:
    """The median of five timings of calls in a row, so it includes what launches cost the host."""
    synchronize, timings = get_backend("cuda").synchronize, []
    for _ in range(5 if repeats > 1 else 1):
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize()
        timings.append((time.perf_counter() - start) / repeats)
    return 1e3 * statistics.median(timings)


def measure(row: Row, torch: Any, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    inputs, repeats = row.inputs(), 1 if options.small else 20
    has_peer = torch and (row.peer_name != FLA or importlib.util.find_spec("fla"))
    for backward in (False, True)[: 1 + row.has_backward]:
        ours = our_work(row, inputs, backward)
        found = [to_host(x) for x in ours()]  # which also compiles
        result = {
            "name": f"{row.name}, {'forward and backward' if backward else 'forward'}",
            "ms": milliseconds(ours, repeats),
        }
        if has_peer:
            peer = peer_work(row, inputs, backward, torch, options.peer_device)
            result |= {"peer": row.peer_name, **compare(found, peer, repeats)}
        yield result


def compare(found: list[HostArray], peer: Work, repeats: int) -> dict[str, Any]:
    """The peer's time and its distance from our results, or why it did not run."""
    try:
        expected = [x.detach().float().cpu().numpy() for x in peer()]
    except Exception as error:  # on Hopper, FLA refuses backward with some versions of Triton
        return {"peer_error": f"{type(error).__name__}: {error}"}
    differences = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
    return {"peer_ms": milliseconds(peer, repeats), "difference": float(np.max(differences))}


def usable_torch(device: str) -> Any:
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    if torch and (device == "cpu" or torch.cuda.is_available()):
        return torch
    print("There is no PyTorch built for CUDA, so only our side is timed.")
    return None


def line_for(result: dict[str, Any]) -> str:
    line = f"{result['name']:<72}{result['ms']:9.3f} ms"
    if "peer_error" in result:
        line += f"  {result['peer']} FAILED: {result['peer_error']}"
    elif "peer" in result:
        line += f"{result['peer_ms'] / result['ms']:7.2f}x {result['peer']}"
        line += (
            "" if result["difference"] <= TOLERANCE else f"  DIFFERS by {result['difference']:.2g}"
        )
    return line


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument(
        "--peer-device", choices=("cuda", "cpu"), default="cuda", help="cpu is for --small"
    )
    parser.add_argument("--out", type=Path, default=record.FOLDER, help="the record's folder")
    options = parser.parse_args()
    try:
        get_backend("cuda")
    except BackendError as error:
        parser.exit(2, f"error: {error}\n")

    torch, results = usable_torch(options.peer_device), []
    for row in rows(options.small):
        for result in measure(row, torch, options):
            print(line_for(result), flush=True)
            results.append(result)
    kind = "small-benchmarks" if options.small else "benchmarks"
    print(f"Recorded in {record.write(kind, results, options.out)}")
    return int(any("peer_error" in x or not x.get("difference", 0) <= TOLERANCE for x in results))


if __name__ == "__main__":
    sys.exit(main())
