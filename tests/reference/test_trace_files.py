"""Trace files, and `ruda-np ref trace`."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from ruda_np import models, reference
from tests.cli.support import refusal, run_cli, succeed
from tests.support.small_llama import IDS, small_llama

# Written by MLX, from a port in bfloat16 whose down_proj is 10% too large.
STORED = Path(__file__).parent / "trace_format_1"
FORMAT = {"format": "ruda_np.trace", "version": "1"}


def test_a_trace_of_format_1_opens_whole():
    trace = reference.Trace.load(STORED / "trace.safetensors")
    assert (len(trace.values), len(trace.inputs), list(trace.keywords)) == (80, 1, ["labels"])
    report = reference.compare_trace(models.load(STORED), trace)
    assert len(report.differences) == 71  # all but the loss's own gradient, and 8 of MLX's RoPE
    assert [fault.module for fault in report.faults] == ["model.layers.0.mlp.down_proj"]
    assert report.departure.error == pytest.approx(0.1, abs=0.005)


def test_a_saved_trace_comes_back_the_same(tmp_path):
    trace = reference.trace_model(small_llama("bfloat16"), IDS, labels=IDS, shift=False)
    trace.steps, trace.dtype = (10, 1), "float16"
    trace.save(tmp_path / "trace")
    loaded = reference.Trace.load(tmp_path / "trace")
    np.testing.assert_equal(vars(loaded) | {"inputs": (*loaded.inputs,)}, vars(trace))

    trace.keywords = {"cache": object()}
    with pytest.raises(ValueError, match=r"argument cache is .* expected an array or JSON"):
        trace.save(tmp_path / "trace")
    assert reference.Trace.load(tmp_path / "trace").steps == (10, 1)


ONES = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("arrays", "metadata", "message"),
    [
        ({}, {"format": "pt"}, "this is not a trace"),
        ({}, {"version": "2"}, "a newer ruda_np"),
        ({}, {"steps": "[3, 0]"}, "steps is"),
        ({}, {"steps": "3, 1"}, "not valid JSON"),
        ({}, {"dtype": "bf16"}, "'bfloat16'"),
        ({}, {"arguments": "[1]"}, "a JSON object"),
        ({"model.norm.output": ONES}, {}, "ends in :input, :output"),
        ({":output": IDS}, {}, "is I64, expected floats"),
        ({":output": ONES, ":output#0": ONES}, {}, "two names"),
        ({"1:argument": IDS}, {}, "lacks 0:argument"),
        ({":output": ONES}, {}, "cannot take the trace's arguments"),
        ({"0:argument": IDS + 99}, {}, "cannot take the trace's arguments"),
        (
            {"0:argument": np.array([[1]]), ":output": np.ones(11), ":output_grad": ONES},
            {},
            "has shape [3], expected [11]",
        ),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(arrays, metadata, message, tmp_path):
    save_file(arrays or {":output": ONES}, tmp_path / "trace", FORMAT | metadata)
    assert message in refusal("ref", "trace", tmp_path / "trace", "--model", STORED)


def test_the_command_takes_names_and_exits_by_the_verdict(tmp_path):
    outcome = run_cli("ref", "trace", STORED / "trace.safetensors", "--model", STORED)
    assert outcome.code == 1
    assert "the first module to depart is model.layers.0.mlp.down_proj" in outcome.out

    trace = reference.trace_model(models.load(STORED), IDS % 11)
    trace.values = {p._replace(module=p.module.upper()): x for p, x in trace.values.items()}
    trace.save(tmp_path / "trace")
    names = {point.module.lower(): point.module for point in trace.values}
    (tmp_path / "names.json").write_text(json.dumps(names))
    command = "ref", "trace", tmp_path / "trace", "--model", STORED, "--all"
    assert "gradient of weight" not in run_cli(*command).out
    out = succeed(*command, "--names", tmp_path / "names.json", "--skip", "model.norm")
    assert "gradient of weight" in out
    assert "model.norm " not in out
    assert "no module 'norm'" in refusal(*command, "--skip", "norm")
    assert "No such file" in refusal("ref", "trace", tmp_path / "none", "--model", STORED)
