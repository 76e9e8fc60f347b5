"""`python -m bench.student RUN`: what a distilled student has kept of its teacher, and gained.

RUN is the folder of a `ruda-np distill`. The other text is by default the licence that comes with
Python, which no run on the built-in text has read.
"""

import argparse
import statistics
import sysconfig
import time
import tomllib
from pathlib import Path

import numpy as np

from bench.memory import reset_peak
from ruda_np import models, training
from ruda_np.training.passkey import passkey_recall

PARTS = ("kl", "recall", "decoding")
_PROMPT_CHUNK, _TURNS, _TOKENS_A_TURN = 500, 8, 16


def divergence(student: models.Decoder, teacher: models.Decoder, text: str, length: int) -> float:
    """On about 2,048 tokens, evenly spread."""
    rows = training.load_text(None, teacher.tokenizer, length, eval_data=text)[1]
    loss, count = training.distillation_loss(teacher), max(2048 // length, 1)
    return training.evaluate(student, loss, rows, micro_batch_size=1, rows=count)["loss"]


def decoding(both: dict[str, models.Decoder], context: int) -> dict[str, tuple[float, int]]:
    """Each model's tokens a second after `context` tokens, and the bytes that its cache takes.

    The models take turns, so that a change in the machine's load falls on both.
    """
    ids = np.random.default_rng(0).integers(256, size=(1, context))
    caches, sizes, seconds = {}, {}, {name: [] for name in both}
    for name, model in both.items():
        warm = model.new_cache()  # weights are read, and kernels loaded, at their first use
        for part in (ids[:, :_PROMPT_CHUNK], ids[:, :1]):
            model(part, cache=warm, last_only=True)
        del warm
        before = reset_peak()
        caches[name] = cache = model.new_cache(context + _TURNS * _TOKENS_A_TURN)
        for first in range(0, context, _PROMPT_CHUNK):
            model(ids[:, first : first + _PROMPT_CHUNK], cache=cache, last_only=True)
        sizes[name] = reset_peak() - before
    for _ in range(_TURNS):
        for name, model in both.items():
            token, start = ids[:, -1:], time.perf_counter()
            for _ in range(_TOKENS_A_TURN):
                token = model(token, cache=caches[name]).numpy().argmax(axis=2)
            seconds[name].append(time.perf_counter() - start)
    return {name: (_TOKENS_A_TURN / statistics.median(seconds[name]), sizes[name]) for name in both}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.student", description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--text", default=str(Path(sysconfig.get_path("stdlib"), "LICENSE.txt")))
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 1024])
    parser.add_argument("--trials", type=int, default=4, help="keys at each length and depth")
    parser.add_argument("--context", type=int, default=8000, help="tokens before decoding")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()

    settings = tomllib.loads((options.run / "settings.toml").read_text())
    names = {"teacher": settings["teacher"], "student": options.run}
    both = {
        role: models.load(name, dtype=options.dtype).eval().requires_grad_(False)
        for role, name in names.items()
    }
    print(f"{options.run}: layers {settings.get('replace_layers')} of {settings['teacher']}")
    for length in options.lengths if "kl" in options.parts else ():
        kl = divergence(both["student"], both["teacher"], options.text, length)
        print(f"KL on {Path(options.text).name}, rows of {length}: {kl:.3f}", flush=True)
    for length in options.lengths if "recall" in options.parts else ():
        for role, model in both.items():
            found = passkey_recall(model, [length], trials=options.trials)
            accuracy, loss = np.mean([(each.accuracy, each.loss) for each in found], axis=0)
            print(f"passkey in {length}, {role}: {accuracy:.0%}, loss {loss:.2f}", flush=True)
    if "decoding" in options.parts:
        for role, (rate, size) in decoding(both, options.context).items():
            print(
                f"after {options.context}, {role}: {rate:.1f} tokens/s, cache {size / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main()
