"""Rotary settings, which transformers 4 spreads over several keys and 5 keeps in one."""

import dataclasses
import logging
from typing import Any

from ruda_np.common.checks import brief, listing
from ruda_np.common.fields import MAX_SIZE, POSITIVE, FieldError
from ruda_np.common.json_files import JsonObject
from ruda_np.models.configs import DecoderConfig
from ruda_np.models.rope_scaling import RopeScaling, yarn_amplitude

_log = logging.getLogger("ruda_np")

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _ORIGINAL_LENGTH, "beta_slow", "beta_fast", "truncate", "attention_factor"),
}
_SLOPES = ("mscale", "mscale_all_dim")
# The mrope keys divide the frequencies among an image's three axes, which for text are all equal.
_OTHER_KEYS = ("rope_type", "type", "rope_theta", "mrope_section", "mrope_interleaved")
_FACTOR = "partial_rotary_factor"


def rope_section(settings: JsonObject) -> JsonObject:
    return settings.section("rope_scaling") or settings.section("rope_parameters")


def read_rotary(
    settings: JsonObject, default_theta: float, default_factor: float | None, *, warn: bool
) -> dict[str, Any]:
    """The rotary fields of a config. Without a `default_factor`, whole heads are rotated.

    Keys that transformers passes over have no effect here either. With `warn` they are listed.
    """
    rope = rope_section(settings)
    kind_key = "rope_type" if "rope_type" in rope else "type"
    rope.require(kind_key, *_SCALING_KEYS)
    kind = rope.get(kind_key, "default")
    if nested := [key for key in rope if key.endswith("_attention")]:
        raise rope.refusal(nested[0], "no settings by layer type, but one set for all layers")
    used = (*_OTHER_KEYS, _FACTOR, *_SCALING_KEYS[kind], *(_SLOPES if kind == "yarn" else ()))
    ignored = [key for key in rope if key not in used and rope[key] is not None]

    # To transformers a factor of null means whole heads, also where a missing one does not.
    shared = {
        "rope_theta": _first(rope.get("rope_theta"), settings.get("rope_theta"), default_theta),
        _FACTOR: _first(rope.get(_FACTOR), settings.get(_FACTOR, default_factor), 1.0),
    }
    if settings.get("rope_scaling"):
        _refuse_overruled(settings.section("rope_parameters"), shared)
    if default_factor is None and shared[_FACTOR] != 1:
        if kind != "default":  # transformers fails in the first forward pass
            raise (rope if rope.get(_FACTOR) is not None else settings).refusal(_FACTOR, "1")
        shared[_FACTOR] = 1.0
        ignored.append(_FACTOR)
    if ignored and warn:
        _log.warning(
            "%s: these rotary settings have no effect, as in transformers: %s",
            settings.where,
            listing(ignored),
        )
    scaling = None if kind == "default" else _read_scaling(settings, rope, kind)
    return {**shared, "rope_scaling": scaling}


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _refuse_overruled(parameters: JsonObject, used: dict[str, Any]) -> None:
    """transformers drops all of rope_parameters once rope_scaling is added to a config."""
    for key, value in used.items():
        if parameters.get(key) is not None and parameters[key] != value:
            raise parameters.refusal(
                key, f"{brief(value)}, as rope_scaling overrules it; move that into rope_parameters"
            )


def _read_scaling(settings: JsonObject, rope: JsonObject, kind: str) -> RopeScaling:
    values = {key: rope[key] for key in _SCALING_KEYS[kind] if rope.get(key) is not None}
    if kind != "linear":
        stated = values.get(_ORIGINAL_LENGTH, settings["max_position_embeddings"])
        length = settings.get(_ORIGINAL_LENGTH, stated)
        is_whole = isinstance(length, float) and length.is_integer()
        values[_ORIGINAL_LENGTH] = int(length) if is_whole else length
    if kind == "yarn":
        values |= _yarn_values(settings, rope.updated(values))
    options: dict[str, Any] = {"rope_type": kind, "factor": None, **values}
    try:
        return RopeScaling(**options)
    except FieldError as error:
        raise rope.over(values).refusal(error.field, error.expected) from None


def _yarn_values(settings: JsonObject, rope: JsonObject) -> dict[str, Any]:
    """Those that transformers works out, where the file has null, zero or other keys."""
    values = {
        "truncate": bool(rope.get("truncate", True)),
        **{key: rope.get(key) or getattr(RopeScaling, key) for key in ("beta_slow", "beta_fast")},
    }
    if "factor" in rope and rope["factor"] is None:
        longest = settings.integer("max_position_embeddings", 1, MAX_SIZE)
        values["factor"] = longest / rope.integer(_ORIGINAL_LENGTH, 1, MAX_SIZE)
    if rope.get("attention_factor") is None and all(map(rope.get, _SLOPES)):
        factor = rope.updated(values).value("factor", POSITIVE)
        above, below = (yarn_amplitude(factor, rope.value(key, POSITIVE)) for key in _SLOPES)
        values["attention_factor"] = above / below
    return values


def write_rotary(config: DecoderConfig) -> dict[str, Any]:
    """Both spellings, so that tools of either age read the same model."""
    shared: dict[str, Any] = {"rope_theta": config.rope_theta}
    scaling = None
    if config.partial_rotary_factor != 1:
        shared["partial_rotary_factor"] = config.partial_rotary_factor
    if config.rope_scaling:
        keys = ("rope_type", *_SCALING_KEYS[config.rope_scaling.rope_type])
        values = dataclasses.asdict(config.rope_scaling)
        scaling = {key: values[key] for key in keys if values[key] is not None}
    parameters = {"rope_type": "default", **shared, **(scaling or {})}
    return {
        **shared,
        "rope_parameters": parameters,
        **({"rope_scaling": scaling} if scaling else {}),
    }
