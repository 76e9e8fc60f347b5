"""Context parallelism for the ops that carry a state along a sequence.

A stretch of tokens maps the state that enters it to the one that leaves, by S ← M·S + B. The ranks
all-gather these summaries, each folds those before its own, and then all run the plain op side by
side. Backward mirrors it, by dS ← Mᵀ·dS + E, where E comes from the stretch's own outputs. This is
the scheme of LASP-2 (Sun et al., arXiv 2502.07563), with a transition.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from ruda_np.autograd import Node
from ruda_np.backend import Array, HostArray, Shape, work_dtype
from ruda_np.ops import checks as check
from ruda_np.ops.stretches import Group, Stretch, _require_group

Parts: TypeAlias = Sequence[Array]
"""A state, its gradient or a summary: arrays with a row for each sequence that crosses an edge."""


class Relay(NamedTuple):
    """Where this rank's tokens lie among the sequences, and with which ranks it shares any."""

    group: Group
    tokens: int
    sequences: int
    """Of all ranks together."""

    held: slice
    """The sequences that have tokens here, and the empty ones between them."""

    boundaries: HostArray | None
    """Of those, among this rank's tokens. None if each row is a sequence."""

    before: range
    after: range
    """The other ranks that may hold a part of the first sequence here, and of the last."""

    @classmethod
    def of(
        cls, op: str, name: str, context: Any, cu_seqlens: Any, batch: int, tokens: int
    ) -> Self | None:
        """From an op's arguments, and the sizes of its operand `name`. None for a lone rank."""
        if context is None:
            return None
        if isinstance(context, Stretch) or cu_seqlens is not None:
            stretch = Stretch._of(op, context, tokens)
            context = stretch.context
        group = _require_group(op, context)
        if group.size == 1:
            return None
        if cu_seqlens is None:
            before, after = range(group.rank), range(group.rank + 1, group.size)
            return cls(group, tokens, batch, slice(None), None, before, after)

        edges = check.packed_boundaries(op, name, cu_seqlens, batch, stretch.length)
        if not tokens:
            return cls(group, 0, len(edges) - 1, slice(0), edges[:1], range(0), range(0))
        first, last = np.searchsorted(edges, [stretch.start, stretch.stop - 1], "right") - 1
        own = np.clip(edges[first : last + 2], stretch.start, stretch.stop) - stretch.start
        ends = [edges[first], edges[last + 1] - 1]
        opener, closer = np.searchsorted(stretch.edges, ends, "right") - 1
        before, after = range(opener, group.rank), range(group.rank + 1, closer + 1)
        return cls(group, tokens, len(edges) - 1, slice(first, last + 1), own, before, after)

    @property
    def is_packed(self) -> bool:
        return self.boundaries is not None

    @property
    def opening(self) -> range:
        """This rank's tokens of its first sequence."""
        return range(self.tokens if self.boundaries is None else self.boundaries[1])

    @property
    def closing(self) -> range:
        """Those of its last."""
        return range(0 if self.boundaries is None else self.boundaries[-2], self.tokens)


