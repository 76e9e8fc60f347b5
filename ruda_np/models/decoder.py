"""The causal language model that all the decoder architectures share."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ruda_np import losses, nn, ops
from ruda_np.autograd import Parameter, Tensor, data_of, recompute
from ruda_np.backend import DTypeLike, HostArray
from ruda_np.comm import Communicator
from ruda_np.common.checks import kind_of
from ruda_np.models.base import Transformer
from ruda_np.models.blocks import DecoderBlock, call_block, is_untouched, new_block_cache
from ruda_np.models.configs import DecoderConfig
from ruda_np.models.token_shares import TokenShare, require_same_rows
from ruda_np.models.tokenization import ByteTokenizer
from ruda_np.nn.residual import add_and_normalize
from ruda_np.ops import checks as check

_IGNORED = -100


class Features(NamedTuple):
    """The two factors of the logits, hidden·weightᵀ, for losses that never form them whole."""

    hidden: Tensor
    weight: Tensor


class DecoderCache(nn.Cache):
    """What a decoder remembers of the tokens that it has been fed: a cache for each layer."""

    _layer_types: tuple[str, ...] = ()
    """Those of the model that the layers have been checked against."""

    def __init__(self, layers: list[nn.Cache]) -> None:
        self.layers = layers
        self.lengths = max((layer.lengths for layer in layers), default=(0,))

    def select(self, rows: Sequence[int]) -> None:
        rows = self._checked_rows(rows)
        for layer in self.layers:
            layer.select(rows)
        super().select(rows)

    def join(self, others: Sequence[Self]) -> None:
        for number, layer in enumerate(self.layers):
            layer.join([other.layers[number] for other in others])
        super().join(others)


class LanguageHead(nn.Module):
    """From hidden states to logits, to the loss, or to their `Features`. The weight is [V, H]."""

    layout: losses.VocabParallelLossLayout | None = None
    comm: Communicator | None = None
    """Tensor parallelism sets these two, when the weight holds only this rank's rows."""

    def __init__(self, weight: Parameter) -> None:
        self.weight = weight

    def forward(
        self, hidden: Tensor, labels: Any = None, *, shift: bool = True, features: bool = False
    ) -> Any:
        if features:
            return Features(hidden, self.weight)
        if labels is None:
            return ops.linear(hidden, self.weight)
        return losses.linear_cross_entropy(
            hidden, self.weight, labels, shift=shift, layout=self.layout, comm=self.comm
        )


class _Body(nn.Module):
    """All but the head. It is a module of its own so that names equal transformers'."""

    def __init__(self, config: DecoderConfig, **place: Any) -> None:
        width, options = config.hidden_size, {"init_std": config.initializer_range, **place}
        # GPT-2, the architecture with learned positions, trains its padding row like any other.
        pad = None if config.max_length or config.train_padding_row else config.pad_token_id
        padding_idx = None if pad is None else pad % config.vocab_size
        self.embed_tokens = nn.Embedding(
            config.vocab_size, width, padding_idx=padding_idx, **options
        )
        self.embed_positions = (
            nn.Embedding(config.max_length, width, **options) if config.max_length else None
        )
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.layers = nn.ModuleList(
            DecoderBlock(config, layer, **place) for layer in range(config.num_hidden_layers)
        )
        self.norm = config.new_norm(width, **place)
        self._has_wide_residual = config.residual_in_fp32

    def forward(
        self,
        ids: HostArray,
        sequence: nn.SequenceContext,
        cache: DecoderCache | None,
        recomputed: bool,
        auxiliary: bool = False,
    ) -> Any:
        x = self.embed_tokens(ids)
        if self.embed_positions:
            x = x + self.embed_positions(sequence.positions.reshape(-1, ids.shape[1]))
        x, options = self.dropout(x), {"auxiliary": True} if auxiliary else {}
        dtype, is_wide = x.dtype, self._has_wide_residual
        if cache and not auxiliary and not is_wide and all(map(is_untouched, self.layers)):
            # A decoded token's time goes by the number of kernels, and this spares one a block.
            branch = None
            for block, memory in zip(self.layers, cache.layers, strict=True):
                x, branch, _ = block.up_to_sum(x, branch, sequence, memory)
            return add_and_normalize(self.norm, x, branch)[1]
        extras: dict[str, list[Any]] = {}
        for layer, block in enumerate(self.layers):
            if recomputed and not cache:
                x = recompute(call_block, block, x, sequence, None, **options)
            else:
                x = call_block(
                    block, x, sequence, cache.layers[layer] if cache else None, **options
                )
            if auxiliary:
                x, own = x
                for name, value in own.items():
                    extras.setdefault(name, []).append(value)
        x = self.norm(x.to(dtype) if is_wide else x)
        return (x, extras) if auxiliary else x


