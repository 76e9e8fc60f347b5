"""Short exact runs whose bits are pinned. `python -m tests.exact.pinned` prints this machine's.

It imports no test framework, so that it also runs on an emulated processor.
"""

import hashlib
import json
import tempfile
from pathlib import Path
from unittest import mock

from ruda_np import models
from ruda_np_cpu.units import choice
from tests.cli.support import metrics, succeed

PINNED_FILE = Path(__file__).with_name("pinned.json")

# Sizes fill several vectors and leave a rest, and the MLP's sums span two blocks of a product.
MIXERS = models.DecoderConfig(
    hidden_size=72,
    intermediate_size=300,
    layer_types=("linear_attention", "kda", "mamba2", "mamba3", "full_attention"),
    head_dim=40,
    linear_num_key_heads=2,
    linear_key_head_dim=36,
    linear_value_head_dim=44,
    mixer_options={
        "kda": {"num_heads": 2, "head_dim": 36},
        "mamba2": {"head_dim": 36, "state_size": 20},
        "mamba3": {"head_dim": 36, "state_size": 24, "mimo_rank": 3, "output_norm": True},
    },
    residual_dropout=0.1,
)
GPT2 = models.DecoderConfig(
    hidden_size=40,
    intermediate_size=56,
    layer_types=("full_attention",),
    head_dim=20,
    positions="learned",
    max_position_embeddings=128,
    norm="layer",
    qkv_bias=True,
    qk_norm=False,
    attention_gate=False,
    gated_mlp=False,
    hidden_act="gelu_new",
    mlp_bias=True,
    attention_dropout=0.1,
    embedding_dropout=0.1,
)
EXPERTS = models.DecoderConfig(
    hidden_size=40,
    layer_types=("full_attention",) * 2,
    head_dim=20,
    partial_rotary_factor=1.0,
    rope_scaling=models.RopeScaling(rope_type="yarn", factor=4.0, truncate=False),
    num_experts=5,
    num_experts_per_tok=2,
    moe_intermediate_size=24,
    shared_expert_intermediate_size=24,
)


def prepare(folder):
    """Text of documents that end within rows, and folders with the configs."""
    words = [hashlib.sha256(bytes([n])).hexdigest()[: n % 7 + 1] for n in range(256)]
    texts = (" ".join(words[n * n % 200 :][: n % 40 + 3]) for n in range(120))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    for name, config in {"mixers": MIXERS, "gpt2": GPT2, "experts": EXPERTS}.items():
        models.save_config(models.Decoder(config), folder / name)


def jobs(inputs, out):
    """Each run's arguments, without --out. Later ones start from earlier ones, in `out`."""
    shared = ("--exact", "--data", inputs / "text.jsonl", "--cache-dir", inputs / "tokens")
    shared += ("--steps", 2, "--seq-len", 70, "--eval-rows", 5, "--sample-tokens", 0)
    shared += ("--batch-size", 5, "--micro-batch-size", 2)

    def new(name):
        return "train", *shared, "--model", inputs / name, "--from-scratch"

    lora = ("--model", out / "gpt2", "--lora-rank", 3, "--lora-dropout", 0.2)
    distill = ("distill", *shared, "--teacher", out / "experts", "--replace-layers", 1)
    bfloat16 = (*new("mixers"), "--dtype", "bfloat16", "--micro-batch-size", 1, "--steps", 3)
    return {
        "mixers": (*new("mixers"), "--recompute", "--decay", "cosine", "--steps", 3),
        "gpt2": (*new("gpt2"), "--optimizer", "adamw"),
        "experts": (*new("experts"), "--muon-coefficients", "polar_express"),
        "lora": ("train", *shared, *lora),
        "forward_kl": distill,
        "jsd": (*distill, "--divergence", "jsd", "--temperature", 2),
        "siso": ("train", *shared, "--hidden-size", 64, "--layer-types", "mamba3"),
        "reverse_kl": (*distill[:-2], "--student", out / "siso", "--divergence", "reverse_kl"),
        "bfloat16": bfloat16,
        "nearest": (*bfloat16, "--weight-rounding", "nearest"),
        "float16": (*new("experts"), "--dtype", "float16", "--batch-size", 17),
    }


def numbers(run):
    """All that a run logs, but for its speed and memory."""
    measured = ("tokens_per_second", "peak_memory_bytes")
    return [{key: line[key] for key in sorted(line.keys() - measured)} for line in metrics(run)]


def hashes(folder):
    prepare(folder)
    found = {}
    for name, arguments in jobs(folder, folder / "runs").items():
        with mock.patch.object(choice, "chosen_unit", return_value=None):
            succeed(*arguments, "--out", folder / "runs" / name)
        text = json.dumps(numbers(folder / "runs" / name))
        found[name] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(hashes(Path(scratch)), indent=1))
