"""Sums and digests of whole tensors that do not depend on how the ranks divide them."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from ruda_np.backend import Array, Backend, HostArray, host_backend, to_host
from ruda_np.backend.portable.invariants import (
    FIXED_POINT_BITS,
    fixed_point_sum,
    largest_magnitude,
    position_hash,
)
from ruda_np.comm import Communicator, Placement
from ruda_np.optim.agreement import grouped


def whole_sums(
    backend: Backend, parts: Sequence[Array], group: Communicator | None, *, norms: bool
) -> HostArray:
    """The sum or the norm of each tensor, from this rank's flat part of it.

    Each term is first rounded to 50 bits below its tensor's largest, after which sums are exact
    (Demmel and Nguyen, ARITH 2013). It takes two all-gathers.
    """
    group = group or Communicator()
    peaks = group.all_reduce(np.array([largest_magnitude(backend, x) for x in parts]), "max")
    bits = FIXED_POINT_BITS // 2 if norms else FIXED_POINT_BITS
    shifts = [bits - math.frexp(peak)[1] for peak in peaks]
    own = [
        fixed_point_sum(backend, x, shift, norms) if math.isfinite(peak) else _unbounded(x, norms)
        for x, shift, peak in zip(parts, shifts, peaks, strict=True)
    ]
    totals = np.array(
        [float(sum(terms)) for terms in zip(*group.all_gather_values(own), strict=True)]
    )
    return np.ldexp(np.sqrt(totals) if norms else totals, -np.array(shifts))


@np.errstate(invalid="ignore")
def _unbounded(part: Array, norms: bool) -> float:
    """What the infinities and NaNs add up to."""
    terms = part[~np.isfinite(part)].astype(np.float64)
    return float((np.abs(terms) if norms else terms).sum())


def digest_of(parts: Sequence[Array], placements: Sequence[Placement]) -> str:
    """16 hex digits for some tensors, from this rank's part of each. One all-gather a group."""
    backend, hashes = host_backend(), [0] * len(parts)
    for group, indices in grouped(range(len(parts)), lambda i: placements[i]._group).items():
        own = []
        for index in indices:
            extents = np.array(placements[index]._partition.extents(group.rank), np.int64)
            own.append(position_hash(backend, np.ravel(to_host(parts[index])), extents))
        for index, *terms in zip(indices, *group.all_gather_values(own), strict=True):
            hashes[index] = sum(terms) % 2**64
    # Replicas that have drifted apart give a digest that no sound run has.
    for replicas in filter(None, dict.fromkeys(placement._replicas for placement in placements)):
        copies = zip(*replicas.mesh.replicate.all_gather_values(hashes), strict=True)
        hashes = [sum(set(each)) % 2**64 for each in copies]
    return hashlib.blake2b(np.array(hashes, "<u8").tobytes(), digest_size=8).hexdigest()
