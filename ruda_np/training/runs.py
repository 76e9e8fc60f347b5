"""Open a model by a hub name, a Hugging Face folder or the folder of a run."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from ruda_np import checkpoint, models, nn
from ruda_np.parallel import Communicator
from ruda_np.training.run_folder import RunFolder
from ruda_np.training.settings import DistillSettings, Settings, TrainSettings

_SAMPLED_VALUES = 256


@dataclass(frozen=True)
class RunState:
    """What a run keeps in its checkpoint's `extra`.

    The schedule and the position in the data are functions of the settings and the step.
    """

    settings: Settings
    step: int
    data_digest: str
    frozen_digest: str | None = None
    """Of the model that the run needs and does not hold: a LoRA base or a teacher."""

    def to_json(self) -> dict[str, Any]:
        return {"command": self.settings.command, **asdict(self)}

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        if not folder.checkpoint.exists():
            raise ValueError(f"{folder.path} has no checkpoint; its run has not saved yet")
        source = folder.checkpoint / "manifest.json"
        match checkpoint.read_extra(folder.checkpoint):
            case {
                "command": "train" | "distill" as command,
                "settings": dict(values),
                "step": int(step),
                "data_digest": str(digest),
                **rest,
            } if step >= 0 and isinstance(frozen := rest.get("frozen_digest"), str | None):
                kind = TrainSettings if command == "train" else DistillSettings
                given = {name: value for name, value in values.items() if value is not None}
                return cls(kind.resolve(kind.check(given, str(source))), step, digest, frozen)
        raise ValueError(f"{source} was not written by `ruda-np train` or `ruda-np distill`")

    def require_same_frozen_model(self, digest: str | None) -> None:
        if self.frozen_digest not in (None, digest):
            name = lora_base(self.settings) or getattr(self.settings, "teacher", None)
            raise ValueError(
                f"{name} has other weights than when the run was trained with it; restore them, "
                "or start a new run"
            )


class OpenedModel(NamedTuple):
    model: Any
    base: str | None = None
    """What a LoRA run was fine-tuned from. Its adapters are attached to the model."""
    settings: Settings | None = None
    """Those of the run, if it is one."""
    digest: str | None = None
    """From `open_decoder`: it differs once the model has been trained further or replaced."""


def open_model(
    name: str,
    *,
    dtype: str | None = "float32",
    device: str = "cpu",
    comm: Communicator | None = None,
) -> OpenedModel:
    """A whole model in eval mode. With `comm`, all its ranks call this.

    A `dtype` of None is a run's own, and float32 for anything else.
    """
    return _open(name, dtype, device, comm or Communicator(), ())


def open_decoder(name: str, *, dtype: str, device: str, comm: Communicator) -> OpenedModel:
    """A language model with a tokenizer. A run's adapters are merged into it."""
    opened = open_model(name, dtype=dtype, device=device, comm=comm)
    require_language_model(opened.model, name)
    opened = opened._replace(digest=_digest(opened, comm))
    if opened.base:
        nn.merge_lora(opened.model)
    return opened


def require_language_model(model: Any, name: str) -> None:
    if not isinstance(model, models.Decoder):
        raise ValueError(f"{name} is an encoder; expected a model that predicts the next token")
    if model.tokenizer is None:
        raise ValueError(f"{name} has no tokenizer.json; copy the model's own into its folder")


def lora_base(settings: Settings) -> str | None:
    """The model that a LoRA run adapts, which its checkpoint leaves out."""
    return settings.model if isinstance(settings, TrainSettings) and settings.lora_rank else None


def needed_models(name: str) -> list[str]:
    """The model, and below a LoRA run its base, and so on."""
    names = [name]
    while folder := RunFolder.find(names[-1]):
        base = lora_base(RunState.read(folder).settings) if folder.checkpoint.exists() else None
        if base is None or base in names:
            break
        names.append(base)
    return names


def attach_adapters(model: models.Decoder, settings: TrainSettings) -> None:
    assert settings.lora_rank
    assert settings.lora_alpha
    linear_layers = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and path.endswith(("_proj", "_qkv", "_z"))
    ]
    targets = list(settings.lora_target) or linear_layers
    nn.attach_lora(
        model, targets, settings.lora_rank, settings.lora_alpha, dropout=settings.lora_dropout
    )


def _digest(opened: OpenedModel, comm: Communicator) -> str:
    """A hash of the start of every weight, which any training changes and which is quick to read.

    A LoRA run checks its own base, so only its adapters count: merged weights depend on rounding.
    """

    def compute() -> str:
        digest = hashlib.sha256()
        for name, parameter in sorted(dict(opened.model.named_parameters()).items()):
            if not opened.base or name.endswith((".lora_a", ".lora_b")):
                values = parameter._flat_source()(0, min(parameter.size, _SAMPLED_VALUES))
                digest.update(values.astype("<f8").tobytes())
        return digest.hexdigest()

    return comm.run_on_root(compute)


def _open(
    name: str, dtype: str | None, device: str, comm: Communicator, above: tuple[str, ...]
) -> OpenedModel:
    folder = RunFolder.find(name)
    if folder is None:
        return OpenedModel(models.load(name, dtype=dtype or "float32", device=device, comm=comm))
    with comm.shared_errors():
        state = RunState.read(folder)
    settings = state.settings
    if (base := lora_base(settings)) is None:
        model = models.from_config(folder.architecture, dtype=settings.dtype, comm=comm)
    else:
        if base in above:
            raise ValueError(f"{name} is fine-tuned from itself, so its base weights are lost")
        assert isinstance(settings, TrainSettings)
        opened = _open(base, settings.dtype, "cpu", comm, (*above, base))
        state.require_same_frozen_model(_digest(opened, comm))
        model = opened.model
        attach_adapters(nn.merge_lora(model), settings)
    checkpoint.load(folder.checkpoint, model, comm=comm, base_id=base)
    return OpenedModel(model.to(dtype=dtype, device=device).eval(), base, settings)
