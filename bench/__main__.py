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
from bench.measure import Settings, compare, measure  # noqa: E402
from bench.row import Comparison, Measurement  # noqa: E402


def selected(names: Sequence[str]) -> Iterator[tuple[str, Comparison | Measurement]]:
    only_families = set(names) <= set(rows.families())
    for family in names if names and only_families else rows.families():
        for row in rows.family_rows(family):
            if only_families or {family, row.name} & set(names):
                yield family, row


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", help="rows, or modules of bench/rows; default: all")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--small", action="store_true", help="tiny sizes: see that the rows run")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    options = parser.parse_args()
    chosen = list(selected(options.names))
    if unknown := set(options.names) - {name for f, row in chosen for name in (f, row.name)}:
        known = ", ".join(row.name for _, row in selected([]))
        parser.error(f"there is no row {', '.join(sorted(unknown))}; the rows are {known}")

    settings = Settings(options.threads, options.small, options.cpu_time)
    about, results = machine.describe(options.threads), []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for family, row in chosen:
        print(f"{row.name} ...", file=sys.stderr, flush=True)
        try:
            if isinstance(row, Comparison):
                result = report.judged(row, compare(family, row, settings), about)
            else:
                result = measure(family, row, settings)
        except RuntimeError as error:
            result = {"error": str(error)}
        results.append({"name": row.name, "title": row.title, **result})
        options.json.write_text(json.dumps({"machine": about, "rows": results}, indent=1))
    print(report.markdown(about, results))
    return any("error" in result for result in results)


if __name__ == "__main__":
    sys.exit(main())
