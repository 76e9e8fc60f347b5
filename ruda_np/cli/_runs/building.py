"""The models and the loss that settings stand for."""

from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from ruda_np import models, nn
from ruda_np.cli._runs.distill_settings import DistillSettings
from ruda_np.cli._runs.distillation import build_distillation
from ruda_np.cli._runs.objective import Objective, ReadData, pretrained, untrained
from ruda_np.cli._runs.setting_fields import blaming
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.cli._runs.train_settings import TrainSettings
from ruda_np.comm import Mesh
from ruda_np.common.checks import one_of


def build_objective(
    settings: RunSettings, mesh: Mesh, resumed: Path | None, read_data: ReadData
) -> Objective:
    """Whole models whose weights are not read yet. `resumed` is the folder of a resume."""
    if isinstance(settings, DistillSettings):
        return build_distillation(settings, mesh, resumed, read_data)
    comm = mesh.world
    assert isinstance(settings, TrainSettings)
    if resumed and not settings.lora_rank:
        return Objective(untrained(str(resumed), settings, comm))
    if settings.model is None:
        return Objective(_byte_model(settings))
    if settings.from_scratch:
        return Objective(untrained(settings.model, settings, comm))
    base = pretrained(settings.model, settings, comm)
    if not settings.lora_rank:
        return Objective(base.model.requires_grad_())
    _attach_adapters(base.model, settings)
    return Objective(base.model, frozen=base)


def with_balance_weight(settings: RunSettings, model: nn.Module) -> RunSettings:
    """A new run with experts always names its weight: one that names none is of an earlier kind."""
    routers = [layer.gate for layer in model.modules() if isinstance(layer, nn.MoE)]
    if settings.balance_weight and not routers:
        raise ValueError("--balance-weight needs a model with experts; leave it out")
    if settings.balance_weight is not None or not routers:
        return settings
    if not any(router.weight.requires_grad for router in routers):
        return replace(settings, balance_weight=0.0)
    return replace(settings, balance_weight=0.001 if settings.is_pretrained else 0.1)


def _byte_model(settings: TrainSettings) -> models.Decoder:
    assert settings.hidden_size
    default, width = models.DecoderConfig(), settings.hidden_size
    for name in settings.mixers:
        one_of(*nn.registered_mixers())("--layer-types", "a name", name)
    heads = width // default.head_dim
    config = replace(
        default,
        hidden_size=width,
        intermediate_size=3 * width,
        layer_types=tuple(islice(cycle(settings.mixers or default.layer_types), settings.layers)),
        num_attention_heads=heads,
        num_key_value_heads=heads // 2 if heads % 4 == 0 else heads,
        linear_num_key_heads=heads,
        linear_num_value_heads=heads,
    )
    if settings.experts and settings.experts_per_token:
        # Two experts and the shared one cost a token as much as the dense MLP does.
        config = replace(
            config,
            num_experts=settings.experts,
            num_experts_per_tok=settings.experts_per_token,
            moe_intermediate_size=width,
            shared_expert_intermediate_size=width,
            # One expert's weight would always be 1, and its router would learn nothing from it.
            norm_topk_prob=settings.experts_per_token > 1,
        )
    return models.Decoder(config, dtype=settings.dtype, device=settings.device)


def _attach_adapters(model: models.Decoder, settings: TrainSettings) -> None:
    assert settings.lora_rank
    assert settings.lora_alpha
    linear_layers = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and path.endswith(("_proj", "_qkv", "_z"))
    ]
    targets = list(settings.lora_target) or linear_layers
    with blaming("lora_target"):
        nn.attach_lora(
            model, targets, settings.lora_rank, settings.lora_alpha, dropout=settings.lora_dropout
        )
