import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import ruda_np as rn
from ruda_np import reference
from ruda_np.reference.vector_files import read_vector
from tests.cli.support import refusal, run_cli, succeed

PLAIN = "linear/plain.safetensors"
FORMAT_1 = Path(__file__).with_name("format_1")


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


def test_inputs_are_exact_in_the_dtype_and_answers_are_float64(tmp_path):
    [first, *_] = reference.export_vectors(tmp_path, ["gated_delta_rule"], dtype="bfloat16")
    dtypes = {key: array.dtype for key, array in load_file(first).items()}
    assert dtypes["in.query"] == dtypes["cotangent.output"] == rn.bfloat16
    assert dtypes["in.log_decay"] == dtypes["cotangent.final_state"] == np.float32
    assert {dtypes[key] for key in dtypes if key.startswith(("out.", "grad."))} == {np.dtype(float)}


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


def test_vectors_of_format_1_still_open():
    vector = read_vector(FORMAT_1 / PLAIN)
    x, weight, bias = (vector.inputs[name].astype(float) for name in ("x", "weight", "bias"))
    np.testing.assert_allclose(vector.expectation.expected["out.output"], x @ weight.T + bias)
    assert reference.compare_vectors(FORMAT_1, FORMAT_1).passed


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


def test_files_are_diagnosed_too(tmp_path):
    for path in reference.export_vectors(tmp_path / "a", ["gelu"], hard=False):
        (tmp_path / "b/gelu").mkdir(parents=True, exist_ok=True)
        x = load_file(path)["in.x"].astype(float)
        save_file({"out.output": x / (1 + np.exp(-1.702 * x))}, tmp_path / "b/gelu" / path.name)
    report = reference.compare_vectors(tmp_path / "a", tmp_path / "b", gradients=False)
    assert report.diagnosis == ["GELU as x·sigmoid(1.702x)"]


@pytest.mark.parametrize(
    ("arrays", "new_metadata", "words"),
    [
        ({"out.output": np.zeros((3, 7))}, {}, "out.output fails its checksum"),
        ({"grad.x": None}, {}, "grad.x is missing"),
        ({}, {"version": "2"}, "version '2', expected 1"),
        ({}, {"budgets": '{"out.output": 1}'}, "budgets: grad.bias is missing, expected a"),
        ({}, {"time_axes": '{"grad.x": 5}'}, "time_axes: grad.x is 5, expected an"),
        ({}, {"options": "["}, "options is not valid JSON"),
    ],
)
def test_a_damaged_vector_names_the_file_and_key(expected, candidate, arrays, new_metadata, words):
    rewrite(expected / PLAIN, arrays, **new_metadata)
    message = refusal("ref", "compare", expected, candidate)
    assert str(expected / PLAIN) in message
    assert words in message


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
