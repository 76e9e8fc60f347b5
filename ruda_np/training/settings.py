"""Every setting of a run, once: its flag, its TOML key, its help, its default and its range."""

import math
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from difflib import get_close_matches
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

_Value = TypeVar("_Value")


class _Range(NamedTuple):
    words: str
    holds: Callable[[Any], bool]


_LIMIT = 1 << 31
_COUNT = _Range("from 1 to 2147483647", lambda value: 1 <= value < _LIMIT)
_COUNT_OR_ZERO = _Range("from 0 to 2147483647", lambda value: 0 <= value < _LIMIT)
_SIZE = _Range("from 1 to 1048576", lambda value: 1 <= value <= 1 << 20)
_SEED = _Range("from 0 to 2^63 - 1", lambda value: 0 <= value < 1 << 63)
_POSITIVE = _Range("above 0 and at most 1e6", lambda value: 0 < value <= 1e6)
_NOT_NEGATIVE = _Range("from 0 to 1e6", lambda value: 0 <= value <= 1e6)
_SHARE = _Range("from 0 up to, but not, 1", lambda value: 0 <= value < 1)
_WIDTH = _Range("that is a multiple of 32, up to 65536", lambda n: 0 < n <= 65536 and n % 32 == 0)
_DEPTH = _Range("from 1 to 1024", lambda value: 1 <= value <= 1024)
_NAME = _Range("that is not empty", bool)
_INDICES = _Range(
    "such as 3,7,11", lambda text: bool(re.fullmatch(r" *\d{1,6}( *, *\d{1,6})* *", text))
)

_KIND_WORDS = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def _setting(
    default: _Value,
    group: str,
    description: str,
    accepted: _Range | None = None,
    *,
    fixed: bool = False,
    shown: str | None = None,
    metavar: str | None = None,
) -> _Value:
    """`fixed` settings cannot change on a resume. `shown` describes a default that depends."""
    about = {"group": group, "help": description, "accepted": accepted, "fixed": fixed}
    return field(default=default, metadata={**about, "shown": shown, "metavar": metavar})


