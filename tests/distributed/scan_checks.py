"""The scans and the short convolution over a context group, against one process."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import nn, ops
from ruda_np.backend import to_host
from ruda_np.ops.scans.reach import Reach
from tests.distributed.harness import Checks, total

CHECKS = Checks()
TIGHT = 1e-12


class Problem:
    """An op's arguments for whole sequences. `along` has the time axis of those that have one."""

    def __init__(self, batch, tokens, edges=None, has_state=False, decay=0.3):
        self.rng, self.edges = np.random.default_rng(tokens), edges
        self.batch, self.tokens, self.decay = batch, tokens, decay
        self.arrays = self.draw()
        if has_state:
            count = batch if edges is None else len(edges) - 1
            self.arrays |= {name: self.normal(count, *shape) for name, shape in self.states.items()}

    def normal(self, *shape):
        return self.rng.normal(size=shape)

    def log_decay(self, *shape, heads=1):
        """Each head forgets a third as fast as the one before."""
        scales = self.decay / 3.0 ** np.arange(shape[heads])
        return -self.rng.random(shape) * scales.reshape(-1, *[1] * (len(shape) - heads - 1))


class DeltaRule(Problem):
    op, axis, channels = staticmethod(ops.chunk_gated_delta_rule), 2, ()
    along = ("query", "key", "value", "beta", "log_decay")
    states = {"initial_state": (4, 6, 5)}  # noqa: RUF012

    def draw(self):
        gates = self.batch, 4, self.tokens
        query, key = self.normal(2, self.batch, 2, self.tokens, 6)
        beta = self.rng.random(gates) * min(1, 4 * self.decay)
        log_decay = self.log_decay(*gates, *self.channels)
        arrays = query, key, self.normal(*gates, 5), beta, log_decay
        return dict(zip(self.along, arrays, strict=True))

    def call(self, inputs, **options):
        return self.op(**inputs, l2norm=True, **options)


class Recurrent(DeltaRule):
    op = staticmethod(ops.gated_delta_rule)


class KDA(DeltaRule):
    channels = (6,)


class Convolution(Problem):
    axis, along, taps = 1, ("x",), 4

    @property
    def states(self):
        return {"initial_state": (self.taps - 1, 5)}

    def draw(self):
        x, weight = self.normal(self.batch, self.tokens, 5), self.normal(5, self.taps)
        return {"x": x, "weight": weight, "bias": self.normal(5)}

    def call(self, inputs, **options):
        return ops.short_conv(**inputs, activation="silu", **options)


class OneTap(Convolution):
    taps = 1


class Siso(Problem):
    op, axis, rank, angles, without = staticmethod(ops.mamba3_siso), 1, (), (2,), ()
    along = ("c", "b", "x", "z", "adt", "dt", "trap", "angle")
    angle_map = "tanh_pi"

    @property
    def states(self):
        k, v = (4, *self.rank, 6), (4, *self.rank, 5)
        return {"ssm": (4, 5, 6), "theta": (4, self.angles[-1]), "k": k, "v": v}

    def draw(self):
        rows = self.batch, self.tokens
        shapes = dict.fromkeys("cb", (*rows, 2 * math.prod(self.rank), 6))
        shapes |= dict.fromkeys("xz", (*rows, 4, 5)) | {"trap": (*rows, 4), "d": (4,)}
        shapes |= dict.fromkeys(["c_bias", "b_bias"], (4, *self.rank, 6))
        shapes |= {"angle": (*rows, *self.angles)}
        if self.rank:
            shapes |= dict.fromkeys(["mimo_x", "mimo_z", "mimo_o"], (4, *self.rank, 5))
            shapes |= {"norm_weight": (4, 5)}
        arrays = {name: self.normal(*shapes[name]) for name in shapes if name not in self.without}
        return arrays | {
            "adt": self.log_decay(*rows, 4, heads=2),
            "dt": self.rng.random((*rows, 4)),
        }

    def call(self, inputs, **options):
        state = [inputs.pop(name) for name in self.states if name in inputs] or None
        inputs |= dict.fromkeys(self.without) | {"state": state, "angle_map": self.angle_map}
        if self.edges is not None:
            return [self.op(**inputs, **options)]
        output, state = self.op(**inputs, return_state=True, **options)
        return [output, *state]


