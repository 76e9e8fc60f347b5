"""The sizes of tiles.cuh, for the modules that launch kernels on the tensor cores."""

from ruda_np_cuda.operands import device_attribute

TILE = 64
THREADS = 128
PIECE = 8
"""Elements in one asynchronous copy. Rows must be aligned to it."""

TILE_BYTES = TILE * (TILE + PIECE) * 2


def stages_that_fit(stage_bytes: int, *, besides: int = 0) -> int:
    """Of a pipeline in shared memory. With two, copies overlap the work."""
    return max(
        0, min(2, (device_attribute("MaxSharedMemoryPerBlockOptin") - besides) // stage_bytes)
    )
