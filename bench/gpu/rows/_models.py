"""Rows for a whole model against transformers, and for its head."""

import copy
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import ruda_np as rn
from bench.compiling import compiled_if
from bench.gpu.arrays import normal, sample
from bench.gpu.row import FLA_MODULE, Op, Row, Setting, Work, torch
from bench.gpu.shapes import our_model
from bench.rows.models import our_optimizer, peer_optimizers, token_ids
from ruda_np import distributed as dist
from ruda_np import losses, models, optim
from ruda_np.backend import HostArray

NEEDS = ("torch", "transformers")
TOLERANCE = 0.12  # twice what both sides' roundings come to, through a few layers

_MAX_NORM = 1.0
_FEW_LAYERS = 4


@functools.cache
def peer_model(config: models.DecoderConfig, device: str) -> Any:
    """With our model's weights. It is shared, so train a copy."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        models.save(our_model(config), folder, dtype="bfloat16")
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(folder, dtype=torch.bfloat16).to(device)


def fast_paths(config: models.DecoderConfig) -> tuple[str, ...]:
    return (FLA_MODULE, "causal_conv1d") if "linear_attention" in config.layer_types else ()


def shallow(config: models.DecoderConfig) -> models.DecoderConfig:
    return dataclasses.replace(config, layer_types=config.layer_types[:_FEW_LAYERS])


def checked_when_shallow(
    side: Callable[[models.DecoderConfig], Work], config: models.DecoderConfig
) -> Work:
    """The first result is that of a model of the first few layers.

    A new model magnifies rounding. Through Qwen3.5's 24 layers, bfloat16 moves a gradient by a
    fifth and the logits by a tenth, in PyTorch too. Through 4 it moves them by 2 to 4%.
    """
    if shallow(config) == config:
        return side(config)
    first, work = side(shallow(config)).results()[0], side(config)
    return Work(work.run, lambda: [first, *work.results()[1:]])


def _training(
    backward: Callable[[], Any],
    update: Callable[[], None],
    table: Any,
    without_dropout: Callable[[Callable[[], list[HostArray]]], list[HostArray]],
) -> Work:
    """The results are the token table's gradient, and the loss before and after one update."""

    def run() -> None:
        backward()
        update()

    def results() -> list[HostArray]:
        before, gradient = backward().item(), sample(table.grad)
        update()
        after = backward().item()
        update()
        return [gradient, np.array([before]), np.array([before - after])]

    return Work(run, lambda: without_dropout(results))


def _in_eval_mode(model: Any, function: Callable[[], Any]) -> Any:
    model.eval()
    result = function()
    model.train()
    return result


def _our_step(ids: HostArray, muon: bool, config: models.DecoderConfig) -> Work:
    """As in `ruda-np train`: float32 masters and gradients, and clipping."""
    model = models.parallelize(our_model(config), dist.Mesh(dist.world()), grad_dtype="float32")
    clipping = optim.ClipByGlobalNorm(_MAX_NORM)
    optimizer = optim.Fp32MasterOptimizer(our_optimizer(model, muon), clipping=clipping)

    def backward() -> Any:
        with rn.Tape() as tape:
            loss = model(ids, labels=ids).mean()
        tape.backward(loss)
        return loss

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    table = model.model.embed_tokens.weight
    return _training(backward, update, table, functools.partial(_in_eval_mode, model))


def _peer_loss(hidden: Any, weight: Any, labels: Any) -> Any:
    logits = torch.nn.functional.linear(hidden, weight)
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def _peer_step(
    setting: Setting, host_ids: HostArray, muon: bool, compiled: bool, config: models.DecoderConfig
) -> Work:
    """The weights are float32, and bfloat16 is by autocast. Each layer is compiled by itself."""
    model = copy.deepcopy(peer_model(config, setting.peer_device))
    body = model.base_model
    blocks = body.layers if hasattr(body, "layers") else body.h
    model.float().train()
    for block in blocks if compiled else ():
        block.compile(dynamic=False)
    head, optimizers = compiled_if(compiled, _peer_loss), peer_optimizers(model, muon)
    ids, table = setting.tensor(host_ids), model.get_input_embeddings().weight
    labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)

    def backward() -> Any:
        with torch.autocast(setting.peer_device, torch.bfloat16):
            loss = head(body(ids, use_cache=False).last_hidden_state, table, labels)
        loss.backward()
        return loss

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), _MAX_NORM)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def without_dropout(results: Callable[[], Any]) -> Any:
        if not config.residual_dropout:
            return results()
        with torch.compiler.set_stance("force_eager"):  # or each layer would be compiled twice
            return _in_eval_mode(model, results)

    return _training(backward, update, table, without_dropout)


def step_row(
    setting: Setting, name: str, config: models.DecoderConfig, batch: tuple[int, int], muon: bool
) -> Row:
    ids = token_ids(batch, config.vocab_size)

    def row(config: models.DecoderConfig) -> Row:
        def peer(compiled: bool) -> Work:
            side = functools.partial(_peer_step, setting, ids, muon, compiled)
            return checked_when_shallow(side, config)

        return Row(
            f"training step, {name}, {batch[0]} x {batch[1]}, {'Muon' if muon else 'AdamW'}",
            lambda: checked_when_shallow(functools.partial(_our_step, ids, muon), config),
            "transformers",
            setting.eager_and_compiled(peer),
            needs=NEEDS,
            fast_paths=fast_paths(config),
            tolerance=TOLERANCE,
            note=f"compared by the loss, its fall, and a gradient through {_FEW_LAYERS} layers"
            + ", with dropout off" * bool(config.residual_dropout),
        )

    return dataclasses.replace(row(config), rehearsal=row(shallow(config)))


def head_rows(setting: Setting, config: models.DecoderConfig, tokens: int) -> Iterator[Row]:
    width, vocabulary = config.hidden_size, config.vocab_size
    labels = token_ids((1, tokens), vocabulary)[0]
    return Op(
        setting,
        f"fused head, {tokens} x {width} x {vocabulary}",
        lambda: [normal((tokens, width), 0), normal((vocabulary, width), 1, scale=0.02)],
        lambda *arrays: losses.linear_cross_entropy(*arrays, labels, shift=False).mean(),
        passes=["forward and backward"],
        constants=lambda: [labels],
    ).against_pytorch(_peer_loss)