class Unrotated(Siso):
    angles, without = (0,), ("z", "d")


class Mimo(Siso):
    op, rank, angles, without = staticmethod(ops.mamba3_mimo), (2,), (4, 3), ("norm_weight",)
    angle_map = "identity"


class NormedMimo(Mimo):
    without = ()


MAIN = DeltaRule, KDA, Convolution, Siso, Mimo
KINDS = *MAIN, Recurrent, OneTap, Unrotated, NormedMimo


def solve(problem, comm=None, cuts=None, *, context=None, dtype="float64", **how):
    """The results and the gradients by name. Each rank's objective has its part of the states'.

    `users` are the ranks whose outputs count, and `to` is the device.
    """
    users, device = how.get("users"), how.get("to", "cpu")

    def parameter(array):
        return rn.Parameter(rn.tensor(array, dtype=dtype, device=device).data)

    own = slice(None) if comm is None else slice(cuts[comm.rank], cuts[comm.rank + 1])
    index = (slice(None),) * problem.axis + (own,)
    inputs = {
        name: parameter(x[index] if name in problem.along else x)
        for name, x in problem.arrays.items()
    }
    rng, share = np.random.default_rng(1), 1 if comm is None else 1 / comm.size
    with rn.Tape() as tape:
        results = problem.call(dict(inputs), cu_seqlens=problem.edges, context=context or comm)
        output, *states = results[: 1 if problem.edges is not None else None]
        shape = (*output.shape[: problem.axis], problem.tokens, *output.shape[problem.axis + 1 :])
        seed = rng.integers(-8, 9, shape) / 8
        if users is not None:
            is_used = np.repeat([rank in users for rank in range(len(cuts) - 1)], np.diff(cuts))
            seed = seed * is_used.reshape(-1, *[1] * (len(shape) - problem.axis - 1))
        terms = [(output, seed[index])]
        terms += [(x, rng.normal(size=x.shape) * share) for x in states if users is None]
        if comm is not None and users is not None and comm.rank not in users:
            terms = [(parameter(np.ones(1)), np.ones(1))]
        loss = sum(total(ops.cast(x, "float64") * rn.tensor(w, device=device)) for x, w in terms)
    tape.backward(loss)
    found = {"output": output.data} | {f"final {i}": x.data for i, x in enumerate(states)}
    found |= {name: x.grad for name, x in inputs.items()}
    return {name: None if x is None else to_host(x).astype("float64") for name, x in found.items()}


def joined(problem, comm, cuts, **options):
    """`solve` on the ranks, as one process would give it."""
    whole = {}
    for name, part in solve(problem, comm, cuts, **options).items():
        if name == "output" or name in problem.along:
            padding = [(0, 0)] * part.ndim
            padding[problem.axis] = cuts[comm.rank], cuts[-1] - cuts[comm.rank + 1]
            part = np.pad(part, padding)
        if name.startswith("final"):
            np.testing.assert_array_equal(part, comm.broadcast(part), "replicated")
        whole[name] = part if name.startswith("final") else comm.all_reduce(part)
    return whole


def compare(problem, comm, cuts, tolerance=TIGHT, **options):
    found = joined(problem, comm, cuts, **options)
    for name, wanted in solve(problem, cuts=cuts, users=options.get("users")).items():
        label = f"{type(problem).__name__} {name}, cuts {cuts}, documents {problem.edges}"
        scale = np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(found[name], wanted, 0, tolerance * scale, False, label)


def even_cuts(comm, tokens):
    return list(dist.Stretch(comm, tokens).edges)


