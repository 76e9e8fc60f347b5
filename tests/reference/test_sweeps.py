"""The cases that `reference.check` runs. They are judged by their arrays, not their names."""

import itertools
import math

import numpy as np
import pytest

import ruda_np as rn
from ruda_np.autograd import trees
from ruda_np.reference import find_record
from ruda_np.reference.evaluation import named_outputs
from ruda_np.reference.listing import case_lines
from ruda_np.reference.records import OpRecord
from ruda_np.reference.selection import chosen_cases
from ruda_np.reference.sweeps import all_sweeps


def choose(op, names=None, hard=True, shapes=None, inputs=None, **options):
    record = find_record(op) if isinstance(op, str) else op
    return chosen_cases(record, names, hard, shapes or {}, inputs or {}, **options)


def swept(op, **options):
    return [case for case in choose(op, **options) if case.simpler]


def ordinary(op, **options):
    return [case for case in swept(op, **options) if not (case.hard or case.optional)]


def shape(case, name):
    value = case.arguments[name]
    return value.shape if value.shape is not None else value.draw(0, name).shape


def elements(case):
    leaves = trees.leaves(dict(case.arguments)).values()
    return sum(math.prod(leaf.shape) for leaf in leaves if hasattr(leaf, "shape"))


def run(op, arguments):
    with rn.use_backend("portable"):
        return named_outputs(find_record(op).function(**arguments))


def shrunk(case, fails):
    tries = 0
    while True:
        for smaller in case.simpler():
            tries += 1
            if fails(smaller):
                case = smaller
                break
        else:
            return case, tries


@pytest.mark.parametrize("op", all_sweeps())
def test_every_sweep_runs_and_its_names_lead_back_to_it(op):
    record, cases = find_record(op), choose(op)
    sweep = cases[len(record.cases) :]
    assert cases[: len(record.cases)] == list(record.cases)
    assert len({case.name for case in cases}) == len(cases)
    assert 8 <= len(sweep) <= 80
    assert any(case.large and not (case.hard or case.optional) for case in sweep)
    assert any(case.strided for case in sweep)
    assert all(case.optional for case in sweep if case.strided)
    hard_kinds = {case.name.rpartition(",")[2] for case in sweep if case.hard}
    assert hard_kinds == {kind.name for kind in all_sweeps()[op].hard}

    # A bold cut of each case keeps its options and its hard values, and costs little.
    for case in sweep:
        small = min([case, *itertools.islice(case.simpler(), 5)], key=elements)
        [named] = choose(op, [small.name])
        arguments = record.arguments(small)
        np.testing.assert_equal(record.arguments(named), arguments)
        for result in run(op, arguments).values():
            assert not np.isnan(result).any(), small.name


def test_the_switches_and_the_seed():
    def names(**options):
        return [case.name for case in choose("flash_attention", **options)]

    assert names(sweep=False) == [case.name for case in find_record("flash_attention").cases]
    assert not any(case.hard for case in choose("flash_attention", hard=False))
    assert names(seed=3) == names(seed=3) != names(seed=4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("op", "query", "options"),
    [
        ("attention", "q", "causal scale query_offset cu_seqlens key_mask window sinks soft_cap"),
        ("gated_delta_rule", "query", "initial_state cu_seqlens l2norm query_scale"),
        ("short_conv", "x", "bias initial_state cu_seqlens activation"),
    ],
)
def test_each_pair_of_options_meets_at_length_with_no_optional_form(op, query, options, seed):
    cases = ordinary(op, seed=seed)
    long = [case for case in cases if shape(case, query)[-2] >= 191]
    for pair in itertools.combinations(options.split(), 2):
        met = {tuple(bool(case.arguments.get(name)) for name in pair) for case in long}
        assert len(met) == (3 if pair == ("query_offset", "cu_seqlens") else 4), pair
    for name in options.split():
        shapes = [shape(case, query) for case in cases if case.arguments.get(name)]
        assert max(s[-2] for s in shapes) >= 383
        assert max(s[-1] for s in shapes) >= 64


