"""`ruda-np train` from outside: how soon it starts, and how it scales with the corpus."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.memory import extra_memory
from bench.row import Measurement
from ruda_np.data.cache import open_corpus
from ruda_np.data.documents import builtin_text
from ruda_np.models import ByteTokenizer
from ruda_np.training.metrics import read_metrics


def _train(out: Path, *flags: object, **environment: str) -> float:
    """Run the command to its end, and give the seconds until it reported its first step."""
    command = [sys.executable, "-m", "ruda_np", "train", "--out", out, *flags]
    command += ["--eval-rows", 12, "--sample-tokens", 0]
    started = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        times = [time.perf_counter() for line in process.stdout if line.startswith("step")]
    if process.returncode:
        raise RuntimeError(f"ruda-np train ended with status {process.returncode}")
    return times[0] - started


def first_step(small: bool) -> dict[str, float]:
    """The small form leaves the kernel cache as it is."""
    with tempfile.TemporaryDirectory() as folder:
        cache = {} if small else {"NUMBA_CACHE_DIR": f"{folder}/kernels"}
        return {
            f"{name} kernel cache, s": _train(Path(folder, name), "--steps", 2, **cache)
            for name in ("cold", "warm")
        }


def import_time(_small: bool) -> dict[str, float]:
    code = "from time import perf_counter as now; t = now(); import ruda_np; print(now() - t)"
    runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7)]
    return {"seconds, NumPy's included": statistics.median(runs)}


def corpus_size(small: bool) -> dict[str, float]:
    """Training's peak includes the pages of the mapped file that it has touched."""
    text, figures = builtin_text().encode(), {}
    with tempfile.TemporaryDirectory() as folder:
        # Compiling takes more memory than training, so it is done in a run of its own.
        _train(Path(folder, "warm-up"), "--steps", 1)
        for megabytes in (1, 10) if small else (20, 200):
            path = Path(folder, f"{megabytes}.txt")
            with path.open("wb") as file:
                file.writelines([text] * round(megabytes * 1e6 / len(text)))
            with extra_memory() as preparation:
                started = time.perf_counter()
                open_corpus([str(path)], ByteTokenizer(), cache_dir=folder)
                figures[f"{megabytes} MB: preparation, s"] = time.perf_counter() - started
            figures[f"{megabytes} MB: its extra memory, MB"] = preparation.bytes / 1e6

            run = path.with_suffix("")
            _train(run, "--data", path, "--cache-dir", folder, "--steps", 2 if small else 20)
            peak = read_metrics(run / "metrics.jsonl")[-1]["peak_memory_bytes"]
            figures[f"{megabytes} MB: training's peak, MB"] = peak / 1e6
    return figures


def balancing(small: bool) -> dict[str, float]:
    """The default model with 8 experts. Only several micro-batches need a counting pass."""
    flags = ("--experts", 8, *(("--steps", 2, "--hidden-size", 32) if small else ("--steps", 30)))

    def rate(*more: object) -> float:
        with tempfile.TemporaryDirectory() as folder:
            _train(Path(folder), *flags, *more)
            return statistics.median(line["tokens_per_second"] for line in read_metrics(folder))

    return {
        f"{12 // rows} micro-batch(es): time over that with no balance loss": (
            rate("--micro-batch-size", rows, "--balance-weight", 0)
            / rate("--micro-batch-size", rows)
        )
        for rows in ((3,) if small else (12, 3))
    }


ROWS = [
    Measurement("import_time", "`import ruda_np`", import_time),
    Measurement("first_step", "From the command to its first training step", first_step),
    Measurement("corpus_size", "Training on 20 MB and on 200 MB of text", corpus_size),
    Measurement("balancing", "A step with the experts' balance loss", balancing),
]