def odd_cuts(comm, tokens):
    """Stretches that are empty or of one token, at the start, in the middle and at the end."""
    for inner in [0, 1, 1, 3], [5, 6, 6, 7], [tokens - 2, tokens - 1, tokens, tokens]:
        yield [0, *sorted(itertools.islice(itertools.cycle(inner), comm.size - 1)), tokens]
    yield [0, *[tokens] * comm.size]


@CHECKS.add
def scans_of_rows_on_any_stretches(comm):
    for kind in KINDS:
        cases = zip([even_cuts(comm, 13), *odd_cuts(comm, 13)], itertools.cycle([True, False]))
        for cuts, has_state in cases:
            compare(kind(2, 13, has_state=has_state), comm, cuts)
        compare(kind(0, 13), comm, even_cuts(comm, 13))


@CHECKS.add
def scans_of_documents_around_the_edges(comm):
    tokens = 5 * comm.size
    cuts = even_cuts(comm, tokens)
    near = ([0, *(cut + offset for cut in cuts[1:-1]), tokens] for offset in (-1, 0, 1))
    layouts = [*near, [0, 0, 2, 2, 5, 5, 5, tokens, tokens], [0, 1, tokens - 1, tokens]]
    stretch = dist.Stretch(comm, tokens)
    for kind in (*MAIN, NormedMimo):
        for edges, has_state in zip(layouts, itertools.cycle([False, True])):
            compare(kind(1, tokens, edges, has_state), comm, cuts, context=stretch)
        for odd in odd_cuts(comm, 13):
            compare(kind(1, 13, [0, 2, 2, 12, 13], True), comm, odd)


@CHECKS.add
def scans_of_heads_that_forget_within_a_stretch_or_never(comm):
    tokens = 300 * comm.size
    for kind, name in (DeltaRule, "log_decay"), (KDA, "log_decay"), (Siso, "adt"), (Mimo, "adt"):
        compare(kind(1, tokens, has_state=True, decay=1.5), comm, even_cuts(comm, tokens))
        erased = kind(1, tokens, decay=0.003)
        np.moveaxis(erased.arrays[name], (kind.axis, 3 - kind.axis), (0, 1))[
            [150, 299, 300 % tokens], [0, 1, 2]
        ] = -np.inf
        compare(erased, comm, even_cuts(comm, tokens))


@CHECKS.add
def a_summary_reads_no_further_than_its_heads_remember(comm):
    for kind in DeltaRule, KDA, Siso:
        problem = kind(1, 400 * comm.size, decay=60)
        with mock.patch.object(Reach, "take", autospec=True, side_effect=Reach.take) as spy:
            solve(problem, comm, even_cuts(comm, problem.tokens))
        blocks = {(call.args[2].start, call.args[2].stop) for call in spy.call_args_list}
        assert blocks <= {(0, 128), (272, 400)}
        assert blocks or comm.size == 1


@CHECKS.add
def scans_whose_outputs_few_ranks_use(comm):
    cuts = even_cuts(comm, 3 * comm.size)
    for kind in MAIN:
        problem = kind(1, cuts[-1], has_state=True)
        compare(problem, comm, cuts, users=[comm.size - 1])
        found = solve(problem, comm, cuts, users=[])
        assert all(found[name] is None for name in problem.arrays)


@CHECKS.add
def scans_in_low_precision_are_as_close_as_in_one_process(comm):
    tokens = 150 * comm.size
    for kind, dtype in itertools.product(MAIN, ["float32", rn.bfloat16]):
        problem = kind(1, tokens, has_state=True, decay=0.1)
        problem.arrays = {n: x.astype(dtype).astype("float64") for n, x in problem.arrays.items()}
        found = joined(problem, comm, even_cuts(comm, tokens), dtype=dtype)
        parts = solve(problem, comm, even_cuts(comm, tokens), dtype=dtype)
        plain = solve(problem, dtype=dtype)
        for name, wanted in solve(problem).items():
            error, usual = (np.linalg.norm(x[name] - wanted) for x in (found, plain))
            room = 0
            if name.startswith("final"):  # float32, with a few roundings for each rank's fold
                room = 2.0**-22 * np.linalg.norm(wanted)
            elif name not in ("output", *problem.along):  # each rank rounds its part of the sum
                rounding = 2.0**-22 if dtype == "float32" else 2.0**-8
                room = rounding * np.linalg.norm(comm.all_reduce(np.abs(parts[name])))
            assert error <= 1.5 * usual + room, (kind, dtype, name, error / usual)


