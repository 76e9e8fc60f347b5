"""What a run keeps in its checkpoint's `extra`. docs/training.md defines the format."""

import logging
from dataclasses import asdict, dataclass
from typing import Any, Self

from ruda_np.checkpoint.manifest import read_manifest
from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.common.checks import brief, number

_logger = logging.getLogger("ruda_np")

SCRIPT = "script"

VERSION = 2
"""It also stands for what settings mean: the tokens, batches, adapters and digests they give."""

_ABSENT: dict[str, Any] = {
    **dict.fromkeys(("data_shape", "lora_scales", "built_rates", "eval_loss", "unlogged")),
    "is_finished": True,
}


@dataclass(frozen=True)
class ExactTerms:
    """What the bits of an exact run depend on, besides its model, its data and its settings."""

    micro_batch_size: int
    tensor_parallel: int
    version: str
    processors: str
    context_parallel: int = 1


@dataclass(frozen=True)
class RunState:
    """The schedule and the position in the data are functions of the settings and the step."""

    command: str
    settings: dict[str, Any]
    step: int
    data_digest: str
    frozen_digest: str | None
    """Of the model that the run needs and does not hold: a LoRA base or a teacher."""
    data_shape: list[int] | None = None
    lora_scales: dict[str, float] | None = None
    """By the layer's path. The first runs have neither of these two, and their settings tell."""
    base_id: str | None = None
    """The manifest's: the model whose weights the checkpoint leaves out."""
    built_rates: list[float] | None = None
    """Each group's learning rate when the optimizer was built, which a script may change later."""
    exact: ExactTerms | None = None
    version: int = VERSION
    """A run keeps the one that it began with."""
    eval_loss: float | None = None
    """The held-out loss, if this step has one."""
    unlogged: dict[str, Any] | None = None
    """The step's metrics, if metrics.jsonl lacks them."""
    is_finished: bool = True
    """False if the step's evaluation and `on_step` were still to come."""

    def to_json(self) -> dict[str, Any]:
        values = asdict(self)
        del values["base_id"]
        return {"version": self.version, **values}

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        if not folder.has_checkpoint:
            cause = folder.way_out() or (
                "the run has not saved yet"
                if folder.checkpoint == folder.latest
                else "none is kept"
            )
            raise ValueError(f"{folder.manifest_file} is missing; {cause}")
        manifest = read_manifest(folder.checkpoint)
        extra = manifest.extra if isinstance(manifest.extra, dict) else {}
        match _ABSENT | extra:
            case {"version": version, "command": str()} if version not in (1, VERSION):
                raise ValueError(
                    f"{folder.path} is a run of version {version!r:.40}, expected 1 or "
                    f"{VERSION}; a newer ruda-np may read it"
                )
            case {
                "version": int(version),
                "command": str(command),
                "settings": dict(settings),
                "step": int(step),
                "data_digest": str(digest),
                "frozen_digest": str() | None as frozen,
                "data_shape": list() | None as shape,
                "lora_scales": dict() | None as scales,
                "built_rates": list() | None as rates,
                "eval_loss": float() | int() | None as eval_loss,
                "unlogged": {"step": int()} | None as unlogged,
                "is_finished": bool(is_finished),
            } if step > 0:
                later = shape, scales, manifest.base_id, rates, _exact_terms(extra, folder)
                ending = eval_loss, unlogged and dict(unlogged), is_finished
                return cls(command, settings, step, digest, frozen, *later, version, *ending)
        raise ValueError(
            f"{folder.manifest_file} was not written by `ruda-np train`, a like command or a "
            "Trainer"
        )

    def lora_scale(self, path: str, rank: int) -> float:
        where = "the run's manifest"
        if self.lora_scales is None:
            return number()(where, "lora_alpha", self.settings.get("lora_alpha")) / rank
        return number()(where, f"the scale of {path}", self.lora_scales.get(path))

    def require_command(self, command: str, folder: RunFolder) -> None:
        if self.command != command:
            way = "that script" if self.command == SCRIPT else f"`ruda-np {self.command}`"
            owner = "a script" if self.command == SCRIPT else self.command
            raise ValueError(f"{folder.path} is a run of {owner}; resume it with {way}")

    def tell_of_edits(self, folder: RunFolder) -> None:
        """settings.toml is the user's to edit, so it has no checksum. But no change goes unsaid."""
        found = {name.replace("-", "_"): value for name, value in folder.read_settings().items()}
        changes = [
            f"{name} is {_shown(found.get(name))}, was {_shown(self.settings.get(name))}"
            for name in self.settings | found
            if found.get(name) != self.settings.get(name)
        ]
        if changes:
            _logger.warning(
                "%s differs from the settings of step %d, and counts: %s",
                *(folder.settings_file, self.step, "; ".join(changes)),
            )

    def require_same_frozen_model(self, name: str, digest: str | None) -> None:
        if digest != self.frozen_digest:
            raise ValueError(
                f"{name} has other weights than when the run was trained with it; restore them, "
                "or start a new run"
            )


def _shown(value: object) -> str:
    return "not set" if value is None else brief(value)


def _exact_terms(extra: dict[str, Any], folder: RunFolder) -> ExactTerms | None:
    match extra.get("exact"):
        case None:
            return None
        case {
            "micro_batch_size": int(rows),
            "tensor_parallel": int(ranks),
            "version": str(version),
            "processors": str(processors),
        } as terms if isinstance(context := terms.get("context_parallel", 1), int):
            return ExactTerms(rows, ranks, version, processors, context)
    raise ValueError(f"{folder.manifest_file} has an `exact` that no Trainer wrote")
