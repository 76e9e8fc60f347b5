"""The gated delta rule, against flash-linear-attention."""

import functools
from collections.abc import Iterator
from typing import Any

from bench.gpu.arrays import normal, uniform
from bench.gpu.row import FLA, FLA_MODULE, Op, Row, Setting
from bench.rows.scans import our_delta
from ruda_np.backend import BFLOAT16, FLOAT32, Array

_SIZE = 128


def rows(setting: Setting) -> Iterator[Row]:
    tokens, heads = (32, 1) if setting.small else (8192, 16)
    for batch, length, key_heads, value_heads in (
        (4, tokens // 4, heads, heads),
        (1, tokens, heads, 2 * heads),
        (8, tokens // 8, heads, 2 * heads),
        (1, 4 * tokens, heads, 2 * heads),
        (1, 4 * tokens, 2, 4),
    ):
        yield from Op(
            setting,
            f"gated delta, {batch} x {length}, {value_heads} heads of {_SIZE}",
            functools.partial(_delta_inputs, batch, length, key_heads, value_heads),
            _our_delta,
        ).against(FLA, {"chunked": _fla_delta}, needs=("torch", FLA_MODULE))

    recurrent = functools.partial(_fla_delta, function="fused_recurrent_gated_delta_rule")
    yield from Op(
        setting,
        f"gated delta, one token of {4 * heads} sequences",
        functools.partial(_delta_inputs, 4 * heads, 1, heads, 2 * heads),
        _our_delta,
        passes=["forward"],
    ).against(FLA, {"recurrent": recurrent}, needs=("torch", FLA_MODULE))


def _delta_inputs(batch: int, length: int, key_heads: int, value_heads: int) -> list[Array]:
    """Token-major, as both a model and the peer have them. Keys have about unit length."""
    keys, gates = (batch, length, key_heads, _SIZE), (batch, length, value_heads)
    return [
        normal(keys, 0),
        normal(keys, 1, scale=_SIZE**-0.5),
        normal((*gates, _SIZE), 2),
        uniform(gates, 3, 0, 1, BFLOAT16),
        uniform(gates, 4, -0.1, 0, FLOAT32),
    ]


def _our_delta(query: Any, key: Any, value: Any, beta: Any, g: Any) -> Any:
    return our_delta(query=query, key=key, value=value, beta=beta, g=g)


def _fla_delta(*arrays: Any, function: str = "chunk_gated_delta_rule") -> Any:
    from fla.ops import gated_delta_rule

    query, key, value, beta, log_decay = arrays
    run = getattr(gated_delta_rule, function)
    return run(q=query, k=key, v=value, g=log_decay, beta=beta, output_final_state=True)[0]
