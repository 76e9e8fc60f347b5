"""The Mamba-3 layer (Lahoti et al., arXiv 2603.15569)."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from ruda_np import ops
from ruda_np.autograd import Operand, Parameter, Tensor
from ruda_np.backend import DTypeLike
from ruda_np.common.fields import Positive, Size
from ruda_np.nn import init
from ruda_np.nn.caches import StateCache
from ruda_np.nn.linear import Linear
from ruda_np.nn.mixers.base import RecurrentMixer, register_mixer
from ruda_np.nn.mixers.decays import step_biases
from ruda_np.nn.norms import RMSNorm
from ruda_np.nn.sequences import SequenceContext
from ruda_np.nn.tensor_plans import Segment, TensorPlan
from ruda_np.ops import checks as check
from ruda_np.ops.scans.mamba3 import AngleMap, Mamba3Result, Mamba3State, Pairing
from ruda_np.ops.scans.mamba3_inputs import check_config, column_widths


@register_mixer("mamba3")
class Mamba3(RecurrentMixer):
    """x [B, L, D] → in_proj → `ops.mamba3_preprocess` → scan → out_proj → [B, L, D].

    There are expand·D/head_dim heads, and ⌊⌊N·rope_fraction⌋/2⌋ rotary angles. The scan is MIMO if
    `mimo_rank` is above 1, or if `mimo` says so; `pairing` defaults to that scan's own. Defaults,
    and the names and shapes of parameters, follow state-spaces/mamba.

    `bc_norm_weights=False` leaves b and c normalised but unscaled. `init_skip` is the first value
    of D, and `init_projections="xavier"` draws the projections within ±√(6/(in + out)).
    `init_std` draws them from a normal distribution, as a decoder does all its matrices.
    """

    handles_context = True

    @dataclass(frozen=True)
    class Options:
        state_size: Size = 32
        expand: Size = 2
        head_dim: Size = 32
        num_groups: Size = 1
        mimo_rank: Size = 1
        mimo: bool | None = None
        rope_fraction: float = 0.5
        output_norm: bool = False
        bc_norm_weights: bool = True
        angle_map: AngleMap = "tanh_pi"
        pairing: Pairing | None = None
        dt_limit: tuple[float, float] | None = None
        a_floor: Positive = 1e-4
        a_map: Literal["heavy_tail", "softplus"] = "heavy_tail"
        init_skip: float = 1.0

    def __init__(
        self,
        hidden_size: int,
        *,
        state_size: int = 128,
        expand: int = 2,
        head_dim: int = 64,
        num_groups: int = 1,
        mimo_rank: int = 1,
        mimo: bool | None = None,
        rope_fraction: float = 0.5,
        output_norm: bool = False,
        bc_norm_weights: bool = True,
        angle_map: AngleMap = "tanh_pi",
        pairing: Pairing | None = None,
        dt_limit: tuple[float, float] | None = None,
        a_floor: float = 1e-4,
        a_map: Literal["heavy_tail", "softplus"] = "heavy_tail",
        eps: float = 1e-5,
        init_skip: float = 1.0,
        init_projections: Literal["fan_in", "xavier"] = "fan_in",
        init_std: float | None = None,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        self.hidden_size = check.integer("Mamba3", "hidden_size", hidden_size)
        self.head_dim = check.integer("Mamba3", "head_dim", head_dim)
        inner = hidden_size * check.integer("Mamba3", "expand", expand)
        if inner % head_dim:
            raise ValueError(
                f"Mamba3: head_dim is {head_dim}, expected a divisor of "
                f"expand·hidden_size = {inner}"
            )
        if not 0 <= check.finite("Mamba3", "rope_fraction", rope_fraction) <= 1:
            raise ValueError(f"Mamba3: rope_fraction is {rope_fraction}, expected 0 to 1")
        heads = inner // head_dim
        angles = math.floor(check.integer("Mamba3", "state_size", state_size) * rope_fraction) // 2
        self.config = ops.Mamba3Config(
            inner, state_size, heads, angles, num_groups, mimo_rank, eps, a_floor, dt_limit, a_map
        )
        check_config("Mamba3", self.config)
        self.mimo = mimo_rank > 1 if mimo is None else mimo
        if mimo_rank > 1 and not self.mimo:
            raise ValueError(f"Mamba3: mimo_rank is {mimo_rank}, expected 1 with mimo=False")
        self.angle_map = angle_map
        self.pairing = pairing or ("half" if self.mimo else "interleaved")
        check.option("Mamba3", "angle_map", angle_map, ("tanh_pi", "identity"))
        check.option("Mamba3", "pairing", self.pairing, ("interleaved", "half"))
        check.option("Mamba3", "init_projections", init_projections, ("fan_in", "xavier"))
        if init_projections == "xavier" and init_std is not None:
            raise ValueError(
                f"Mamba3: init_std is {init_std}, expected None with init_projections='xavier'"
            )

        where: dict[str, Any] = {"dtype": dtype, "device": device}

        def projection(inputs: int, outputs: int) -> Linear:
            layer = Linear(inputs, outputs, bias=False, init_std=init_std, **where)
            if init_projections == "xavier":
                layer.weight = init.uniform(
                    (outputs, inputs), math.sqrt(6 / (inputs + outputs)), **where
                )
            return layer

        def scales(value: float) -> Parameter | None:
            shape = heads, mimo_rank, head_dim
            return init.constant(shape, value, role="gain", **where) if self.mimo else None

        self.in_proj = projection(hidden_size, sum(column_widths(self.config)))
        self.dt_bias = init.drawn([heads], step_biases, role="bias", **where)
        self.B_bias = init.constant((heads, mimo_rank, state_size), 1, role="bias", **where)
        self.C_bias = init.constant((heads, mimo_rank, state_size), 1, role="bias", **where)
        self.B_norm = RMSNorm(state_size, eps, **where) if bc_norm_weights else None
        self.C_norm = RMSNorm(state_size, eps, **where) if bc_norm_weights else None
        self.mimo_x, self.mimo_z, self.mimo_o = (
            scales(1 / mimo_rank),
            scales(1),
            scales(1 / mimo_rank),
        )
        skip = check.finite("Mamba3", "init_skip", init_skip)
        self.D = init.constant([heads], skip, role="gain", **where)
        self.norm = RMSNorm(inner, eps, **where) if output_norm else None
        self.out_proj = projection(inner, hidden_size)

    def new_cache(self, batch: int, capacity: int) -> StateCache:
        return StateCache(recurrent=None)

    def tensor_plan(self) -> TensorPlan:
        """By heads. They all share the angles, and those of a group its b and c."""
        config, width = self.config, self.head_dim
        keys = [Segment(config.state_size, "group")] * config.mimo_rank
        angles = Segment(config.num_rope_angles, "layer")
        by_head = ["dt_bias", "D", "B_bias", "C_bias", "mimo_x", "mimo_z", "mimo_o"]
        return TensorPlan(
            heads=config.num_heads,
            groups=config.num_groups,
            split={
                "in_proj": [width, width, *keys, *keys, 1, 1, 1, angles],
                "norm": width,
                **dict.fromkeys(by_head, 1),
            },
            reduced={"out_proj": width},
            shared=["B_norm", "C_norm"],
        )

    def forward(
        self,
        x: Operand,
        sequence: SequenceContext | None = None,
        cache: StateCache | None = None,
        *,
        state: Mamba3State | None = None,
        return_state: bool = False,
        cu_seqlens: Any = None,
    ) -> Any:
        """[B, L, D] → the same shape or, with `return_state`, (output, state).

        `cu_seqlens` cuts the B·L tokens into documents that do not see each other. x follows the
        tokens that `cache` has seen, or those that gave `state`. With `state` or `return_state`,
        `cu_seqlens` needs B = 1, and a state has a row for each document.
        """
        if state is None and not return_state:
            return self.with_sequence(self._mix, x, sequence, cache, cu_seqlens)
        if sequence is not None or cache is not None:
            raise ValueError(
                "Mamba3: state or return_state is given with a sequence or a cache, expected only "
                "one way to carry the state"
            )
        check.float_dtype("Mamba3", x=x)
        check.shape("Mamba3", "x", x, ("B", "L", self.hidden_size))
        return self._scan(x, state, return_state, cu_seqlens=cu_seqlens)

    def _mix(self, x: Operand, sequence: SequenceContext, cache: StateCache | None) -> Tensor:
        if cache is None:
            return self._scan(x, None, False, **self._where(sequence))
        y, cache.recurrent = self._scan(x, cache.recurrent, True, **self._where(sequence))
        return y

    def _scan(self, x: Operand, state: Mamba3State | None, return_state: bool, **where: Any) -> Any:
        config, tokens = self.config, x.shape[:2]
        if share := self.tensor_share:
            heads = len(share.heads)
            config = config._replace(
                inner_size=heads * self.head_dim, num_heads=heads, num_groups=len(share.groups)
            )
        b_weight, c_weight, norm_weight = (
            None if norm is None else norm.weight for norm in (self.B_norm, self.C_norm, self.norm)
        )
        parts = ops.mamba3_preprocess(self.in_proj(x), self.dt_bias, config, b_weight, c_weight)
        keys, values = (
            (config.mimo_rank * config.num_groups, config.state_size),
            (config.num_heads, self.head_dim),
        )
        c, b = (ops.reshape(part, (*tokens, *keys)) for part in (parts.c, parts.b))
        value, z = (ops.reshape(part, (*tokens, *values)) for part in (parts.x, parts.z))
        gates = parts.adt, parts.dt, parts.trap, parts.angle
        options: dict[str, Any] = {
            "angle_map": self.angle_map,
            "pairing": self.pairing,
            "state": state,
            "return_state": return_state,
            **where,
        }

        if self.mimo_x is not None and self.mimo_o is not None:
            weight = None if norm_weight is None else ops.reshape(norm_weight, values)
            weights = (
                self.C_bias,
                self.B_bias,
                self.D,
                self.mimo_x,
                self.mimo_z,
                self.mimo_o,
                weight,
            )
            result = ops.mamba3_mimo(
                c, b, value, z, *gates, *weights, norm_eps=config.eps, **options
            )
        else:
            c_bias, b_bias = (
                ops.reshape(bias, (config.num_heads, config.state_size))
                for bias in (self.C_bias, self.B_bias)
            )
            gate = z if norm_weight is None else None
            result = ops.mamba3_siso(c, b, value, gate, *gates, c_bias, b_bias, self.D, **options)
        y = result.output if return_state else result
        if norm_weight is not None and not self.mimo:
            y = ops.rms_norm_gated(y, norm_weight, None, z, config.eps)
        output = self.out_proj(ops.reshape(y, (*tokens, config.inner_size)))
        return Mamba3Result(output, result.state) if return_state else output

    def step(self, x: Operand, state: Mamba3State | None = None) -> Mamba3Result:
        """One token [B, 1, D] → (output, new state). None is the state before the first token."""
        check.float_dtype("Mamba3.step", x=x)
        check.shape("Mamba3.step", "x", x, ("B", 1, self.hidden_size))
        return self(x, state=state, return_state=True)

    def extra_repr(self) -> str:
        config = self.config
        rank = f", mimo_rank={config.mimo_rank}" if self.mimo else ""
        return f"{self.hidden_size}, state_size={config.state_size}, head_dim={self.head_dim}{rank}"
