"""The checks before step 1: how near the bound on memory comes, and what checking a cache costs."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bench import memory
from bench.row import Measurement
from ruda_np import distributed as dist
from ruda_np import models, nn, optim, training
from ruda_np.data.cache import open_corpus
from ruda_np.data.documents import builtin_text
from ruda_np.training.preflight import footprint

HYBRID = models.DecoderConfig()
WIDE = replace(HYBRID, vocab_size=16384, hidden_size=512, intermediate_size=2048)
OTHERS = replace(HYBRID, layer_types=("kda", "mamba2", "mamba3"))
EXPERTS = replace(HYBRID, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128)

CASES: dict[str, dict[str, Any]] = {
    "22M, AdamW": {"config": WIDE},
    "22M, Muon, bfloat16": {"config": WIDE, "muon": True, "dtype": "bfloat16"},
    "22M, LoRA": {"config": WIDE, "lora": True},
    "1M, 8,192 tokens": {"tokens": 8192},
    "the same in bfloat16": {"tokens": 8192, "dtype": "bfloat16"},
    "the same, recomputed": {"tokens": 8192, "recompute": True},
    "KDA and Mambas, 8,192 tokens": {"config": OTHERS, "tokens": 8192},
    "experts, 8,192 tokens": {"config": EXPERTS, "tokens": 8192},
}
ON_TWO_RANKS: dict[str, dict[str, Any]] = {
    "22M, sharded": {"config": WIDE},
    "22M, replicas": {"config": WIDE, "replicate": 2},
    "22M, tensor": {"config": WIDE, "tensor": 2},
    "8,192 tokens, tensor": {"tokens": 8192, "tensor": 2},
    "8,192 tokens, context": {"tokens": 8192, "context": 2},
}


def _bound_of_a_run(
    config: models.DecoderConfig = HYBRID,
    tokens: int = 64,
    dtype: str = "float32",
    *,
    muon: bool = False,
    lora: bool = False,
    recompute: bool = False,
    **axes: int,
) -> int:
    """It takes two steps, on batches of `tokens`."""

    def optimizer(model: models.Decoder) -> optim.Optimizer:
        if muon:
            return optim.MuonAdamW(*models.muon_split(model), 1e-3)
        return optim.AdamW(each for each in model.parameters() if each.requires_grad)

    model, mesh = models.Decoder(config, dtype=dtype), dist.Mesh(dist.world(), **axes)
    model.recompute = recompute
    if lora:
        nn.attach_lora(model, ["up_proj", "down_proj"], 8, 16.0)
    data, _ = training.load_text(None, models.ByteTokenizer(), tokens // 8)
    sizes: dict[str, Any] = {"steps": 2, "batch_size": 8, "mesh": mesh, "progress": False}
    trainer = training.Trainer(model, training.next_token_loss, data, optimizer, **sizes)
    trainer.run()
    own = tokens // mesh.batch.size
    moments = footprint.of_training(
        model, [], trainer.optimizer, mesh, tokens=own, accumulates=False, has_state=True
    )
    return max(sum(moment.values()) for moment in moments)


def memory_bound(small: bool) -> dict[str, float | str]:
    """Against what the run adds to resident memory, once its kernels are loaded."""
    comm, figures = dist.world(), dict[str, float | str]()
    for name, case in (CASES if comm.size == 1 else ON_TWO_RANKS).items():
        config = case.get("config", HYBRID)
        brief = case | {"config": HYBRID if config is WIDE else config, "tokens": 64}
        _bound_of_a_run(**brief)
        with memory.extra_memory() as extra:
            bound = _bound_of_a_run(**(brief if small else case))
        bound, peak = comm.all_reduce(np.array([bound, extra.bytes])) / 1e6
        figures[name] = f"{bound:.0f} of {peak:.0f} MB, or {bound / peak:.0%}"
    return figures


def cache_check(small: bool) -> dict[str, float | str]:
    """Bytes and ready ids are the quickest to make, so any other tokenizer has a smaller share."""
    text, figures = builtin_text().encode(), dict[str, float | str]()
    text *= round((1e6 if small else 1e8) / len(text))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_bytes(text)
        np.save(Path(folder, "ids.npy"), np.frombuffer(text, np.uint8).astype(np.uint16))
        for name in ("text.txt", "ids.npy"):
            for work in ("making", "checking"):
                started = time.process_time()
                open_corpus([f"{folder}/{name}"], models.ByteTokenizer(), cache_dir=folder)
                figures[f"{name}: {work}, CPU s"] = time.process_time() - started
    return figures


ROWS = [
    Measurement("memory_bound", "The bound on memory, of a run's measured peak", memory_bound),
    Measurement("memory_bound_2", "The same, summed over 2 ranks", memory_bound, ranks=2),
    Measurement("cache_check", "A token cache of 100M tokens", cache_check),
]
