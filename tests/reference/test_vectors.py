import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import ruda_np as rn
from ruda_np import ops, reference
from ruda_np.reference.expectations import expect
from ruda_np.reference.stored_answers import answer_tensors, read_answer
from ruda_np.reference.vector_files import encode_vector, read_vector
from tests.cli.support import refusal, run_cli, snapshot, succeed

PLAIN = "linear/plain.safetensors"
FORMAT_1, FORMAT_2 = (Path(__file__).with_name(f"format_{n}") for n in (1, 2))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    succeed("ref", "export", "--op", "linear", "--dtype", "float32", "--out", folder)
    return folder


@pytest.fixture
def expected(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "expected")


@pytest.fixture
def candidate(exported, tmp_path):
    """What another stack would write, from the files alone."""
    for path in exported.rglob("*.safetensors"):
        given = load_file(path)
        flipped = json.loads(metadata(path)["options"]).get("layout") == "in_out"
        x, grad = given["in.x"], given["cotangent.output"]
        weight = given["in.weight"].T if flipped else given["in.weight"]
        rows = grad.reshape(-1, len(weight))
        dweight = rows.T @ x.reshape(-1, x.shape[-1])
        results = {
            "out.output": x @ weight.T + given.get("in.bias", 0),
            "grad.x": grad @ weight,
            "grad.weight": dweight.T.copy() if flipped else dweight,
            "grad.bias": rows.sum(0),
        }
        target = tmp_path / "candidate" / path.relative_to(exported)
        target.parent.mkdir(parents=True, exist_ok=True)
        save_file(results, target)
    return tmp_path / "candidate"


def metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def rewrite(path, changes=(), **new_metadata):
    arrays = {k: v for k, v in {**load_file(path), **dict(changes)}.items() if v is not None}
    save_file(arrays, path, {**(metadata(path) or {}), **new_metadata})


def test_an_honest_stack_agrees(expected, candidate):
    (expected / "linear/._plain.safetensors").write_bytes(b"left by macOS")
    assert "PASSED: 5 of 5" in succeed("ref", "compare", expected, candidate)


def answer(folder, target, compute):
    """Writes what `compute` makes of each file's tensors and options."""
    for path in folder.rglob("*.safetensors"):
        results = compute(load_file(path), json.loads(metadata(path)["options"]))
        (target / path.parent.name).mkdir(parents=True, exist_ok=True)
        contiguous = {key: np.array(x, order="C") for key, x in results.items()}
        save_file(contiguous, target / path.relative_to(folder))
    return target


def export(folder, *flags):
    succeed("ref", "export", "--out", folder, *flags)
    return sorted(folder.rglob("*.safetensors"))


def test_inputs_are_exact_in_the_dtype_and_answers_are_float32(tmp_path):
    flags = "--op", "gated_delta_rule", "--dtype", "bfloat16", "--no-hard"
    export(tmp_path, *flags)
    arrays = load_file(tmp_path / "gated_delta_rule/plain.safetensors")
    dtypes = {key: array.dtype for key, array in arrays.items()}
    assert dtypes["in.query"] == dtypes["cotangent.output"] == rn.bfloat16
    assert dtypes["in.log_decay"] == dtypes["cotangent.final_state"] == np.float32
    assert {dtypes[k] for k in dtypes if not k.startswith(("in.", "cot"))} == {np.dtype("f4")}
    assert "remainder.out.output" not in arrays


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("op", ["exp", "adamw_steps", "top_k", "cross_entropy_terms", "mul"])
def test_a_file_keeps_the_answers_the_budgets_and_the_updates(op, dtype, tmp_path):
    record = reference.find_record(op)
    reference.export_vectors(tmp_path, op, dtype=dtype)
    for case in record.cases:
        found = read_vector(tmp_path / op / f"{case.name}.safetensors").expectation
        due = expect(record, case.name, record.arguments(case, dtype), np.dtype(dtype))
        assert list(found.expected) == list(due.expected)
        np.testing.assert_equal(found.starts, due.starts)
        for key, values in due.expected.items():
            kept, budget = (np.broadcast_to(e.budgets[key], values.shape) for e in (found, due))
            finite, in_range = np.isfinite(values), budget < 1e38
            np.testing.assert_array_equal(found.expected[key][~finite], values[~finite])
            assert (
                abs(found.expected[key][finite] - values[finite]) <= budget[finite] / 1000
            ).all()
            assert (kept >= budget)[in_range].all()
            np.testing.assert_allclose(kept[in_range], budget[in_range], rtol=1e-6, atol=2e-45)


