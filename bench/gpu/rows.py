"""What is timed: our ops, and their equivalents in PyTorch or flash-linear-attention."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import ruda_np as rn
from ruda_np import losses, ops, optim
from ruda_np.backend import HostArray

FLA = "flash-linear-attention"


@dataclass(frozen=True)
class Row:
    """Both functions take the inputs, on the GPU, and give one array. `peer` also takes `torch`."""

    name: str
    inputs: Callable[[], list[HostArray]]
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    peer_name: str = "PyTorch"
    has_backward: bool = True


def rows(small: bool) -> Iterator[Row]:
    """Small sizes only show that the code runs."""
    tokens, width, heads, vocabulary = (32, 64, 1, 512) if small else (8192, 4096, 16, 65536)
    hidden = (tokens, width)

    for batch, length in ((1, tokens), (8, tokens // 8), (1, 4 * tokens)):
        name = f"gated delta, {batch} x {length}, {2 * heads} heads of 128"
        inputs = functools.partial(_delta_inputs, batch, length, heads)
        yield Row(name, inputs, _our_delta, _fla_delta, FLA)
    yield Row(
        f"gated delta, one token of {4 * heads} sequences",
        functools.partial(_delta_inputs, 4 * heads, 1, heads),
        _our_delta,
        functools.partial(_fla_delta, function="fused_recurrent_gated_delta_rule"),
        FLA,
        has_backward=False,
    )
    yield Row(
        f"causal attention, {tokens} tokens, {heads} heads of 128",
        _normal(*[(1, heads, tokens, 128)] * 3),
        functools.partial(ops.flash_attention, causal=True),
        lambda torch, *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True),
    )
    yield Row(
        f"linear, {tokens} x {width} x {width}",
        _normal(hidden, (width, width)),
        ops.linear,
        lambda torch, x, weight: torch.nn.functional.linear(x, weight),
    )
    yield Row(
        f"RMSNorm, {tokens} x {width}",
        _normal(hidden, (width,)),
        ops.rms_norm,
        lambda torch, x, weight: torch.nn.functional.rms_norm(x, (width,), weight, 1e-5),
    )
    yield Row(
        f"LayerNorm, {tokens} x {width}",
        _normal(hidden, (width,), (width,)),
        ops.layer_norm,
        lambda torch, x, weight, bias: torch.nn.functional.layer_norm(x, (width,), weight, bias),
    )
    yield Row(
        f"gated RMSNorm, {tokens * heads} x 128",
        _normal((tokens * heads, 128), (128,), (tokens * heads, 128)),
        lambda x, weight, gate: ops.rms_norm_gated(x, weight, None, gate),
        lambda torch, x, weight, gate: (
            torch.nn.functional.rms_norm(x, (128,), weight, 1e-5) * torch.nn.functional.silu(gate)
        ),
    )
    yield Row(
        f"SwiGLU, {tokens} x {width}",
        _normal(hidden, hidden),
        ops.swiglu,
        lambda torch, gate, up: torch.nn.functional.silu(gate) * up,
    )
    yield Row(
        f"RoPE, {tokens} tokens, {heads} heads of 128",
        _normal((1, tokens, heads, 128)),
        lambda x: ops.rope(x, heads, 128),
        _torch_rope,
    )
    yield Row(
        f"short convolution, {tokens} x {width}",
        _normal((1, *hidden), (width, 1, 4)),
        lambda x, weight: ops.short_conv(x, weight, activation="silu").output,
        _torch_short_conv,
    )
    labels = np.arange(tokens // 4) % vocabulary
    yield Row(
        f"cross entropy, {len(labels)} x {vocabulary}",
        _normal((len(labels), vocabulary)),
        lambda logits: losses.CrossEntropyLoss().forward_terms(logits, labels).values,
        lambda torch, logits: torch.nn.functional.cross_entropy(
            logits, torch.arange(len(labels), device=logits.device) % vocabulary, reduction="none"
        ),
    )
    yield Row(
        f"AdamW, {tokens * width} float32 weights",
        _normal(hidden, hidden, dtype=np.float32),
        _Stepper(lambda weight: optim.AdamW([weight]), rn.Parameter),
        _torch_adamw(),
        has_backward=False,
    )


def _normal(*shapes: tuple[int, ...], dtype: Any = rn.bfloat16) -> Callable[[], list[HostArray]]:
    generator = np.random.default_rng(0)
    return lambda: [generator.standard_normal(x, np.float32).astype(dtype) for x in shapes]


def _delta_inputs(batch: int, length: int, heads: int) -> list[HostArray]:
    """Token-major, as both a model and flash-linear-attention have them. Keys have unit length."""
    keys, gates = (batch, length, heads, 128), (batch, length, 2 * heads)
    query, key, value = _normal(keys, keys, (*gates, 128), dtype=np.float32)()
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    beta, log_decay = np.random.default_rng(1).random((2, *gates), np.float32)
    return [*(x.astype(rn.bfloat16) for x in (query, key, value, beta)), -0.1 * log_decay]


def _our_delta(*arrays: Any) -> Any:
    query, key, value, beta, log_decay = (ops.transpose(x, 1, 2) for x in arrays)
    output, _ = ops.chunk_gated_delta_rule(query, key, value, beta=beta, log_decay=log_decay)
    return ops.transpose(output, 1, 2)


def _fla_delta(_torch: Any, *arrays: Any, function: str = "chunk_gated_delta_rule") -> Any:
    from fla.ops import gated_delta_rule

    query, key, value, beta, log_decay = arrays
    run = getattr(gated_delta_rule, function)
    return run(q=query, k=key, v=value, g=log_decay, beta=beta, output_final_state=True)[0]


def _torch_rope(torch: Any, x: Any) -> Any:
    cos, sin = _torch_rope_tables(torch, x.shape[1], x.device)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@functools.cache
def _torch_rope_tables(torch: Any, tokens: int, device: Any) -> tuple[Any, Any]:
    angles = torch.from_numpy(np.arange(tokens)[:, None, None] * 1e4 ** (-np.arange(64) / 64))
    return angles.cos().to(device, torch.bfloat16), angles.sin().to(device, torch.bfloat16)


def _torch_short_conv(torch: Any, x: Any, weight: Any) -> Any:
    y = torch.nn.functional.conv1d(x.mT, weight, padding=3, groups=len(weight))
    return torch.nn.functional.silu(y[..., :-3]).mT


class _Stepper:
    """Takes an optimizer step on each call. The optimizer is built on the first."""

    def __init__(self, build: Callable[[Any], Any], as_parameter: Callable[[Any], Any]) -> None:
        self._build, self._as_parameter = build, as_parameter
        self._optimizer = None

    def __call__(self, weight: Any, grad: Any) -> Any:
        if self._optimizer is None:
            self._parameter = self._as_parameter(weight)
            self._optimizer = self._build(self._parameter)
        self._parameter.grad = grad
        self._optimizer.step()
        return self._parameter.data


def _torch_adamw() -> Callable[..., Any]:
    @functools.cache
    def stepper(torch: Any) -> _Stepper:
        return _Stepper(lambda weight: torch.optim.AdamW([weight], fused=True), torch.nn.Parameter)

    return lambda torch, weight, grad: stepper(torch)(weight, grad)
