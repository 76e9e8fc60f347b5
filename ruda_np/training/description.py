"""Whether a run's model/ folder describes the model that is being trained."""

import dataclasses
from typing import Any

from ruda_np import nn
from ruda_np.checkpoint import checksums
from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.common.checks import brief, listing
from ruda_np.common.json_files import JsonObject
from ruda_np.models.configs import Config, fields_in_use
from ruda_np.models.hf.architectures import architecture_of
from ruda_np.models.hf.origin import CONFIG_FILE
from ruda_np.models.hf.weights import Model, build_aside, check_model, true_config


def describing_config(model: Any) -> Config:
    """The config that gives this model again, but for its adapters. A ValueError if none does."""
    check_model(model)
    config, own = true_config(model), dict(model.named_modules(remove_duplicate=False))
    changed = [
        path or "forward"
        for path, built in build_aside(config).named_modules()
        if not _acts_alike(own.get(path), built)
    ]
    if changed:
        raise ValueError(
            f"the model differs from its config in {listing(changed)}, so it cannot be rebuilt "
            "from it; checkpoint.load fills a model that is built as this one was"
        )
    return config


def require_described(model: nn.Module, folder: RunFolder) -> None:
    """A resume leaves model/ as it is, and `models.load` goes by that."""
    if not folder.architecture.is_dir():
        return
    checksums.verify(folder.architecture)
    way_out = "build the model as it was, or start a new run"
    try:
        now = fields_in_use(describing_config(model))
    except ValueError as error:
        found = str(error).partition(";")[0]
        raise ValueError(f"the run to resume has a config, but {found}; {way_out}") from None
    architecture, settings = architecture_of(JsonObject.read(folder.architecture / CONFIG_FILE))
    earlier = fields_in_use(architecture.read(settings))
    for name in now | earlier:
        if now.get(name) != earlier.get(name):
            raise ValueError(
                f"the model's {name} is {brief(now.get(name))}, but the run to resume has "
                f"{brief(earlier.get(name))}; {way_out}"
            )


def _acts_alike(own: Any, built: nn.Module) -> bool:
    kind = type(built)
    if own is None or "forward" in vars(own):
        return False
    if isinstance(built, Model):  # a subclass may add helpers
        return (type(own).forward, type(own).__call__) == (kind.forward, kind.__call__)
    if kind is nn.Linear and type(own) is nn.LoRALinear:
        return True
    if type(own) is not kind:
        return False
    # A layer of the user's may keep counters or caches, and dropout is off in a loaded model.
    if kind is nn.Dropout or not kind.__module__.startswith("ruda_np."):
        return True
    names = [name for name in vars(built) if not name.startswith("_") and name != "training"]
    return all(_option(vars(own).get(name)) == _option(vars(built)[name]) for name in names)


def _option(value: Any) -> Any:
    """An attribute in a form that compares by value. Weights and layers are checked apart."""
    if isinstance(value, int | float | str | None):
        return value
    return repr(value) if dataclasses.is_dataclass(value) or isinstance(value, tuple) else ...
