"""What a run keeps in its checkpoint's `extra`. docs/training.md defines the format."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from ruda_np import checkpoint
from ruda_np.training.run_folder import RunFolder
from ruda_np.training.settings import DistillSettings, Settings, TrainSettings

_VERSION = 1
"""It also stands for what settings mean: the tokens, batches, adapters and digests they give."""


@dataclass(frozen=True)
class RunState:
    """The schedule and the position in the data are functions of the settings and the step."""

    settings: Settings
    step: int
    data_digest: str
    frozen_digest: str | None
    """Of the model that the run needs and does not hold: a LoRA base or a teacher."""

    def to_json(self) -> dict[str, Any]:
        return {"version": _VERSION, "command": self.settings.command, **asdict(self)}

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        if not folder.has_checkpoint:
            raise ValueError(f"{folder.manifest_file} is missing; the run has not saved yet")
        source = str(folder.manifest_file)
        match checkpoint.read_extra(folder.checkpoint):
            case {"version": version, "command": str()} if version != _VERSION:
                raise ValueError(
                    f"{folder.path} is a run of version {version!r:.40}, expected {_VERSION}; a "
                    "newer ruda-np may read it"
                )
            case {
                "version": _,
                "command": "train" | "distill" as command,
                "settings": dict(values),
                "step": int(step),
                "data_digest": str(digest),
                "frozen_digest": str() | None as frozen,
            } if step > 0:
                kind = TrainSettings if command == "train" else DistillSettings
                given = {name: value for name, value in values.items() if value is not None}
                settings = kind.resolve(kind.as_saved(kind.check(given, source)))
                return cls(settings, step, digest, frozen)
        raise ValueError(f"{source} was not written by `ruda-np train` or `ruda-np distill`")

    def require_same_frozen_model(self, name: str, digest: str | None) -> None:
        if digest != self.frozen_digest:
            raise ValueError(
                f"{name} has other weights than when the run was trained with it; restore them, "
                "or start a new run"
            )