def test_values_beyond_float32_are_kept_and_their_budgets_pass_nothing():
    values = np.array([1e60, -3.41e38, np.pi, 1e-60, np.inf, np.nan])
    tensors = answer_tensors("out.y", values, np.nan_to_num(abs(values)) * 1e-6, narrow=True)
    assert all(array.dtype != np.float64 for array in tensors.values())
    assert tensors["out.y"][:2].tolist() == [np.inf, -np.inf]
    found, budget = read_answer("out.y", tensors)
    np.testing.assert_array_equal(found, values)
    assert np.isfinite(budget).all()


def test_a_budget_has_length_1_where_it_is_constant():
    by_row = np.broadcast_to(np.array([[[1.0], [2.0]]]), (3, 2, 40))
    stored = answer_tensors("out.y", np.zeros((3, 2, 40)), by_row, narrow=True)
    assert stored["budget.out.y"].tolist() == [[[1.0], [2.0]]]


def test_a_harness_can_judge_by_the_documented_rule(expected, candidate):
    given, found = load_file(expected / PLAIN), load_file(candidate / PLAIN)

    def passes(key, values):
        error = (values - given[key]) - given.get(f"remainder.{key}", 0)
        return (abs(error) <= given[f"budget.{key}"]).all()

    assert all(passes(key, values) for key, values in found.items())
    assert not any(passes(key, values * np.float32(1.0001)) for key, values in found.items())


def test_a_step_that_does_nothing_fails_in_bfloat16(tmp_path):
    shapes = "--shape", "weight=64,64", "--shape", "gradients=3,64,64"
    export(tmp_path / "a", "--op", "adamw_steps", "--dtype", "bfloat16", *shapes)
    idle = answer(tmp_path / "a", tmp_path / "b", lambda t, _: t | {"out.weight": t["in.weight"]})
    outcome = run_cli("ref", "compare", tmp_path / "a", idle)
    assert (outcome.code, "its update is 0" in outcome.out) == (1, True)


ATTENTION = ("--op", "flash_attention", "--shape", "q=1,2,24,16")
ATTENTION += ("--shape", "k=[1, 2, 40, 16]", "--shape", "v=1x2x40x8")


def test_shapes_and_options_are_exported_and_diagnosed(tmp_path):
    options = "--option", "causal=true", "--option", "window=30", "--option", "scale=.5"
    [path] = export(tmp_path / "a", *ATTENTION, *options)
    assert load_file(path)["out.output"].shape == (1, 2, 24, 8)
    assert json.loads(metadata(path)["options"]) == {"causal": True, "window": 30, "scale": 0.5}

    def at_offset(offset):
        def attend(tensors, options):
            q, k, v = (tensors[f"in.{name}"] for name in "qkv")
            return {"out.output": ops.flash_attention(q, k, v, **options, query_offset=offset)}

        found = answer(tmp_path / "a", tmp_path / "b", attend)
        return reference.compare_vectors(tmp_path / "a", found, gradients=False)

    assert at_offset(0).passed
    [convention] = at_offset(16).diagnosis
    assert "bottom right" in convention


@pytest.mark.parametrize(
    ("text", "value"),
    [("causal=False", False), ("causal=TRUE", True), ("window=none", None), ("scale = 1e-1", 0.1)],
)
def test_options_are_read_as_people_type_them(tmp_path, text, value):
    [path] = export(tmp_path, *ATTENTION, "--option", text)
    assert read_vector(path).arguments()[text.partition("=")[0].strip()] == value


