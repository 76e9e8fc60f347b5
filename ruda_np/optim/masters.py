"""float32 master weights and loss scaling (Micikevicius et al., arXiv 1710.03740)."""

from collections.abc import Mapping
from typing import Any, Literal

from ruda_np.backend import BFLOAT16, FLOAT16, FLOAT32, backend_of, to_backend
from ruda_np.backend.portable.updates import working_copy
from ruda_np.common.checks import kind_of
from ruda_np.optim import options as check
from ruda_np.optim.clipping import Clipping, checked_clipping, clipping_record
from ruda_np.optim.errors import InvalidConfig
from ruda_np.optim.optimizer import Member, Optimizer
from ruda_np.optim.state import States

# The reciprocal of a scale is applied in float32, where it must be a normal number.
_MIN_SCALE, _MAX_SCALE = 2.0**-126, 2.0**126


class Fp32MasterOptimizer(Optimizer):
    """Runs `inner` on float32 copies of the weights, and rounds them into the parameters.

    A master is taken from its parameter at the first update. From then on it is the master that
    counts, and changes to the parameter are overwritten, except those of `load_state_dict` and
    `checkpoint.load`. Parameters and gradients may each be float32, float16 or bfloat16.
    Gradients are divided by `gradient_scale` and then clipped.

    Rounding to "nearest" hides from a bfloat16 parameter whatever its master has moved by less
    than 0.2 to 0.4%, which is much of a fine-tune. "dithered" `rounding` is right on average over
    the weights.

    With `skip_nonfinite`, all ranks skip a step in which any has an infinite or NaN gradient. With
    `growth_interval`, they also halve the scale then, and double it after that many good steps.
    The wrapper shares `inner`'s groups; use it in place of `inner`.
    """

    _mastered = (FLOAT32, FLOAT16, BFLOAT16)

    def __init__(
        self,
        inner: Optimizer,
        gradient_scale: float = 1.0,
        clipping: Clipping | None = None,
        *,
        skip_nonfinite: bool = False,
        growth_interval: int | None = None,
        rounding: Literal["nearest", "dithered"] = "nearest",
    ) -> None:
        if not isinstance(inner, Optimizer) or isinstance(inner, Fp32MasterOptimizer):
            raise InvalidConfig(
                f"inner is a {kind_of(inner)}, expected an optimizer without masters"
            )
        if inner.state:
            raise InvalidConfig("inner has taken steps, expected a new optimizer; wrap it first")
        self._rounding = check.choice("rounding", rounding, "nearest", "dithered")
        for parameter in inner.parameters:
            if parameter.dtype not in self._mastered:
                raise InvalidConfig(
                    f"{parameter._describe()} has dtype {parameter.dtype}, expected float32, "
                    "float16 or bfloat16 under float32 masters; use the inner optimizer alone"
                )
            if rounding == "dithered" and parameter.dtype == FLOAT16:
                raise InvalidConfig(
                    f"{parameter._describe()} has dtype float16, expected bfloat16 or float32 for "
                    'dithered rounding; use rounding="nearest"'
                )
        if growth_interval is not None:
            growth_interval = check.integer("growth_interval", growth_interval, 1)
        skips = check.flag("skip_nonfinite", skip_nonfinite) or inner.skip_nonfinite
        super().__init__(inner.param_groups, inner._lr_ratios, skips or growth_interval is not None)
        self.gradient_scale = _checked_scale(gradient_scale)
        self._clipping = checked_clipping(clipping)
        self._growth_interval = growth_interval
        self._good_steps = 0
        self._note_loads()
        self._check_scale(self._members())

    def _checked_members(self, lr: float | None, adamw_lr: float | None) -> list[Member]:
        return self._check_scale(super()._checked_members(lr, adamw_lr))

    def _check_scale(self, members: list[Member]) -> list[Member]:
        is_scaled = _checked_scale(self.gradient_scale) != 1 or self._growth_interval
        if is_scaled and any(member.rule.clipping for member in members):
            raise InvalidConfig(
                "the inner optimizer clips and the loss is scaled; give the clipping to "
                "Fp32MasterOptimizer, which applies it after unscaling"
            )
        return members

    def _after_step(self, *, taken: bool) -> None:
        if self._growth_interval is None:
            return
        self._good_steps = self._good_steps + 1 if taken else 0
        if not taken:
            self.gradient_scale = max(self.gradient_scale / 2, _MIN_SCALE)
        elif self._good_steps >= self._growth_interval:
            self.gradient_scale, self._good_steps = min(self.gradient_scale * 2, _MAX_SCALE), 0

    def _note_loads(self) -> None:
        self._loads_seen = [parameter._loads for parameter in self.parameters]

    def _follow_loads(self) -> None:
        """A master takes the loaded values. Where one is its own rounding it keeps its low bits."""
        for parameter, seen in zip(self.parameters, self._loads_seen, strict=True):
            if parameter._loads != seen and (state := self.state.get(parameter)):
                master = state.arrays["master"]
                backend = backend_of(master)
                loaded = to_backend(parameter.data, backend, FLOAT32)
                own = working_copy(backend, master, parameter.dtype, self._rounding == "dithered")
                state.arrays["master"] = backend.asarray(
                    backend.xp.where(loaded == backend.widen(own), master, loaded)
                )
        self._note_loads()

    def _restore(self, record: Mapping[str, Any], saved: States) -> None:
        super()._restore(record, saved)
        progress = record["progress"]
        self.gradient_scale, self._good_steps = progress["gradient_scale"], progress["good_steps"]
        self._note_loads()

    def _configuration(self) -> dict[str, Any]:
        return {
            **super()._configuration(),
            "gradient_scale": None if self._growth_interval else float(self.gradient_scale),
            "growth_interval": self._growth_interval,
            "clipping": clipping_record(self._clipping),
            # The default goes unnamed, as in the records from before there was a choice.
            **({} if self._rounding == "nearest" else {"rounding": self._rounding}),
        }

    def _progress(self) -> dict[str, Any]:
        scaling = {"gradient_scale": float(self.gradient_scale), "good_steps": self._good_steps}
        return {**super()._progress(), **scaling}

    def _check_progress(self, progress: Mapping[str, Any]) -> None:
        super()._check_progress(progress)
        _checked_scale(progress["gradient_scale"])
        check.integer("good_steps", progress["good_steps"], 0)


def _checked_scale(scale: Any) -> float:
    return check.number("gradient_scale", scale, at_least=_MIN_SCALE, at_most=_MAX_SCALE)