@dataclass
class Relayed(Node):
    """Runs `plain` on a stretch. Saves what that does, and three states for each row.

    The inputs are those of `plain`, whose last ones are the initial state. That node returns the
    output and the final state, and saves first the tuple of its inputs. `given` is all the inputs
    but the state. A subclass supplies the summaries, in the work dtype, and their folds.
    """

    plain: Node
    relay: Relay
    returns_state: bool
    """Whether the whole rows' final state follows the output. Never for packed sequences."""

    state_parts: ClassVar[int] = 1
    output_like: ClassVar[int] = 0
    """The position of an input that has the output's shape and dtype, and the batch first."""

    always_runs = fresh_gradients = takes_absent_gradients = True

    def shapes(self, given: Parts) -> tuple[list[Shape], list[Shape]]:
        """Of one row of a transition's parts, and of a state's. A summary has both, in order."""
        raise NotImplementedError

    def summary(self, given: Parts) -> Parts:
        """M and B, of the tokens `relay.closing`."""
        raise NotImplementedError

    def advance(self, summary: Parts, state: Parts) -> Parts:
        raise NotImplementedError

    def backward_summary(self, given: Parts, incoming: Parts, d_output: Array) -> Parts:
        """M and E, of the tokens `relay.opening`. `plain` is ready for its backward."""
        raise NotImplementedError

    def retreat(self, summary: Parts, d_state: Parts) -> Parts:
        raise NotImplementedError

    def settle(self, d_state: Parts, outgoing: Parts, d_final: Parts, final: Parts) -> Parts:
        """The gradient of the outgoing state, from what `retreat` has brought back to it."""
        return d_state

    def stored(self, state: Parts) -> Parts:
        """A folded state, in the dtypes that the op takes and gives."""
        return state

    def forward(self, *arrays: Array) -> Any:
        backend, relay, plain = self.backend, self.relay, self.plain
        given, initial = arrays[: -self.state_parts], arrays[-self.state_parts :]
        plain.backend, plain.needs_grad = backend, self.needs_grad
        like = given[self.output_like]
        self.rows, self.dtype = len(like), work_dtype(like.dtype)
        transition, self.state_shapes = self.shapes(given)
        self.summary_shapes = transition + self.state_shapes

        is_read = relay.tokens and (relay.after or self.returns_state)
        summary = self.summary(given) if is_read else self._zeros(self.summary_shapes)
        self.holds, summaries = self._exchange(bool(relay.tokens), summary)
        incoming = self._zeros(self.state_shapes)
        if initial[0] is not None and (relay.tokens or self.returns_state):
            incoming = [backend.copy(x[relay.held][: self.rows], self.dtype) for x in initial]
        for rank in self._holders(relay.before):
            incoming = self.advance(summaries[rank], incoming)
        final: Parts = ()
        if self.returns_state:
            final = incoming
            for rank in self._holders(range(relay.group.rank, relay.group.size)):
                final = self.advance(summaries[rank], final)

        output, outgoing, kept = backend.empty((0,), like.dtype), [], []
        if relay.tokens:
            output, *outgoing = plain.forward(*given, *self._first_states(initial, incoming))
            outgoing = [backend.copy(x[len(x) - self.rows :]) for x in outgoing]
            (_, *kept), plain.saved = plain.saved, ()
        self.save(given, initial, incoming, outgoing, final, kept)
        output = output if relay.tokens else output.reshape(like.shape)
        return (output, *map(backend.copy, self.stored(final))) if final else output

    def backward(self, d_output: Array | None, *d_final: Array | None) -> Sequence[Array | None]:
        backend, relay, plain = self.backend, self.relay, self.plain
        given, initial, incoming, outgoing, final, kept = self.saved
        plain.saved = (*given, *self._first_states(initial, incoming)), *kept
        summary, count = self._zeros(self.summary_shapes), len(self.summary_shapes)
        is_used = any(grad is not None for grad in (d_output, *d_final))
        if d_output is None:
            like = given[self.output_like]
            d_output = backend.zeros(like.shape, like.dtype)
        if relay.tokens and self._holders(relay.before):
            summary = self.backward_summary(given, incoming, d_output)
        own = self._zeros(self.state_shapes)[: len(d_final)]
        own = [x if d is None else backend.copy(d) for x, d in zip(own, d_final, strict=True)]
        uses, received = self._exchange(is_used, [*summary, *own])
        if not any(uses):
            return [None] * len(self.needs_grad)

        if not relay.tokens:
            grads = [None if x is None else backend.zeros(x.shape, x.dtype) for x in given]
            if self.returns_state and not any(self.holds):
                return *grads, *own
            return *grads, *(
                None if x is None else backend.zeros(x.shape, x.dtype) for x in initial
            )

        d_state = self._zeros(self.state_shapes)
        for parts in received if self.returns_state else ():
            d_state = [total + term for total, term in zip(d_state, parts[count:], strict=True)]
        d_whole = d_state
        for rank in reversed(self._holders(relay.after)):
            d_state = self.retreat(received[rank][:count], d_state)
        d_state = self.settle(d_state, outgoing, d_whole, final)
        grads = plain.backward(d_output, *map(self._of_last_sequence, d_state))
        plain.saved = ()
        return *grads[: len(given)], *map(self._of_initial, initial, grads[len(given) :])

    def _zeros(self, shapes: Sequence[Shape]) -> Parts:
        return [self.backend.zeros((self.rows, *shape), self.dtype) for shape in shapes]

    def _holders(self, ranks: range) -> list[int]:
        return [rank for rank in ranks if self.holds[rank]]

    def _exchange(self, flag: bool, parts: Parts) -> tuple[list[bool], list[Parts]]:
        """Every rank's flag, and its arrays."""
        edges = [*itertools.accumulate((math.prod(part.shape) for part in parts), initial=1)]
        places = [*zip(parts, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)]
        sent = self.backend.empty((1, edges[-1]), self.dtype)
        sent[0, :1] = flag
        for part, place in places:
            sent[0, place] = self.backend.cast(part, self.dtype).reshape(-1)
        rows = self.relay.group.all_gather(sent)
        flags = [bool(flag) for flag in self.backend.to_host(rows[:, 0])]
        return flags, [[row[place].reshape(part.shape) for part, place in places] for row in rows]

    def _first_states(self, initial: Parts, incoming: Parts) -> Parts:
        """What enters each sequence here. Backward makes it again, as documents may be many."""
        relay, backend = self.relay, self.backend
        if initial[0] is None and not self._holders(relay.before):
            return initial
        states = []
        for whole, first in zip(initial, self.stored(incoming), strict=True):
            if whole is None:
                states.append(self._by_sequence(first))
            else:
                states.append(backend.copy(whole[relay.held], first.dtype))
            states[-1][: self.rows] = first
        return states

    def _by_sequence(self, like: Array) -> Array:
        count = self.rows if self.relay.boundaries is None else len(self.relay.boundaries) - 1
        return self.backend.zeros((count, *like.shape[1:]), like.dtype)

    def _of_last_sequence(self, grad: Array) -> Array:
        grads = self._by_sequence(grad)
        grads[len(grads) - self.rows :] = grad
        return grads

    def _of_initial(self, initial: Array | None, grad: Array | None) -> Array | None:
        """An initial state has its gradient on the rank with the sequence's first token."""
        if initial is None or grad is None:
            return None
        whole = self.backend.zeros(initial.shape, grad.dtype)
        skipped = self.rows if self._holders(self.relay.before) else 0
        whole[self.relay.held][skipped:] = grad[skipped:]
        return whole