def test_options_may_be_several_numbers_or_text(tmp_path):
    [path, *_] = export(tmp_path / "a", "--op", "adam_steps", "--option", "betas=0.8,0.9")
    assert read_vector(path).arguments()["betas"] == (0.8, 0.9)
    [path, *_] = export(tmp_path / "b", "--op", "gelu", "--option", "approximate=none")
    assert read_vector(path).arguments()["approximate"] == "none"
    shapes = [flag for name in "qkv" for flag in ("--shape", f"{name}=1,1,9,4")]
    [path] = export(tmp_path / "c", *ATTENTION[:2], *shapes, "--option", "cu_seqlens=0,4,9")
    assert load_file(path)["in.cu_seqlens"].tolist() == [0, 4, 9]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--shape", "q"), "--shape names q twice"),
        (("--shape", "sinks=2,-1"), "expected the form q=1,8,4096,64"),
        (("--shape", "x=3"), "expected array arguments of flash_attention(q, k, v"),
        (("--option", "causal"), "--option is 'causal', expected the form causal=true"),
        (("--option", "causal=no"), "causal is 'no', expected true or false"),
        (("--option", "casual=true"), "unexpected keyword argument 'casual'"),
        (("--option", "window=0"), "window is 0"),
        (("--limit", "head_size=big"), "expected the form head_size=64,128"),
        (("--format", "3"), "--format"),
    ],
)
def test_a_bad_export_is_refused_and_loses_nothing(tmp_path, flags, words):
    export(tmp_path, *ATTENTION)
    before = snapshot(tmp_path)
    assert words in refusal("ref", "export", "--out", tmp_path, "--overwrite", *ATTENTION, *flags)
    assert snapshot(tmp_path) == before


def test_an_option_that_a_later_case_refuses_replaces_nothing(tmp_path):
    export(tmp_path, "--op", "muon_steps", "--no-hard")
    before = snapshot(tmp_path)
    again = "ref", "export", "--out", tmp_path, "--overwrite"
    assert "dampening" in refusal(*again, "--op", "muon_steps", "--option", "nesterov=true")
    assert "beta" in refusal(*again, "--op", "muon_steps", "--option", "beta=0.9")
    assert "expected an op's name" in refusal(*again, "--option", "nesterov=true")
    assert snapshot(tmp_path) == before


def test_a_sweep_keeps_to_the_limits(tmp_path):
    limits = "--limit", "head_size=8,16", "--limit", "tokens=1..70"
    paths = export(tmp_path, "--op", "flash_attention", "--dtype", "bfloat16", "--sweep", *limits)
    shapes = [load_file(path)["in.q"].shape for path in paths]
    assert {shape[-1] for shape in shapes} == {8, 16}
    assert 64 < max(shape[-2] for shape in shapes) <= 70
    assert reference.compare_vectors(tmp_path, tmp_path).passed


def test_tf32_products_pass_only_their_own_vectors(tmp_path):
    def product(tensors, _):
        x, weight = (tensors[f"in.{name}"].view(np.uint32) & 0xFFFFE000 for name in ("x", "weight"))
        return {"out.output": x.view(np.float32) @ weight.view(np.float32).T}

    reports = {}
    for dtype in "float32", "tf32":
        shapes = "--shape", "x=16,64", "--shape", "weight=32,64"
        export(tmp_path / dtype, "--op", "linear", "--dtype", dtype, *shapes)
        found = answer(tmp_path / dtype, tmp_path / "found", product)
        reports[dtype] = reference.compare_vectors(tmp_path / dtype, found, gradients=False)
    assert (reports["tf32"].passed, reports["tf32"].cases[0].dtype) == (True, "tf32")
    assert (reports["float32"].passed, "TF32" in reports["float32"].diagnosis[0]) == (False, True)


def test_a_comparison_of_empty_tensors_alone_does_not_pass(tmp_path):
    export(tmp_path, "--op", "relu", "--shape", "x=0,4")
    outcome = run_cli("ref", "compare", tmp_path, tmp_path)
    assert (outcome.code, "no value was compared" in outcome.out) == (1, True)


def test_a_vector_of_another_function_under_our_name_gets_no_diagnosis(tmp_path):
    silu = reference.find_record("silu")
    arguments = silu.arguments(silu.cases[0], "float32")
    expectation = replace(expect(silu, "own", arguments, np.dtype("float32")), op="gelu")
    (tmp_path / "a/gelu").mkdir(parents=True)
    (tmp_path / "a/gelu/own.safetensors").write_bytes(encode_vector(arguments, expectation, 0))
    erf = {"out.output": ops.gelu(arguments["x"], approximate="none")}
    found = answer(tmp_path / "a", tmp_path / "b", lambda *_: erf)
    report = reference.compare_vectors(tmp_path / "a", found, gradients=False)
    assert (report.passed, report.diagnosis) == (False, [])


