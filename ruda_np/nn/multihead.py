"""Multi-head attention (Vaswani et al., arXiv 1706.03762), with PyTorch's weights and call."""

import functools
import math
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.autograd import Operand, Parameter, Tensor, data_of
from ruda_np.backend import DTypeLike, backend_of, is_float, to_backend
from ruda_np.nn import init
from ruda_np.nn.head_views import head_major, token_major
from ruda_np.nn.linear import Linear
from ruda_np.nn.module import Module
from ruda_np.ops import checks as check

_NAME = "MultiheadAttention"


class MultiheadAttention(Module):
    """Self- or cross-attention with PyTorch's state-dict keys and masks, where True hides.

    Unlike PyTorch's, it is `batch_first` by default and gives the weights only on request. Without
    them and without an `attn_mask` or a float mask, it never holds a [queries, keys] array.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        size = functools.partial(check.integer, _NAME)
        self.embed_dim, self.num_heads = size("embed_dim", embed_dim), size("num_heads", num_heads)
        if embed_dim % num_heads:
            raise ValueError(
                f"{_NAME}: embed_dim is {embed_dim}, expected a multiple of num_heads, {num_heads}"
            )
        self.kdim = embed_dim if kdim is None else size("kdim", kdim)
        self.vdim = embed_dim if vdim is None else size("vdim", vdim)
        self.dropout, self.batch_first = check.drop_rate(_NAME, "dropout", dropout), batch_first
        place: dict[str, Any] = {"dtype": dtype, "device": device}

        def glorot(rows: int, columns: int) -> Parameter:
            return init.uniform([rows, columns], math.sqrt(6 / (rows + columns)), **place)

        joined = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = glorot(3 * embed_dim, embed_dim) if joined else None
        if not joined:
            self.q_proj_weight = glorot(embed_dim, embed_dim)
            self.k_proj_weight = glorot(embed_dim, self.kdim)
            self.v_proj_weight = glorot(embed_dim, self.vdim)
        self.in_proj_bias = init.constant([3 * embed_dim], 0, **place) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, **place)
        if bias:
            self.out_proj.bias = init.constant([embed_dim], 0, **place)

    def forward(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        key_padding_mask: Any = None,
        need_weights: bool = False,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """query [B, L, embed_dim], key [B, S, kdim], value [B, S, vdim] → output, weights or None.

        `key_padding_mask` is [B, S], and `attn_mask` [L, S] or [B·heads, L, S]; float masks are
        added to the scores, and get a gradient. With `is_causal`, query i sees keys 0 to i.
        """
        q, k, v = self._project(query, key, value)
        batch, heads, queries, _ = q.shape
        keys, dropout, weights = k.shape[2], self.dropout if self.training else 0.0, None
        padding = _mask("key_padding_mask", key_padding_mask, (batch, keys))
        mask = _mask("attn_mask", attn_mask, (queries, keys), (batch * heads, queries, keys))

        plain_masks = mask is None and (padding is None or padding.dtype == bool)
        if plain_masks and not need_weights and (queries == keys or not is_causal):
            visible = None if padding is None else ~padding.numpy()
            y = ops.flash_attention(q, k, v, causal=is_causal, key_mask=visible, dropout=dropout)
        else:
            if padding is not None:
                padding = padding.reshape(batch, 1, 1, keys)
            if mask is not None and mask.ndim == 3:
                mask = mask.reshape(batch, heads, queries, keys)
            weights = ops.dropout(_weights(q, k, is_causal, padding, mask), dropout)
            y = weights @ v

        output = self.out_proj(token_major(y, merged=True))
        output = output if self.batch_first else output.transpose(0, 1)
        if weights is None or not need_weights:
            return output, None
        if average_attn_weights:
            weights = weights.mean(1) if batch else weights[:, 0]  # `mean` refuses an empty batch.
        return output, weights

    def _project(self, query: Operand, key: Operand, value: Operand) -> list[Tensor]:
        """q, k and v as [B, heads, ·, head_dim]."""
        check.float_dtype(_NAME, query=query, key=key, value=value)
        rows = ("B", "S") if self.batch_first else ("S", "B")
        check.shape(_NAME, "query", query, (*rows, self.embed_dim))
        batch = query.shape[rows.index("B")]
        check.shape(_NAME, "key", key, (*[batch if n == "B" else n for n in rows], self.kdim))
        check.shape(_NAME, "value", value, (*key.shape[:2], self.vdim))

        width, bias = self.embed_dim, self.in_proj_bias
        if self.in_proj_weight is not None and query is key is value:
            projected = ops.split(ops.linear(query, self.in_proj_weight, bias), width, dim=-1)
        else:
            matrices = (
                (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
                if self.in_proj_weight is None
                else ops.split(self.in_proj_weight, width)
            )
            biases = [None] * 3 if bias is None else ops.split(bias, width)
            projected = tuple(map(ops.linear, (query, key, value), matrices, biases))
        return [
            head_major(x if self.batch_first else x.transpose(0, 1), width // self.num_heads)
            for x in projected
        ]

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, num_heads={self.num_heads}, batch_first={self.batch_first}"


def _mask(name: str, given: Any, *shapes: tuple[int, ...]) -> Tensor | None:
    if given is None:
        return None
    mask = given if isinstance(given, Tensor) else Tensor(check.host_array(_NAME, name, given))
    if mask.dtype != bool and not is_float(mask.dtype):
        raise ValueError(f"{_NAME}: {name} has dtype {mask.dtype}, expected booleans or floats")
    if mask.shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{_NAME}: {name} has shape {list(mask.shape)}, expected {expected}")
    return mask


def _weights(q: Tensor, k: Tensor, is_causal: bool, *masks: Tensor | None) -> Tensor:
    """The softmax of the scores [B, heads, L, S], to which the masks broadcast."""
    scores = (q * q.shape[3] ** -0.5) @ k.transpose(2, 3)
    hidden = np.triu(np.full(scores.shape[2:], is_causal), 1)
    for mask in masks:
        if mask is not None and mask.dtype == bool:
            hidden = hidden | mask.numpy()
        elif mask is not None:
            scores = scores + mask.to(q.dtype, q.device)
    return ops.softmax_scaled_masked(scores, to_backend(~hidden, backend_of(data_of(q))), 1.0)
