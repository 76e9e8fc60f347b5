"""Optimizer: a step checks, agrees, unscales and clips, and only then updates."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ruda_np.autograd import Parameter
from ruda_np.backend import BFLOAT16, FLOAT32, Array, DType, Shape, backend_for, is_exact, to_host
from ruda_np.backend.lookup import warn_if_exact
from ruda_np.comm import Placement, placement_of
from ruda_np.common.checks import kind_of, listing
from ruda_np.optim import options as check
from ruda_np.optim import state as states
from ruda_np.optim.agreement import Agreement, grouped
from ruda_np.optim.clipping import Clipping
from ruda_np.optim.errors import (
    DuplicateParameter,
    IncompatibleRecord,
    InvalidConfig,
    ModelChanged,
    OptimizerError,
    RuleError,
    UnknownParameter,
    UnsupportedDistributed,
)
from ruda_np.optim.gradients import ScaledGradients, check_gradient, common_backend
from ruda_np.optim.groups import Group, GroupRules, lr_ratio
from ruda_np.optim.invariants import digest_of
from ruda_np.optim.rule import BatchedRule, Update, flat
from ruda_np.optim.state import ParameterState, StateLayout, States

_VERSION = 1
_TRAITS = ("shape", "dtype", "placement", "requires_grad")


class Member(NamedTuple):
    """A parameter with its group's present options."""

    parameter: Parameter
    placement: Placement
    rule: BatchedRule
    lr: float