class Decoder(Transformer):
    """A causal language model whose blocks have the mixers that `layer_types` names.

    With a vocabulary of 257, as by default, it starts with a `ByteTokenizer`.
    """

    _context: Communicator | None = None
    """The ranks that divide a call's tokens, which `parallelize` sets."""

    def __init__(
        self,
        config: DecoderConfig | None = None,
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        self.config = config = DecoderConfig() if config is None else config
        self._check_config(config, DecoderConfig)
        self.model = _Body(config, dtype=dtype, device=device)
        head = self.model.embed_tokens.weight
        if not config.tie_word_embeddings:
            head = nn.init.normal(head.shape, config.initializer_range, dtype=dtype, device=device)
            head.role = "table"
        self.lm_head = LanguageHead(head)
        for name, parameter in self.named_parameters():
            parameter.name = name
        if config.vocab_size == ByteTokenizer.vocab_size:
            self.tokenizer = ByteTokenizer()

    @property
    def blocks(self) -> nn.ModuleList:
        return self.model.layers

    def new_cache(self, capacity: int = 256) -> DecoderCache:
        """An empty cache, with room for that many tokens a row before it has to grow."""
        capacity = check.integer("new_cache", "capacity", capacity)
        pairs = zip(self.blocks, itertools.cycle(self.config.layer_types))
        return DecoderCache([new_block_cache(block, kind, capacity) for block, kind in pairs])

    def token_share(self, ids: Any) -> TokenShare:
        """Which tokens of a call on these ids this rank works on, under context parallelism."""
        return TokenShare(self._token_ids(ids).shape, self._context)

    def forward(
        self,
        ids: Any,
        *,
        labels: Any = None,
        shift: bool = True,
        features: bool = False,
        cu_seqlens: Any = None,
        cache: DecoderCache | None = None,
        last_only: bool = False,
        auxiliary: bool = False,
        joined: bool = True,
    ) -> Any:
        """Token ids [B, T] → logits [B, T, V], or [B, 1, V] with `last_only`.

        With `labels` [B, T] the result is the cross entropy's LossTerms, and the logits are never
        held whole. Position t predicts label t + 1, or label t without `shift`; −100 is ignored.
        With `features` the result is the `Features`.

        `cu_seqlens` cuts the B·T tokens into documents that do not see each other; the shift does
        not cross from one to the next. With `cache`, the ids follow those that it has seen. An
        empty cache also takes documents, and gets a row for each, as does a `last_only` result.

        With `auxiliary` the result is a pair. Its second part is a dict of what the blocks return
        beside their output, in lists by layer: under "routing", each MoE layer's `nn.Routing`.

        Context ranks are all given the whole rows, and all get the whole result. Without `joined`,
        logits and features have only the tokens of this rank's `token_share`, which spares memory
        and work. A routing always has only those. A call with a cache is not divided.
        """
        ids = self._token_ids(ids)
        if labels is not None and (features or last_only):
            raise ValueError("Decoder: labels are given with features or last_only, expected one")
        if cache is not None:
            self._check_cache(cache)
        sequence = nn.SequenceContext.of("Decoder", ids.shape, cu_seqlens, cache)
        edges = sequence.cu_seqlens
        self._check_length(sequence._longest, self.config.max_length)
        if labels is not None:
            labels = check.host_integers("Decoder", "labels", labels)
            check.shape("Decoder", "labels", labels, ids.shape)
            if shift and edges is not None:
                labels = np.where(sequence.positions.reshape(ids.shape) == 0, _IGNORED, labels)

        if not joined and (labels is not None or last_only or cache is not None):
            raise ValueError(
                "Decoder: joined=False is given with labels, last_only or a cache, expected it "
                "only for the logits or the features of all tokens"
            )
        if cache is None and self._context:
            require_same_rows(self._context, ids=ids, cu_seqlens=edges, labels=labels)
        if cache is None and (share := TokenShare(ids.shape, self._context)).stretch:
            with share.stretch.dropout_masks():
                part = sequence._in_stretch(share.stretch)
                hidden = self.model(share.cut(ids), part, None, self.recompute, auxiliary)
            hidden, extras = hidden if auxiliary else (hidden, None)
            if labels is not None:
                result = self._shared_loss(hidden, labels, shift, share)
            else:
                hidden = share.join(hidden) if joined else hidden
                result = self.lm_head(hidden[:, -1:] if last_only else hidden, features=features)
            return (result, extras) if auxiliary else result

        layers = cache.layers if cache else ()
        before = [(each, vars(each).copy()) for layer in layers for each in layer._with_inner()]
        try:
            if cache and not cache.length:
                for layer in cache.layers:
                    layer.select([0] * len(sequence.lengths))
            hidden = self.model(ids, sequence, cache, self.recompute, auxiliary)
            hidden, extras = hidden if auxiliary else (hidden, None)
            if last_only and cache and edges is not None:
                hidden = ops.reshape(hidden, (ids.size, 1, -1))[edges[1:] - 1]
            elif last_only and ids.shape[1] > 1:
                hidden = hidden[:, -1:]
            result = self.lm_head(hidden, labels, shift=shift, features=features)
        except BaseException:
            for layer, attributes in before:
                layer.__dict__ = attributes
            raise
        if cache:
            sequence._count_into(cache)
        return (result, extras) if auxiliary else result

    def _shared_loss(
        self, hidden: Tensor, labels: HostArray, shift: bool, share: TokenShare
    ) -> losses.LossTerms:
        if shift:  # first, as a stretch's last token predicts a label of the next
            labels = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=_IGNORED)
        terms = share.join(self.lm_head(hidden, share.cut(labels), shift=False))
        if not shift:
            return terms
        valid = data_of(terms.valid)[:, :-1]
        return losses.LossTerms._with_sum(terms.values[:, :-1], terms.loss_sum(), valid)

    def _check_cache(self, cache: object) -> None:
        found = f"a {kind_of(cache)}"
        if isinstance(cache, DecoderCache):
            if cache._layer_types is self.config.layer_types:
                return
            kinds = [type(layer) for layer in self.new_cache().layers]
            if len(kinds) == len(cache.layers) and all(map(isinstance, cache.layers, kinds)):
                cache._layer_types = self.config.layer_types
                return
            found = "that of another model"
        raise ValueError(f"Decoder: cache is {found}, expected one from model.new_cache()")