@dataclass(frozen=True)
class Settings:
    """What `train` and `distill` share. The defaults are those for a new model."""

    command: ClassVar[str]

    data: tuple[str, ...] = _setting(
        (),
        "Data",
        "A text or JSON Lines file, a folder or a quoted glob. May be repeated.",
        _NAME,
        shown="Python's language reference",
        metavar="PATH",
    )
    text_field: str = _setting("text", "Data", "The field of a JSON line that holds its text.")
    special_tokens: bool = _setting(
        False, "Data", "Read text that spells a special token as that token."
    )
    held_out: float = _setting(
        0.05, "Data", "The share of the data, at its end, kept for evaluation.", _SHARE, fixed=True
    )
    eval_data: tuple[str, ...] = _setting(
        (), "Data", "Evaluate on this, and train on all of --data.", _NAME, metavar="PATH"
    )
    cache_dir: str | None = _setting(
        None,
        "Data",
        "Where tokenised files are kept.",
        _NAME,
        shown="~/.cache/ruda_np/tokens",
        metavar="DIR",
    )

    steps: int = _setting(300, "Training", "Optimizer steps in the whole run.", _COUNT)
    batch_size: int = _setting(
        12,
        "Training",
        "Rows in a step, over all ranks.",
        _SIZE,
        fixed=True,
        shown="12; 4 from pretrained weights",
    )
    seq_len: int = _setting(128, "Training", "Tokens in a row.", _SIZE, fixed=True)
    optimizer: Literal["muon", "adamw"] = _setting(
        "muon",
        "Training",
        "muon is Muon for the blocks' matrices and AdamW for the rest.",
        fixed=True,
        shown="muon; adamw for LoRA",
    )
    lr: float = _setting(
        6e-3,
        "Training",
        "The peak learning rate.",
        _NOT_NEGATIVE,
        shown="6e-3 for a new model, 1e-4 to fine-tune, 1e-3 for LoRA",
    )
    warmup_steps: int = _setting(
        0,
        "Training",
        "Steps over which the rate rises to its peak.",
        _COUNT_OR_ZERO,
        shown="a twentieth of --steps",
    )
    decay: Literal["linear", "cosine", "constant"] = _setting(
        "linear", "Training", "How the rate then falls to zero."
    )
    weight_decay: float = _setting(
        0.1, "Training", "Decoupled decay of matrices.", _NOT_NEGATIVE, fixed=True
    )
    clip: float = _setting(
        1.0, "Training", "The largest gradient norm; 0 for no limit.", _NOT_NEGATIVE, fixed=True
    )
    seed: int = _setting(
        0, "Training", "Decides initial weights, batches and dropout.", _SEED, fixed=True
    )

    dtype: Literal["float32", "float64", "bfloat16", "float16"] = _setting(
        "float32", "Hardware", "Half precision trains with float32 masters.", fixed=True
    )
    device: str = _setting("cpu", "Hardware", "cpu or cuda.", _NAME, metavar="NAME")
    tensor_parallel: int = _setting(
        1, "Hardware", "Ranks that split each layer between them.", _COUNT
    )
    micro_batch_size: int | None = _setting(
        None,
        "Hardware",
        "Rows that a rank takes at once; gradients accumulate.",
        _COUNT,
        shown="all of its rows",
    )
    recompute: bool = _setting(
        False, "Hardware", "Save memory by running each block again in the backward pass."
    )

    save_every: int = _setting(
        0, "Output", "Steps between checkpoints; 0 saves every half hour.", _COUNT_OR_ZERO
    )
    eval_every: int = _setting(
        0,
        "Output",
        "Steps between evaluations; 0 evaluates at the end only.",
        _COUNT_OR_ZERO,
        shown="a sixth of --steps, at least 10",
    )
    eval_rows: int = _setting(
        128,
        "Output",
        "The most held-out rows that an evaluation reads.",
        _COUNT,
        shown="128; 16 from pretrained weights",
    )
    prompt: str = _setting("The", "Output", "How the final sample begins.", _NAME)
    sample_tokens: int = _setting(
        240,
        "Output",
        "The length of the final sample; 0 for none.",
        _COUNT_OR_ZERO,
        shown="240; 48 from pretrained weights",
    )

    @property
    def is_pretrained(self) -> bool:
        """Whether the run starts from trained weights."""
        return True

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> Self:
        """Settings from checked values, with the defaults that depend on them filled in."""
        settings = cls(**given)
        settings._check_together(given)
        return replace(settings, **{**settings._dependent_defaults(), **given})

    @classmethod
    def check(cls, values: Mapping[str, Any], source: str | None = None) -> dict[str, Any]:
        """The values under their field names, each in its type and range.

        `source` is the file that they came from. Without it, they are flags.
        """
        known = {setting.name: setting for setting in fields(cls)}
        checked = {}
        for key, value in values.items():
            name = key.replace("-", "_")
            if name not in known:
                near = "".join(f"; did you mean {n}?" for n in get_close_matches(name, known, 1))
                raise ValueError(f"{source}: {key!r} is not a setting of {cls.command}{near}")
            if name in checked:
                raise ValueError(f"{source}: {name} is set twice; keep one spelling")
            checked[name] = _checked(
                known[name], value, f"{source}: {key}" if source else flag(name)
            )
        return checked

    @classmethod
    def check_flags(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        """`check` for the flags that were given."""
        return cls.check({name: value for name, value in flags.items() if value not in (None, [])})

    def require_continues(self, earlier: "Settings") -> None:
        """Refuse a resume with settings that would make it another run."""
        for setting in fields(self):
            now, before = getattr(self, setting.name), getattr(earlier, setting.name, None)
            if setting.metadata["fixed"] and now != before:
                raise ValueError(
                    f"{flag(setting.name)} is {now}, but the run to resume has {before}; leave "
                    "it out, or start a new run"
                )
        if bool(self.eval_data) != bool(earlier.eval_data):
            raise ValueError(
                "--eval-data cannot be added or removed on a resume, as that changes the text to "
                "train on; score other text with `ruda-np eval --data`"
            )

    def _check_together(self, given: Mapping[str, Any]) -> None:
        if not self.held_out and not self.eval_data:
            raise ValueError("--held-out is 0, which leaves nothing to evaluate; give --eval-data")

    def _dependent_defaults(self) -> dict[str, Any]:
        return {"warmup_steps": self.steps // 20, "eval_every": max(10, math.ceil(self.steps / 6))}


_FROM_PRETRAINED = {"batch_size": 4, "eval_rows": 16, "sample_tokens": 48}


@dataclass(frozen=True)
class TrainSettings(Settings):
    command = "train"

    model: str | None = _setting(
        None,
        "Model",
        "Fine-tune this: a hub name, a Hugging Face folder or a run folder.",
        _NAME,
        fixed=True,
        shown="a new byte-level Gated DeltaNet",
        metavar="NAME",
    )
    from_scratch: bool = _setting(
        False, "Model", "Take only the architecture and tokenizer of --model.", fixed=True
    )
    hidden_size: int | None = _setting(
        None, "Model", "The width of the new byte-level model.", _WIDTH, fixed=True, shown="128"
    )
    layers: int | None = _setting(
        None, "Model", "Its depth. Every fourth layer is attention.", _DEPTH, fixed=True, shown="4"
    )
    lora_rank: int | None = _setting(
        None, "Model", "Freeze --model and train LoRA adapters of this rank.", _DEPTH, fixed=True
    )
    lora_alpha: float | None = _setting(
        None,
        "Model",
        "Adapters are scaled by alpha / rank.",
        _POSITIVE,
        fixed=True,
        shown="2 x rank",
    )
    lora_dropout: float = _setting(
        0.0, "Model", "Dropout on the adapters' inputs.", _SHARE, fixed=True
    )
    lora_target: tuple[str, ...] = _setting(
        (),
        "Model",
        "Adapt the linear layers of this name, such as q_proj. May be repeated.",
        _NAME,
        fixed=True,
        shown="all in the blocks",
        metavar="NAME",
    )

    @property
    def is_pretrained(self) -> bool:
        return self.model is not None and not self.from_scratch

    def _check_together(self, given: Mapping[str, Any]) -> None:
        super()._check_together(given)
        needs = {
            "from_scratch": "model",
            "lora_rank": "model",
            "lora_alpha": "lora_rank",
            "lora_dropout": "lora_rank",
            "lora_target": "lora_rank",
        }
        excludes = {"hidden_size": "model", "layers": "model", "lora_rank": "from_scratch"}
        for name, other in needs.items():
            if given.get(name) and not given.get(other):
                raise ValueError(f"{flag(name)} needs {flag(other)}; add it, or leave both out")
        for name, other in excludes.items():
            if given.get(name) and given.get(other):
                raise ValueError(f"{flag(name)} does not go with {flag(other)}; leave one out")

    def _dependent_defaults(self) -> dict[str, Any]:
        defaults = super()._dependent_defaults()
        if self.model is None:
            return defaults | {"hidden_size": 128, "layers": 4}
        if self.from_scratch:
            return defaults
        defaults |= {**_FROM_PRETRAINED, "lr": 1e-4}
        if self.lora_rank:
            defaults |= {"optimizer": "adamw", "lr": 1e-3, "lora_alpha": 2.0 * self.lora_rank}
        return defaults


@dataclass(frozen=True)
class DistillSettings(Settings):
    command = "distill"

    steps: int = _setting(60, "Training", "Optimizer steps in the whole run.", _COUNT)
    teacher: str = _setting(
        "",
        "Model",
        "A hub name, a Hugging Face folder or a run folder. Required.",
        _NAME,
        fixed=True,
        metavar="NAME",
    )
    student: str | None = _setting(
        None,
        "Model",
        "Train this model, which has the teacher's tokenizer.",
        _NAME,
        fixed=True,
        shown="the teacher, with layers replaced",
        metavar="NAME",
    )
    replace_layers: str | None = _setting(
        None,
        "Model",
        "The attention layers that become Gated DeltaNet, counted from 0, such as 3,7,11.",
        _INDICES,
        fixed=True,
        shown="a quarter of them, evenly spread",
        metavar="LIST",
    )
    train_all: bool = _setting(
        False, "Model", "Train the whole student, not only the new layers.", fixed=True
    )
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = _setting(
        "forward_kl", "Model", "The loss. forward_kl is KL(teacher || student).", fixed=True
    )
    temperature: float = _setting(
        1.0, "Model", "Divides both models' logits.", _POSITIVE, fixed=True
    )

    def _check_together(self, given: Mapping[str, Any]) -> None:
        super()._check_together(given)
        if not self.teacher:
            raise ValueError("--teacher is missing; name the model to distil")
        if self.student and self.replace_layers:
            raise ValueError("--replace-layers does not go with --student; leave one out")

    def _dependent_defaults(self) -> dict[str, Any]:
        lr = 1e-3 if self.student or self.train_all else 1e-2
        return super()._dependent_defaults() | _FROM_PRETRAINED | {"lr": lr}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kind_of(setting: Field[Any]) -> Any:
    """int, float, str, bool, a Literal of strings, or list for a setting that repeats."""
    origin, arguments = typing.get_origin(setting.type), typing.get_args(setting.type)
    if origin is tuple:
        return list
    return setting.type if origin in (None, Literal) else arguments[0]


def _checked(setting: Field[Any], value: Any, label: str) -> Any:
    kind, accepted = kind_of(setting), setting.metadata["accepted"]
    if kind is list:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_checked_value(str, accepted, item, label) for item in items)
    return _checked_value(kind, accepted, value, label)


def _checked_value(kind: Any, accepted: _Range | None, value: Any, label: str) -> Any:
    if choices := typing.get_args(kind):
        expected, good = "one of " + ", ".join(choices), value in choices
    else:
        expected = _KIND_WORDS[kind] + (f" {accepted.words}" if accepted else "")
        good = type(value) is kind or (kind is float and type(value) is int)
        good = good and (accepted is None or accepted.holds(value))
    if not good:
        raise ValueError(f"{label} is {value!r:.80}, expected {expected}")
    if kind is str and _NOT_TEXT.search(value):
        raise ValueError(f"{label} is {value!r:.80}, expected valid Unicode with no NUL")
    return float(value) if kind is float else value
