"""The gated delta rule over a context group: a stretch's transition is a K × K matrix."""

from dataclasses import dataclass

from ruda_np.backend import Array, Shape
from ruda_np.backend.portable import gated_delta as kernels
from ruda_np.backend.portable.gated_delta import Inputs, Options
from ruda_np.ops.relay import Parts, Relayed
from ruda_np.ops.scans.reach import Reach, negligible


@dataclass
class RelayedDeltaRule(Relayed):
    """A scan of zero values from the state I ends in M, and gives each query as of its start.

    The delta rule forgets by its keys as well as by its decay, so M itself says when to stop.
    """

    options: Options

    output_like = 2

    def shapes(self, given: Parts) -> tuple[list[Shape], list[Shape]]:
        (_, heads, _, width), size = given[2].shape, given[1].shape[3]
        return [(heads, size, size)], [(heads, size, width)]

    def summary(self, given: Parts) -> Parts:
        backend, (_, key, value, *gates) = self.backend, given
        reach, transition, state = self._start(given, self.relay.closing, from_end=True)
        size = key.shape[3]
        for block in reach:
            k, v = reach.take(key, block), reach.take(value, block)
            values = backend.zeros((*v.shape[:2], size + v.shape[2]), v.dtype)
            values[..., size:] = v
            _, own = self._from_identity(k, k, values, *(reach.take(x, block) for x in gates))
            both = backend.matmul(transition[reach.live], own)
            state[reach.live] += both[..., size:]
            self._keep(reach, transition, both[..., :size])
        return self._by_row(transition, state)

    def advance(self, summary: Parts, state: Parts) -> Parts:
        return [self.backend.matmul(summary[0], state[0]) + summary[1]]

    def backward_summary(self, given: Parts, incoming: Parts, d_output: Array) -> Parts:
        backend, (query, key, _, *gates) = self.backend, given
        reach, transition, d_state = self._start(given, self.relay.opening, from_end=False)
        for block in reach:
            # Widened, or the carried queries would be rounded to half precision.
            q, k, do = (backend.widen(reach.take(x, block)) for x in (query, key, d_output))
            carried, own = self._from_identity(
                q, k, backend.zeros(k.shape, k.dtype), *(reach.take(x, block) for x in gates)
            )
            so_far = transition[reach.live]
            d_state[reach.live] += backend.matmul(
                so_far, backend.matmul(carried.swapaxes(1, 2), do)
            )
            self._keep(reach, transition, backend.matmul(so_far, own.swapaxes(1, 2)))
        return self._by_row(transition, d_state)

    def retreat(self, summary: Parts, d_state: Parts) -> Parts:
        return self.advance(summary, d_state)  # this summary holds Mᵀ

    def _start(self, given: Parts, tokens: range, from_end: bool) -> tuple[Reach, Array, Array]:
        heads, size, width = self.state_shapes[0]
        reach, count = Reach(self.backend, self.rows, heads, tokens, from_end), self.rows * heads
        state = self.backend.zeros((count, size, width), self.dtype)
        return reach, self._identities(count, size, size), state

    def _identities(self, count: int, size: int, width: int) -> Array:
        result = self.backend.zeros((count, size, width), self.dtype)
        result[..., :size] = self.xp.eye(size, dtype=self.dtype)
        return result

    def _from_identity(self, q: Array, k: Array, v: Array, *gates: Array) -> tuple[Array, Array]:
        """The outputs and the final state of the live heads, from the state [I | 0]."""
        state = self._identities(len(k), k.shape[2], v.shape[2])
        gates = tuple(self.backend.cast(gate, self.dtype) for gate in gates)
        inputs = Inputs(*(x[None] for x in (q, k, v, *gates, state)))
        options = self.options._replace(boundaries=None)
        output, state, _ = kernels.scan_forward(self.backend, inputs, options, False)
        return output[0], state[0]

    def _keep(self, reach: Reach, transitions: Array, new: Array) -> None:
        """Store the live heads' transitions, without the entries that are on their way to zero."""
        is_small = abs(new) < negligible(self.dtype) / new.shape[1]
        transitions[reach.live] = self.xp.where(is_small, 0, new)
        reach.drop(is_small.all(axis=(1, 2)))

    def _by_row(self, *parts: Array) -> Parts:
        shapes = self.summary_shapes
        return [x.reshape(self.rows, *shape) for x, shape in zip(parts, shapes, strict=True)]
