"""Every setting of a run, once: its flag, its TOML key, its help, its default and its range."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any, ClassVar, Literal, Self, get_args

from ruda_np.cli._runs.setting_fields import (
    COUNT,
    COUNT_OR_ZERO,
    NAME,
    NOT_NEGATIVE,
    PART,
    PATH,
    POSITIVE,
    SEED,
    SHARE,
    SIZE,
    checked,
    declare,
    flag,
)
from ruda_np.common.checks import DATE, ENCODING
from ruda_np.data.formats import Format


@dataclass(frozen=True)
class RunSettings:
    """What `train`, `distill` and `dpo` share. The defaults are those for a new model."""

    command: ClassVar[str]
    reads_pairs: ClassVar[bool] = False

    data: tuple[str, ...] = declare(
        (),
        "Data",
        "A file, a folder, a quoted glob or a data set on the hub, of text, conversations or token "
        "ids. May be repeated.",
        PATH,
        shown="Python's language reference",
        metavar="PATH",
    )
    data_format: Format | None = declare(  # noqa: RUF009
        None,
        "Data",
        f"What the files are: {', '.join(get_args(Format))}.",
        shown="by their names",
        metavar="NAME",
    )
    encoding: str | None = declare(
        None,
        "Data",
        "That of files with no byte order mark, such as cp1252.",
        ENCODING,
        shown="utf-8",
        metavar="NAME",
    )
    text_field: str = declare("text", "Data", "The field or column that holds a record's text.")
    chat: bool = declare(
        True, "Data", "Read records of messages or instructions as such, and learn their answers."
    )
    chat_template: str | None = declare(
        None,
        "Data",
        "plain, bare, a Jinja file, or a model whose template to take.",
        PATH,
        fixed=True,
        shown="the model's own, or plain",
        metavar="NAME",
    )
    chat_date: str | None = declare(
        None,
        "Data",
        "The date for a chat template that shows one.",
        DATE,
        shown="the day on which the run starts",
        metavar="YYYY-MM-DD",
    )
    special_tokens: bool = declare(
        False, "Data", "Read text that spells a special token as that token."
    )
    held_out: float = declare(
        0.05, "Data", "The share of the data, at its end, kept for evaluation.", SHARE, fixed=True
    )
    eval_data: tuple[str, ...] = declare(
        (), "Data", "Evaluate on this, and train on all of --data.", PATH, metavar="PATH"
    )
    cache_dir: str | None = declare(
        None,
        "Data",
        "Where tokenised files are kept.",
        PATH,
        shown="~/.cache/ruda_np/tokens",
        metavar="DIR",
    )

    steps: int = declare(300, "Training", "Optimizer steps in the whole run.", COUNT)
    epochs: float | None = declare(
        None, "Training", "Passes over the data, in place of --steps.", POSITIVE
    )
    batch_size: int = declare(
        12,
        "Training",
        "Rows in a step, over all ranks.",
        SIZE,
        fixed=True,
        shown="12; 4 from pretrained weights",
    )
    seq_len: int = declare(
        128,
        "Training",
        "Tokens in a row.",
        SIZE,
        fixed=True,
        shown="128, or enough for a conversation",
    )
    optimizer: Literal["muon", "adamw"] = declare(
        "muon",
        "Training",
        "muon is Muon for the blocks' matrices and AdamW for the rest.",
        fixed=True,
        shown="muon; adamw for LoRA",
    )
    lr: float = declare(
        6e-3,
        "Training",
        "The peak learning rate.",
        NOT_NEGATIVE,
        shown="6e-3 for a new model, 1e-4 to fine-tune, 1e-3 for LoRA",
    )
    warmup_steps: int = declare(
        0,
        "Training",
        "Steps over which the rate rises to its peak.",
        COUNT_OR_ZERO,
        shown="a twentieth of --steps",
    )
    decay: Literal["linear", "cosine", "constant"] = declare(
        "linear", "Training", "How the rate then falls."
    )
    decay_share: float | None = declare(
        None,
        "Training",
        "Keep the peak until this last share of the steps, such as 0.2: warmup-stable-decay.",
        PART,
        shown="all after the warm-up",
    )
    lr_floor: float = declare(
        0.0, "Training", "The share of the peak that the rate falls to.", PART
    )
    weight_decay: float = declare(
        0.1,
        "Training",
        "Decoupled decay of matrices, tables and experts.",
        NOT_NEGATIVE,
        fixed=True,
    )
    clip: float = declare(
        1.0, "Training", "The largest gradient norm; 0 for no limit.", NOT_NEGATIVE, fixed=True
    )
    balance_weight: float | None = declare(
        None,
        "Training",
        "The weight of the loss that spreads tokens evenly over experts.",
        NOT_NEGATIVE,
        fixed=True,
        shown="0.1 for a new model, 0.001 to fine-tune, 0 if the routers are frozen",
    )
    seed: int = declare(
        0, "Training", "Decides initial weights, batches and dropout.", SEED, fixed=True
    )

    dtype: Literal["float32", "float64", "bfloat16", "float16"] = declare(
        "float32", "Hardware", "Half precision trains with float32 masters.", fixed=True
    )
    device: str = declare("cpu", "Hardware", "cpu or cuda.", NAME, metavar="NAME")
    tensor_parallel: int = declare(
        1, "Hardware", "Ranks that split each layer between them.", COUNT
    )
    context_parallel: int = declare(
        1, "Hardware", "Ranks that split each long row's tokens between them.", COUNT
    )
    replicas: int = declare(
        1,
        "Hardware",
        "Groups of ranks that each hold all the weights, so that only gradients pass between them.",
        COUNT,
    )
    micro_batch_size: int | None = declare(
        None,
        "Hardware",
        "Rows that a rank takes at once; gradients accumulate.",
        COUNT,
        shown="all of its rows; a quarter of the batch with --exact",
    )
    recompute: bool = declare(
        False, "Hardware", "Save memory by running each block again in the backward pass."
    )
    exact: bool = declare(
        False,
        "Hardware",
        "Give the same bits on any number of ranks and threads and, in float32, on any AVX2, "
        "AVX-512 or NEON processor, for one --micro-batch-size, --tensor-parallel, "
        "--context-parallel and version of ruda-np. Log a digest of the weights with each step.",
    )

    # After the dtype, which they follow, so that a resume with another is refused by its name.
    muon_dtype: Literal["float32", "bfloat16"] | None = declare(
        None,
        "Training",
        "The precision of Muon's Newton-Schulz iteration.",
        fixed=True,
        shown="--dtype; float32 for float16",
    )
    muon_coefficients: Literal["jordan", "polar_express"] | None = declare(
        None,
        "Training",
        "That iteration's polynomials.",
        fixed=True,
        shown="jordan",
    )
    weight_rounding: Literal["nearest", "dithered"] | None = declare(
        None,
        "Training",
        "How bfloat16 weights follow their float32 masters. To nearest, small updates are hidden.",
        fixed=True,
        shown="dithered for bfloat16",
    )

    save_every: int = declare(
        0,
        "Output",
        "Steps between checkpoints; 0 saves as often as 2% of the time allows.",
        COUNT_OR_ZERO,
    )
    keep_checkpoints: int = declare(
        2, "Output", "Earlier checkpoints to keep, in kept/ of --out.", COUNT_OR_ZERO
    )
    keep_best: bool = declare(
        False, "Output", "Also keep the checkpoint of the least held-out loss, as kept/best."
    )
    eval_every: int = declare(
        0,
        "Output",
        "Steps between evaluations; 0 evaluates at the end only.",
        COUNT_OR_ZERO,
        shown="a sixth of --steps, at least 10",
    )
    eval_rows: int = declare(
        128,
        "Output",
        "The most held-out rows that an evaluation reads.",
        COUNT,
        shown="128; 16 from pretrained weights",
    )
    tensorboard: bool = declare(False, "Output", "Also log the metrics for TensorBoard, in --out.")
    prompt: str = declare(
        "The",
        "Output",
        "How the final sample begins, or after conversations, what the user says.",
        NAME,
        shown="The; for a chat, Hello!",
    )
    sample_tokens: int = declare(
        240,
        "Output",
        "The length of the final sample; 0 for none.",
        COUNT_OR_ZERO,
        shown="240; 48 from pretrained weights",
    )

    @property
    def is_pretrained(self) -> bool:
        """Whether the run starts from trained weights."""
        return True

    @property
    def frozen_setting(self) -> str | None:
        """The one that names a model which the run needs and does not hold."""
        return None

    @classmethod
    def default_epochs(cls) -> float | None:
        return None

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> Self:
        """Settings from checked values, with the defaults that depend on them filled in."""
        if "steps" not in given:
            given = {"epochs": cls.default_epochs(), **given}
        settings = cls(**given)
        settings._check_together(given)
        settings = replace(settings, **{**settings._dependent_defaults(), **given})
        return settings._with_muon()._with_rounding()

    @staticmethod
    def as_saved(values: Mapping[str, Any]) -> dict[str, Any]:
        """A run's saved values, with what a bfloat16 run did before there was a choice."""
        if values.get("dtype") != "bfloat16":
            return dict(values)
        iteration = {"muon_dtype": "float32"} if values.get("optimizer") == "muon" else {}
        return {**iteration, "weight_rounding": "nearest", **values}

    @classmethod
    def check(cls, values: Mapping[str, Any], source: str | None = None) -> dict[str, Any]:
        """The values under their field names, each in its type and range.

        `source` is the file that they came from. Without it, they are flags.
        """
        known = {setting.name: setting for setting in fields(cls)}
        found = {}
        for key, value in values.items():
            name = key.replace("-", "_")
            if name not in known:
                near = "".join(f"; did you mean {n}?" for n in get_close_matches(name, known, 1))
                raise ValueError(f"{source}: {key!r} is not a setting of {cls.command}{near}")
            if name in found:
                raise ValueError(f"{source}: {name} is set twice; keep one spelling")
            found[name] = checked(known[name], value, f"{source}: {key}" if source else flag(name))
        return found

    @classmethod
    def check_flags(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        """`check` for the flags that were given."""
        return cls.check({name: value for name, value in flags.items() if value not in (None, [])})

    def require_continues(self, earlier: "RunSettings") -> None:
        """Refuse a resume with settings that would make it another run.

        The data and the frozen model may have moved: their digests vouch for them.
        """
        for setting in fields(self):
            now, before = self._in_effect(setting.name), earlier._in_effect(setting.name)
            if setting.metadata["fixed"] and now != before and setting.name != self.frozen_setting:
                had = "none" if before in (None, ()) else before
                raise ValueError(
                    f"{flag(setting.name)} is {now}, but the run to resume has {had}; leave it "
                    "out, or start a new run"
                )
        if bool(self.eval_data) != bool(earlier.eval_data):
            raise ValueError(
                "--eval-data cannot be added or removed on a resume, as that changes the text to "
                "train on; score other text with `ruda-np eval --data`"
            )

    def _in_effect(self, name: str) -> Any:
        """A setting's value, or what its absence stands for."""
        absent = {
            "muon_dtype": "float32" if self.dtype == "float16" else self.dtype,
            "muon_coefficients": "jordan",
            "weight_rounding": "nearest",
        }
        value = getattr(self, name, None)
        return absent.get(name) if value is None else value

    def _with_muon(self) -> Self:
        """A bfloat16 run always names its `muon_dtype`, which `as_saved` relies on."""
        if self.optimizer == "muon":
            is_open = self.dtype == "bfloat16" and self.muon_dtype is None
            return replace(self, muon_dtype="bfloat16") if is_open else self
        without = replace(self, muon_dtype=None, muon_coefficients=None)
        for name in ("muon_dtype", "muon_coefficients"):
            if self._in_effect(name) != without._in_effect(name):
                raise ValueError(
                    f"{flag(name)} needs --optimizer muon, but the optimizer is {self.optimizer}; "
                    "add it, or leave both out"
                )
        return without

    def _with_rounding(self) -> Self:
        """A bfloat16 run always names this too."""
        if self.dtype == "bfloat16":
            return replace(self, weight_rounding=self.weight_rounding or "dithered")
        if self.weight_rounding == "dithered":
            raise ValueError(
                f"--weight-rounding dithered needs --dtype bfloat16, but the dtype is "
                f"{self.dtype}; add it, or leave both out"
            )
        return replace(self, weight_rounding=None)

    def _check_together(self, given: Mapping[str, Any]) -> None:
        if not self.held_out and not self.eval_data:
            raise ValueError("--held-out is 0, which leaves nothing to evaluate; give --eval-data")
        if self.decay == "constant" and (self.decay_share is not None or self.lr_floor):
            raise ValueError("--decay-share and --lr-floor need a --decay that is not constant")

    def _dependent_defaults(self) -> dict[str, Any]:
        return {"warmup_steps": self.steps // 20, "eval_every": max(10, math.ceil(self.steps / 6))}


FROM_PRETRAINED = {"batch_size": 4, "eval_rows": 16, "sample_tokens": 48}


MESH = ("tensor_parallel", "context_parallel", "replicas")
READING = (
    *("data", "data_format", "encoding", "text_field", "special_tokens", "cache_dir"),
    *("chat", "chat_template", "chat_date"),
)
"""The settings that say which files to read and how, which `eval` takes too."""
