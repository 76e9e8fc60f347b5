"""Every setting of a run, once: its flag, its TOML key, its help, its default and its range."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any, ClassVar, Literal, Self

from ruda_np.cli._runs.setting_fields import (
    COUNT,
    COUNT_OR_ZERO,
    DEPTH,
    INDICES,
    NAME,
    NAMES,
    NOT_NEGATIVE,
    PATH,
    POSITIVE,
    SEED,
    SHARE,
    SIZE,
    WIDTH,
    checked,
    declare,
    flag,
)


@dataclass(frozen=True)
class RunSettings:
    """What `train` and `distill` share. The defaults are those for a new model."""

    command: ClassVar[str]

    data: tuple[str, ...] = declare(
        (),
        "Data",
        "A text or JSON Lines file, a folder or a quoted glob. May be repeated.",
        PATH,
        shown="Python's language reference",
        metavar="PATH",
    )
    text_field: str = declare("text", "Data", "The field of a JSON line that holds its text.")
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
    batch_size: int = declare(
        12,
        "Training",
        "Rows in a step, over all ranks.",
        SIZE,
        fixed=True,
        shown="12; 4 from pretrained weights",
    )
    seq_len: int = declare(128, "Training", "Tokens in a row.", SIZE, fixed=True)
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
        "linear", "Training", "How the rate then falls to zero."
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
        "AVX-512 or NEON processor, for one --micro-batch-size, --tensor-parallel and version of "
        "ruda-np. Log a digest of the weights with each step.",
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

    save_every: int = declare(
        0, "Output", "Steps between checkpoints; 0 saves every half hour.", COUNT_OR_ZERO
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
    prompt: str = declare("The", "Output", "How the final sample begins.", NAME)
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
    def resolve(cls, given: Mapping[str, Any]) -> Self:
        """Settings from checked values, with the defaults that depend on them filled in."""
        settings = cls(**given)
        settings._check_together(given)
        return replace(settings, **{**settings._dependent_defaults(), **given})._with_muon()

    @staticmethod
    def as_saved(values: Mapping[str, Any]) -> dict[str, Any]:
        """A run's saved values. One that names no `muon_dtype` has iterated in float32."""
        if values.get("dtype") == "bfloat16" and values.get("optimizer") == "muon":
            return {"muon_dtype": "float32", **values}
        return dict(values)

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

    def _check_together(self, given: Mapping[str, Any]) -> None:
        if not self.held_out and not self.eval_data:
            raise ValueError("--held-out is 0, which leaves nothing to evaluate; give --eval-data")

    def _dependent_defaults(self) -> dict[str, Any]:
        return {"warmup_steps": self.steps // 20, "eval_every": max(10, math.ceil(self.steps / 6))}


_FROM_PRETRAINED = {"batch_size": 4, "eval_rows": 16, "sample_tokens": 48}


@dataclass(frozen=True)
class TrainSettings(RunSettings):
    command = "train"

    model: str | None = declare(
        None,
        "Model",
        "Fine-tune this: a hub name, a Hugging Face folder or a run folder.",
        PATH,
        fixed=True,
        shown="a new byte-level Gated DeltaNet",
        metavar="NAME",
    )
    from_scratch: bool = declare(
        False, "Model", "Take only the architecture and tokenizer of --model.", fixed=True
    )
    hidden_size: int | None = declare(
        None, "Model", "The width of the new byte-level model.", WIDTH, fixed=True, shown="128"
    )
    layers: int | None = declare(
        None, "Model", "Its depth, which --layer-types sets too.", DEPTH, fixed=True, shown="4"
    )
    layer_types: str | None = declare(
        None,
        "Model",
        "Its layers' mixers, such as kda,kda,mamba3,full_attention, repeated to fill --layers.",
        NAMES,
        fixed=True,
        shown="three linear_attention, then full_attention",
        metavar="LIST",
    )
    experts: int | None = declare(
        None, "Model", "Its MLPs become mixtures of this many experts.", DEPTH, fixed=True
    )
    experts_per_token: int | None = declare(
        None, "Model", "How many of them take each token.", DEPTH, fixed=True, shown="2"
    )
    lora_rank: int | None = declare(
        None, "Model", "Freeze --model and train LoRA adapters of this rank.", DEPTH, fixed=True
    )
    lora_alpha: float | None = declare(
        None,
        "Model",
        "Adapters are scaled by alpha / rank.",
        POSITIVE,
        fixed=True,
        shown="2 x rank",
    )
    lora_dropout: float = declare(
        0.0, "Model", "Dropout on the adapters' inputs.", SHARE, fixed=True
    )
    lora_target: tuple[str, ...] = declare(
        (),
        "Model",
        "Adapt the linear layers of this name, such as q_proj. May be repeated.",
        NAME,
        fixed=True,
        shown="all in the blocks",
        metavar="NAME",
    )

    @property
    def mixers(self) -> tuple[str, ...]:
        return tuple(self.layer_types.split(",")) if self.layer_types else ()

    @property
    def is_pretrained(self) -> bool:
        return self.model is not None and not self.from_scratch

    @property
    def frozen_setting(self) -> str | None:
        return "model" if self.lora_rank else None

    def _check_together(self, given: Mapping[str, Any]) -> None:
        super()._check_together(given)
        needs = {
            "from_scratch": "model",
            "lora_rank": "model",
            "lora_alpha": "lora_rank",
            "lora_dropout": "lora_rank",
            "lora_target": "lora_rank",
            "experts_per_token": "experts",
        }
        excludes = dict.fromkeys(("hidden_size", "layers", "layer_types", "experts"), "model")
        excludes["lora_rank"] = "from_scratch"
        for name, other in needs.items():
            if given.get(name) and not given.get(other):
                raise ValueError(f"{flag(name)} needs {flag(other)}; add it, or leave both out")
        for name, other in excludes.items():
            if given.get(name) and given.get(other):
                raise ValueError(f"{flag(name)} does not go with {flag(other)}; leave one out")
        if self.layers and self.layers < len(self.mixers):
            raise ValueError(
                f"--layers is {self.layers}, but --layer-types names {len(self.mixers)}; raise it, "
                "or leave it out"
            )
        if (self.experts_per_token or 0) > (self.experts or 0):
            raise ValueError(
                f"--experts-per-token is {self.experts_per_token}, expected at most the "
                f"{self.experts} of --experts"
            )

    def _dependent_defaults(self) -> dict[str, Any]:
        defaults = super()._dependent_defaults()
        if self.model is None:
            chosen = self.experts and min(2, self.experts)
            layers = len(self.mixers) or 4
            return defaults | {"hidden_size": 128, "layers": layers, "experts_per_token": chosen}
        if self.from_scratch:
            return defaults
        defaults |= {**_FROM_PRETRAINED, "lr": 1e-4}
        if self.lora_rank:
            defaults |= {"optimizer": "adamw", "lr": 1e-3, "lora_alpha": 2.0 * self.lora_rank}
        return defaults


@dataclass(frozen=True)
class DistillSettings(RunSettings):
    command = "distill"

    steps: int = declare(60, "Training", "Optimizer steps in the whole run.", COUNT)
    teacher: str = declare(
        "",
        "Model",
        "A hub name, a Hugging Face folder or a run folder. Required.",
        PATH,
        fixed=True,
        metavar="NAME",
    )
    student: str | None = declare(
        None,
        "Model",
        "Train this model, which has the teacher's tokenizer.",
        PATH,
        fixed=True,
        shown="the teacher, with layers replaced",
        metavar="NAME",
    )
    replace_layers: str | None = declare(
        None,
        "Model",
        "The attention layers that become Gated DeltaNet, counted from 0, such as 3,7,11.",
        INDICES,
        fixed=True,
        shown="a quarter of them, evenly spread",
        metavar="LIST",
    )
    train_all: bool = declare(
        False, "Model", "Train the whole student, not only the new layers.", fixed=True
    )
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = declare(
        "forward_kl", "Model", "The loss. forward_kl is KL(teacher || student).", fixed=True
    )
    temperature: float = declare(1.0, "Model", "Divides both models' logits.", POSITIVE, fixed=True)

    @property
    def frozen_setting(self) -> str:
        return "teacher"

    def _check_together(self, given: Mapping[str, Any]) -> None:
        super()._check_together(given)
        if not self.teacher:
            raise ValueError("--teacher is missing; name the model to distil")
        if self.student and self.replace_layers:
            raise ValueError("--replace-layers does not go with --student; leave one out")

    def _dependent_defaults(self) -> dict[str, Any]:
        lr = 1e-3 if self.student or self.train_all else 1e-2
        return super()._dependent_defaults() | _FROM_PRETRAINED | {"lr": lr}
