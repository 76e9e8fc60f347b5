"""`python -m bench [NAME...]`: run the benchmarks, print a table and write it as JSON."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

# These pin OpenBLAS to an older processor's code, which would slow one side only.
for _variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_variable, None)

from bench import machine, report, rows  # noqa: E402
from bench.measure import Settings, compare, measure, warm_cache  # noqa: E402
from bench.row import ANY_UNIT, Comparison, Measurement  # noqa: E402


def selected(names: Sequence[str]) -> Iterator[tuple[str, Comparison | Measurement]]:
    only_families = set(names) <= set(rows.families())
    for family in names if names and only_families else rows.families():
        for row in rows.family_rows(family):
            if only_families or {family, row.name} & set(names):
                yield family, row


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", help="rows, or modules of bench/rows; default: all")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--small", action="store_true", help="tiny sizes: see that the rows run")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--eager", action="store_true", help="leave out torch.compile")
    forms.add_argument(
        "--compile",
        type=lambda names: names.split(","),
        default=[],
        metavar="NAME,...",
        help="use torch.compile in these rows or modules only",
    )
    forms.add_argument("--warm", action="store_true", help="only fill torch.compile's cache")
    options = parser.parse_args()
    names = [*options.names, *options.compile]
    if unknown := set(names) - {name for f, row in selected(names) for name in (f, row.name)}:
        known = ", ".join(row.name for _, row in selected([]))
        parser.error(f"there is no row {', '.join(sorted(unknown))}; the rows are {known}")
    return options


def run(
    family: str, row: Comparison | Measurement, options: argparse.Namespace, about: report.Result
) -> report.Result:
    settings = Settings(options.threads, options.small, options.cpu_time)
    unit, is_forced = about["matrix_unit"], options.small or row.name in options.names
    if row.units and unit not in row.units and not is_forced:
        return {
            "not_run": f"needs {' or '.join(row.units)}" if unit in ANY_UNIT else "no matrix unit"
        }
    if isinstance(row, Measurement):
        return measure(family, row, settings)
    if options.warm:
        return warm_cache(family, row, settings)
    is_listed = not options.compile or not {family, row.name}.isdisjoint(options.compile)
    compiled = row.compiles and is_listed and not options.eager
    return report.judged(row, compare(family, row, settings, compiled=compiled), about)


def main() -> int:
    options = parse_options()
    about, results = machine.describe(options.threads), []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for family, row in selected(options.names):
        if options.warm and not (isinstance(row, Comparison) and row.compiles):
            continue
        print(f"{row.name} ...", file=sys.stderr, flush=True)
        try:
            result = run(family, row, options, about)
        except RuntimeError as error:
            result = {"error": str(error)}
        results.append({"name": row.name, "title": row.title, **result})
        options.json.write_text(json.dumps({"machine": about, "rows": results}, indent=1))
    print(report.markdown(about, results))
    return any("error" in result or "compile_error" in result for result in results)


if __name__ == "__main__":
    sys.exit(main())
