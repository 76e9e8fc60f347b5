"""Communicator: the collectives of a group of ranks, on arrays and on small values."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from ruda_np.autograd import Operand, data_of, is_recorded
from ruda_np.autograd.recording import warn_of_escape
from ruda_np.backend import Array, Backend, backend_of, is_exact, is_float
from ruda_np.backend.lookup import warn_if_exact
from ruda_np.backend.transport import Reduction, Wait
from ruda_np.comm import faults
from ruda_np.comm.channels import free_dropped, new_mpi_comm
from ruda_np.comm.partition import even_intervals
from ruda_np.comm.process_group import Collective, ProcessGroup
from ruda_np.common import checks, exact_math
from ruda_np.common.checks import kind_of
from ruda_np.ops import checks as check


class Communicator(ProcessGroup):
    """A group of ranks. All of them must call its collectives, in the same order.

    Collectives take arrays on any device, leave them as they are, and return new arrays without a
    gradient. `Communicator(mpi_comm)` works on a duplicate of an mpi4py communicator, so all its
    ranks must construct it together. `Communicator()` is this process alone.
    """

    def rows(self, count: int) -> range:
        """This rank's share of a global batch of `count` rows. The first ranks get any extra."""
        count = check.integer("rows", "count", count, minimum=0)
        if self._mesh:
            self._mesh._require("rows", self, "batch")
        warn_if_exact("comm.rows cuts a batch by the number of ranks", "use comm.micro_batches")
        return range(*even_intervals(count, self.size)[self.rank])

    def micro_batches(self, count: int, size: int) -> list[range]:
        """This rank's rows for each pass over a global batch of `count` rows.

        The batch is cut every `size` rows, and the pieces are dealt to the ranks in turn. So they
        are the same pieces on any number of ranks. Each rank gets as many; a last one may be empty.
        """
        count = check.integer("micro_batches", "count", count, minimum=0)
        size = check.integer("micro_batches", "size", size)
        if self._mesh:
            self._mesh._require("micro_batches", self, "batch")
        firsts = (start + self.rank * size for start in range(0, count, self.size * size))
        return [range(count)[first : first + size] for first in firsts]

    def exact_sum(self, values: Iterable[float]) -> float:
        """The sum of all ranks' numbers, rounded once: the same whichever rank has which."""
        everyones = self.all_gather_values([float(value) for value in values])
        return exact_math.exact_sum(itertools.chain.from_iterable(everyones))

    def all_reduce(self, array: Operand, op: Reduction = "sum") -> Array:
        """The element-wise "sum", "max" or "min" over ranks. Halves are summed in float32."""
        check.option("all_reduce", "op", op, ("sum", "max", "min"))
        backend, array = _checked_array(array, summed=op == "sum")
        if self.size == 1:
            return backend.copy(array)
        call = Collective("all_reduce", array.dtype, array.shape, op)
        if op != "sum" and (is_float(array.dtype) or array.dtype == bool):
            # MPI's own maximum keeps or drops a NaN by the order of its operands.
            rows = self._gather(call, backend, array)
            extreme = getattr(backend.widen(rows), op)(axis=0, keepdims=True)
            return backend.cast(extreme, array.dtype).reshape(array.shape)
        if is_float(array.dtype) and is_exact():  # each MPI adds in an order of its own
            rows = backend.widen(self._gather(call, backend, array))
            return backend.cast(sum(rows[1:, None], rows[:1]), array.dtype).reshape(array.shape)
        total = backend.copy(backend.widen(array))
        with self._issue_on_transport(call, total.nbytes, backend) as transport:
            transport.all_reduce(total.reshape(-1), op)
        return backend.cast(total, array.dtype)

    def all_gather(self, array: Operand) -> Array:
        """Every rank's array, all of one shape, joined along the first axis in rank order."""
        backend, array = _checked_array(array)
        rows = self._gather(Collective("all_gather", array.dtype, array.shape), backend, array)
        return rows.reshape(self.size * len(array), *array.shape[1:]) if array.ndim else rows

    def start_all_gather(self, buffer: Array) -> Wait:
        """Start to fill the other ranks' rows of a C-ordered [size, ...] buffer, in place.

        Leave the buffer alone until the returned function has been called.
        """
        if buffer.shape[:1] != (self.size,) or not buffer.flags.c_contiguous:
            raise ValueError(
                f"start_all_gather: buffer has shape {list(buffer.shape)}, expected a C-ordered "
                f"array with one row for each of the {self.size} ranks"
            )
        return self._start_all_gather([buffer])

    def reduce_scatter(self, array: Operand) -> Array:
        """This rank's equal share of the first axis of the sum over ranks."""
        backend, array = _checked_array(array, summed=True)
        if not array.ndim or len(array) % self.size:
            raise ValueError(
                f"reduce_scatter: array has shape {list(array.shape)}, expected a first axis that "
                f"is a multiple of the {self.size} ranks"
            )
        if self.size == 1:
            return backend.copy(array)
        return self._start_reduce_scatter(backend, [array])()[0]

    def all_to_all(
        self, flat: Operand, send_counts: Sequence[int], receive_counts: Sequence[int]
    ) -> Array:
        """Send rank r the next `send_counts[r]` elements, and join what arrives in rank order."""
        backend, flat = _checked_array(flat)
        sent, received = [int(n) for n in send_counts], [int(n) for n in receive_counts]
        if not len(sent) == len(received) == self.size or min(*sent, *received) < 0:
            raise ValueError(
                f"all_to_all: the counts are {sent} and {received}, expected one count of 0 or "
                f"more for each of the {self.size} ranks"
            )
        check.shape("all_to_all", "flat", flat, (sum(sent),))
        if self.size == 1:
            return backend.copy(flat)
        out = backend.empty((sum(received),), flat.dtype)
        with self._issue_on_transport(
            Collective("all_to_all", flat.dtype), flat.nbytes, backend
        ) as transport:
            if self.debug:
                self._check_counts(sent, received)
            transport.all_to_all(backend.contiguous(flat), sent, out, received)
        return out

    def broadcast(self, array: Operand, root: int = 0) -> Array:
        """The root's array. The other ranks pass any array of its shape and dtype."""
        root = checks.integer(0, self.size - 1)("broadcast", "root", root)
        backend, array = _checked_array(array)
        result = backend.copy(array)
        if self.size > 1:
            call = Collective("broadcast", array.dtype, array.shape, root)
            with self._issue_on_transport(call, array.nbytes, backend) as transport:
                transport.broadcast(result.reshape(-1), root)
        return result

    def barrier(self) -> None:
        """Wait until every rank is here."""
        if self.size > 1:
            with self._issue(Collective("barrier"), 0):
                self._host.mpi_comm.Barrier()

    def all_gather_values(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. Values travel as JSON, so tuples arrive as lists."""
        text = json.dumps(value)
        if self.size == 1:
            return [json.loads(text)]
        with self._issue(Collective("all_gather_values"), len(text)):
            return [json.loads(other) for other in self._gather_texts(text)]

    def broadcast_value(self, value: Any, root: int = 0) -> Any:
        """The root's value, which travels as JSON."""
        root = checks.integer(0, self.size - 1)("broadcast", "root", root)
        encoded = np.frombuffer(json.dumps(value).encode() if self.rank == root else b"", np.uint8)
        length = int(self.broadcast(np.int64(encoded.size), root))
        encoded = self.broadcast(encoded if self.rank == root else np.empty(length, np.uint8), root)
        return json.loads(encoded.tobytes())

    @contextmanager
    def shared_errors(self) -> Iterator[None]:
        """If the block raises on any rank, raise the lowest such rank's error on all.

        The block itself must issue no collective, since a failed rank would not join it.
        """
        own_error = None
        try:
            yield
        except Exception as error:
            own_error = error
        reports = self.all_gather_values(own_error and faults.describe_error(own_error))
        if first := next(filter(None, reports), None):
            if own_error and first == reports[self.rank]:
                raise own_error
            shared = faults.rebuild_error(first)
            shared.add_note(f"raised on rank {reports.index(first)}")
            raise shared from own_error

    def run_on_root(self, function: Callable[[], Any]) -> Any:
        """Call `function` on rank 0 alone. All ranks get its result, as JSON, or its error."""
        with self.shared_errors():
            text = json.dumps(function()) if self.rank == 0 else None
        return json.loads(self.broadcast_value(text))

    def split(self, color: int) -> "Communicator":
        """The group of the ranks that pass the same `color`, in their present order.

        Once all its ranks have let go of it, a later `split` gives its resources back to MPI.
        """
        color = check.integer("split", "color", color, minimum=0)
        if self.size == 1:
            return Communicator()
        with self._issue(Collective("split"), 0):
            free_dropped(self._host)
            mpi_part = new_mpi_comm(self._host.mpi_comm.Split, color, self.rank)
        try:
            part = Communicator(mpi_part)
        finally:
            mpi_part.Free()
        part.time_limit, part.debug = self.time_limit, self.debug
        return part

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Communicator(rank={self.rank}, size={self.size})"

    def _includes_root_of(self, comm: "Communicator") -> bool:
        if self.size == 1 or comm.size == 1:
            return comm.rank == 0
        theirs, ours = comm._host.mpi_comm.Get_group(), self._host.mpi_comm.Get_group()
        (place,) = theirs.Translate_ranks([0], ours)
        theirs.Free()
        ours.Free()
        return bool(0 <= place < self.size)

    def _check_counts(self, sent: list[int], received: list[int]) -> None:
        counts = np.array([json.loads(t) for t in self._gather_texts(json.dumps([sent, received]))])
        for source, to in np.argwhere(counts[:, 0] != counts[:, 1].T):
            raise faults.CommunicationError(
                f"all_to_all: rank {source} sends {counts[source, 0, to]} elements to rank {to}, "
                f"which expects {counts[to, 1, source]}"
            )


def require_communicator(caller: str, comm: object) -> None:
    if not isinstance(comm, Communicator):
        raise ValueError(
            f"{caller}: comm is a {kind_of(comm)}, expected a Communicator, such as "
            "dist.world(), mesh.data, mesh.tensor or dist.Communicator(mpi_comm)"
        )


def _checked_array(value: Operand, *, summed: bool = False) -> tuple[Backend, Array]:
    if is_recorded(value):
        warn_of_escape(
            "{call} gives a communicator a tensor that the tape is recording",
            "use dist.reduce_from_region or dist.gather_from_region",
        )
    backend = backend_of(data_of(value))
    array = backend.asarray(data_of(value))
    if not is_float(array.dtype) and array.dtype.kind not in ("iu" if summed else "biu"):
        raise ValueError(
            f"the collective's array has dtype {array.dtype}, expected floats or integers; "
            "all_gather_values and broadcast_value carry other things"
        )
    return backend, array
