"""One rank's columns of a vocabulary, and the softmax over all ranks' columns.

Ranks exchange a few numbers a row and no logits, as in Megatron-LM (Shoeybi et al.,
arXiv:1909.08053).
"""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ruda_np.autograd import Operand, data_of
from ruda_np.backend import FLOAT64, Array, Backend, DType, Shape, backend_of, to_host
from ruda_np.backend.portable.logit_rows import reference_level, times
from ruda_np.comm import Communicator
from ruda_np.common.checks import kind_of
from ruda_np.losses.layout import VocabParallelLossLayout

_NO_PEAKS = np.empty(0, FLOAT64)


@dataclass(frozen=True)
class RowSoftmax:
    """The statistics of `logit_rows` over the whole vocabulary: float64 [R], on every rank."""

    backend: Backend
    dtype: DType
    peak: Array
    total: Array
    mass: Array
    gap: Array
    extra: Array
    """The sums over the ranks of any further statistics."""

    def narrowed(self, array: Array) -> Array:
        return self.backend.cast(array, self.dtype)

    def values(self) -> Array:
        """−Σ a·ℓ for a cross entropy, and Σ m·(log m − ℓ) for a KL divergence."""
        xp = self.backend.xp
        return self.narrowed(self.gap + times(xp, self.mass, xp.log(self.total)))

    def scale(self, upstream: Array) -> Array:
        """What exp(z − peak) is multiplied by in the gradient."""
        xp = self.backend.xp
        return self.narrowed(times(xp, upstream, times(xp, self.mass, 1 / self.total)))

    def normalizers(self) -> Array:
        """[2, R]: the two terms that ℓ is below z. Their sum would lose the second's digits."""
        xp = self.backend.xp
        return self.narrowed(xp.stack([self.peak, xp.log(self.total)]))

    def log_probabilities(self, logits: Array) -> Array:
        peak, log_total = self.normalizers()[:, :, None]
        return self.narrowed(logits) - peak - log_total


