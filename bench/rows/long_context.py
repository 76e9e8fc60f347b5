"""One long row over a context group: a step's time and memory against one rank's."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import ruda_np as rn
from bench import memory
from bench.row import Comparison, Measurement, Run
from ruda_np import distributed as dist
from ruda_np import models, optim

MEGABYTE = 1e6
TOKENS, FEW_TOKENS = 2**15, 256
GATED_DELTA = models.DecoderConfig(layer_types=("linear_attention",) * 4)
HYBRID = models.DecoderConfig()
MODELS = {
    "Gated DeltaNet": GATED_DELTA,
    "hybrid": HYBRID,
    **{name: models.DecoderConfig(layer_types=(name,) * 4) for name in ("kda", "mamba2", "mamba3")},
}
NARROW = models.DecoderConfig(
    hidden_size=64,
    intermediate_size=192,
    layer_types=("linear_attention",) * 2,
    linear_num_key_heads=2,
    linear_num_value_heads=2,
)


def training_step(
    config: models.DecoderConfig, comm: dist.Communicator, tokens: int, *, recompute: bool = False
) -> Callable[[], float]:
    """On one row that is one document, so that every edge between ranks is crossed."""
    rn.manual_seed(0)
    mesh = dist.Mesh(comm, context=comm.size)
    model = models.parallelize(models.Decoder(config), mesh)
    model.recompute = recompute
    optimizer = optim.AdamW(model.parameters(), 1e-3)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(1, tokens))

    def step() -> float:
        with rn.Tape() as tape:
            loss = model(ids, labels=ids).global_mean(mesh.loss)
        tape.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def on_all_ranks(config: models.DecoderConfig, small: bool) -> Run:
    step = training_step(config, dist.world(), FEW_TOKENS if small else TOKENS)
    return lambda: {"loss": step()}


def added_memory(config: models.DecoderConfig, comm: dist.Communicator, tokens: int) -> int:
    """What a step adds to the resident memory of the largest rank, at its highest."""
    training_step(config, comm, FEW_TOKENS)()  # loads the kernels
    step = training_step(config, comm, tokens)
    with memory.extra_memory() as extra:
        step()
    return int(comm.all_reduce(np.array(extra.bytes), "max"))


def memory_shares(small: bool) -> dict[str, float | str]:
    world, tokens, figures = dist.world(), FEW_TOKENS if small else TOKENS, dict[str, Any]()
    for name, config in MODELS.items():
        each = added_memory(config, world, tokens)
        alone = functools.partial(added_memory, config, dist.Communicator(), tokens)
        whole = max(world.run_on_root(alone), 1)
        share = f"{each * world.size / whole:.2f}/N"
        figures[name] = f"{each / MEGABYTE:.0f} of {whole / MEGABYTE:.0f} MB, or {share}"
    return figures


def a_million_tokens(small: bool) -> dict[str, float | str]:
    world, tokens = dist.world(), FEW_TOKENS if small else 2**20
    training_step(NARROW, world, FEW_TOKENS, recompute=True)()
    step, started = training_step(NARROW, world, tokens, recompute=True), time.perf_counter()
    first, second = step(), step()
    return {
        "tokens": f"{tokens:,}",
        "seconds a step": (time.perf_counter() - started) / 2,
        "peak MB a rank": world.all_reduce(np.array(memory.peak_bytes()), "max") / MEGABYTE,
        "loss": f"{first:.4f}, then {second:.4f}",
    }


ROWS = [
    *(
        Comparison(
            f"context_{name}",
            f"Training step, {title}, 1×32,768, on 2 context ranks of one thread",
            functools.partial(on_all_ranks, config),
            functools.partial(on_all_ranks, config),
            "one such rank",
            must=must,
            max_extra_memory=1.3 / 2,
            ranks=2,
            threads=2,
            peer_ranks=1,
            peer_is_torch=False,
        )
        for name, title, config, must in (
            ("gated_delta", "Gated DeltaNet", GATED_DELTA, 1.6),
            ("hybrid", "the default hybrid", HYBRID, 1.5),
        )
    ),
    *(
        Measurement(
            f"context_memory_{ranks}",
            f"Memory that a step adds, 1×32,768, on a rank of N = {ranks} and in one process",
            memory_shares,
            ranks=ranks,
        )
        for ranks in (2, 4, 8)
    ),
    Measurement(
        "million_tokens",
        "Training step, 2 Gated DeltaNet layers of width 64, recomputed, on 2 context ranks",
        a_million_tokens,
        ranks=2,
    ),
]
