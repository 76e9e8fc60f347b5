"""Results as Markdown, which reads well in a terminal too."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from bench.row import Comparison

Result = dict[str, Any]


def judged(row: Comparison, result: Result, machine: dict[str, Any]) -> Result:
    """The result, with its share of the machine's ceiling and the limits that it misses."""
    ours, peer = result["ours"], result["peer"]
    floor_seconds = max(
        (row.flops or 0) / machine["flops_per_second"],
        (row.bytes_moved or 0) / machine["bytes_per_second"],
    )
    missed = []
    if row.must and result["speedup"] < row.must:
        missed.append("speed")
    for kind, limit in (("extra", row.max_extra_memory), ("peak", row.max_peak_memory)):
        if limit and ours[f"{kind}_bytes"] > limit * peer[f"{kind}_bytes"]:
            missed.append(f"{kind} memory")
    return {
        **result,
        "peer_name": row.peer_name,
        "must": row.must,
        "aim": row.aim,
        "group": row.group,
        "ceiling_share": floor_seconds / ours["seconds"] or None,
        "missed": missed,
    }


def markdown(machine: dict[str, Any], results: Sequence[Result]) -> str:
    comparisons = [result for result in results if "speedup" in result]
    parts = [
        "{processor}, {threads} threads, BLAS kernel {blas_kernel}; Python {python}, "
        "NumPy {numpy}, Numba {numba}, torch {torch}, transformers {transformers}.".format(
            **machine
        )
        + f" Ceilings: {machine['flops_per_second'] / 1e9:.0f} GFLOP/s and"
        f" {machine['bytes_per_second'] / 1e9:.0f} GB/s.",
        "\n".join(_table(comparisons)) if comparisons else "",
        "\n".join(_group_means(comparisons)),
        "\n".join(_other_line(result) for result in results if "speedup" not in result),
    ]
    return "\n\n".join(filter(None, parts))


def _table(results: Sequence[Result]) -> Iterator[str]:
    header = ["Work", "Peer", "Ours", "Peer's", "Ratio", "Must", "Extra MB", "Peak MB", "Ceiling"]
    lines = [header, *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells in [header, ["-" * width for width in widths], *lines[1:]]:
        yield "| " + " | ".join(map(str.ljust, cells, widths)) + " |"


def _cells(result: Result) -> list[str]:
    sides = result["ours"], result["peer"]
    must = f"{result['must']:.3g}×" if result["must"] else ""
    return [
        result["title"],
        result["peer_name"],
        *(f"{_duration(side['seconds'])} ±{side['spread'] / 2:.0%}" for side in sides),
        f"{result['speedup']:.3g}×",
        f"{must} MISSED: {', '.join(result['missed'])}" if result["missed"] else must,
        " / ".join(f"{side['extra_bytes'] / 1e6:.0f}" for side in sides),
        " / ".join(f"{side['peak_bytes'] / 1e6:.0f}" for side in sides),
        f"{result['ceiling_share']:.0%}" if result["ceiling_share"] else "",
    ]


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _group_means(results: Sequence[Result]) -> Iterator[str]:
    for group in dict.fromkeys(result["group"] for result in results if result["group"]):
        ratios = [result["speedup"] for result in results if result["group"] == group]
        yield (
            f"Geometric mean of {len(ratios)} {group}: {statistics.geometric_mean(ratios):.2f}×; "
            f"the lowest is {min(ratios):.2f}×."
        )


def _other_line(result: Result) -> str:
    if "error" in result:
        return f"- {result['title']}: FAILED: {result['error']}"
    figures = (
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in result["figures"].items()
    )
    return f"- {result['title']}: {'; '.join(figures)}"
