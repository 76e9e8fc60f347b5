"""The context of one call on [B, T, width] sequences."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.autograd import Operand, data_of
from ruda_np.autograd.seeds import holding_tokens
from ruda_np.backend import Array, HostArray, backend_of, to_host
from ruda_np.common.checks import kind_of
from ruda_np.nn.caches import Cache, GatedDeltaCache, KeyValueCache
from ruda_np.nn.packing import PackedSequenceLayout
from ruda_np.ops import checks as check
from ruda_np.ops.stretches import Stretch


class SequenceContext:
    """Where the [B, T] tokens of one call lie in their sequences. All layers share it.

    A sequence is a row or, with `cu_seqlens`, a document among the B·T tokens. Rows follow the
    tokens in `cache`; documents can only fill an empty one. Arrays are on the host.
    """

    cu_seqlens: HostArray | None
    """The edges of the documents, those of the rows included. None if each row is one sequence.
    Otherwise a mixer gets the rows end to end, as [1, B·T, width]."""

    lengths: tuple[int, ...]
    """The number of tokens in each sequence, up to the end of this call."""

    past: tuple[int, ...]
    """How many of those came in earlier calls."""

    stretch: Stretch | None = None
    """Under context parallelism, this rank's share of the B·T tokens. A mixer gets just those, as
    [1, tokens, width], and gives this to its ops as `context`. `cu_seqlens` covers all tokens."""

    _whole: "SequenceContext"

    def __init__(
        self, shape: Sequence[int], *, cu_seqlens: Any = None, cache: Cache | None = None
    ) -> None:
        self._describe("SequenceContext", shape, cu_seqlens, cache)

    @classmethod
    def of(
        cls, layer: str, shape: Sequence[int], given: Any, cache: Cache | None
    ) -> "SequenceContext":
        """`given` if it is a context, or else the one with those `cu_seqlens`, for that layer."""
        if isinstance(given, cls):
            return given
        context = cls.__new__(cls)
        context._describe(layer, shape, given, cache)
        return context

    def _describe(
        self, layer: str, shape: Sequence[int], cu_seqlens: Any, cache: Cache | None
    ) -> None:
        if cache is not None and not isinstance(cache, Cache):
            raise ValueError(f"{layer}: cache is a {kind_of(cache)}, expected a Cache")
        batch, self._count = shape[:2]
        self.cu_seqlens, self.past = None, (0,) * batch
        if cache is not None and cache.length:
            if cu_seqlens is not None:
                raise ValueError(
                    f"{layer}: cu_seqlens is given with a cache that holds tokens, expected an "
                    "empty cache or only one of them"
                )
            rows = len(cache._padding)
            self.past = cache.lengths if batch == rows else (cache.length,) * batch
            # Those caches' states are public, so a user may have cut them. The ops check them.
            if batch != rows and not all(
                isinstance(each, GatedDeltaCache) for each in getattr(cache, "layers", [cache])
            ):
                raise ValueError(
                    f"{layer}: the input has shape {list(shape)}, expected [{rows}, ...] for the "
                    "rows of the cache"
                )
        self.lengths = tuple(past + self._count for past in self.past)
        if cu_seqlens is not None:
            given = check.boundaries(layer, "cu_seqlens", cu_seqlens, batch * self._count)
            if cache is not None and not np.diff(given).all():
                raise ValueError(f"{layer}: a document is empty, expected a token for each row")
            edges = np.union1d(given, np.arange(batch + 1) * self._count)
            if len(edges) > batch + 1:
                self.cu_seqlens, self.lengths = edges, tuple(np.diff(edges).tolist())
                self.past = (0,) * len(self.lengths)
        self._longest = max(self.lengths, default=self._count)
        self._earlier = max(self.past, default=0)
        self._padding = tuple(self._longest - length for length in self.lengths)
        self._is_padded = self.cu_seqlens is None and any(self._padding)
        self._shared: dict[Any, Any] = {}
        """What the first layer makes for the others."""

    @functools.cached_property
    def positions(self) -> HostArray:
        """Each token's position in its sequence: [B, T], [1, T] if rows agree, or [1, B·T].

        With a `stretch`, it has only those tokens.
        """
        if self.stretch:
            return self._flat_positions()[:, self.stretch.start : self.stretch.stop].copy()
        if self.cu_seqlens is not None:
            return self._flat_positions()
        past = self.past if self._is_padded else [self._longest - self._count]
        return np.array(past)[:, None] + np.arange(self._count)

    def attend(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        cache: KeyValueCache | None,
        *,
        causal: bool = True,
        key_mask: Any = None,
        **options: Any,
    ) -> Operand:
        """`ops.flash_attention` on [B, H, T, D], within each sequence and over what `cache` holds.

        k and v are added to the cache.
        """
        earlier = self._earlier
        if earlier and cache is None and k.shape[-2] == self._count:
            raise ValueError(
                f"attend: cache is None, expected the KeyValueCache with {earlier} earlier tokens"
            )
        if cache is not None and cache.length != earlier:
            raise ValueError(
                f"attend: the cache holds {cache.length} tokens, expected {earlier}; give each "
                "attend a KeyValueCache of its own, as in StateCache(first=..., second=...)"
            )
        if cache is not None and self.cu_seqlens is not None:
            cache._fill(k, v, self.cu_seqlens)
        elif cache is not None:
            k, v = cache.extend(k, v)
            if self._is_padded:
                key_mask = self._without_padding(key_mask, k)
        return ops.flash_attention(
            q,
            k,
            v,
            causal=causal,
            query_offset=k.shape[-2] - q.shape[-2],
            cu_seqlens=self.cu_seqlens,
            key_mask=key_mask,
            context=self.stretch,
            **options,
        )

    def _flat_positions(self) -> HostArray:
        edges = np.cumsum([0, *self.lengths])
        return PackedSequenceLayout(edges, sum(self.lengths)).positions[None]

    def _in_stretch(self, stretch: Stretch) -> "SequenceContext":
        """The context of a rank's stretch of this one's rows, laid end to end."""
        part = SequenceContext((1, stretch.length), cu_seqlens=np.cumsum([0, *self.lengths]))
        part.stretch, part._whole = stretch, self
        return part

    def _on_all_tokens(self, layer: "Callable[[Any, SequenceContext], Any]", x: Operand) -> Any:
        """For a layer that knows nothing of stretches: every rank runs it whole, and keeps its own.

        The layer may return a pair, whose second part is passed on.
        """
        if not self.stretch:
            return layer(x, self)
        width = x.shape[2]
        with holding_tokens(None):
            whole = ops.reshape(self.stretch.join(x), (-1, self._whole._count, width))
            result = layer(whole, self._whole)
        y, *rest = result if isinstance(result, tuple) else (result,)
        y = self.stretch.cut(ops.reshape(y, (1, -1, width)))
        return (y, *rest) if rest else y

    def _without_padding(self, key_mask: Any, keys: Operand) -> Array:
        if key_mask is not None or "is_token" not in self._shared:
            is_token = np.arange(self._longest) >= np.array(self._padding)[:, None]
            if key_mask is not None:
                return is_token * to_host(data_of(key_mask))
            self._shared["is_token"] = backend_of(data_of(keys)).asarray(is_token)
        return self._shared["is_token"]

    def _count_into(self, cache: Cache) -> None:
        cache.length, cache._padding = self._longest, self._padding