class Optimizer:
    """What all optimizers share. It is a type to annotate with, not one to construct or subclass.

    For an optimizer of your own, see `UpdateRule`.

    Parameters may be dense, fully sharded or tensor-parallel; build the optimizer after dividing
    them. `param_groups` are dicts of options, which may be changed between steps. `state` maps each
    parameter that has been updated to its `ParameterState`.
    """

    param_groups: list[Group]
    parameters: list[Parameter]
    state: dict[Parameter, ParameterState]
    skip_nonfinite: bool
    skipped_steps: int = 0
    """The steps that `skip_nonfinite` has left out."""

    gradient_norm: Array | None = None
    """The unscaled norm before clipping, on the device, if the last step measured it."""

    gradient_scale = 1.0
    """What the loss was multiplied by. Pass it to `tape.backward` as the seed."""

    _mastered: tuple[DType, ...] = ()
    """The dtypes of the parameters and gradients that get float32 masters, if any do."""

    _rounding = "nearest"
    _clipping: Clipping | None = None
    _failure: str | None = None
    """Why a step stopped half way, until a load replaces what it left."""

    def __init__(
        self, groups: list[Group], rules: Mapping[type[BatchedRule], float], skip_nonfinite: bool
    ) -> None:
        """`rules` gives each rule's base rate, relative to the `lr` of a step."""
        self.param_groups, self.state = groups, {}
        self.parameters = [p for group in groups for p in group["params"]]
        self.skip_nonfinite = check.flag("skip_nonfinite", skip_nonfinite)
        if not self.parameters:
            raise InvalidConfig("params is empty, expected at least one parameter")
        for parameter, listings in grouped(self.parameters, lambda p: p).items():
            if len(listings) > 1:
                raise DuplicateParameter(
                    f"{parameter._describe()} is listed {len(listings)} times, expected once; "
                    "model.parameters() gives a tied parameter once"
                )
        self._lr_ratios, self._group_rules = dict(rules), GroupRules(rules)
        self._indices = {parameter: index for index, parameter in enumerate(self.parameters)}
        self._as_built = [_traits(parameter) for parameter in self.parameters]
        self._agreement = Agreement(self.parameters)
        placed = zip(self.parameters, self._agreement.placements, strict=True)
        self._padded = {p for p, at in placed if at._partition.padding(at._group.rank)}
        forms: dict[tuple[Shape, Shape, DType], int] = {}
        self._forms = [
            forms.setdefault((p.whole_shape, p.shape, p.dtype), len(forms)) for p in self.parameters
        ]
        """Equal for parameters of the same shapes and dtype, which a step checks once."""

    @np.errstate(all="ignore")
    def step(
        self, lr: float | None = None, *, adamw_lr: float | None = None, skip: bool = False
    ) -> bool:
        """Update every parameter that has a gradient on any rank. False if the step was skipped.

        `lr` replaces the optimizer's rate for this step, and each group keeps its ratio to it.
        `adamw_lr` does so for the AdamW groups alone. With `skip` on any rank, nothing changes on
        any. All ranks that share the parameters must call this, with the same rates. If it raises,
        it does so on all of them, and, unless a user's rule has failed, before anything changed.
        """
        members, present, skipped = self._agreement.with_gradients(
            lambda: [] if skip else self._checked_members(lr, adamw_lr), bool(skip)
        )
        if skipped:
            return False
        if is_exact() and not all(member.placement._is_flat for member in members):
            warn_if_exact("a parameter is not sharded", "use fully_shard, in one process too")
        members = [member for member, used in zip(members, present, strict=True) if used]
        parameters, gradients = [member.parameter for member in members], None
        self.gradient_norm = None
        if members:
            gradients = ScaledGradients(parameters, 1 / self.gradient_scale, self._padded)
        if self.skip_nonfinite and self._agreement.any(self._overflowed(gradients)):
            self.skipped_steps += 1
            self._after_step(taken=False)
            return False
        if gradients is not None:
            self._clip(members, gradients)
            self._update(members, gradients)
            self._after_step(taken=True)
        return True

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or else fill those that there are with zeros."""
        for parameter in self.parameters:
            parameter._clear_grad(set_to_none)

    def to(self, device: str) -> Self:
        """Move the masters and the state, in place. `model.to(device)` moves the parameters."""
        backend = backend_for(device)
        for state in self.state.values():
            state._move(backend)
        return self

    def weight_digest(self) -> str:
        """16 hex digits that stand for every bit of the weights, or of their masters if any.

        They do not depend on how the weights are divided. All ranks call this, and all get them.
        """
        self._follow_loads()
        weights = [parameter.data for parameter in self.parameters]
        for index, parameter in enumerate(self.parameters if self._mastered else ()):
            state = self.state.get(parameter)
            weights[index] = state.arrays["master"] if state else weights[index].astype(FLOAT32)
        return digest_of(weights, self._agreement.placements)

    def state_dict(self) -> dict[str, Any]:
        """The options, the progress, and a copy of this rank's state by parameter number."""
        return self._exported(list(map(states.placement_record, self.parameters)), states.copied)

    def full_state_dict(self) -> dict[str, Any]:
        """The `state_dict` that one process would have. All ranks call this, and all get it."""
        placements = [None] * len(self.parameters)
        return self._exported(placements, lambda p, array: placement_of(p).gather(array))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in a `state_dict` of the same configuration and placement. All checks come first."""
        self._check_record(state_dict)
        own = list(map(states.placement_record, self.parameters))
        if difference := states.difference("placements", state_dict.get("placements"), own):
            raise IncompatibleRecord(
                f"{difference}; to change the rank count, use checkpoint.load, or full_state_dict "
                "and load_full_state_dict"
            )
        saved = self._checked_states(states.from_entries(state_dict.get("state"), self.parameters))
        self._restore(state_dict, states.mapped(saved, states.copied))

    def load_full_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take this rank's part of a state of whole tensors, without communicating.

        That is the `state_dict` of an optimizer on a dense model, or any `full_state_dict`.
        """
        self._check_record(state_dict)
        if state_dict.get("placements") != [None] * len(self.parameters):
            raise UnsupportedDistributed(
                "the state holds one rank's slices, expected whole tensors; get them with "
                "full_state_dict()"
            )
        saved = states.from_entries(state_dict.get("state"), self.parameters)
        self._checked_states(saved, whole=True)
        self._restore(state_dict, states.mapped(saved, lambda p, x: placement_of(p).cut(x)))

    def _after_step(self, *, taken: bool) -> None:
        """For a subclass that follows the steps."""

    def _follow_loads(self) -> None:
        """For a subclass that keeps copies of the weights, before they are updated or saved."""

    def _members(self, lr: float | None = None, adamw_lr: float | None = None) -> list[Member]:
        listed = []
        for number, group in enumerate(self.param_groups):
            rule, rate = self._group_rules.of(number, group), group["lr"]
            if rule.name == "adamw" and adamw_lr is not None:
                rate = check.rate("adamw_lr", adamw_lr) * lr_ratio(group)
            elif lr is not None:
                rate = check.rate("lr", lr) * self._lr_ratios[type(rule)] * lr_ratio(group)
            rate = check.rate("lr", rate)
            listed += [(parameter, rule, rate) for parameter in group["params"]]
        self._require_unchanged([parameter for parameter, _, _ in listed])
        placed = zip(listed, self._agreement.placements, strict=True)
        return [Member(parameter, where, rule, rate) for (parameter, rule, rate), where in placed]

    def _require_unchanged(self, parameters: Sequence[Parameter]) -> None:
        if list(map(id, parameters)) != list(map(id, self.parameters)):
            raise ModelChanged("param_groups holds other parameters now; build a new optimizer")
        for parameter, built in zip(parameters, self._as_built, strict=True):
            if (now := _traits(parameter)) != built:
                i = next(i for i in range(len(_TRAITS)) if now[i] != built[i])
                raise ModelChanged(
                    f"the {_TRAITS[i]} of {parameter._describe()} is {now[i]}, expected "
                    f"{built[i]} as when the optimizer was built; shard and convert the model first"
                )

    def _require_intact(self) -> None:
        if self._failure:
            raise RuleError(
                f"an earlier step stopped half way ({self._failure}), so only some weights had "
                "their update; load a checkpoint, or build a new optimizer"
            )

    def _layout(self, parameter: Parameter, rule: BatchedRule) -> StateLayout:
        master, dtype = (("master",), FLOAT32) if self._mastered else ((), parameter.dtype)
        replicated = rule._replicated(parameter.whole_shape)
        return StateLayout((*master, *rule.buffers), parameter.shape, dtype, replicated)

    def _checked_members(self, lr: float | None, adamw_lr: float | None) -> list[Member]:
        self._require_intact()
        members, backend = self._members(lr, adamw_lr), common_backend(self.parameters)
        hint = "" if self._mastered else "; Fp32MasterOptimizer takes mixed dtypes"
        layouts: dict[tuple[int, int], StateLayout] = {}
        for (parameter, _, rule, rate), form in zip(members, self._forms, strict=True):
            # A group has a rule of its own, and one rate.
            if (layout := layouts.get((id(rule), form))) is None:
                layout = layouts[id(rule), form] = self._layout(parameter, rule)
                rule._check_step(parameter, rate, layout.dtype)
            check_gradient(backend, parameter, self._mastered or (layout.dtype,), hint)
            if state := self.state.get(parameter):
                layout.prepare(backend, parameter, state)
        return members

    def _overflowed(self, gradients: ScaledGradients | None) -> bool:
        if gradients is None:
            return False
        self.gradient_norm = gradients.measure(gradients.norms())
        return not np.isfinite(to_host(self.gradient_norm))

    def _clip(self, members: Sequence[Member], gradients: ScaledGradients) -> None:
        everything = range(len(members))
        by_group = grouped(everything, lambda index: members[index].rule.clipping)
        for clipping, indices in [*by_group.items(), (self._clipping, everything)]:
            if clipping is not None:
                clipping._apply(gradients, indices)
        self.gradient_norm = gradients.total_norm

    def _update(self, members: Sequence[Member], gradients: ScaledGradients) -> None:
        self._follow_loads()
        updates = [self._begin(member, gradients, index) for index, member in enumerate(members)]
        for member in members:
            member.parameter.mark_updated()
        try:
            for kind, batch in grouped(updates, lambda update: type(update.rule)).items():
                kind._apply(gradients.backend, batch, self._agreement)
        except OptimizerError as error:
            self._failure = str(error)
            raise

    def _begin(self, member: Member, gradients: ScaledGradients, index: int) -> Update:
        """Make the parameter's state if this is its first update, and count the update."""
        parameter, placement, rule, lr = member
        if parameter in self._padded:
            placement._zero_padding(parameter.data)
        if (state := self.state.get(parameter)) is None:
            state = self.state[parameter] = ParameterState(0, {})
        if not state.step:
            self._layout(parameter, rule).start(gradients.backend, parameter, state)
        state.step += 1
        weight, working = flat(parameter.data), None
        if self._mastered:
            weight, working = flat(state.arrays["master"]), weight
        grad, factor = gradients.arrays[index], gradients.factor(index)
        number = self._indices[parameter]
        dithered = self._rounding == "dithered" and parameter.dtype == BFLOAT16
        arrays = weight, working, grad, factor
        return Update(rule, lr, parameter, number, placement, state, *arrays, dithered)

    def _record(self) -> dict[str, Any]:
        """All but the parameters' states, as JSON data that does not depend on the rank count.

        A load requires an equal `configuration`, and takes over the `progress`.
        """
        record = {"configuration": self._configuration(), "progress": self._progress()}
        return {"version": _VERSION, **json.loads(json.dumps(record))}

    def _record_to_save(self) -> dict[str, Any]:
        self._require_intact()
        self._follow_loads()
        return self._record()

    def _configuration(self) -> dict[str, Any]:
        groups = [
            {
                "rule": group["rule"],
                "lr_ratio": group["lr_ratio"],
                "options": self._group_rules.of(number, group)._record(),
                "parameters": [
                    {"shape": p.whole_shape, "dtype": p.dtype.name} for p in group["params"]
                ],
            }
            for number, group in enumerate(self.param_groups)
        ]
        ratios = {kind.name: ratio for kind, ratio in self._lr_ratios.items()}
        return {"masters": bool(self._mastered), "lr_ratios": ratios, "groups": groups}

    def _progress(self) -> dict[str, Any]:
        rates = [check.rate("lr", group["lr"]) for group in self.param_groups]
        return {"lr": rates, "skipped_steps": self.skipped_steps}

    def _check_progress(self, progress: Mapping[str, Any]) -> None:
        check.numbers_in("lr", progress["lr"], len(self.param_groups), at_least=0)
        check.integer("skipped_steps", progress["skipped_steps"], 0)

    def _other_rules(self, record: Mapping[str, Any]) -> str | None:
        """How a record's rules differ. They are compared by name, and none is ever imported."""
        saved = record.get("configuration")
        saved = saved.get("lr_ratios") if isinstance(saved, Mapping) else None
        own = [kind.name for kind in self._lr_ratios]
        if not isinstance(saved, Mapping) or saved.keys() == set(own):
            return None
        return f"the saved optimizer has the rules [{listing(saved)}], expected [{listing(own)}]"

    def _check_record(self, record: Mapping[str, Any]) -> None:
        """Raise `IncompatibleRecord` unless `_restore` would accept the record."""
        if not isinstance(record, Mapping):
            raise IncompatibleRecord(f"the record is a {kind_of(record)}, expected a dict")
        own = self._record()
        for key in ("version", "configuration"):
            if difference := states.difference(key, record.get(key), own[key]):
                difference = self._other_rules(record) or difference
                raise IncompatibleRecord(f"{difference}; build the optimizer as it was when saved")
        progress = record.get("progress")
        if not isinstance(progress, Mapping) or progress.keys() != own["progress"].keys():
            raise IncompatibleRecord(
                f"the saved progress is {progress!r:.200}, expected keys {list(own['progress'])}"
            )
        try:
            self._check_progress(progress)
        except InvalidConfig as error:
            raise IncompatibleRecord(f"the saved {error}") from None

    def _checked_states(self, saved: States, *, whole: bool = False) -> States:
        rules = {member.parameter: member.rule for member in self._members()}
        for parameter, state in saved.items():
            if parameter not in rules:
                raise UnknownParameter("the state is for a parameter that this optimizer lacks")
            shape = parameter.whole_shape if whole else parameter.shape
            self._layout(parameter, rules[parameter])._replace(shape=shape).check(parameter, state)
        return saved

    def _restore(self, record: Mapping[str, Any], saved: States) -> None:
        """Adopt a `_record` and this rank's arrays, copying them only to reach their device."""
        self._check_record(record)
        adopted = states.mapped(self._checked_states(saved), states.adopted)
        self.state.clear()
        self.state.update(adopted)
        for group, rate in zip(self.param_groups, record["progress"]["lr"], strict=True):
            group["lr"] = rate
        self.skipped_steps, self._failure = record["progress"]["skipped_steps"], None

    def _exported(
        self, placements: list[Any], export: Callable[[Parameter, Array], Array]
    ) -> dict[str, Any]:
        record, numbers = self._record_to_save(), self._indices
        copies = states.mapped({p: self.state[p] for p in numbers if p in self.state}, export)
        entries = {numbers[p]: states.to_entry(state) for p, state in copies.items()}
        return {**record, "placements": placements, "state": entries}


def _traits(parameter: Parameter) -> tuple[Shape, DType, Placement | None, object]:
    placement = parameter.placement
    return parameter.shape, parameter.dtype, placement, placement and parameter.requires_grad
