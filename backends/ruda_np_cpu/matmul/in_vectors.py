"""Products in vector registers, blocked as in Goto and van de Geijn (ACM TOMS 34(3), 2008).

Halves are widened block by block as they are packed, so they are never copied whole.
"""

from ruda_np.backend import Array
from ruda_np_cpu.matmul.tasks import Grain, Product, task_bounds, task_count, task_shape
from ruda_np_cpu.runtime import (
    Rows,
    fetch_tile,
    inline,
    lanes,
    parallel,
    product,
    read_tile,
    scratch,
    target_tile,
    transpose,
    write_tile,
)
from ruda_np_cpu.runtime.processor import REGISTERS
from ruda_np_cpu.runtime.rows import NATIVE
from ruda_np_cpu.runtime.tiles import WIDE_VECTORS

# A block of b, _DEPTH × _WIDTH, stays in the L2 cache while strips of a pass over it. Processors
# with 32 vector registers have 1 MB of that cache or more, and others often half as much.
_DEPTH, _WIDTH, _STRIP = (256, 512, 48) if REGISTERS >= 32 else (192, 576, 96)
# A sum is rounded once more at the end of each block, so exact mode has one depth everywhere.
_EXACT_DEPTH, _EXACT_WIDTH = 256, 512 if REGISTERS >= 32 else 432
_PADDING = 16  # keeps the rows of a buffer out of each other's cache sets
_MAX_HALF_ROWS = 960  # a half-precision result is summed in a buffer of this height
GRAIN = Grain(rows=1, columns=64, b_packing=16, a_packing=4)


def multiply(work: Product, *, is_exact: bool = False) -> None:
    block = (_EXACT_DEPTH, _EXACT_WIDTH) if is_exact else (_DEPTH, _WIDTH)
    height, width = task_shape(
        work.out.count // work.m, work.m, work.out.width, GRAIN, work.is_lower
    )
    if work.out.storage != NATIVE and work.k > block[0]:
        height = min(height, _MAX_HALF_ROWS)
    cost = max(height, 16) * width * work.k // 16
    _multiply.run(task_count(work, height, width), cost, *work, height, width, *block)


@inline
def _pack(
    panels: Array,
    buffer: Array,
    b: Rows,
    transposed: bool,
    base: int,
    front: int,
    left: int,
    depth: int,
    width: int,
) -> None:
    """Lay a block of b out as panels one register tile wide. `base` is its matrix's first row."""
    step = panels.shape[2]
    if transposed:
        for column in range(0, width, step):
            size = min(step, width - column)
            columns = read_tile(b, base + left + column, buffer[:size, :depth], front)
            transpose(panels[column // step, :depth, :size], columns)
    else:
        # A few rows at a time, so that memory is read in order.
        for top in range(0, depth, 8):
            for column in range(0, width, step):
                size = min(step, width - column)
                part = panels[column // step, top : min(top + 8, depth), :size]
                fetch_tile(b, base + front + top, part, left + column)


@parallel
def _multiply(
    start: int,
    stop: int,
    a: Rows,
    a_transposed: bool,
    b: Rows,
    b_transposed: bool,
    c: Rows,
    out: Rows,
    m: int,
    k: int,
    alpha: float,
    beta: float,
    is_lower: bool,
    task_height: int,
    task_width: int,
    block_depth: int,
    widest: int,
) -> None:
    n, max_depth = out.width, min(k, block_depth)
    a_buffer = scratch(
        (block_depth, _STRIP) if a_transposed else (_STRIP, block_depth + _PADDING), out.dtype
    )
    step = WIDE_VECTORS * lanes(a_buffer)
    panel_count = -(-min(task_width, widest) // step)
    panels = scratch((panel_count, max_depth, step), out.dtype)
    b_buffer = scratch((step, block_depth + _PADDING), out.dtype)
    keeps_sums = out.storage != NATIVE and k > block_depth
    sums = scratch(
        (task_height if keeps_sums else _STRIP, panel_count * step + _PADDING), out.dtype
    )

    for task in range(start, stop):
        matrix, first_row, last_row, first_column, last_column = task_bounds(
            task, m, n, task_height, task_width
        )
        last_column = min(last_column, last_row) if is_lower else last_column
        b_base = matrix * (n if b_transposed else k)
        for left in range(first_column, last_column, widest):
            block_width = min(widest, last_column - left)
            for front in range(0, k, block_depth):
                depth = min(block_depth, k - front)
                _pack(panels, b_buffer, b, b_transposed, b_base, front, left, depth, block_width)
                for top in range(max(first_row, left * is_lower), last_row, _STRIP):
                    height, row = min(_STRIP, last_row - top), matrix * m + top
                    width = min(block_width, top + height - left) if is_lower else block_width
                    if a_transposed:
                        fetch_tile(a, matrix * k + front, a_buffer[:depth, :height], top)
                        strip = a_buffer[:depth, :height].T
                    else:
                        strip = read_tile(a, row, a_buffer[:height, :depth], front)
                    offset = top - first_row if keeps_sums else 0
                    buffer = sums[offset : offset + height, :width]
                    if beta and not front:
                        total = read_tile(c, row, buffer, left)
                    else:
                        total = target_tile(out, row, buffer, left)
                    for column in range(0, width, step):
                        part, panel = total[:, column : column + step], panels[column // step]
                        product(part, strip, panel[:depth], alpha, 1.0 if front else beta)
                    if front + depth == k:
                        write_tile(out, row, total, left)
