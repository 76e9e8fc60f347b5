"""Results as Markdown, which reads well in a terminal too."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from bench.row import Comparison

Result = dict[str, Any]


def judged(row: Comparison, result: Result, machine: dict[str, Any]) -> Result:
    """The result against the faster form, its share of the ceiling, and the limits it misses.

    Memory is held against the leaner form, so what a compiler leaves behind cannot flatter us.
    """
    forms = result["forms"]
    fastest = min(forms, key=lambda form: forms[form]["speedup"])
    judges = [forms["eager"]] if row.targets_are_eager else list(forms.values())
    ours = forms[fastest]["ours"]
    peer_memory = {
        kind: min(judge["peer"][f"{kind}_bytes"] for judge in judges) for kind in ("extra", "peak")
    }
    floor_seconds = max(
        (row.flops or 0) / machine["flops_per_second"],
        (row.bytes_moved or 0) / machine["bytes_per_second"],
    )
    missed = []
    if row.must and min(judge["speedup"] for judge in judges) < row.must:
        missed.append("speed")
    for kind, limit in (("extra", row.max_extra_memory), ("peak", row.max_peak_memory)):
        if limit and ours[f"{kind}_bytes"] > limit * peer_memory[kind]:
            missed.append(f"{kind} memory")
    return {
        **result,
        **forms[fastest],
        "peer_form": fastest if row.peer_is_torch else None,
        "peer_memory": peer_memory,
        "peer_name": row.peer_name,
        "must": row.must,
        "aim": row.aim,
        "targets_are_eager": row.targets_are_eager,
        "group": row.group,
        "ceiling_share": floor_seconds / ours["seconds"] or None,
        "missed": missed,
    }


def markdown(machine: dict[str, Any], results: Sequence[Result]) -> str:
    comparisons = [result for result in results if "speedup" in result]
    parts = [
        "{processor} ({microarchitecture}), matrix unit: {unit}, {threads} threads, BLAS kernel "
        "{blas_kernel}; Python {python}, NumPy {numpy}, Numba {numba}, torch {torch}, "
        "transformers {transformers}.".format(**machine, unit=machine["matrix_unit"] or "none")
        + f" Ceilings: {machine['flops_per_second'] / 1e9:.0f} GFLOP/s and"
        f" {machine['bytes_per_second'] / 1e9:.0f} GB/s.",
        "\n".join(_table(comparisons)) if comparisons else "",
        "\n".join(_group_means(comparisons)),
        "\n".join(
            f"- {result['title']}: torch.compile FAILED: {result['compile_error']}"
            for result in comparisons
            if "compile_error" in result
        ),
        "\n".join(_other_line(result) for result in results if "speedup" not in result),
    ]
    return "\n\n".join(filter(None, parts))


def _table(results: Sequence[Result]) -> Iterator[str]:
    header = ["Work", "Peer", "Ours", "Peer's", "Ratio", "Slower form", "Must", "Aim"]
    header += ["Extra MB", "Peak MB", "Ceiling"]
    lines = [header, *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells in [header, ["-" * width for width in widths], *lines[1:]]:
        yield "| " + " | ".join(map(str.ljust, cells, widths)) + " |"


def _cells(result: Result) -> list[str]:
    sides = result["ours"], result["peer"]
    suffix = " eager" * result["targets_are_eager"]
    must, aim = (f"{result[key]:.3g}×{suffix}" if result[key] else "" for key in ("must", "aim"))
    return [
        result["title"],
        ", ".join(filter(None, (result["peer_name"], result["peer_form"]))),
        *(f"{_duration(side['seconds'])} ±{side['spread'] / 2:.0%}" for side in sides),
        f"{result['speedup']:.3g}×",
        _slower_form(result),
        f"{must} MISSED: {', '.join(result['missed'])}" if result["missed"] else must,
        aim,
        *(
            f"{result['ours'][f'{kind}_bytes'] / 1e6:.0f} / {theirs / 1e6:.0f}"
            for kind, theirs in result["peer_memory"].items()
        ),
        f"{result['ceiling_share']:.0%}" if result["ceiling_share"] else "",
    ]


def _slower_form(result: Result) -> str:
    if "compile_error" in result:
        return "compile FAILED"
    return "".join(
        f"{form} {_duration(pair['peer']['seconds'])}, {pair['speedup']:.3g}×"
        for form, pair in result["forms"].items()
        if result["peer_form"] not in (form, None)
    )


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
    if "not_run" in result:
        return f"- {result['title']}: not run: {result['not_run']}"
    figures = (
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in result["figures"].items()
    )
    return f"- {result['title']}: {'; '.join(figures)}"
