"""A transformer's output: logits for each token, or for each pooled sequence."""

from typing import Any, NamedTuple

from ruda_np import ops
from ruda_np.autograd import Operand, Parameter, Tensor
from ruda_np.backend import DTypeLike
from ruda_np.common.checks import kind_of
from ruda_np.nn.linear import Linear
from ruda_np.nn.lora import LoRALinear
from ruda_np.nn.module import Module
from ruda_np.nn.packing import PackedSequenceLayout
from ruda_np.nn.plain import Dropout
from ruda_np.nn.substitution import normalize
from ruda_np.ops.pooling.sequences import PoolingMode


class SequenceLogits(NamedTuple):
    """A head's logits [B, C], which rows had a visible token, and how many each had."""

    logits: Tensor
    valid_rows: Operand
    token_counts: Operand


class TransformerHead(Module):
    """logits = projection(dropout(norm(hidden))), from [..., hidden_width] to [..., classes].

    The weight is stored [hidden_width, classes]. With `tied_to`, a token table
    [classes, hidden_width], it is that very parameter, and the bias takes its dtype and device.
    """

    projection: Linear | LoRALinear

    def __init__(
        self,
        hidden_width: int,
        classes: int,
        *,
        bias: bool = True,
        norm: Module | None = None,
        dropout: float = 0.0,
        tied_to: Parameter | None = None,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        if (width := getattr(norm, "width", hidden_width)) != hidden_width:
            raise ValueError(f"TransformerHead: norm has width {width}, expected {hidden_width}")
        self.norm = norm
        self.dropout = Dropout(dropout)
        if tied_to is None:
            self.projection = Linear(
                hidden_width, classes, bias, layout="in_out", dtype=dtype, device=device
            )
            self.projection.weight.role = "table"
            return
        found = list(tied_to.whole_shape) if isinstance(tied_to, Parameter) else None
        if found != [classes, hidden_width]:
            raise ValueError(
                f"TransformerHead: tied_to is a {kind_of(tied_to)}{found or ''}, expected a "
                f"Parameter[{classes}, {hidden_width}], such as an Embedding's weight"
            )
        self.projection = Linear(
            hidden_width, classes, bias, dtype=tied_to.dtype, device=tied_to.device
        )
        self.projection.weight = tied_to

    @property
    def hidden_width(self) -> int:
        return self.projection.in_features

    @property
    def classes(self) -> int:
        return self.projection.out_features

    def forward(self, hidden: Operand) -> Tensor:
        if hidden.ndim == 1:
            return self.forward(hidden[None])[0]
        return self.projection(self.dropout(normalize(self.norm, hidden)))

    def forward_sequence(
        self, hidden: Operand, visible: Any = None, pooling: PoolingMode = "mean"
    ) -> SequenceLogits:
        """Pool [B, T, H] by `ops.pool_sequence`, then → (logits [B, C], valid_rows, token_counts).

        A row with no visible token gives the head of a zero vector; mask it with `valid_rows`.
        """
        values, valid_rows, token_counts = ops.pool_sequence(hidden, visible, pooling)
        return SequenceLogits(self(values), valid_rows, token_counts)

    def forward_packed(
        self,
        hidden: Operand,
        layout: PackedSequenceLayout,
        visible: Any = None,
        pooling: PoolingMode = "mean",
    ) -> SequenceLogits:
        """`forward_sequence` for packed documents [N, H], with one row for each."""
        values, valid_rows, counts = ops.pool_packed(hidden, layout.boundaries, visible, pooling)
        return SequenceLogits(self(values), valid_rows, counts)


class AdaptedTransformerHead(TransformerHead):
    """A head with a LoRA adapter on its projection, which is frozen. The norm is not frozen.

    The head's own dropout feeds both branches, and `dropout` then acts on the adapter's.
    """

    def __init__(
        self,
        head: TransformerHead,
        rank: int,
        alpha: float,
        *,
        dropout: float = 0.0,
        rslora: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        base = getattr(head, "projection", None)
        if not isinstance(base, Linear):
            raise ValueError(
                f"AdaptedTransformerHead: head is a {kind_of(head)}, expected a "
                "TransformerHead without an adapter"
            )
        self.norm, self.dropout, self.training = head.norm, head.dropout, head.training
        self.projection = LoRALinear(base, rank, alpha, dropout=dropout, rslora=rslora, dtype=dtype)
