"""Max pooling. Indices are flat offsets into the whole image array."""

from ruda_np.backend.dtypes import as_dtype, work_dtype
from ruda_np.backend.kernel import kernel
from ruda_np.backend.portable.windows import Windows
from ruda_np.backend.protocol import Array, Backend


@kernel
def max_pool_forward(backend: Backend, x: Array, windows: Windows) -> tuple[Array, Array]:
    """Each window's maximum, in the work dtype, and its index. NaN beats every number."""
    xp, x = backend.xp, backend.widen(x)
    shape = (*x.shape[:2], *windows.output_size)
    largest, indices = backend.zeros(shape, x.dtype), xp.full(shape, -1, as_dtype("int64"))
    offsets = xp.arange(x.size).reshape(x.shape)
    for tap in windows.taps():
        at, source = (..., *tap.windows), (..., *tap.pixels)
        wins = (x[source] > largest[at]) | xp.isnan(x[source]) | (indices[at] < 0)
        largest[at] = xp.where(wins, x[source], largest[at])
        indices[at] = xp.where(wins, offsets[source], indices[at])
    return largest, indices


@kernel
def max_pool_backward(backend: Backend, grad: Array, indices: Array, windows: Windows) -> Array:
    """Each window's gradient, added to its winner. In the work dtype."""
    xp, grad = backend.xp, backend.widen(grad)
    dx = backend.zeros((*grad.shape[:2], *windows.image_size), work_dtype(grad.dtype))
    offsets = xp.arange(dx.size).reshape(dx.shape)
    # Tap by tap, because a scatter-add is not repeatable on a GPU.
    for tap in windows.taps():
        at, source = (..., *tap.windows), (..., *tap.pixels)
        dx[source] += xp.where(indices[at] == offsets[source], grad[at], 0)
    return dx
