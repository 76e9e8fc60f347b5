"""The Mamba scans over a context group: a stretch's transition is a decay and a turn."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ruda_np.backend import FLOAT64, Array, Shape
from ruda_np.backend.portable.activations import activation_forward
from ruda_np.backend.portable.mamba3 import Inputs, Rotation, pairs
from ruda_np.ops.relay import Parts, Relayed
from ruda_np.ops.scans.mamba3_scan import Arguments, Scan, wrapped
from ruda_np.ops.scans.reach import Reach, negligible


@dataclass
class RelayedScan(Relayed):
    """A transition is the stretch's decay, and the weight of the token before it in its first step.

    Forward's summary takes keys as they would be with an angle of zero at its end. It has the turn
    in the angle's place, and the turn's rounding error beside the decay, so that angles are folded
    in float64. Backward's has the key and the value that entered.
    """

    plain: Scan

    state_parts = 4
    output_like = 2

    def shapes(self, given: Parts) -> tuple[list[Shape], list[Shape]]:
        arrays = Arguments(*given)
        (heads, width), (*leading, size) = arrays.x.shape[2:], arrays.c_bias.shape
        ssm, angle = (heads, width, size), (heads, arrays.angle.shape[-1])
        return [(heads, 1, 1), (heads, 1, 1), angle], [
            ssm,
            angle,
            (*leading, size),
            (*leading, width),
        ]

    def summary(self, given: Parts) -> Parts:
        backend, tokens = self.backend, self.relay.closing
        _, inputs = self.plain.unpack(Arguments(*given))
        heads = inputs.x.shape[2]

        def values(reach: Reach, block: slice) -> Array:
            return backend.widen(reach.take(inputs.x.swapaxes(1, 2), block))[:, None]

        decay, ssm = self._written(inputs, tokens, values, None)
        turn = backend.zeros((self.rows, *self.state_shapes[1]), FLOAT64)
        for block in Reach(backend, 1, 1, tokens, from_end=False) if turn.size else ():
            steps = self._rates(inputs.angle[:, block]) * inputs.dt[:, block, :, None]
            turn += steps.sum(axis=1, dtype=FLOAT64)
        b = backend.widen(inputs.b[:, -1]).swapaxes(1, 2)
        k = self.xp.repeat(b, heads // b.shape[1], axis=1) + inputs.b_bias
        v = backend.widen(inputs.x[:, -1])[:, :, None] * inputs.mimo_x
        k, v = (x if Arguments(*given).mimo_x is not None else x[:, :, 0] for x in (k, v))
        rounded = backend.cast(turn := turn % math.tau, self.dtype)
        return decay, self._late(inputs, tokens), turn - rounded, ssm, rounded, k, v

    def stored(self, state: Parts) -> Parts:
        theta = self.backend.cast(state[1], FLOAT64)
        return state[0], wrapped(self.backend, theta, self.dtype), *state[2:]

    def advance(self, summary: Parts, state: Parts) -> Parts:
        backend, (decay, late, error, written, turn, key, value) = self.backend, summary
        ssm, theta, k, v = state
        theta = backend.cast(theta, FLOAT64) + turn + error
        rotation = self._rotation(theta)
        ssm = ssm + late * backend.matmul(_by_rank(v).swapaxes(2, 3), _by_rank(k))
        k = rotation.forward(_by_rank(key)).reshape(key.shape)
        return decay * ssm + rotation.forward(written), theta, k, backend.copy(value)

    def backward_summary(self, given: Parts, incoming: Parts, d_output: Array) -> Parts:
        backend, tokens, (_, theta, k, v) = self.backend, self.relay.opening, self.stored(incoming)
        _, inputs = self.plain.unpack(Arguments(*given))

        def d_reads(reach: Reach, block: slice) -> Array:
            grad = backend.widen(reach.take(d_output.swapaxes(1, 2), block))[:, None]
            if inputs.z is None:
                return grad
            gate = backend.widen(reach.take(inputs.z.swapaxes(1, 2), block))[:, None]
            if Arguments(*given).mimo_z is not None:
                gate = gate * reach.of_heads(inputs.mimo_z)[:, :, None]
            return grad * activation_forward(backend, "silu", gate, 0.0)

        if inputs.norm_weight is None:
            decay, d_ssm = self._written(inputs, tokens, d_reads, theta)
        else:  # the norm's gradient needs what each rank read, which only the kernels have
            total = inputs.adt[:, : len(tokens)].sum(axis=1, dtype=FLOAT64)
            decay = self._decay(total)[..., None, None]
            d_ssm = self.plain.start_gradient(d_output)[: self.rows]
        return decay, self._late(inputs, tokens), theta, d_ssm, theta, k, v

    def retreat(self, summary: Parts, d_state: Parts) -> Parts:
        """The angle's gradient is left for `settle`."""
        matmul, (decay, late, _, own, _, k, v) = self.backend.matmul, summary
        d_ssm = decay * d_state[0] + own
        dk, dv = matmul(_by_rank(v), d_ssm), matmul(_by_rank(k), d_ssm.swapaxes(2, 3))
        return d_ssm, d_state[1], (late * dk).reshape(k.shape), (late * dv).reshape(v.shape)

    def settle(self, d_state: Parts, outgoing: Parts, d_final: Parts, final: Parts) -> Parts:
        """Turning a state's angle, ssm and key alike changes only the final state."""
        d_theta = d_state[1] - self._twist(outgoing, d_state)
        if final:
            d_theta = d_theta + self._twist(final, d_final)
        return d_state[0], d_theta, *d_state[2:]

    def _twist(self, state: Parts, d_state: Parts) -> Array:
        """The gradient of an angle by which a state's ssm and key are turned."""
        rotation = self._rotation(state[1])
        of_ssm, of_key = (
            rotation.backward(_by_rank(state[part]), _by_rank(d_state[part]))[1].sum(axis=2)
            for part in (0, 2)
        )
        return of_ssm + of_key

    def _written(
        self,
        inputs: Inputs,
        tokens: range,
        values: Callable[[Reach, slice], Array],
        theta: Array | None,
    ) -> tuple[Array, Array]:
        """The decay over `tokens`, and Σ decay·value·keyᵀ as it arrives at their end.

        With `theta`, the angle at their start, it is the sum back to there, with queries for keys.
        `values` gives [live, 1 or R, block, P]. Time is the keys' last axis, for long loops.
        """
        backend, xp, to_end = self.backend, self.xp, theta is None
        (heads, width, size), angles = self.state_shapes[0], inputs.angle.shape[3]
        keys, bias, scale = (
            (inputs.b, inputs.b_bias, inputs.mimo_x)
            if to_end
            else (inputs.c, inputs.c_bias, inputs.mimo_o)
        )
        reach, count = Reach(backend, self.rows, heads, tokens, to_end), self.rows * heads
        total = backend.zeros((count, width, size), self.dtype)
        logs, turns = backend.zeros((count,), FLOAT64), backend.zeros((count, angles), FLOAT64)
        if theta is not None:
            turns[...] = theta.reshape(turns.shape)
        first, second = pairs(angles, size, self.plain.options.interleaved)

        def running(sums: Array, steps: Array) -> Array:
            """The sums between each token and the edge, with `sums` moved over the block."""
            steps = steps[..., ::-1] if to_end else steps
            steps = xp.concatenate([sums[reach.live][..., None], steps], axis=-1)
            steps = xp.cumsum(steps, axis=-1)
            sums[reach.live] = steps[..., -1]
            return steps[..., -2::-1] if to_end else steps[..., 1:]

        for block in reach:
            weights = self._decay(running(logs, reach.take(inputs.adt.swapaxes(1, 2), block)))
            if to_end:
                weights *= reach.take(inputs.key_scale.swapaxes(1, 2), block)
            k = backend.widen(reach.take(keys.transpose(0, 3, 1, 2, 4), block))
            k = backend.copy(k.transpose(0, 2, 3, 1))
            k += reach.of_heads(bias)[..., None]
            k *= weights[:, None, None]
            if angles:
                rates = self._rates(reach.take(inputs.angle.swapaxes(1, 2), block))
                dt = reach.take(inputs.dt.swapaxes(1, 2), block)[:, None]
                angle = running(turns, backend.copy(rates.swapaxes(1, 2)) * dt)
                whole = xp.rint(angle * (1 / math.tau)) * math.tau
                angle = backend.cast(whole - angle if to_end else angle - whole, self.dtype)
                cos, sin = xp.cos(angle)[:, None], xp.sin(angle)[:, None]
                u, w = k[:, :, first], k[:, :, second]
                k[:, :, first], k[:, :, second] = u * cos - w * sin, u * sin + w * cos
            by_rank = backend.matmul(k, values(reach, block)).swapaxes(2, 3)
            total[reach.live] += (by_rank * reach.of_heads(scale)[..., None]).sum(axis=1)
            reach.drop(self._decay(logs[reach.live]) == 0)
        decay = self._decay(logs).reshape(self.rows, heads, 1, 1)
        return decay, total.reshape(self.rows, heads, width, size)

    def _decay(self, logs: Array) -> Array:
        decay = self.xp.exp(logs)
        return self.backend.cast(
            self.xp.where(decay < negligible(self.dtype), 0, decay), self.dtype
        )

    def _rates(self, angle: Array) -> Array:
        angle = self.backend.widen(angle)
        if not self.plain.options.bounded_angle:
            return angle
        return math.pi * activation_forward(self.backend, "tanh", angle, 0.0)

    def _late(self, inputs: Inputs, tokens: range) -> Array:
        return (inputs.dt[:, tokens.start] - inputs.gamma[:, tokens.start])[..., None, None]

    def _rotation(self, theta: Array) -> Rotation:
        """For [B, H, ·, N]."""
        like = self.backend.empty(self.state_shapes[0][2:], self.dtype)
        theta = self.backend.cast(theta, FLOAT64)[:, :, None]
        return Rotation(self.backend, theta, like, self.plain.options.interleaved)


def _by_rank(part: Array) -> Array:
    """A state's key or value as [B, H, R, ·]."""
    return part if part.ndim == 4 else part[:, :, None]