def test_every_op_exports_vectors_that_read_back(record, tmp_path):
    reference.export_vectors(tmp_path, [record.name], dtype="float16")
    report = reference.compare_vectors(tmp_path, tmp_path)
    assert report.passed, report
    assert len(report.cases) == len(record.cases)


def test_a_seed_decides_the_vectors(exported, tmp_path):
    for seed in (0, 1):
        reference.export_vectors(tmp_path / str(seed), ["linear"], seed=seed)
    assert (tmp_path / "0" / PLAIN).read_bytes() == (exported / PLAIN).read_bytes()
    assert (load_file(tmp_path / "1" / PLAIN)["in.x"] != load_file(exported / PLAIN)["in.x"]).all()


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2])
def test_stored_vectors_still_open(folder):
    vector = read_vector(folder / PLAIN)
    x, weight, bias = (vector.arguments()[name].astype(float) for name in ("x", "weight", "bias"))
    found = vector.expectation.expected["out.output"]
    np.testing.assert_allclose(found, x @ weight.T + bias, rtol=1e-12)
    report = reference.compare_vectors(folder, folder)
    assert report.passed
    for text in str(report), report.to_json():
        assert ("Export them again" in text) == (folder == FORMAT_1)


def test_format_1_is_still_written_and_diagnosed(tmp_path):
    export(tmp_path / "a", "--op", "linear", "--op", "gelu", "--format", "1", "--no-hard")
    old, new = load_file(FORMAT_1 / PLAIN), load_file(tmp_path / "a" / PLAIN)
    assert {k: x.dtype for k, x in new.items() if k.startswith(("out.", "grad."))} == {
        k: x.dtype for k, x in old.items() if k.startswith(("out.", "grad."))
    }
    assert new.keys() == old.keys()
    written = metadata(tmp_path / "a" / PLAIN)
    assert (written.keys(), written["version"]) == (metadata(FORMAT_1 / PLAIN).keys(), "1")
    assert all(0 < budget < 1e-4 for budget in json.loads(written["budgets"]).values())

    def sigmoid_form(tensors, _):
        return {"out.output": tensors["in.x"] / (1 + np.exp(-1.702 * tensors["in.x"]))}

    found = answer(tmp_path / "a", tmp_path / "b", sigmoid_form)
    report = reference.compare_vectors(tmp_path / "a", found, op_names="gelu", gradients=False)
    assert report.diagnosis == ["GELU as x·sigmoid(1.702x)"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda dx: dx * 1.01, "1.01 times the expected"),
        (lambda dx: dx * np.nan, "is nan where"),
        (lambda dx: dx.T.copy(), "has shape [5, 3], expected [3, 5]"),
        (lambda dx: None, "is missing"),
    ],
)
def test_a_mismatch_names_the_file_and_key(expected, candidate, tmp_path, change, words):
    rewrite(candidate / PLAIN, {"grad.x": change(load_file(candidate / PLAIN)["grad.x"])})
    files = "--report", tmp_path / "report.json"
    outcome = run_cli("ref", "compare", expected, candidate, *files)
    [line] = [line for line in outcome.out.splitlines() if "FAIL:" in line]
    assert (outcome.code, line.split()[:2], words in line) == (1, [PLAIN, "grad.x"], True)
    assert json.loads(files[1].read_text())["passed"] is False
    assert "pass --overwrite" in refusal("ref", "compare", expected, candidate, *files)
    succeed("ref", "compare", expected, candidate, "--no-gradients")


def test_a_missing_file_is_a_mismatch(expected, candidate):
    (candidate / PLAIN).unlink()
    outcome = run_cli("ref", "compare", expected, candidate)
    assert outcome.code == 1
    assert f"{candidate / PLAIN} is missing" in outcome.out


def test_wrong_keys_are_a_mismatch_even_with_nothing_to_draw(expected, candidate, tmp_path):
    for path in candidate.rglob("*.safetensors"):
        save_file({"output": np.zeros(1)}, path)
    outcome = run_cli("ref", "compare", expected, candidate, "--error-map", tmp_path / "map.png")
    assert (outcome.code, (tmp_path / "map.png").exists()) == (1, True)


