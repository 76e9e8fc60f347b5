"""`compare_trace` on ports that need no other framework: our own layers, and NumPy."""

import re

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import nn, ops, reference
from tests.support.small_llama import IDS, faulty_modules, small_llama

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 5, 64)).astype(np.float32)


def changed(module, change):
    module.wrap_calls(lambda call, *args, **kwargs: change(call(*args, **kwargs)))


def compared(ours, port, *inputs, **keywords):
    return reference.compare_trace(ours, reference.trace_model(port, *inputs, **keywords))


def test_each_fault_is_named_at_its_own_module_and_no_other():
    ours, port = small_llama("bfloat16"), small_llama("bfloat16")
    clean = compared(ours, port, IDS, labels=IDS)
    assert clean.passed, clean
    assert "what differs is bfloat16 rounding" in str(clean)
    margins = re.findall(r"a fault could pass below ([\d.]+)% of a row", str(clean))
    assert [1.5 < float(margin) < 5 for margin in margins] == [True, True]
    assert "with no counterpart" not in str(clean)

    first, second, third = port.model.layers
    first.self_attn.rotary = nn.Rotary(500.0)
    one_token = np.where(np.arange(11)[:, None] == 6, 1.1, 1).astype(rn.bfloat16)
    changed(second.mlp.up_proj, lambda y: y * one_token)
    changed(third.input_layernorm, lambda y: y + 0.1 * (y - y.detach()))
    report = compared(ours, port, IDS, labels=IDS)
    assert [(fault.module, fault.difference.point.is_forward) for fault in report.faults] == [
        ("model.layers.0.self_attn", True),
        ("model.layers.1.mlp.up_proj", True),
        ("model.layers.2.input_layernorm", False),
    ]
    assert report.faults[1].token == 6
    assert report.faults[1].difference.error == pytest.approx(0.1, abs=0.01)
    assert "and 2 more depart. This is more than bfloat16 rounding" in str(report)


class Residual(nn.Module):
    def __init__(self, share=1.0):
        rn.manual_seed(0)
        self.branch, self.share = nn.Linear(64, 64, init_std=0.01), share

    def forward(self, x):
        return x + self.branch(x) * self.share


def test_a_residual_stream_does_not_hide_a_small_branch():
    x = X.astype(rn.bfloat16)
    assert compared(Residual(), Residual().to("bfloat16"), x)
    (fault,) = compared(Residual(), Residual(1.05).to("bfloat16"), x).faults
    assert (fault.module, fault.difference.point.what) == ("", "output")
    assert fault.detail.startswith("the branch is added 1.0")
    assert fault.difference.error == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize("channels", [np.s_[:1], np.s_[1:]], ids=["massive", "ordinary"])
def test_a_massive_activation_hides_no_fault_in_its_token(channels):
    x = X.copy()
    x[0, 0, 0] = 3e4
    y = x.copy()
    y[0, 0, channels] *= 1.06
    recorder = reference.Recorder()
    recorder.output("", y.astype(rn.bfloat16))
    (fault,) = reference.compare_trace(nn.Identity(), recorder.trace(x)).faults
    assert fault.detail == "1 of 15 rows, first at token 0 of sequence 0"


def test_a_wrong_scale_below_the_noise_of_the_rows_is_found():
    """Sharp softmax rows move by several percent under rounding, but not all one way."""
    x = (4 * RNG.normal(size=(8, 64, 64))).astype(rn.bfloat16)
    port = nn.Softmax(-1)
    assert compared(nn.Softmax(-1), port, x)
    changed(port, lambda y: y * 1.03)
    (fault,) = compared(nn.Softmax(-1), port, x).faults
    assert fault.detail.startswith("1.03")


class ReversedExperts(nn.Module):
    """The same layer with its experts in the other order, so that it breaks ties the other way."""

    def __init__(self, layer, top_k):
        self.inner = nn.MoE(64, 16, 8, top_k)
        self.inner.load_state_dict({k: v[::-1].copy() for k, v in layer.state_dict().items()})

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("top_k", [1, 2])
def test_a_router_may_break_ties_its_own_way_and_no_more(top_k):
    ours = nn.MoE(64, 16, 8, top_k).to("bfloat16")
    ours.gate.weight.data[1::2] = ours.gate.weight.data[::2]
    ours.gate.weight.data[2] = ours.gate.weight.data[0]
    x, port = X.astype(rn.bfloat16), ReversedExperts(ours, top_k).to("bfloat16")
    assert np.abs(ours(x) - port(x)).max() > 0.05
    assert (report := compared(ours, port, x)), report
    assert max(margin.typical_row for margin in report.margins.values()) < 0.1
    assert not compared(ours, ReversedExperts(ours, top_k + 1).to("bfloat16"), x)


