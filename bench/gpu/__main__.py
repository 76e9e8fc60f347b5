"""Test the CUDA backend on this machine's GPU, and time it against its peers.

It needs no install and no network. The exit status is 0 if all that was asked for passed, 1 if
something failed, 2 if it could not start, and 3 if it was cut short.
"""

import argparse
import importlib.util
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from bench.gpu import child, environment
from bench.gpu.parts import Benchmarks, Launcher, run_tests
from bench.gpu.record import BENCH_PARTS, FOLDER, PARTS, TEST_PARTS, Record

# As shares of the time limit: when the full card's tests start at the latest, when all tests and
# compiling end, and how long one side of a row may take.
_FIRST_STAGE_END, _TESTS_END, _PATIENCE = 0.52, 0.72, 0.15
_TEST_FILES = {
    "sanitizer": "tests/cuda/test_compute_sanitizer.py",
    "full-card": "tests/cuda/test_full_card.py",
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/gpu/verdict.sh", description=__doc__)
    parser.add_argument("--out", type=Path, default=FOLDER, help="the folder for record and logs")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that this machine lacks")
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=(*PARTS, "all-tests", "all-bench"),
        default=PARTS,
        metavar="PART",
        help=f"all-tests ({', '.join(TEST_PARTS)}) or all-bench ({', '.join(BENCH_PARTS)})",
    )
    parser.add_argument("--minutes", type=float, default=7.8, help="the time limit")
    parser.add_argument("--jobs", type=int, help="processes for the tests (default: by the cores)")
    parser.add_argument("--small", action="store_true", help="tiny rows, to see that they run")
    parser.add_argument("--stand-in", action="store_true", help="no GPU; implies --small")
    options = parser.parse_args()
    if options.wheels and not options.wheels.is_dir():
        parser.error(f"--wheels is {options.wheels}, expected a folder")
    if not options.minutes > 0 or (options.jobs is not None and options.jobs < 1):
        parser.error("--minutes and --jobs must be positive")
    groups = {"all-tests": TEST_PARTS, "all-bench": BENCH_PARTS}
    asked = {part for name in options.parts for part in groups.get(name, [name])}
    options.parts = [part for part in PARTS if part in asked]
    options.small |= options.stand_in
    return options


def pytest_arguments(part: str, jobs: int | None) -> list[str]:
    if part == "tests":
        files = ["tests/cuda", *(f"--ignore={path}" for path in _TEST_FILES.values())]
        jobs = jobs or min(12, max(1, len(os.sched_getaffinity(0)) * 3 // 4))
    else:
        files, jobs = [_TEST_FILES[part]], 1 if part == "full-card" else min(jobs or 6, 6)
    arguments = [*files, "-q", "--tb=short", "--durations=10", "--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist"):
        arguments += [f"--numprocesses={jobs}", "--dist=worksteal", "--max-worker-restart=30"]
    if importlib.util.find_spec("pytest_timeout"):  # no signal gets through a wait for the GPU
        arguments += ["--timeout=240", "--timeout-method=thread"]
    return arguments


def describe_machine(launcher: Launcher, deadline: float) -> dict[str, Any]:
    process = launcher.start("machine", "bench.gpu.machine")
    try:
        return next(process.events(deadline))
    except (child.Lost, child.OutOfTime):
        return {"error": f"the GPU did not answer:\n{launcher.log('machine').read_text()}"}
    finally:
        process.stop()


def run_parts(
    options: argparse.Namespace, launcher: Launcher, record: Record, start: float
) -> None:
    """The peers compile during the tests. Then each row is timed with the card to itself."""
    limit = 60 * options.minutes
    arguments = ["--small"] * options.small + ["--peer-device=cpu"] * options.stand_in
    benches = [
        Benchmarks(x, arguments, launcher, record) for x in options.parts if x in BENCH_PARTS
    ]
    first_end, tests_end = start + limit * _FIRST_STAGE_END, start + limit * _TESTS_END

    def test(part: str) -> None:
        deadline = tests_end if benches else start + limit
        if part in options.parts and not child.is_past(deadline):
            run_tests(part, pytest_arguments(part, options.jobs), launcher, record, deadline)

    try:
        with ThreadPoolExecutor(len(PARTS)) as pool:
            tasks = [pool.submit(test, "tests")]
            tasks += [pool.submit(x.rehearse, tests_end) for x in benches if not options.small]
            wait(tasks, first_end - time.monotonic())
            # One needs all the memory, and both find most of their kernels compiled by now.
            tasks += [pool.submit(test, part) for part in ("full-card", "sanitizer")]
            for task in tasks:
                task.result()
        for bench in benches:
            bench.measure(start + limit, limit * _PATIENCE)
    finally:
        for bench in benches:
            bench.stop()


def main() -> int:
    start, options = time.monotonic(), parse_options()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: child.interrupted.set())
    logs = options.out.resolve() / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    for part in ("machine", *options.parts):
        (logs / f"{part}.log").unlink(missing_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        variables = environment.prepare(Path(scratch), options.wheels)
        variables["RUDA_NP_TEST_GPU"] = str(int(not options.stand_in))
        variables.pop("PYTEST_ADDOPTS", None)  # it could leave tests out
        sys.path.append(scratch)  # to find which of pytest's plugins the wheels bring
        python = [sys.executable, "-m", *["tests.cuda.stand_in"] * options.stand_in]
        launcher = Launcher(python, variables, logs)
        machine = describe_machine(launcher, start + 60 * options.minutes)
        if "error" in machine:
            print(f"error: {machine['error']}", file=sys.stderr)
            return 2
        record = Record(options.out, machine, options.parts, options.small)
        run_parts(options, launcher, record, start)
    print(f"{record.summary()}, after {time.monotonic() - start:.0f} s")
    return record.exit_status


if __name__ == "__main__":
    sys.exit(main())
