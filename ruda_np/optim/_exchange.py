"""How Muon's directions become whole matrices, are orthogonalised, and return to their shards.

A direction U exists only for the length of a round, which holds `ROUND_ELEMENTS` at most for each
rank, or one larger matrix. So the extra memory does not grow with the model.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ruda_np.backend import Array, Backend, DType, Shape
from ruda_np.backend.portable.newton_schulz import orthogonalize_in_place
from ruda_np.optim._agreement import grouped
from ruda_np.optim._rule import Update
from ruda_np.parallel import Communicator, Partition

ROUND_ELEMENTS = 2**23


class _Stacks(NamedTuple):
    """Room for whole matrices, in which those that are iterated alike lie together."""

    batches: list[tuple[Update, Array]]
    matrices: dict[Update, Array]

    @classmethod
    def of(cls, backend: Backend, updates: Sequence[Update], dtype: DType) -> "_Stacks":
        stacks = cls([], {})
        kinds = grouped(updates, lambda u: (u.placement.shape, u.rule.iteration(dtype)))
        for alike in kinds.values():
            batch = backend.empty((len(alike), *alike[0].placement.shape), dtype)
            stacks.batches.append((alike[0], batch))
            stacks.matrices.update((update, batch[i]) for i, update in enumerate(alike))
        return stacks

    def orthogonalize(self, backend: Backend) -> None:
        for update, batch in self.batches:
            orthogonalize_in_place(backend, batch, *update.rule.iteration(batch.dtype))


def orthogonalized(backend: Backend, updates: Sequence[Update]) -> Iterator[tuple[Update, Array]]:
    """Advance each momentum, and give this rank's flat part of each orthogonalised direction."""

    def route(update: Update) -> tuple[Communicator | None, DType, str]:
        placement = update.placement
        is_whole = placement._group.size == 1 and placement._partition.split is None
        group = None if is_whole else placement._group
        return group, update.rule.iteration_dtype(update.weight.dtype), update.rule.exchange

    for (group, dtype, exchange), routed in grouped(updates, route).items():
        if group is not None and exchange == "gather":
            yield from (_everywhere(backend, update, dtype) for update in routed)
            continue
        shapes = [update.placement.shape for update in routed]
        for numbers in plan_rounds(shapes, 1 if group is None else group.size):
            owned = [[routed[number] for number in of_owner] for of_owner in numbers]
            if group is None:
                yield from _alone(backend, owned[0], dtype)
            else:
                yield from _by_owners(backend, owned, dtype, group)


def plan_rounds(shapes: Sequence[Shape], ranks: int) -> list[list[list[int]]]:
    """For each round and each rank, the numbers of the matrices that it owns.

    The dearest matrix left goes to the rank with the least work in the round. A round then holds
    matrices of like cost, and its ranks finish together.
    """
    rounds: list[list[list[int]]] = []
    loads: list[tuple[int, int, int]] = []
    for number in sorted(range(len(shapes)), key=lambda n: (-cost(shapes[n]), shapes[n])):
        size = math.prod(shapes[number])
        if not loads or (loads[0][2] and loads[0][2] + size > ROUND_ELEMENTS):
            rounds.append([[] for _ in range(ranks)])
            loads = [(0, rank, 0) for rank in range(ranks)]
        work, rank, elements = loads[0]
        rounds[-1][rank].append(number)
        heapq.heapreplace(loads, (work + cost(shapes[number]), rank, elements + size))
    return rounds


def cost(shape: Shape) -> int:
    """Proportional to the multiplications of a Newton-Schulz step."""
    short, long = sorted(shape)
    return short * short * (3 * long + short)


def _alone(
    backend: Backend, updates: Sequence[Update], dtype: DType
) -> Iterator[tuple[Update, Array]]:
    stacks = _Stacks.of(backend, updates, dtype)
    flat = {update: matrix.reshape(-1) for update, matrix in stacks.matrices.items()}
    for update, direction in flat.items():
        update.rule.advance(backend, update, direction)
    stacks.orthogonalize(backend)
    yield from flat.items()


def _everywhere(backend: Backend, update: Update, dtype: DType) -> tuple[Update, Array]:
    """Every rank gathers the matrix and repeats the work: the plain form that judges the other."""
    direction = backend.empty(update.weight.shape, dtype)
    update.rule.advance(backend, update, direction)
    whole = update.placement.gather(direction)
    orthogonalize_in_place(backend, whole[None], *update.rule.iteration(dtype))
    return update, update.placement.cut(whole).reshape(-1)


def _by_owners(
    backend: Backend, owned: Sequence[Sequence[Update]], dtype: DType, group: Communicator
) -> Iterator[tuple[Update, Array]]:
    """One all-to-all brings each owner the parts of its matrices, and another takes them back."""
    mine, ranks = owned[group.rank], range(group.size)
    held = [[update.weight.size for update in of_owner] for of_owner in owned]
    wanted = [[update.placement._partition.stored_size(rank) for update in mine] for rank in ranks]
    held_counts, wanted_counts = [sum(sizes) for sizes in held], [sum(sizes) for sizes in wanted]

    buffer = backend.empty((sum(held_counts),), dtype)
    for update, direction in _paired(owned, _cut(buffer, held)):
        update.rule.advance(backend, update, direction)
    buffer = group.all_to_all(buffer, held_counts, wanted_counts)
    _orthogonalize_parts(backend, mine, _cut(buffer, wanted), dtype)
    buffer = group.all_to_all(buffer, wanted_counts, held_counts)
    yield from _paired(owned, _cut(buffer, held))


def _orthogonalize_parts(
    backend: Backend, updates: Sequence[Update], parts: Sequence[Sequence[Array]], dtype: DType
) -> None:
    """In place, where `parts[rank][i]` is that rank's part of matrix i."""
    stacks = _Stacks.of(backend, updates, dtype)
    placed = [
        (update.placement._partition, stacks.matrices[update], [row[i] for row in parts])
        for i, update in enumerate(updates)
    ]
    for partition, matrix, own in placed:
        if partition.split:
            matrix[...] = partition.join(own)
        else:
            for place, part in _slices(partition, matrix, own):
                place[...] = part
    stacks.orthogonalize(backend)
    for partition, matrix, own in placed:
        if partition.split:
            for rank, part in enumerate(own):
                part[...] = partition.cut(matrix, rank).reshape(-1)
        else:
            # Padding goes back as it came, which is zeros.
            for place, part in _slices(partition, matrix, own):
                part[...] = place


def _slices(
    partition: Partition, matrix: Array, parts: Sequence[Array]
) -> Iterator[tuple[Array, Array]]:
    """Each flat shard's place in the matrix, and its elements: views, to copy between but once."""
    whole = matrix.reshape(-1)
    for rank, part in enumerate(parts):
        for local, home, length in partition.runs(rank):
            yield whole[home : home + length], part[local : local + length]


def _cut(buffer: Array, sizes: Sequence[Sequence[int]]) -> list[list[Array]]:
    """Consecutive views of those sizes."""
    stop = 0
    return [[buffer[stop : (stop := stop + size)] for size in row] for row in sizes]


def _paired(
    owned: Sequence[Sequence[Update]], views: Sequence[Sequence[Array]]
) -> Iterator[tuple[Update, Array]]:
    for updates, row in zip(owned, views, strict=True):
        yield from zip(updates, row, strict=True)
