"""LoRA layers (Hu et al., arXiv:2106.09685) to an adapter folder that PEFT opens."""

import collections
import logging
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ruda_np.backend import DTypeLike, HostArray, as_float_dtype
from ruda_np.comm import Communicator
from ruda_np.common.checks import listing
from ruda_np.common.files import staged
from ruda_np.common.json_files import as_json
from ruda_np.models.decoder import Decoder
from ruda_np.models.hf.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_KEY
from ruda_np.models.hf.architectures import describe
from ruda_np.models.hf.architectures.native import Native
from ruda_np.models.hf.hub import on_the_hub
from ruda_np.models.hf.origin import as_path
from ruda_np.models.hf.parts import Part
from ruda_np.models.hf.saving import check_target, model_files, side_files, write_files
from ruda_np.models.hf.weight_files import write_file
from ruda_np.models.hf.weights import (
    MergedWeights,
    Model,
    adapted_layers,
    check_model,
    ranks_of,
    whole,
)

_log = logging.getLogger("ruda_np")


class _Factors(NamedTuple):
    """An adapter as PEFT stores it: the change of the weight is scale·b·a."""

    a: HostArray
    b: HostArray
    scale: float


def save_adapter(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    base_model: str | os.PathLike[str] | None = None,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    comm: Communicator | None = None,
) -> None:
    """Write the LoRA layers for `load` and `peft.PeftModel.from_pretrained`. Collective.

    `base_model` defaults to the name that the model was loaded by. Where transformers joins
    several of our matrices, as in GPT-2's c_attn, their adapters become one of the summed rank.
    """
    check_model(model)
    comm, target = comm or ranks_of(model), as_path(folder)
    layers, weights = dict(adapted_layers(model)), MergedWeights(model)
    architecture, _ = describe(model.config, model._origin.settings if model._origin else None)
    _check_exportable(layers, weights, isinstance(architecture, Native))
    if architecture.model_type == "mamba2" and any(x.endswith("out_proj") for x in layers):
        _log.warning("PEFT takes no adapter on Mamba-2's out_proj; only models.load opens this one")
    first = next(iter(layers.values()))
    stored_dtype = first.lora_a.dtype if dtype is None else as_float_dtype(dtype)
    origin_name = model._origin.name if model._origin else None
    base = os.fspath(base_model) if base_model else origin_name
    hub_name = on_the_hub(base) if base else None
    comm.run_on_root(lambda: _check_target(target, [base, origin_name], overwrite))

    shapes, by_module = weights.shapes(), collections.defaultdict(list)
    for path, layer in layers.items():
        parts = list(architecture.parts(f"{path}.weight", shapes[f"{path}.weight"], model.config))
        for tensor, factors in _placed(layer, parts).items():
            by_module[tensor.removesuffix(".weight")].append(factors)
    adapters = {module: _joined(factors) for module, factors in by_module.items()}

    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": matrix
        for module, adapter in adapters.items()
        for letter, matrix in (("A", adapter.a), ("B", adapter.b))
    }
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if isinstance(model, Decoder) else None,
        BASE_KEY: hub_name.repository if hub_name else base,
        "revision": hub_name.revision if hub_name else None,
        "inference_mode": True,
        "target_modules": list(adapters),
        "fan_in_fan_out": first.layout == "in_out",
        "lora_dropout": first.dropout.p,
        **_ranks_and_alphas(adapters, first.rslora),
    }

    def write() -> None:
        with staged(target, ADAPTER_CONFIG, model_files(target)) as stage:
            stored_shapes = {name: matrix.shape for name, matrix in tensors.items()}
            write_file(stage / ADAPTER_WEIGHTS, stored_shapes, iter(tensors.values()), stored_dtype)
            write_files(stage, {**side_files(model), ADAPTER_CONFIG: as_json(settings)})

    comm.run_on_root(write)


def _check_exportable(layers: dict[str, Any], weights: MergedWeights, is_native: bool) -> None:
    if not layers:
        raise ValueError("the model has no LoRA layers, so there is no adapter to save")
    trained = [name for name, each in weights.parameters.items() if each.requires_grad]
    routers = [path for path in layers if path.endswith(".mlp.gate")]
    for applies, reason in (
        (is_native, "transformers has no class for this model"),
        (trained, f"{listing(trained)} can be trained too, and would be lost"),
        (routers, f"{listing(routers)} are no linear layers in transformers"),
    ):
        if applies:
            raise ValueError(f"no PEFT adapter can be saved: {reason}; save the merged model")


def _check_target(target: Path, bases: list[str | None], overwrite: bool) -> None:
    if any(base and as_path(base).resolve() == target.resolve() for base in bases):
        raise ValueError(
            f"{target} is the base model that the adapter needs; choose another folder"
        )
    check_target(target, overwrite)


def _placed(layer: Any, parts: list[Part]) -> dict[str, _Factors]:
    """The layer's factors for each stored matrix, with b's rows where that has its outputs."""
    a, b = whole(layer.lora_a).T.astype(float), whole(layer.lora_b).T.astype(float)
    if parts[0].span is None:
        shares = np.split(b, np.cumsum([part.shape[0] for part in parts[:-1]], dtype=int))
        return {
            part.tensor: _Factors(a, share, layer.scale)
            for part, share in zip(parts, shares, strict=True)
        }
    placed = np.zeros((parts[0].shape[parts[0].axis], len(a)))
    placed[np.concatenate([part.positions for part in parts])] = b
    return {parts[0].tensor: _Factors(a, placed, layer.scale)}


def _joined(factors: list[_Factors]) -> _Factors:
    scale = factors[0].scale or 1.0
    a = np.concatenate([each.a for each in factors])
    return _Factors(a, np.hstack([each.b * (each.scale / scale) for each in factors]), scale)


def _ranks_and_alphas(adapters: dict[str, _Factors], rslora: bool) -> dict[str, Any]:
    ranks = {module: len(adapter.a) for module, adapter in adapters.items()}
    alphas = {
        # Rounding gives back the alpha that was asked for, such as 16 and not 15.999999999999998.
        module: float(f"{adapters[module].scale * (math.sqrt(rank) if rslora else rank):.14g}")
        for module, rank in ranks.items()
    }
    rank, alpha = min(ranks.values()), min(alphas.values())
    return {
        "use_rslora": rslora,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: other for module, other in ranks.items() if other != rank},
        "alpha_pattern": {module: other for module, other in alphas.items() if other != alpha},
    }