@CHECKS.add
def a_spoilt_document_spoils_no_other(comm):
    tokens = 4 * comm.size
    for kind in MAIN:
        problem = kind(1, tokens, [0, 1, 2, tokens - 2, tokens - 1, tokens])
        for name in problem.along:
            np.moveaxis(problem.arrays[name], kind.axis, 0)[[1, -2]] = np.nan
        found = joined(problem, comm, even_cuts(comm, tokens))
        for name in "output", *problem.along:
            by_token = np.moveaxis(found[name], kind.axis, 0)
            assert np.isfinite(np.delete(by_token, [1, tokens - 2], 0)).all(), (kind, name)


@CHECKS.add
def scans_gather_once_each_way_whatever_the_length(comm):
    def traffic(problem, context):
        calls, sent = comm.traffic.calls.copy(), comm.traffic.bytes.copy()
        solve(problem, comm, even_cuts(comm, problem.tokens), context=context)
        return comm.traffic.calls - calls, comm.traffic.bytes - sent

    for kind in MAIN:
        rows = [traffic(kind(1, tokens), comm) for tokens in (9, 90)]
        packed = [
            traffic(kind(1, tokens, range(0, tokens + 1, 3)), dist.Stretch(comm, tokens))
            for tokens in (9, 90)
        ]
        for short, long in rows, packed:
            assert short == long
            assert short[0] == ({"all_gather": 2} if comm.size > 1 else {})


@CHECKS.add
def a_group_of_one_runs_the_plain_scan(_):
    for kind, edges in itertools.product(MAIN, [None, [0, 4, 9]]):
        problem = kind(1, 9, edges, True)
        found = solve(problem, dist.Communicator(), [0, 9], dtype="float32")
        np.testing.assert_equal(found, solve(problem, dtype="float32"))


@CHECKS.add
def scans_of_no_tokens_pass_the_state_on(comm):
    for kind in MAIN if comm.size > 1 else ():
        problem = kind(2, 0, has_state=True)
        found = joined(problem, comm, [0] * (comm.size + 1))
        for i, name in enumerate(problem.states):
            given = problem.arrays[name] % math.tau if name == "theta" else problem.arrays[name]
            np.testing.assert_array_equal(found[f"final {i}"], given)
            assert found[name].all()
        assert not solve(kind(1, 0, [0, 0]), comm, [0] * (comm.size + 1))["output"].size


@CHECKS.add
def scans_refuse_a_context_that_does_not_fit(comm):
    tokens = 3 * comm.size
    for kind in MAIN:
        problem = kind(1, 3)
        for options, message in (
            ({"context": 2}, "context is a.* int, expected a Communicator"),
            ({"context": dist.Stretch(comm, 4 * comm.size)}, "has 3 tokens, expected the 4"),
            ({"context": comm, "cu_seqlens": [0, tokens + 1]}, f"end at {tokens}"),
        ):
            with pytest.raises(ValueError, match=message):
                problem.call(dict(problem.arrays), **options)
    if comm.size > 1:
        with pytest.raises(ValueError, match="return_state is given with cu_seqlens and context"):
            ops.mamba3_siso(
                **Siso(1, 3).arrays, return_state=True, cu_seqlens=[0, tokens], context=comm
            )
        layer = nn.ShortConv(5, dtype="float64")
        assert layer(np.ones((1, 3, 5)), cu_seqlens=[0, tokens], context=comm).final_state is None
