"""The Mamba-3 scans (Lahoti et al., arXiv 2603.15569), and their single steps.

Sizes: B batch, L length, H heads, P head width, N state width, G groups of b and c, R rank,
A rotary angles.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

from ruda_np.autograd import Operand
from ruda_np.backend import work_dtype
from ruda_np.backend.portable.mamba3 import Options
from ruda_np.common.checks import kind_of
from ruda_np.ops import checks as check
from ruda_np.ops.relay import Relay
from ruda_np.ops.scans.mamba3_relay import RelayedScan
from ruda_np.ops.scans.mamba3_scan import Arguments, Scan
from ruda_np.ops.stretches import Group, Stretch

AngleMap: TypeAlias = Literal["tanh_pi", "identity"]
Pairing: TypeAlias = Literal["interleaved", "half"]


class Mamba3State(NamedTuple):
    """What a scan carries on. It is float32 for half-precision inputs, and starts as zeros."""

    ssm: Operand
    """[B, H, P, N]."""

    angle: Operand
    """[B, H, A], in [0, 2π)."""

    k: Operand
    """The last key, after bias and rotation: [B, H, N], or for MIMO [B, H, R, N]."""

    v: Operand
    """The last value: [B, H, P], or for MIMO [B, H, R, P], scaled by `mimo_x`."""


class Mamba3Result(NamedTuple):
    output: Operand
    state: Mamba3State


def mamba3_siso(
    c: Operand,
    b: Operand,
    x: Operand,
    z: Operand | None,
    adt: Operand,
    dt: Operand,
    trap: Operand,
    angle: Operand,
    c_bias: Operand,
    b_bias: Operand,
    d: Operand | None,
    *,
    angle_map: AngleMap = "tanh_pi",
    pairing: Pairing = "interleaved",
    state: Mamba3State | None = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    context: Group | Stretch | None = None,
) -> Any:
    """S_t = exp(adt_t)·(S_(t−1) + (1 − λ_t)·dt_t·U_(t−1)) + λ_t·dt_t·U_t; y = (S·q + d·x)·silu(z).

    λ = σ(trap) and U = x·kᵀ. q = c + c_bias and k = b + b_bias, with A pairs of entries rotated by
    θ_t = θ_(t−1) + ω_t·dt_t. ω is π·tanh(angle), or with `angle_map="identity"` the angle itself.
    Pair j is (2j, 2j + 1), or with `pairing="half"` (j, j + N/2).

    c, b [B, L, G, N]; x, z [B, L, H, P]; adt, dt, trap [B, L, H]; angle [B, L, A] or [B, L, H, A];
    c_bias, b_bias [H, N]; d [H] → y [B, L, H, P], or with `return_state` (output, state).
    z and d may be None. With `cu_seqlens` [S + 1], B is 1 and the state has a batch of S.

    With trap = ∞, zero biases and no angles (A = 0), it is Mamba-2's scan.

    With `context`, the operands hold this rank's stretch of the tokens. `cu_seqlens` and the
    states are those of the whole sequences, and `return_state` is refused with `cu_seqlens`.
    """
    arguments = Arguments(c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d)
    return _scan(
        "mamba3_siso", arguments, angle_map, pairing, 1.0, state, return_state, cu_seqlens, context
    )


def mamba3_mimo(
    c: Operand,
    b: Operand,
    x: Operand,
    z: Operand | None,
    adt: Operand,
    dt: Operand,
    trap: Operand,
    angle: Operand,
    c_bias: Operand,
    b_bias: Operand,
    d: Operand | None,
    mimo_x: Operand,
    mimo_z: Operand | None,
    mimo_o: Operand,
    norm_weight: Operand | None = None,
    *,
    angle_map: AngleMap = "tanh_pi",
    pairing: Pairing = "half",
    norm_eps: float = 1e-5,
    state: Mamba3State | None = None,
    return_state: bool = False,
    cu_seqlens: Any = None,
    context: Group | Stretch | None = None,
) -> Any:
    """`mamba3_siso` with R queries, keys and values a token, which share one state.

    v_r = x·mimo_x_r, U = Σ_r v_r·k_rᵀ, o_r = S·q_r + d·v_r, y = Σ_r mimo_o_r·o_r·silu(z·mimo_z_r).
    With `norm_weight` [H, P], each o_r is first RMS-normalised over P.

    c, b [B, L, R·G, N], rank first; c_bias, b_bias [H, R, N]; mimo_x, mimo_z, mimo_o [H, R, P].
    `mimo_z` may be None if z is.
    """
    arguments = Arguments(
        c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d, mimo_x, mimo_z, mimo_o, norm_weight
    )
    return _scan(
        "mamba3_mimo",
        arguments,
        angle_map,
        pairing,
        norm_eps,
        state,
        return_state,
        cu_seqlens,
        context,
    )


def mamba3_siso_step(
    c: Operand,
    b: Operand,
    x: Operand,
    z: Operand | None,
    adt: Operand,
    dt: Operand,
    trap: Operand,
    angle: Operand,
    c_bias: Operand,
    b_bias: Operand,
    d: Operand | None,
    state: Mamba3State | None = None,
    *,
    angle_map: AngleMap = "tanh_pi",
    pairing: Pairing = "interleaved",
) -> Mamba3Result:
    """`mamba3_siso` on one token, L = 1 → (output, new state). The old state is left as it is."""
    arguments = Arguments(c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d)
    return _scan("mamba3_siso_step", arguments, angle_map, pairing, 1.0, state, True, None)


def mamba3_mimo_step(
    c: Operand,
    b: Operand,
    x: Operand,
    z: Operand | None,
    adt: Operand,
    dt: Operand,
    trap: Operand,
    angle: Operand,
    c_bias: Operand,
    b_bias: Operand,
    d: Operand | None,
    mimo_x: Operand,
    mimo_z: Operand | None,
    mimo_o: Operand,
    norm_weight: Operand | None = None,
    state: Mamba3State | None = None,
    *,
    angle_map: AngleMap = "tanh_pi",
    pairing: Pairing = "half",
    norm_eps: float = 1e-5,
) -> Mamba3Result:
    """`mamba3_mimo` on one token, L = 1 → (output, new state). The old state is left as it is."""
    arguments = Arguments(
        c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d, mimo_x, mimo_z, mimo_o, norm_weight
    )
    return _scan("mamba3_mimo_step", arguments, angle_map, pairing, norm_eps, state, True, None)


def _scan(
    op: str,
    given: Arguments,
    angle_map: str,
    pairing: str,
    norm_eps: float,
    state: Mamba3State | None,
    return_state: bool,
    cu_seqlens: Any,
    context: Group | Stretch | None = None,
) -> Any:
    check.option(op, "angle_map", angle_map, ("tanh_pi", "identity"))
    check.option(op, "pairing", pairing, ("interleaved", "half"))
    norm_eps = check.positive(op, "norm_eps", norm_eps)
    _check_arrays(op, given, pairing, may_be_empty=context is not None)
    sequences, tokens = given.x.shape[:2]
    boundaries = None
    if relay := Relay.of(op, "x", context, cu_seqlens, sequences, tokens):
        boundaries, sequences = relay.boundaries, relay.sequences
        if return_state and relay.is_packed:
            raise ValueError(
                f"{op}: return_state is given with cu_seqlens and context, expected only two of "
                "them, since ranks exchange no states of whole documents; give each document a "
                "row, or a call"
            )
    elif not tokens:
        check.not_empty(op, "x", given.x, first_axis=1)
    elif cu_seqlens is not None:
        boundaries = check.packed_boundaries(op, "x", cu_seqlens, sequences, tokens)
        sequences = len(boundaries) - 1
    if state is not None:
        _check_state(op, given, state, sequences)
        given = Arguments(*given[:-4], *state)
    options = Options(angle_map == "tanh_pi", pairing == "interleaved", norm_eps, boundaries)
    if relay is None:
        result = Scan(options, bool(return_state)).apply(*given)
    else:
        result = RelayedScan(Scan(options, True), relay, bool(return_state)).apply(*given)
    return Mamba3Result(result[0], Mamba3State(*result[1:])) if return_state else result


def _check_arrays(op: str, given: Arguments, pairing: str, may_be_empty: bool) -> None:
    is_mimo = "mimo" in op
    optional = {"z", "d", "norm_weight"} | ({"mimo_z"} if given.z is None else set())
    operands = dict(zip(given._fields[: 15 if is_mimo else 11], given, strict=False))
    check.float_dtype(
        op, **{n: x for n, x in operands.items() if x is not None or n not in optional}
    )

    check.shape(op, "x", given.x, ("B", 1 if op.endswith("step") else "L", "H", "P"))
    batch, tokens, heads, width = given.x.shape
    check.shape(op, "c", given.c, (batch, tokens, "R·G" if is_mimo else "G", "N"))
    rows, size = given.c.shape[2:]
    check.shape(op, "c_bias", given.c_bias, (heads, "R", size) if is_mimo else (heads, size))
    for name in "x", "c":
        check.not_empty(op, name, operands[name], first_axis=2 if may_be_empty else 1)
    check.not_empty(op, "c_bias", given.c_bias)
    rank = given.c_bias.shape[1] if is_mimo else 1
    if rows % rank or heads % (rows // rank):
        raise ValueError(
            f"{op}: c has {rows} rows a token, expected {f'the rank {rank} times ' * is_mimo}"
            f"a number of groups that divides the {heads} heads"
        )
    gates, scales = (batch, tokens, heads), (heads, rank, width)
    shapes = {"b": given.c.shape, "z": given.x.shape, "adt": gates, "dt": gates, "trap": gates}
    shapes |= {"angle": (*gates[: 3 if len(given.angle.shape) == 4 else 2], "A")}
    shapes |= {"b_bias": given.c_bias.shape, "d": (heads,), "norm_weight": (heads, width)}
    for name, shape in (shapes | dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), scales)).items():
        check.shape(op, name, operands.get(name), shape)

    if 2 * (angles := given.angle.shape[-1]) > size:
        raise ValueError(f"{op}: angle has {angles} angles, expected at most N/2 = {size // 2}")
    if pairing == "half" and size % 2:
        raise ValueError(
            f"{op}: c has the odd state width {size}, expected an even one with pairing='half'; "
            "use pairing='interleaved'"
        )


def _check_state(op: str, given: Arguments, state: Mamba3State, sequences: int) -> None:
    if not isinstance(state, tuple | list) or len(state) != len(Mamba3State._fields):
        raise ValueError(
            f"{op}: state is a {kind_of(state)}, expected a Mamba3State(ssm, angle, k, v)"
        )
    heads, width = given.x.shape[2:]
    *leading, size = given.c_bias.shape
    shapes = (
        (heads, width, size),
        (heads, given.angle.shape[-1]),
        (*leading, size),
        (*leading, width),
    )
    wide = work_dtype(given.x.dtype)
    for field, operand, shape in zip(Mamba3State._fields, state, shapes, strict=True):
        name = f"state.{field}"
        if check.float_dtype(op, **{name: operand}) not in (wide, given.x.dtype):
            raise ValueError(f"{op}: {name} has dtype {operand.dtype}, expected {wide}")
        check.shape(op, name, operand, (sequences, *shape))
