"""Row lookup and its adjoint. Indices are int64 [N], and in range.

The lookup has them on the table's device. The adjoint has them on the host, to sort them there.
"""

from ruda_np.backend.dtypes import work_dtype
from ruda_np.backend.kernel import kernel
from ruda_np.backend.portable.sums import add_into
from ruda_np.backend.protocol import Array, Backend, HostArray


@kernel
def take_rows(backend: Backend, table: Array, indices: Array) -> Array:
    """[V, D] → [N, D]."""
    return table[indices]


@kernel
def scatter_rows(backend: Backend, rows: Array, indices: HostArray, count: int) -> Array:
    """[N, D] → [count, D] in the work dtype: each row is added at its index."""
    table = backend.zeros((count, rows.shape[1]), work_dtype(rows.dtype))
    backend.xp.add.at(table, backend.asarray(indices), backend.widen(rows))
    return table


@kernel
def add_rows_into(backend: Backend, table: Array, rows: Array, indices: HostArray) -> None:
    """Add each row of [N, D] to the table [V, D] at its index. The table is rounded once."""
    add_into(backend, table, scatter_rows(backend, rows, indices, len(table)))