@pytest.mark.parametrize("takes", [lambda _: True, lambda _: False])
@pytest.mark.parametrize(("op", "query"), [("flash_attention", "q"), ("gated_delta_rule", "query")])
def test_lengths_and_head_sizes_are_met_whatever_the_kernel_takes(op, query, takes):
    shapes = [shape(case, query) for case in ordinary(op, takes=takes)]
    lengths = {s[2] for s in shapes}
    assert {1, 4096, 4097} <= lengths
    for block, step in itertools.product((16, 32, 64, 128, 256), (-1, 0, 1)):
        assert any((n - step) % block == 0 and n - step >= 3 * block for n in lengths)
    assert {64, 128} <= {s[3] for s in shapes}
    assert any(s[0] > 1 and s[1] > 1 and s[2] > 128 for s in shapes)
    assert {80, 96, 256} <= {shape(case, query)[3] for case in swept(op, takes=takes)}


def test_only_the_options_that_the_kernel_takes_are_swept():
    cases = swept("flash_attention", takes=lambda name: name == "window")
    assert {name for case in cases for name in case.arguments} == {*"qkv", "causal", "window"}


def test_optional_forms_are_marked_and_meet_the_options():
    cases = swept("flash_attention")
    grouped = [case for case in cases if shape(case, "q")[1] != shape(case, "k")[1]]
    unequal = [case for case in cases if shape(case, "q")[3] != shape(case, "v")[3]]
    assert unequal
    assert all(case.optional for case in grouped + unequal)
    assert {"window", "cu_seqlens", "key_mask"} <= {k for case in grouped for k in case.arguments}


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("gated_delta_rule", {"initial_state": None, "l2norm": True}),
        ("linear", {"layout": "in_out"}),
        ("kl_terms", {"log_target": True}),
        ("rope", {"num_heads": 2, "rotary_dim": 64}),
        ("sgd_steps", {"nesterov": True}),
        ("flash_attention", {"causal": False, "query_offset": 5}),
    ],
)
def test_a_fixed_option_is_in_every_case_and_the_arrays_suit_it(op, inputs):
    cases = swept(op, inputs=inputs)
    assert len(cases) >= 10
    assert all(case.arguments[name] == value for case in cases for name, value in inputs.items())
    for case in cases[:6]:
        results = run(op, find_record(op).arguments(case))
        assert all(np.isfinite(result).all() for result in results.values())


def test_offsets_given_as_a_list_leave_no_length_to_sweep():
    assert not swept("flash_attention", inputs={"cu_seqlens": [0, 7]})


def test_limits_hold_for_the_catalogue_the_sweep_and_its_shrinking():
    limits = {"tokens": range(16, 1025, 16), "key_size": [64, 128], "group": 1}
    cases = choose("gated_delta_rule", limits=limits)
    smaller = [each for case in cases for each in case.simpler()]
    for case in cases + smaller:
        (_, heads, tokens, key_size), value = shape(case, "query"), shape(case, "value")
        assert tokens in limits["tokens"]
        assert {key_size, value[3]} <= {64, 128}
        assert value[1] == heads
    assert {16, 1024} <= {shape(case, "query")[2] for case in cases}
    assert any(shape(case, "query")[0] == 0 for case in cases)
    assert sum(case.hard for case in cases) > len(all_sweeps()["gated_delta_rule"].hard)
    assert any(case.arguments.get("cu_seqlens") for case in cases)

    kept = {case.name for case in choose("rms_norm", limits={"rows": range(1, 10)})}
    assert "plain" in kept
    assert not kept & {"many_rows", "empty_batch"}


def test_what_limits_name_is_no_longer_optional():
    cases = ordinary("gated_delta_rule", limits={"channel_decay": True, "key_size": 80})
    assert {shape(case, "log_decay")[3] for case in cases} == {80}
    assert max(shape(case, "query")[2] for case in cases) > 4000


@pytest.mark.parametrize("word", ["chunk_size", "block_size"])
def test_a_chunk_size_centres_the_edges(word):
    cases = choose("chunk_gated_delta_rule", limits={word: 40})
    plain = [case for case in cases if not (case.hard or case.optional)]
    assert {39, 40, 41, 119, 120, 121, 4097} <= {shape(case, "query")[2] for case in plain}
    assert {case.arguments.get("chunk_size") for case in cases} == {None, 40}


