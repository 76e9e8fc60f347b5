"""Muon's approximate orthogonalisation."""

from ruda_np.backend.kernel import kernel
from ruda_np.backend.protocol import Array, Backend

SMALLEST_SCALE = 2.0**-126


@kernel
def orthogonalize_in_place(
    backend: Backend,
    matrices: Array,
    coefficients: tuple[float, float, float],
    steps: int,
    epsilon: float,
    stable: bool,
) -> None:
    """Push the singular values of each of the matrices [B, m, n] towards 1.

    X ← X / max(‖X‖, ε), and then `steps` times X ← aX + (bA + cA²)X with A = XXᵀ. Tall matrices
    are worked on transposed. `stable` divides by the largest element first, so that the squares
    in the norm cannot overflow. The matrices are C-ordered, in float32 or float64.
    """
    xp, (a, b, c) = backend.xp, coefficients
    wide = matrices.swapaxes(1, 2) if matrices.shape[1] > matrices.shape[2] else matrices
    x, floor = wide, epsilon
    if stable:
        largest = xp.maximum(xp.abs(x).max(axis=(1, 2), keepdims=True), SMALLEST_SCALE)
        x, floor = x / largest, epsilon / largest
    x = x / xp.maximum(xp.sqrt(xp.square(x).sum(axis=(1, 2), keepdims=True)), floor)
    for _ in range(steps):
        gram = backend.matmul(x, x.swapaxes(1, 2))
        x = a * x + backend.matmul(b * gram + c * backend.matmul(gram, gram), x)
    wide[...] = x