@pytest.mark.parametrize(
    ("arrays", "new_metadata", "words"),
    [
        ({"out.output": np.zeros((3, 7))}, {}, "out.output fails its checksum"),
        ({"grad.x": None}, {}, "grad.x is missing"),
        ({}, {"version": "3"}, "version '3', expected 1 or 2"),
        ({}, {"version": "1"}, "budgets is missing"),
        ({}, {"call": '{"x": {"array": "y"}}'}, "no argument of this file"),
        ({}, {"updates": '{"out.output": "in.x"}'}, "expected an input in the shape of that"),
        ({}, {"unsaved": "3"}, "unsaved is 3"),
        ({}, {"products": "fp8"}, "products is 'fp8'"),
        ({}, {"time_axes": '{"grad.x": 5}'}, "time_axes: grad.x is 5, expected an"),
        ({}, {"options": "["}, "options is not valid JSON"),
    ],
)
def test_a_damaged_vector_names_the_file_and_key(expected, candidate, arrays, new_metadata, words):
    rewrite(expected / PLAIN, arrays, **new_metadata)
    message = refusal("ref", "compare", expected, candidate)
    assert str(expected / PLAIN) in message
    assert words in message


@pytest.mark.parametrize(
    ("key", "array", "words"),
    [
        ("budget.out.output", None, "budget.out.output is missing"),
        ("budget.out.output", np.ones((2, 1), np.float32), "one that broadcasts to [3, 7]"),
        ("budget.out.output", np.full((1, 1), np.nan, np.float32), "expected numbers from 0"),
        ("remainder.out.output", np.ones(7, np.float32), "in the shape of out.output"),
    ],
)
def test_a_vector_from_another_writer_is_checked(expected, candidate, key, array, words):
    rewrite(expected / PLAIN, {key: array})
    sums = {name: zlib.crc32(x.tobytes()) for name, x in load_file(expected / PLAIN).items()}
    rewrite(expected / PLAIN, crc32=json.dumps(sums))
    assert words in refusal("ref", "compare", expected, candidate)


def test_format_1_needs_a_budget_for_each_tensor(tmp_path):
    copy = shutil.copytree(FORMAT_1, tmp_path / "copy")
    rewrite(copy / PLAIN, budgets='{"out.output": 1}')
    assert "budgets: grad.bias is missing, expected a" in refusal("ref", "compare", copy, copy)


def test_unusable_input(expected, candidate, tmp_path):
    assert "comes first" in refusal("ref", "compare", candidate, expected)
    assert "has no .safetensors files" in refusal("ref", "compare", tmp_path / "no", candidate)
    assert "none of the expected files" in refusal("ref", "compare", expected, tmp_path / "no")
    assert "no vectors of 'gelu'" in refusal("ref", "compare", expected, candidate, "--op", "gelu")
    assert "exists" in refusal("ref", "export", "--op", "linear", "--out", expected)
    assert "did you mean linear" in refusal(
        "ref", "export", "--op", "liner", "--out", tmp_path / "no"
    )
    assert not (tmp_path / "no").exists()
    (candidate / PLAIN).write_bytes((candidate / PLAIN).read_bytes()[:-1])
    assert f"{candidate / PLAIN} is cut short" in refusal("ref", "compare", expected, candidate)


@given(st.data())
def test_no_changed_byte_crashes_the_reader_or_alters_an_answer(exported, tmp_path_factory, data):
    content = bytearray((exported / PLAIN).read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path = tmp_path_factory.mktemp("fuzz") / "changed.safetensors"
    path.write_bytes(content)
    try:
        found = read_vector(path).expectation.expected
    except reference.VectorError:
        return
    np.testing.assert_equal(found, read_vector(exported / PLAIN).expectation.expected)


def test_list_shows_ops_and_cases():
    assert {line.split()[0] for line in succeed("ref", "list").splitlines()[1:]} == set(
        reference.all_records()
    )
    assert "x [3, 5], weight [7, 5], bias [7]" in succeed("ref", "list", "--op", "linear")


def test_overwriting_removes_the_older_vectors_of_those_ops_and_nothing_else(expected):
    succeed("ref", "export", "--op", "relu", "--no-hard", "--out", expected)
    others = {*expected.glob("relu/*"), expected / "linear/mine.safetensors"}
    save_file({"out.output": np.zeros(1)}, expected / "linear/mine.safetensors")
    shutil.copy(expected / PLAIN, expected / "linear/case_of_an_older_release.safetensors")
    written = reference.export_vectors(expected, "linear", hard=False, overwrite=True)
    assert set(expected.glob("*/*")) == {*written, *others}