@pytest.mark.parametrize(
    "layout",
    [
        lambda y: y.swapaxes(0, 1),
        lambda y: y.reshape(-1, 64),
        lambda y: y.swapaxes(0, 1).reshape(-1, 64),
        lambda y: y.reshape(4, 4, 8, 8).swapaxes(1, 2),
        lambda y: y.swapaxes(1, 2),
    ],
)
@pytest.mark.parametrize("wrong", [False, True])
def test_other_layouts_are_paired_even_where_shapes_do_not_tell(layout, wrong):
    ours = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh())
    x, recorder = RNG.normal(size=(4, 4, 64)).astype(np.float32), reference.Recorder()
    hidden = x @ ours[0].weight.data.T * (1 + 0.01 * wrong)
    recorder.output("0", layout(hidden))
    recorder.output("", np.tanh(hidden))
    report = reference.compare_trace(ours, recorder.trace(x))
    assert (faulty_modules(report), report.unmatched) == ({"0"} if wrong else set(), ["1"])


class Twice(nn.Module):
    def __init__(self, recomputes=False):
        rn.manual_seed(0)
        self.layer, self.recomputes = nn.Linear(64, 64), recomputes

    def forward(self, x):
        for _ in range(2):
            x = ops.tanh(rn.recompute(self.layer, x) if self.recomputes else self.layer(x))
        return x


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_calls_of_a_shared_module_are_judged_one_by_one(recomputes):
    ours, port, x = Twice(recomputes), Twice(), rn.Tensor(X)
    assert compared(ours, port, x)
    factors = iter([1, 1.01])
    changed(port.layer, lambda y: y * next(factors))
    assert compared(ours, port, x).departure.point == ("layer", "output", 1)


def test_a_model_that_runs_in_one_dtype_is_its_own_reference():
    class Fixed(nn.Linear):
        def forward(self, x):
            return ops.linear(super().forward(x), np.eye(64, dtype=np.float32))

    ours, port = Fixed(64, 64), Fixed(64, 64)
    assert not compared(ours, port, X)
    report = compared(ours, ours, X)
    assert report.passed
    assert "in its own dtype" in str(report)


def test_an_overflow_is_laid_to_the_module_where_it_starts():
    port = small_llama("float16")
    changed(port.model.layers[1].mlp.down_proj, lambda y: y * 6e4)
    (fault,) = compared(small_llama("float16"), port, IDS).faults
    assert fault.module == "model.layers.1.mlp.down_proj"
    assert fault.detail.startswith("not finite")


@pytest.mark.parametrize("tolerance", [None, 0.1])
def test_a_reference_of_nans_does_not_pass_everything(tolerance):
    ours, trace = nn.Linear(64, 64), reference.trace_model(nn.Linear(64, 64), X)
    ours.weight.data[:] = np.nan
    assert not reference.compare_trace(ours, trace, tolerance=tolerance)


def test_too_little_does_not_pass():
    ours = small_llama("bfloat16")
    whole = reference.trace_model(ours, IDS)

    def report_on(*modules):
        values = {point: x for point, x in whole.values.items() if point.module in modules}
        return reference.compare_trace(ours, reference.Trace(values, whole.inputs))

    blocks = [f"model.layers.{number}" for number in range(3)]
    assert report_on(*blocks, "lm_head")
    assert "model.layers.*.mlp (3)" in str(report_on(*blocks, ""))
    for modules, gap in [(blocks, "result is missing"), ([""], "in a row"), ([], "nothing")]:
        assert not (report := report_on(*modules))
        assert gap in str(report)


def test_a_trace_may_say_that_it_computed_in_less_than_it_stores():
    trace = reference.trace_model(small_llama("bfloat16"), IDS)
    trace.values = {point: x.astype(np.float32) for point, x in trace.values.items()}
    assert not reference.compare_trace(small_llama(), trace)
    trace.dtype = "bfloat16"
    assert reference.compare_trace(small_llama(), trace)


