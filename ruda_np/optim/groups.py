"""Parameter groups: dicts of parameters and options, which the user may change between steps."""

import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from ruda_np.autograd import Parameter, Role
from ruda_np.autograd.parameter import ROLE
from ruda_np.autograd.recording import warn
from ruda_np.optim import options as check
from ruda_np.optim.errors import InvalidConfig, ModelChanged
from ruda_np.optim.rule import BatchedRule

Params: TypeAlias = Iterable[Parameter] | Iterable[Mapping[str, Any]]
Group: TypeAlias = dict[str, Any]


def decay_groups(
    model: Any, roles: Iterable[Role] = ("matrix", "stack", "table", "filter")
) -> list[Group]:
    """Two groups of a model's parameters, or of listed ones. An empty group is left out.

    Those with one of the `roles` get the optimizer's `weight_decay`, and the others none.
    """
    named = [roles] if isinstance(roles, str) else roles
    chosen = {ROLE("decay_groups", "a role", role, InvalidConfig) for role in named}
    params = check.parameters(model.parameters() if hasattr(model, "parameters") else model)
    groups: list[Group] = [
        {"params": [p for p in params if p.role in chosen]},
        {"params": [p for p in params if p.role not in chosen], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def make_groups(params: Params, defaults: BatchedRule, lr: float) -> list[Group]:
    """Groups with every option filled in. `lr_ratio` is a group's rate over the rule's `lr`."""
    lr = check.rate("lr", lr)
    items = check.ordered(params)
    given = items if any(isinstance(item, Mapping) for item in items) else [{"params": items}]
    groups = [_filled(group, defaults, lr) for group in given]
    members = [group["params"] for group in groups]
    if not all(members) and any(len(p.shape) < len(p.whole_shape) for ps in members for p in ps):
        warn(
            "a parameter group is empty, and fully_shard has made every parameter a flat slice; if "
            "the groups were chosen by shape, use p.whole_shape or optim.decay_groups"
        )
    return groups


def lr_ratio(group: Group) -> float:
    if group["lr_ratio"] is None:
        raise InvalidConfig(
            "a group has its own lr and the optimizer's is 0, so a step's lr has no ratio to it; "
            "give the group an lr_ratio instead"
        )
    return check.rate("lr_ratio", group["lr_ratio"])


class GroupRules:
    """Each group's rule, which is checked again only when one of its options has been replaced."""

    def __init__(self, kinds: Iterable[type[BatchedRule]]) -> None:
        self._kinds = {kind.name: kind for kind in kinds}
        self._known: dict[int, tuple[tuple[Any, ...], BatchedRule]] = {}

    def of(self, number: int, group: Mapping[str, Any]) -> BatchedRule:
        if (kind := self._kinds.get(group.get("rule", ""))) is None:
            raise ModelChanged(
                "param_groups has a group that it was not built with; build a new optimizer"
            )
        values = tuple(map(group.get, kind._option_names()))
        earlier, rule = self._known.get(number, ((), None))
        # By identity, since a bad value may equal a good one, as 5.0 does 5.
        if isinstance(rule, kind) and all(map(operator.is_, values, earlier)):
            return rule
        rule = kind._of(group)
        with suppress(TypeError):
            hash(values)  # refuses a list or an array, which may yet change in place
            self._known[number] = values, rule
        return rule


def _filled(given: Any, defaults: BatchedRule, lr: float) -> Group:
    if not isinstance(given, Mapping):
        raise InvalidConfig("params mixes parameters and groups, expected only one of the two")
    known = ["params", "lr", "lr_ratio", "name", *defaults._option_names()]
    if unknown := [key for key in given if key not in known]:
        raise InvalidConfig(
            f"a parameter group has the key {unknown[0]!r}, expected some of {', '.join(known)}"
        )
    if "params" not in given or ("lr" in given and "lr_ratio" in given):
        raise InvalidConfig(
            f"a parameter group has the keys {list(given)}, expected 'params' and at most one of "
            "'lr' and 'lr_ratio'"
        )
    if "lr" in given:
        own_lr = check.rate("lr", given["lr"])
        ratio = own_lr / lr if lr else None
    else:
        ratio = check.rate("lr_ratio", given.get("lr_ratio", 1.0))
        own_lr = lr * ratio
    options = defaults._of({**defaults._options(), **given})._options()
    return {
        **given,
        "params": check.parameters(given["params"]),
        "rule": defaults.name,
        "lr": own_lr,
        "lr_ratio": ratio,
        **options,
    }
