"""Reductions that do not depend on where an array is cut. An item is a span."""

import math

import numpy as np

from ruda_np.backend import Array, Backend, HostArray, replaces
from ruda_np.backend.portable import invariants as portable
from ruda_np_cpu.kernels.dropout import random_bits
from ruda_np_cpu.runtime import SPAN, Rows, parallel, read, scratch, span_count

_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))


def _bits(flat: Array) -> tuple[Array, np.unsignedinteger]:
    """The array as integers, and the mask of all but the sign."""
    bits = flat.view(f"u{flat.itemsize}")
    return bits, ~bits.dtype.type(0) >> 1


@parallel
def _peaks(start: int, stop: int, bits: Array, magnitude: int, peaks: Array) -> None:
    """Magnitudes are ordered as their bits are, with NaN above ∞."""
    for item in range(start, stop):
        span, peak = bits[item * SPAN : (item + 1) * SPAN], bits.dtype.type(0)
        for j in range(len(span)):
            peak = max(peak, bits.dtype.type(span[j] & magnitude))
        peaks[item] = peak


@replaces(portable.largest_magnitude)
def largest_magnitude(backend: Backend, flat: Array) -> float:
    bits, magnitude = _bits(flat)
    peaks = np.empty(span_count(flat.size), bits.dtype)
    _peaks.run(len(peaks), SPAN // 2, bits, magnitude, peaks)
    return float(peaks.max(initial=0, keepdims=True).view(flat.dtype)[0])


@parallel
def _sums(
    start: int, stop: int, x: Rows, low: float, high: float, squares: bool, sums: Array
) -> None:
    """A span's sum fits 64 bits: it has 2¹¹ terms of at most 2⁵⁰."""
    buffer = scratch(SPAN, x.dtype)
    for item in range(start, stop):
        span, total = read(x, 0, buffer[: min(SPAN, x.width - item * SPAN)], item * SPAN), 0
        for j in range(len(span)):
            term = np.float64(span[j]) * low * high
            rounded = np.float64((term * term if squares else term) + _ROUNDER)
            total += int(rounded.view(np.int64)) - _ROUNDER_BITS
        sums[item] = total


@replaces(portable.fixed_point_sum)
def fixed_point_sum(backend: Backend, flat: Array, shift: int, squares: bool) -> int:
    sums = np.empty(span_count(flat.size), np.int64)
    factors = math.ldexp(1, shift // 2), math.ldexp(1, shift - shift // 2)  # one could overflow
    _sums.run(len(sums), SPAN, Rows(flat), *factors, squares, sums)
    return sum(sums.tolist())


@parallel
def _hashes(start: int, stop: int, bits: Array, home: int, sums: Array) -> None:
    for item in range(start, stop):
        span, total = bits[item * SPAN : (item + 1) * SPAN], np.uint64(0)
        for j in range(len(span)):
            total += random_bits(np.uint64(span[j]), np.uint64(home + item * SPAN + j))
        sums[item] = total


@replaces(portable.position_hash)
def position_hash(backend: Backend, flat: Array, extents: HostArray) -> int:
    bits, total = _bits(flat)[0], 0
    for start, home, length in extents.tolist():
        sums = np.empty(span_count(length), np.uint64)
        _hashes.run(len(sums), 2 * SPAN, bits[start : start + length], home, sums)
        total += int(sums.sum())
    return total % 2**64


@parallel
def _unsign(start: int, stop: int, bits: Array, minus_zero: int) -> None:
    """It writes only to a span that has a −0, as few do."""
    for item in range(start, stop):
        span, is_found = bits[item * SPAN : (item + 1) * SPAN], False
        for j in range(len(span)):
            is_found |= span[j] == minus_zero
        for j in range(len(span) if is_found else 0):
            span[j] = bits.dtype.type(0) if span[j] == minus_zero else span[j]


@replaces(portable.unsign_zeros)
def unsign_zeros(backend: Backend, flat: Array) -> None:
    bits, magnitude = _bits(flat)
    _unsign.run(span_count(flat.size), SPAN // 2, bits, ~magnitude)
