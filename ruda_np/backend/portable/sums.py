"""Sums of whole arrays, as gradients and residual streams need them."""

from ruda_np.backend.dtypes import work_dtype
from ruda_np.backend.kernel import kernel
from ruda_np.backend.protocol import Array, Backend


@kernel
def wide_sum(backend: Backend, a: Array, b: Array) -> Array:
    """a + b in new storage, in the work dtype. The shapes are equal; the dtypes may differ."""
    dtype = work_dtype(a.dtype, b.dtype)
    total = backend.empty(a.shape, dtype)
    return backend.xp.add(backend.cast(a, dtype), backend.cast(b, dtype), out=total)


@kernel
def add_into(backend: Backend, total: Array, term: Array) -> None:
    """total += term, rounded once to total's dtype. The shapes are equal."""
    if total.dtype == work_dtype(total.dtype, term.dtype):
        total += backend.cast(term, total.dtype)
    else:
        total[...] = backend.cast(wide_sum(backend, total, term), total.dtype)


@kernel
def column_sums(backend: Backend, rows: Array) -> Array:
    """[R, C] → [C], in the work dtype."""
    return backend.widen(rows).sum(axis=0)
