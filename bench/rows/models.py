"""Whole models: training steps and decoding."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

import ruda_np as rn
from bench.compiling import compiled_if
from bench.memory import resident_bytes
from bench.row import ANY_UNIT, Comparison, Measurement, Run
from ruda_np import distributed as dist
from ruda_np import models, optim
from ruda_np.autograd.record import Record

_SMOLLM = "HuggingFaceTB/SmolLM2-135M"
_SMOLLM_PARAMETERS = 134_515_008
_SMALL_LLAMA = models.DecoderConfig(
    layer_types=("full_attention",) * 2,
    norm="rms",
    qk_norm=False,
    attention_gate=False,
    partial_rotary_factor=1.0,
)
_DEFAULT_BATCH, _SMOLLM_BATCH = (12, 128), (2, 256)
_PROMPT_TOKENS, _NEW_TOKENS, _PROMPTS = 8, 64, 16
_LR, _WEIGHT_DECAY = 1e-4, 0.01
_MUON: dict[str, Any] = {"weight_decay": _WEIGHT_DECAY, "adjust_lr_fn": "match_rms_adamw"}


def _new(config: models.DecoderConfig | None = None, dtype: str = "float32") -> models.Decoder:
    rn.manual_seed(0)
    return models.Decoder(config, dtype=dtype)


def our_model(pretrained: bool, small: bool, dtype: str = "float32") -> models.Decoder:
    if pretrained and not small:
        return models.load(_SMOLLM, dtype=dtype)
    return _new(_SMALL_LLAMA if pretrained else None).to(dtype)


def _peer_model(pretrained: bool, small: bool) -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    if pretrained and not small:
        return load(_SMOLLM)
    with tempfile.TemporaryDirectory() as folder:
        models.save(our_model(pretrained, small), folder)
        return load(folder)


def token_ids(shape: tuple[int, int], vocabulary: int) -> Any:
    return np.random.default_rng(0).integers(vocabulary, size=shape)


def _batch(pretrained: bool, small: bool, vocabulary: int) -> Any:
    return token_ids(
        (2, 40) if small else _SMOLLM_BATCH if pretrained else _DEFAULT_BATCH, vocabulary
    )


def our_optimizer(model: models.Decoder, muon: bool) -> optim.Optimizer:
    if not muon:
        return optim.AdamW(model.parameters(), _LR, weight_decay=_WEIGHT_DECAY)
    hidden, rest = models.muon_split(model)
    return optim.MuonAdamW(hidden, rest, _LR, adamw_lr_ratio=1.0, ns_dtype="bfloat16", **_MUON)


def peer_optimizers(model: Any, muon: bool) -> list[Any]:
    import torch

    # As `muon_split` has it: the matrices inside the blocks, but for the delta rule's gates.
    named = model.model.layers.named_parameters() if muon else ()
    gates = ("in_proj_a.weight", "in_proj_b.weight")
    hidden = [p for name, p in named if p.ndim == 2 and not name.endswith(gates)]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in hidden)]
    adamw = torch.optim.AdamW(rest, _LR, weight_decay=_WEIGHT_DECAY, fused=True)
    return [torch.optim.Muon(hidden, _LR, **_MUON), adamw] if muon else [adamw]


def _stepper(model: models.Decoder, muon: bool = False) -> Callable[[Any], float]:
    """One step on a batch. bfloat16 has float32 masters and gradients, as in `ruda-np train`."""
    if model.lm_head.weight.dtype == rn.bfloat16:
        models.parallelize(model, dist.Mesh(dist.world()), grad_dtype="float32")
        optimizer: optim.Optimizer = optim.Fp32MasterOptimizer(our_optimizer(model, muon))
    else:
        optimizer = our_optimizer(model, muon)
    model.train()

    def step(ids: Any) -> float:
        with rn.Tape() as tape:
            loss = model(ids, labels=ids).mean()
        tape.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _our_step(pretrained: bool, dtype: str, small: bool, muon: bool = False) -> Run:
    model = our_model(pretrained, small, dtype)
    ids, step = _batch(pretrained, small, model.config.vocab_size), _stepper(model, muon)
    return lambda: {"loss": step(ids)}


def _peer_step(
    pretrained: bool, dtype: str, small: bool, muon: bool = False, compiled: bool = False
) -> Run:
    """The weights are float32, and bfloat16 is by autocast. The loss is compiled with the model."""
    import torch

    model = _peer_model(pretrained, small).train()
    ids = torch.tensor(_batch(pretrained, small, model.config.vocab_size))
    optimizers = peer_optimizers(model, muon)
    forward = compiled_if(compiled, lambda ids: model(ids, labels=ids, use_cache=False).loss)

    def run() -> dict[str, Any]:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = forward(ids)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return {"loss": loss.item()}

    return run


def _decoder(pretrained: bool, dtype: str, small: bool) -> tuple[models.Decoder, int]:
    """The model, and how many tokens to decode."""
    model = our_model(pretrained, small, dtype).eval()
    for parameter in model.parameters():
        parameter.numpy()  # Loading is lazy, and no part of the work.
    return model, 4 if small else _NEW_TOKENS


def _our_decoding(pretrained: bool, dtype: str, small: bool) -> Run:
    (model, count), prompt = _decoder(pretrained, dtype, small), token_ids((1, _PROMPT_TOKENS), 256)
    return lambda: {
        "tokens": np.array([*models.generate(model, prompt, count, stop_ids=())], float)
    }


def _peer_decoding(pretrained: bool, dtype: str, small: bool) -> Run:
    import torch

    model = _peer_model(pretrained, small).to(getattr(torch, dtype))
    prompt = torch.tensor(token_ids((1, _PROMPT_TOKENS), 256))
    options = {"max_new_tokens": 4 if small else _NEW_TOKENS, "eos_token_id": None}

    @torch.inference_mode()
    def run() -> dict[str, Any]:
        tokens = model.generate(prompt, do_sample=False, **options)
        return {"tokens": tokens[0, _PROMPT_TOKENS:].double()}

    return run


def _batch_decoding(pretrained: bool, dtype: str, together: bool, small: bool) -> Run:
    """Prompts of 1 to 16 tokens, sampled in one batch or one after another."""
    model, count = _decoder(pretrained, dtype, small)
    prompts = [row[: n + 1] for n, row in enumerate(token_ids((_PROMPTS, _PROMPTS), 256))]
    options: dict[str, Any] = {"temperature": 0.8, "seed": 0, "stop_ids": ()}

    def run() -> dict[str, Any]:
        if together:
            ids = models.generate_batch(model, prompts, count, **options).ids
        else:
            ids = [[*models.generate(model, prompt, count, **options)] for prompt in prompts]
        return {"first tokens": np.array(ids, float)[:, 0]}

    return run


def _activation_memory(small: bool) -> dict[str, float]:
    """The arrays that a tape holds between the forward and the backward pass."""
    figures = {}
    for dtype in ("float32", "bfloat16"):
        model = _new(dtype=dtype)
        ids = _batch(False, small, model.config.vocab_size)
        with rn.Tape() as tape:
            model(ids, labels=ids).mean()
        weights = {id(_owner(parameter.data)) for parameter in model.parameters()}
        held = {
            id(owner): owner.nbytes
            for record in tape._entries
            if isinstance(record, Record)
            for value in vars(record.node).values()
            for array in (value if isinstance(value, tuple | list) else [value])
            if isinstance(array, np.ndarray) and id(owner := _owner(array)) not in weights
        }
        figures[f"{dtype}, MB"] = sum(held.values()) / 1e6
    return figures


def _owner(array: Any) -> Any:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def _memory_over_steps(small: bool, dtype: str = "float32") -> dict[str, float]:
    step, rng, figures = _stepper(_new(dtype=dtype)), np.random.default_rng(0), {}
    steps, largest = (8, (2, 40)) if small else (1000, _DEFAULT_BATCH)
    resident = []
    for _ in range(steps):
        shape = rng.integers((1, 2), largest, endpoint=True)
        step(rng.integers(256, size=shape))
        resident.append(resident_bytes())
    for quarter, values in enumerate(np.array_split(resident, 4), 1):
        figures[f"most resident in quarter {quarter}, MB"] = values.max() / 1e6
    return figures


def _step_row(
    name: str, *, pretrained: bool, dtype: str, muon: bool = False, **targets: Any
) -> Comparison:
    work = "SmolLM2-135M, 2×256" if pretrained else "default Gated DeltaNet model, 12×128"
    peer_name = "transformers" + " and torch.optim.Muon" * muon
    if dtype == "bfloat16":
        work, peer_name = f"{work}, bfloat16", f"{peer_name}, autocast"
        targets |= {"tolerance": 2**-7, "units": ANY_UNIT}  # the loss, to one step of bfloat16
    return Comparison(
        name,
        f"Training step, {work}, {'Muon' if muon else 'AdamW'}",
        functools.partial(_our_step, pretrained, dtype, muon=muon),
        functools.partial(_peer_step, pretrained, dtype, muon=muon),
        peer_name,
        compiles=True,
        **targets,
    )


def _decoding_rows(name: str, *, pretrained: bool, dtype: str, **targets: Any) -> list[Comparison]:
    model = "SmolLM2-135M" if pretrained else "the default model"
    suffix, note = ("", "") if dtype == "float32" else (f"_{dtype}", f", {dtype}")
    # In half precision, rounding breaks near ties between tokens either way.
    tolerance = 0 if dtype == "float32" else None
    return [
        Comparison(
            f"{name}_decoding{suffix}",
            f"Decoding {model}, batch 1, {_NEW_TOKENS} tokens{note}",
            functools.partial(_our_decoding, pretrained, dtype),
            functools.partial(_peer_decoding, pretrained, dtype),
            "transformers generate",
            tolerance=tolerance,
            **targets,
        ),
        Comparison(
            f"{name}_batch_decoding{suffix}",
            f"Sampling {model}, {_PROMPTS} prompts in a batch, {_NEW_TOKENS} tokens each{note}",
            functools.partial(_batch_decoding, pretrained, dtype, True),
            functools.partial(_batch_decoding, pretrained, dtype, False),
            "our generate, prompt by prompt",
            must=6,
            tolerance=tolerance,
            peer_is_torch=False,
        ),
    ]


ROWS = [
    _step_row("default_model_step", pretrained=False, dtype="float32", must=1.5, aim=2.5),
    _step_row("default_model_step_bfloat16", pretrained=False, dtype="bfloat16", must=1.5, aim=2.5),
    _step_row(
        "smollm2_step",
        pretrained=True,
        dtype="float32",
        must=1.15,
        aim=1.4,
        targets_are_eager=True,
        max_peak_memory=0.85,
        flops=6 * _SMOLLM_PARAMETERS * _SMOLLM_BATCH[0] * _SMOLLM_BATCH[1],
    ),
    _step_row(
        "smollm2_step_bfloat16",
        pretrained=True,
        dtype="bfloat16",
        must=1.15,
        aim=1.5,
        max_peak_memory=0.8,
    ),
    _step_row("smollm2_step_muon", pretrained=True, dtype="bfloat16", muon=True, must=1.3, aim=2),
    *_decoding_rows(
        "smollm2",
        pretrained=True,
        dtype="float32",
        must=1.5,
        bytes_moved=4 * _SMOLLM_PARAMETERS * _NEW_TOKENS,
    ),
    *_decoding_rows("smollm2", pretrained=True, dtype="bfloat16"),
    *_decoding_rows("default_model", pretrained=False, dtype="float32"),
    *_decoding_rows("default_model", pretrained=False, dtype="bfloat16"),
    Comparison(
        "bfloat16_step",
        "Training step, default model, bfloat16 with float32 masters",
        functools.partial(_our_step, False, "bfloat16"),
        functools.partial(_our_step, False, "float32"),
        "our float32 step",
        must=0.9,
        max_extra_memory=1,
        tolerance=None,
        peer_is_torch=False,
    ),
    Measurement(
        "activation_memory", "Arrays saved for backward, default model", _activation_memory
    ),
    Measurement("flat_memory", "Memory over 1,000 steps of varying shapes", _memory_over_steps),
    Measurement(
        "flat_memory_bfloat16",
        "Memory over 1,000 steps of varying shapes, bfloat16",
        functools.partial(_memory_over_steps, dtype="bfloat16"),
        units=ANY_UNIT,
    ),
]
