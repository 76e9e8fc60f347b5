"""A transformer's input: token, position and type embeddings."""

import functools
from typing import Any

from ruda_np import ops
from ruda_np.autograd import Tensor
from ruda_np.backend import DTypeLike, as_float_dtype
from ruda_np.common.checks import kind_of
from ruda_np.nn.embedding import Embedding
from ruda_np.nn.module import Module
from ruda_np.nn.plain import Dropout
from ruda_np.nn.substitution import normalize
from ruda_np.ops import checks as check

_LAYER = "TransformerEmbeddings"


class TransformerEmbeddings(Module):
    """dropout(norm(token[tokens] + position[positions] + token_type[token_types])).

    Ids are [B, T], or [N] when packed, and the result has one more axis, of the tables' width.
    Give the ids of exactly those tables that exist: nothing is generated or broadcast.
    """

    def __init__(
        self,
        token: Embedding,
        position: Embedding | None = None,
        token_type: Embedding | None = None,
        *,
        norm: Module | None = None,
        dropout: float = 0.0,
    ) -> None:
        if not isinstance(token, Embedding):
            raise ValueError(f"{_LAYER}: token is a {kind_of(token)}, expected an Embedding")
        width = token.embedding_dim
        for name, found in {
            "position": getattr(position, "embedding_dim", width),
            "token_type": getattr(token_type, "embedding_dim", width),
            "norm": getattr(norm, "width", width),
        }.items():
            if found != width:
                raise ValueError(f"{_LAYER}: {name} has width {found}, expected {width} like token")
        self.token, self.position, self.token_type = token, position, token_type
        self.norm = norm
        self.dropout = Dropout(dropout)

    def forward(
        self,
        tokens: Any,
        positions: Any = None,
        token_types: Any = None,
        *,
        embedding_dtypes: tuple[DTypeLike, DTypeLike] | None = None,
    ) -> Tensor:
        """`embedding_dtypes` are the dtype that looked-up rows are cast to, and the result's."""
        lookups = self._checked_lookups(tokens, positions, token_types)
        if embedding_dtypes is None:
            tables = {f"the table of {name}": table.weight for name, table, _ in lookups}
            compute = output = check.float_dtype(_LAYER, **tables)
        else:
            compute, output = map(as_float_dtype, embedding_dtypes)
        rows = (ops.cast(table(ids), compute) for _, table, ids in lookups)
        return ops.cast(self.dropout(normalize(self.norm, functools.reduce(ops.add, rows))), output)

    def _checked_lookups(self, *given: Any) -> list[tuple[str, Embedding, Any]]:
        tables = {"tokens": self.token, "positions": self.position, "token_types": self.token_type}
        lookups: list[tuple[str, Embedding, Any]] = []
        for (name, table), ids in zip(tables.items(), given, strict=True):
            if (table is None) != (ids is None):
                found = "given without a table" if table is None else "missing for their table"
                raise ValueError(f"{_LAYER}: {name} are {found}")
            if table is not None:
                ids = check.host_integers(_LAYER, name, ids)
                free = ("N",) if ids.ndim == 1 else ("B", "T")
                check.shape(_LAYER, name, ids, lookups[0][2].shape if lookups else free)
                lookups.append((name, table, ids))
        return lookups
