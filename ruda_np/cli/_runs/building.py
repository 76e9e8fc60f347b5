"""The models and the loss that settings stand for."""

from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from ruda_np import models, nn, training
from ruda_np.cli._runs import opening
from ruda_np.cli._runs.distill_settings import DistillSettings
from ruda_np.cli._runs.distillation import build_distillation
from ruda_np.cli._runs.dpo_settings import DpoSettings
from ruda_np.cli._runs.objective import Objective, ReadData, RequireRoom, pretrained, untrained
from ruda_np.cli._runs.setting_fields import blaming
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.cli._runs.train_settings import AdapterSettings, TrainSettings
from ruda_np.comm import Communicator, Mesh
from ruda_np.common.checks import one_of


def build_objective(
    settings: RunSettings,
    mesh: Mesh,
    resumed: Path | None,
    stages_folder: Path,
    read_data: ReadData,
    require_room: RequireRoom,
) -> Objective:
    """Whole models whose weights are not read yet. `resumed` is the folder of a resume."""
    if isinstance(settings, DistillSettings):
        return build_distillation(settings, mesh, resumed, stages_folder, read_data, require_room)
    comm = mesh.world
    if isinstance(settings, DpoSettings):
        return _preference_tuning(settings, comm)
    assert isinstance(settings, TrainSettings)
    if resumed and not settings.lora_rank:
        return Objective(untrained(str(resumed), settings, comm))
    if not settings.is_pretrained:
        return _new_model(settings, comm)
    assert settings.model
    if not settings.lora_rank:
        model = opening.open_decoder(settings.model, settings, comm).model
        return Objective(model, chosen={"model": _pinned(model, settings.model)})
    base = pretrained(settings.model, settings, comm)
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


def _preference_tuning(settings: DpoSettings, comm: Communicator) -> Objective:
    assert settings.model
    frozen = pretrained(settings.model, settings, comm)
    if settings.lora_rank:
        model, reference = frozen.model, None
        _attach_adapters(model, settings)
    else:
        model = pretrained(frozen.name, settings, comm).model.requires_grad_()
        reference = frozen.model
    # Dropout would be noise in the difference from the reference, which has none.
    model.train()
    model.model.eval()
    for layer in model.modules():
        if isinstance(layer, nn.LoRALinear):
            layer.train()
    return Objective(model, training.preference_loss(reference, beta=settings.beta), frozen=frozen)


def _new_model(settings: TrainSettings, comm: Communicator) -> Objective:
    chosen, config = {}, None
    if settings.model:
        model = untrained(settings.model, settings, comm, needs_tokenizer=not settings.tokenizer)
        chosen["model"] = _pinned(model, settings.model)
        if not settings.tokenizer:
            return Objective(model, chosen=chosen)
        config = replace(model.config, bos_token_id=None, eos_token_id=None, pad_token_id=None)
    config, tokenizer = config or _small_config(settings), None
    if settings.tokenizer:
        with blaming("tokenizer", (ValueError, OSError)):
            tokenizer = models.load_tokenizer(settings.tokenizer, comm=comm)
        config = replace(config, vocab_size=tokenizer.vocab_size)
    model = models.Decoder(config, dtype=settings.dtype, device=settings.device)
    model.tokenizer = tokenizer or model.tokenizer
    return Objective(model, chosen=chosen)


def _pinned(model: models.Decoder, name: str) -> str:
    """A hub name with its commit."""
    is_folder = Path(name).exists()
    return (not is_folder and model._origin and model._origin.pinned_name) or name


def _small_config(settings: TrainSettings) -> models.DecoderConfig:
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
    return config


def _attach_adapters(model: models.Decoder, settings: AdapterSettings) -> None:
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