def test_our_model_is_left_as_it_was():
    ours = small_llama("bfloat16")
    weight = ours.lm_head.weight
    weight.grad, weight.grad_dtype = np.ones(weight.shape, np.float32), "float32"
    before = [(p.data, p.grad, p.version, p.grad_dtype) for p in ours.parameters()]
    rotary = ours.model.layers[0].self_attn.rotary
    assert compared(ours, small_llama("bfloat16"), IDS)
    for p, (data, grad, *others) in zip(ours.parameters(), before, strict=True):
        assert (p.data is data, p.grad is grad, [p.version, p.grad_dtype]) == (True, True, others)
    assert ours.model.layers[0].self_attn.rotary is rotary


@pytest.mark.parametrize(
    ("steps", "message"), [(None, "2 calls of the model, expected 1"), ([6, 4], "add up to 10")]
)
def test_steps_that_do_not_fit_are_refused(steps, message):
    ours, recorder = small_llama(), reference.Recorder()
    cache = ours.new_cache()
    for ids in (IDS[:, :6], IDS[:, 6:]):
        recorder.output("", ours(ids, cache=cache))
    assert reference.compare_trace(ours, recorder.trace(IDS, steps=[6, 5]), tolerance=1e-5)
    with pytest.raises(ValueError, match=message):
        reference.compare_trace(ours, recorder.trace(IDS, steps=steps))


def only(trace, is_kept):
    trace.values = {point: x for point, x in trace.values.items() if is_kept(point)}
    return trace


def test_a_half_precision_loss_does_not_vouch_for_the_layers_before_it():
    ours = small_llama("bfloat16")

    def report(*more):
        trace = reference.trace_model(ours, IDS, labels=IDS)
        kept = {"", *more, *(f"model.layers.{n}" for n in range(3))}
        return reference.compare_trace(ours, only(trace, lambda p: p.is_forward and p[0] in kept))

    assert not report().passed
    assert "record the output of lm_head too" in str(report())
    assert report("lm_head").passed


def test_a_fault_before_an_unrecorded_input_is_not_laid_to_the_weights_alone():
    ours, port = small_llama(), small_llama()
    port.model.layers[1].self_attn.rotary = nn.Rotary(500.0)
    trace = reference.trace_model(port, IDS)
    assert "just before" not in str(reference.compare_trace(ours, trace))
    report = reference.compare_trace(ours, only(trace, lambda point: point.what == "output"))
    assert "may lie just before model.layers.1.self_attn.o_proj" in str(report)


def test_a_failure_that_comes_from_the_dtypes_says_so():
    wide, narrow = small_llama(), small_llama("bfloat16")
    assert "load them in float32" in str(compared(narrow, wide, IDS))
    port = small_llama("bfloat16").to("float32")
    changed(port.model.norm, lambda y: y * 1.01)
    assert "load them in float32" not in str(compared(narrow, port, IDS))
    trace = reference.trace_model(narrow, IDS)
    trace.values = {point: x.astype(np.float32) for point, x in trace.values.items()}
    assert 'give the trace the dtype "bfloat16"' in str(reference.compare_trace(wide, trace))
    trace.dtype = "bfloat16"
    assert reference.compare_trace(wide, trace)
    assert reference.Recorder().trace(dtype="tf32").dtype == "float16"


def test_a_wrappers_prefix_is_pointed_out():
    ours = small_llama()
    report = reference.compare_trace(ours, reference.trace_model(nn.Sequential(ours), IDS))
    assert "The port's names start with '0.'" in str(report)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"attention_mask": [[1, 1]]}, r"has shape \[1, 2\], expected"),
        ({"attention_mask": [[1, 0, 1]]}, "one run of 1s"),
        ({"attention_mask": [[1, 1, 2]]}, "one run of 1s"),
        ({"attention_mask": [[0, 0, 0]]}, "one run of 1s"),
        ({"attention_mask": [[1, 1, 0]], "cu_seqlens": [0, 3]}, "with cu_seqlens"),
        ({"attention_mask": [[1, 1, 0]], "labels": [[1, 2, 3]]}, "counts padding"),
        ({"attention_mask": [[0, 1, 1]], "labels": [[-100, 2, 3]]}, "counts padding"),
        ({"position_ids": [[0, 1, 2]]}, "run it under a recorder"),
    ],
)
def test_arguments_that_ours_cannot_follow_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        reference.compare_trace(small_llama(), reference.Trace({}, [IDS[:1, :3]], keywords))