def test_lengths_are_cut_where_limits_make_the_rest_large():
    cases = swept("flash_attention", limits={"heads": 32, "head_size": 128})
    assert 512 <= max(shape(case, "q")[2] for case in cases) <= 1100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limits": {"head_size": 64}}, "expected sizes of rms_norm: width, rows, chunk_size"),
        ({"limits": {"width": 64.0}}, r"limits\['width'\] is 64.0, expected an integer"),
        ({"limits": {"width": []}}, r"is \[\], expected"),
        ({"limits": {"width": -1}}, "is -1, expected"),
        ({"limits": {"width": 10**30}}, "expected an integer from 0 to 2"),
        ({"limits": {"width": 2**30}}, "elements, expected at most"),
        ({"limits": {"chunk_size": 0}}, "chunk size of 0"),
        ({"limits": [64]}, "expected a dict"),
        ({"limits": {"width": 64}, "sweep": False}, "no case of rms_norm.*turn the sweep on"),
        ({"op": "rope", "limits": {"head_dim": 3}}, "limits leave no case of rope"),
        ({"op": "pad", "limits": {"width": 3}}, "pad has no named sizes"),
        ({"names": ["width=64,peaked"]}, "no case 'width=64,peaked'.*such as 'width=24'"),
        ({"names": ["width=65"], "limits": {"width": 64}}, "within the limits"),
        ({"names": ["width=999999999"]}, "elements, expected at most"),
        ({"shapes": {"x": (10**6, 10**6)}}, r"at most 2\*\*32 elements"),
        ({"shapes": {"x": 5}}, "expected a tuple of sizes"),
        ({"shapes": {"x": ("rows", 21)}}, "holds the name 'rows', expected integers"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        choose(**{"op": "rms_norm", **options})


def test_a_range_may_be_as_good_as_endless():
    cases = choose("rms_norm", limits={"width": range(8, 10**30, 8)})
    assert {576, 8192} <= {shape(case, "x")[-1] for case in cases}


def test_real_vocabularies_have_labels_at_both_ends():
    record, found = find_record("cross_entropy_terms"), {}
    for case in ordinary("cross_entropy_terms"):
        found.setdefault(shape(case, "logits")[1], set()).update(record.arguments(case)["labels"])
    for size in (32_000, 50_257, 151_936):
        assert {0, size - 1} <= found[size]


def test_documents_are_empty_short_and_long_and_end_on_beside_and_inside_chunks():
    [case] = choose("gated_delta_rule", "tokens=769,cu_seqlens")
    edges = find_record("gated_delta_rule").arguments(case)["cu_seqlens"]
    assert {0, 1} <= set(np.diff(edges))
    assert np.diff(edges).max() > 512
    assert {0, 1, 16} <= set(edges[1:] % 64)


@pytest.mark.parametrize("seed", range(3))
def test_no_option_or_tiny_size_undoes_what_a_case_is_there_for(seed):
    cases = swept("rms_norm", seed=seed)
    assert not any("eps" in case.arguments for case in cases if case.hard)
    widths = {shape(case, "x")[1] for case in cases if shape(case, "x")[0] > 1 and not case.hard}
    assert {576, 896, 2048, 4096, 4097, 5120, 8192} <= widths
    stepped = [case for case in ordinary("adamw_steps", seed=seed) if "amsgrad" in case.arguments]
    assert max(shape(case, "gradients")[0] for case in stepped) > 2


def test_an_ordinary_query_always_sees_a_key():
    for case in swept("attention", hard=False, inputs={"sinks": None}):
        if case.arguments.keys() & {"key_mask", "window"} and shape(case, "q")[2] < 1000:
            results = run("attention", find_record("attention").arguments(case))
            assert np.isfinite(results["log_sum_exp"]).all(), case.name


_DELTA_SHAPES = {
    **dict.fromkeys(("query", "key", "value"), (1, 1, 512, 64)),
    **dict.fromkeys(("beta", "log_decay"), (1, 1, 512)),
    "initial_state": (1, 1, 64, 64),
}


@pytest.mark.parametrize(
    ("op", "name", "first", "state"),
    [
        ("chunk_gated_delta_rule", "tokens=4097,initial_state", "value", "initial_state"),
        (
            "gated_delta_rule",
            "tokens=769,key_size=64,initial_state,l2norm",
            "value",
            "initial_state",
        ),
        ("gated_delta_rule", "tokens=769,channel_decay,initial_state", "value", "initial_state"),
        ("gated_delta_rule", None, "value", "initial_state"),
        ("mamba3_siso", "tokens=4097", "x", "state.ssm"),
        ("mamba3_mimo", "tokens=769,state_size=64", "x", "state.ssm"),
        ("rnn_scan", "tokens=769,h0", "gates_i", "h0"),
        ("gru_scan", "tokens=769,h0", "gates_i", "h0"),
        ("lstm_scan", "tokens=769,c0", "gates_i", "c0"),
    ],
)
def test_the_first_tokens_and_the_state_count_at_the_end(op, name, first, state):
    record = find_record(op)
    case = choose(op, name, shapes=None if name else _DELTA_SHAPES)[0]
    axis = record.time_axes[first]

    def last_outputs(path="", index=()):
        arguments = record.arguments(case)
        if path:
            trees.arrays(arguments)[path][index] *= -1
        return np.take(next(iter(run(op, arguments).values())), range(-16, 0), axis)

    exact = last_outputs()
    for changed in (
        last_outputs(first, (*[slice(None)] * axis, slice(32))),
        last_outputs(state, ...),
    ):
        assert np.linalg.norm(changed - exact) > 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("op", ["sgd_steps", "adamw_steps", "muon_steps"])
def test_an_update_is_large_beside_the_weight_unless_the_scale_is_real(op):
    record = find_record(op)
    cases = swept(op, hard=False)
    assert any("real_scale" in case.name for case in cases)
    assert max(shape(case, "gradients")[0] for case in cases) == 40
    for case in cases:
        arguments = record.arguments(case)
        before = arguments["weight"].copy()
        if "real_scale" in case.name:
            assert np.abs(before).max() < 0.12
            assert np.abs(arguments["gradients"]).max() < 0.01
        elif elements(case) < 300_000:
            update = run(op, arguments)["weight"] - before
            assert np.linalg.norm(update) > 0.1 * np.linalg.norm(before), case.name


def test_a_failure_shrinks_to_its_cause_within_the_tries():
    def fails(case):
        return shape(case, "query")[2] > 130 and "cu_seqlens" in case.arguments

    name = "tokens=4097,key_size=128,heads=4,group=2,initial_state,cu_seqlens,l2norm,huge_gates"
    small, tries = shrunk(*choose("gated_delta_rule", name), fails)
    assert small.name == "tokens=131,heads=1,cu_seqlens"
    assert tries <= 70
    assert not small.hard
    assert not small.optional


def test_shapes_give_the_ordinary_case_and_each_hard_kind():
    record, shapes = find_record("layer_norm"), {"x": (2, 5, 4096), "weight": (4096,)}
    cases = choose("layer_norm", shapes=shapes)
    x = {case.name: record.arguments(case)["x"] for case in cases}
    assert [case.hard for case in cases] == [False, *[True] * 6]
    assert all(case.large and x[case.name].shape == shapes["x"] for case in cases)
    assert abs(x["own"].mean()) < 1
    assert x["own,large_offset"].mean() > 50
    assert (x["own,tiny_values"] ** 2).mean() < 1e-5
    assert not x["own,zero_rows"][0, 1].any()
    for options in {"hard": False}, {"sweep": False}:
        assert [case.name for case in choose("layer_norm", shapes=shapes, **options)] == ["own"]


@pytest.mark.parametrize("op", all_sweeps())
def test_the_draws_serve_the_shapes_of_the_catalogue(op):
    record = find_record(op)
    for listed in record.cases[:3]:
        arguments = record.arguments(listed)
        shapes = {name: x.shape for name, x in arguments.items() if trees.is_array(x)}
        others = {name: x for name, x in arguments.items() if name not in shapes}
        for case in choose(op, shapes=shapes, inputs=others):
            drawn = record.arguments(case)
            assert {name: drawn[name].shape for name in shapes} == shapes
            assert run(op, drawn)


def test_a_case_at_shapes_shrinks_and_keeps_its_rank_and_its_limits():
    shapes = dict.fromkeys("qkv", (8, 128, 128))
    options = {"shapes": shapes, "inputs": {"causal": True}, "limits": {"head_size": [64, 128]}}
    small, _ = shrunk(choose("flash_attention", **options)[1], lambda c: shape(c, "q")[1] > 40)
    assert shape(small, "q") == (1, 41, 64)
    assert shape(*choose("flash_attention", small.name, **options), "q") == (1, 41, 64)


def test_a_users_draw_is_left_alone_by_hard_values():
    def ones(rng, shape):
        return np.ones(shape, np.float32)

    record, shapes = find_record("add_rms_norm"), {"x": (4, 8), "branch": (4, 8), "weight": (8,)}
    cases = choose("add_rms_norm", shapes=shapes, inputs={"x": ones})
    assert "own,large_offset" not in [case.name for case in cases]
    assert len(cases) > 1
    assert all((record.arguments(case)["x"] == 1).all() for case in cases)
    [case, *_] = choose("add_rms_norm", shapes=shapes, inputs={"x": lambda rng, _: np.ones(3)})
    with pytest.raises(ValueError, match=r"gave the shape \[3\], expected \[4, 8\]"):
        record.arguments(case)


def softmax(x, weight, labels, bend=None):
    """It has an op's name, but is not that op."""
    return (x * weight)[np.arange(len(x)), labels]


FORMULA = OpRecord(softmax, [])
_NAMED = {"x": ("rows", "width"), "weight": ("width",), "labels": ("rows",)}
_INPUTS = {"labels": lambda rng, shape: rng.integers(2, size=shape), "bend": np.tanh}


def test_a_formulas_named_sizes_are_swept_cheaply():
    cases = choose(FORMULA, shapes=_NAMED, inputs=_INPUTS, limits={"width": range(2, 9999, 2)})
    assert 10 <= len(cases) <= 24
    assert len({case.name.rpartition(",")[2] for case in cases if case.hard}) == 4
    assert any(case.strided for case in cases)
    sizes = [shape(case, "x") for case in cases]
    assert max(rows for rows, _ in sizes) == 1025
    assert max(width for _, width in sizes) == 4096
    assert all(rows * width <= 2**19 and width % 2 == 0 for rows, width in sizes)
    for case in cases:
        arguments = FORMULA.arguments(case)
        assert arguments["bend"] is np.tanh
        assert set(arguments["labels"]) <= {0, 1}
        assert softmax(**arguments).shape == shape(case, "labels")
    small, _ = shrunk(cases[-1], lambda case: shape(case, "x")[0] > 20)
    assert small.name == "rows=21,width=2"


def test_a_fixed_size_of_a_formula_bounds_the_named_ones():
    shapes = {"x": ("rows", 4096), "weight": (4096,), "labels": ("rows",)}
    rows = [shape(case, "x")[0] for case in choose(FORMULA, shapes=shapes, inputs=_INPUTS)]
    assert 64 < max(rows) <= 128


def test_a_formula_at_fixed_shapes():
    shapes = {"x": (6, 8), "weight": (8,), "labels": (6,)}
    cases = choose(FORMULA, shapes=shapes, inputs=_INPUTS)
    assert [case.name for case in cases[:3]] == ["own", "own,strided", "own,large_values"]
    assert shape(shrunk(cases[0], lambda case: shape(case, "x")[0] > 2)[0], "x") == (3, 8)
    with pytest.raises(ValueError, match="inputs fixes labels, whose shape is swept"):
        choose(FORMULA, shapes=_NAMED, inputs={"labels": np.zeros(6, int)})


def test_the_listing_names_the_limits_the_options_and_the_hard_values():
    lines = [" ".join(line.split()) for line in case_lines(find_record("gated_delta_rule"))]
    assert "key_size limit 16, 32, 64, 128; may be refused: 80, 96, 256" in lines
    assert "l2norm default, True" in lines
    assert any(line.startswith("hard values strong_decay, huge_gates") for line in lines)
