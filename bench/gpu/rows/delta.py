"""The gated delta rule and KDA, against flash-linear-attention.

The peer compiles for minutes at each count of heads, so each count is a part of its own.
"""

import functools
from collections.abc import Iterator
from typing import Any

from bench.gpu.arrays import normal, uniform
from bench.gpu.row import FLA, FLA_MODULE, Op, Row, Setting
from bench.rows.scans import our_delta
from ruda_np.backend import BFLOAT16, FLOAT32, Array

_SIZE = 128
_NEEDS = ("torch", FLA_MODULE)


def rows(setting: Setting) -> Iterator[Row]:
    """As in Qwen3.5-0.8B."""
    return _chunked(setting, (16, 16), (4, 2048))


def grouped_rows(setting: Setting) -> Iterator[Row]:
    yield from _chunked(setting, (16, 32), (1, 8192), (8, 1024), (1, 32768))
    batch, heads = (2, (1, 2)) if setting.small else (64, (16, 32))
    recurrent = functools.partial(_fla_delta, is_recurrent=True)
    yield from Op(
        setting,
        f"gated delta, one token of {batch} sequences",
        functools.partial(_delta_inputs, batch, 1, *heads),
        _our_delta,
        passes=["forward"],
    ).against(FLA, {"recurrent": recurrent}, needs=_NEEDS)


def long_rows(setting: Setting) -> Iterator[Row]:
    """Too few heads to fill a card."""
    return _chunked(setting, (2, 4), (1, 32768))


def kda_rows(setting: Setting) -> Iterator[Row]:
    return _chunked(setting, (32, 32), (1, 8192), is_kda=True)


def _chunked(
    setting: Setting, heads: tuple[int, int], *batches: tuple[int, int], is_kda: bool = False
) -> Iterator[Row]:
    """`heads` are those of the keys and of the values."""
    name, peer = ("KDA", _fla_kda) if is_kda else ("gated delta", _fla_delta)
    for batch, length in batches:
        if setting.small:
            batch, length, heads = 1, 16 + length // 1024, (1, heads[1] // heads[0])
        yield from Op(
            setting,
            f"{name}, {batch} x {length}, {heads[1]} heads of {_SIZE}",
            functools.partial(_delta_inputs, batch, length, *heads, is_kda),
            _our_delta,
        ).against(FLA, {"chunked": peer}, needs=_NEEDS)


def _delta_inputs(
    batch: int, length: int, key_heads: int, value_heads: int, is_kda: bool = False
) -> list[Array]:
    """Token-major, as both a model and the peer have them. Keys have about unit length."""
    keys, gates = (batch, length, key_heads, _SIZE), (batch, length, value_heads)
    return [
        normal(keys, 0),
        normal(keys, 1, scale=_SIZE**-0.5),
        normal((*gates, _SIZE), 2),
        uniform(gates, 3, 0, 1, BFLOAT16),
        uniform((*gates, _SIZE) if is_kda else gates, 4, -0.1, 0, FLOAT32),
    ]


def _our_delta(query: Any, key: Any, value: Any, beta: Any, g: Any) -> Any:
    return our_delta(query=query, key=key, value=value, beta=beta, g=g)


def _fla_delta(*arrays: Any, is_recurrent: bool = False) -> Any:
    """As a model calls it, which asks for the state only when it decodes."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    query, key, value, beta, log_decay = arrays
    run = fused_recurrent_gated_delta_rule if is_recurrent else chunk_gated_delta_rule
    return run(q=query, k=key, v=value, g=log_decay, beta=beta, output_final_state=is_recurrent)[0]


def _fla_kda(query: Any, key: Any, value: Any, beta: Any, log_decay: Any) -> Any:
    """It keeps its intermediates for backward, as we do, which is its faster form."""
    from fla.ops.kda import chunk_kda

    return chunk_kda(q=query, k=key, v=value, g=log_decay, beta=beta, disable_recompute=True)[0]
