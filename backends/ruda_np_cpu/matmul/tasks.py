"""Cutting a batch of products into tasks. No sum is split, so the threads change no result."""

import functools
import math
from typing import NamedTuple

from ruda_np_cpu.runtime import Rows, inline
from ruda_np_cpu.threads import thread_count


class Product(NamedTuple):
    """out = alpha·a@b + beta·c for each matrix of a batch, where beta = 0 ignores c."""

    a: Rows
    a_transposed: bool
    """Whether the rows of `a` are the columns of its matrices."""

    b: Rows
    b_transposed: bool
    c: Rows
    """`out` itself, unless both are in half precision."""

    out: Rows
    m: int
    k: int
    alpha: float
    beta: float
    is_lower: bool
    """Whether only the elements on and below the diagonal are wanted. Others may be written."""


class Grain(NamedTuple):
    """What a kernel's tasks are made of."""

    rows: int
    columns: int
    b_packing: int
    """Packing a column of b costs about as much as multiplying it by this many rows."""

    a_packing: int


@functools.lru_cache(maxsize=1024)
def _task_shape(count: int, m: int, n: int, grain: Grain, threads: int) -> tuple[int, int]:
    wanted = 1 if count >= 4 * threads else threads // math.gcd(count, threads)

    def part(size: int, parts: int, step: int) -> int:
        return min(-(-size // (parts * step)) * step, size)

    shapes = [
        (part(m, parts, grain.rows), part(n, wanted // parts, grain.columns))
        for parts in range(1, wanted + 1)
        if wanted % parts == 0
    ]
    return min(shapes, key=lambda s: (s[0] + grain.b_packing) * (s[1] + grain.a_packing))


def task_shape(count: int, m: int, n: int, grain: Grain, is_lower: bool = False) -> tuple[int, int]:
    """Cut each result into as few blocks as keep all threads busy, since each packs its inputs."""
    threads = thread_count()
    # The blocks of a triangle differ in cost, so it takes more of them to even the threads out.
    return _task_shape(count, m, n, grain, 2 * threads if is_lower and threads > 1 else threads)


def task_count(work: Product, height: int, width: int) -> int:
    return work.out.count // work.m * -(-work.m // height) * -(-work.out.width // width)


@inline
def task_bounds(task: int, m: int, n: int, height: int, width: int) -> tuple[int, ...]:
    """The task's matrix, the start and stop of its rows, and those of its columns."""
    down, across = -(-m // height), -(-n // width)
    top, left = task // across % down * height, task % across * width
    return task // (down * across), top, min(top + height, m), left, min(left + width, n)