@dataclass(frozen=True)
class Vocabulary:
    """The columns that this rank holds. A dense loss is the case of one rank and no padding."""

    layout: VocabParallelLossLayout
    comm: Communicator | None
    start: int
    classes: int
    """The number of real columns here."""

    @classmethod
    def of(
        cls,
        op: str,
        width: int,
        layout: VocabParallelLossLayout | None = None,
        comm: Communicator | None = None,
    ) -> Self:
        if layout is None and comm is None:
            return cls(VocabParallelLossLayout([width], width), None, 0, width)
        if not isinstance(layout, VocabParallelLossLayout) or not isinstance(comm, Communicator):
            raise ValueError(
                f"{op}: layout is a {kind_of(layout)} and comm is a {kind_of(comm)}, "
                "expected a VocabParallelLossLayout and a Communicator"
            )
        if comm.size != layout.world_size:
            raise ValueError(
                f"{op}: comm has {comm.size} ranks, expected {layout.world_size}, one for each of "
                f"the layout's widths {list(layout.widths)}"
            )
        if width != layout.widths[comm.rank]:
            raise ValueError(
                f"{op}: rank {comm.rank} holds {width} columns, expected "
                f"{layout.widths[comm.rank]} by the layout's widths {list(layout.widths)}"
            )
        start, classes = layout.interval(comm.rank)[0], layout.real_classes(comm.rank)
        return cls(layout, comm if comm.size > 1 else None, start, classes)

    @property
    def size(self) -> int:
        return self.layout.vocabulary_size

    def sum(self, array: Array) -> Array:
        return self.comm.all_reduce(array) if self.comm is not None and array.size else array

    def agreed_dtype(self, dtype: DType) -> DType:
        """float64 if that is any rank's dtype. One all-reduce on the host."""
        return dtype if self.comm is None else _agree(self.comm, _NO_PEAKS, dtype)[1]

    def softmax(
        self,
        backend: Backend,
        measure: Callable[[DType], Array],
        dtype: DType,
        *,
        agreed: bool = False,
    ) -> RowSoftmax:
        """Combine the statistics that `measure(dtype)` gives on each rank, in two all-reduces.

        The first also does the work of `agreed_dtype`, unless the ranks have `agreed` already.
        """
        xp, local = backend.xp, measure(dtype)
        peak = local[0]
        if self.comm is not None:
            if agreed:
                peak = self.comm.all_reduce(peak, "max")
            else:
                peak, common = _agree(self.comm, peak, dtype)
                if common != dtype:
                    dtype, local = common, measure(common)
            local[1] *= xp.exp(local[0] - peak)
            local[3] += times(xp, local[2], peak - reference_level(xp, local[0]))
        sums = self.sum(local[1:])
        return RowSoftmax(backend, dtype, peak, sums[0], sums[1], sums[2], sums[3:])

    def padded(self, backend: Backend, real: Array, shape: Shape, dtype: DType) -> Array:
        """The gradient [R, classes] of the real columns, as that of the whole local input."""
        if self.classes == shape[-1]:
            return backend.cast(real, dtype).reshape(shape)
        grad = backend.zeros((len(real), shape[-1]), dtype)
        grad[:, : self.classes] = backend.cast(real, dtype)
        return grad.reshape(shape)

    def check_replicated(self, op: str, **arguments: Any) -> None:
        """In the communicator's debug mode, require equal arguments on all ranks."""
        if self.comm is None or not self.comm.debug:
            return
        arguments["layout"] = self.layout
        marks = np.array([_fingerprint(value) for value in arguments.values()], np.int64)
        largest, smallest = self.comm.all_reduce(np.stack([marks, -marks]), "max")
        if differing := [n for n, gap in zip(arguments, largest + smallest, strict=True) if gap]:
            raise ValueError(
                f"{op}: the ranks differ in {' and '.join(differing)}, expected the same on "
                "every rank of the vocabulary group"
            )


@contextmanager
def shared_argument_errors(
    comm: Communicator | None, logits: Operand | None = None
) -> Iterator[None]:
    """A ValueError from the block, which checks a loss's arguments, is raised on every rank.

    That costs no collective. A rank that refuses says so in the loss's first one, which is that of
    `softmax` on these logits [..., w], or without them that of `agreed_dtype`.
    """
    if not isinstance(comm, Communicator) or comm.size == 1:
        yield
    elif comm.debug:  # `check_replicated` then has the first collective.
        with comm.shared_errors():
            yield
    else:
        try:
            yield
        except ValueError as error:
            peaks = _NO_PEAKS
            if getattr(logits, "ndim", 0) > 1:
                array = data_of(logits)
                peaks = backend_of(array).zeros((math.prod(array.shape[:-1]),), FLOAT64)
            _agree(comm, peaks, FLOAT64, error)


def _agree(
    comm: Communicator, peaks: Array, dtype: DType, refusal: ValueError | None = None
) -> tuple[Array, DType]:
    """The ranks' largest peaks and their common dtype; or any rank's refusal.

    On the host that is one all-reduce. The peaks of a device go in a second, as reading the flags
    from among them would wait for it.
    """
    on_host, flags = isinstance(peaks, np.ndarray), [dtype == FLOAT64, refusal is not None]
    largest = comm.all_reduce(np.append(peaks if on_host else _NO_PEAKS, flags), "max")
    wide, refused = largest[-2:]
    if refused:
        with comm.shared_errors():
            if refusal is not None:
                raise refusal
    return largest[:-2] if on_host else comm.all_reduce(peaks, "max"), FLOAT64 if wide else dtype


def _fingerprint(value: Any) -> int:
    if hasattr(value, "dtype"):
        array = to_host(data_of(value))
        value = (array.shape, array.tobytes())
    return zlib.crc32(repr(value).encode())
