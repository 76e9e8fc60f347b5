import numpy as np
import pytest

import ruda_np as rn
from ruda_np import optim
from tests.optim.test_updates import parameter

CLIP = optim.ClipByNorm(1)


def matrix(dtype="float32"):
    return parameter(np.ones((4, 1)), np.ones((4, 1)), dtype)


def frozen():
    weight = matrix()
    weight.requires_grad = False
    return weight


@pytest.mark.parametrize(
    "options",
    [
        {"lr": np.nan},
        {"lr": 1e39},
        {"adamw_lr_ratio": -1},
        {"momentum": 1},
        {"momentum": 0},
        {"dampening": 0.1},
        {"dampening": 1.5, "nesterov": False},
        {"dampening": 0.1, "nesterov": False, "momentum_mode": "ema"},
        {"nesterov": "no"},
        {"momentum_mode": "Sgd"},
        {"ns_coefficients": (1, 2)},
        {"ns_coefficients": (1, 2, np.inf)},
        {"ns_coefficients": "abc"},
        {"ns_coefficients": 3},
        {"ns_coefficients": [(1, 2, 3)] * 4},
        {"ns_coefficients": [(1, 2, 3), 4], "ns_steps": 2},
        {"ns_dtype": "float16"},
        {"ns_dtype": "bf16"},
        {"ns_steps": 0},
        {"ns_steps": 100},
        {"ns_steps": 2.0},
        {"epsilon": 0},
        {"weight_decay": -1},
        {"adjust_lr_fn": None},
        {"matrix_layout": "in_out"},
        {"exchange": "all"},
        {"betas": 0.9},
        {"eps": 0},
        {"clipping": 1.0},
        {"learning_rate": 1},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(optim.InvalidConfig, match=next(iter(options))):
        optim.MuonAdamW([matrix()], [], **{"lr": 0.1, **options})


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda: optim.AdamW([]), optim.InvalidConfig),
        (lambda: optim.AdamW({matrix()}), optim.InvalidConfig),
        (lambda: optim.AdamW([{"params": [matrix()], "momentum": 0.9}]), optim.InvalidConfig),
        (lambda: optim.AdamW([{"params": [matrix()]}, matrix()]), optim.InvalidConfig),
        (lambda: optim.AdamW([{"params": [matrix()], "lr": 1}], 0).step(1), optim.InvalidConfig),
        (lambda: optim.AdamW([np.ones(2)]), optim.UnknownParameter),
        (lambda: optim.AdamW([matrix()] * 2), optim.DuplicateParameter),
        (lambda: optim.MuonAdamW(*[[matrix()]] * 2, 1), optim.DuplicateParameter),
        (lambda: optim.MuonAdamW([], [matrix()], 1), optim.EmptyMuonGroup),
        (lambda: optim.Muon([parameter([1])], 1), optim.ExpectedMatrix),
        (lambda: optim.Muon([parameter([[]])], 1), optim.EmptyMatrix),
        (lambda: optim.Muon([frozen()], 1), optim.FrozenParameter),
        (lambda: optim.Muon([matrix()], 3e38).step(), optim.InvalidConfig),
        (lambda: optim.Muon([parameter([[1]]), matrix()], 3e38).step(), optim.InvalidConfig),
        (
            lambda: optim.Muon([{"params": matrix(), "lr": lr} for lr in (1, 3e38)], 1).step(),
            optim.InvalidConfig,
        ),
        (lambda: optim.AdamW([matrix()], 1e20, weight_decay=1e20).step(), optim.InvalidConfig),
        (
            lambda: optim.Muon([matrix("float16")], 1, stable_normalization=True).step(),
            optim.InvalidConfig,
        ),
        (lambda: optim.Fp32MasterOptimizer(optim.AdamW([matrix("float64")])), optim.InvalidConfig),
        (lambda: optim.Fp32MasterOptimizer(optim.AdamW([matrix()]), 1e-320), optim.InvalidConfig),
        (
            lambda: optim.Fp32MasterOptimizer(optim.AdamW([matrix()], clipping=CLIP), 2),
            optim.InvalidConfig,
        ),
        (lambda: optim.Fp32MasterOptimizer([matrix()]), optim.InvalidConfig),
        (lambda: optim.MuonFlatShardLayout(3), optim.ExpectedMatrix),
        (lambda: optim.ClipByValue(0), optim.InvalidConfig),
        (lambda: optim.ClipByNorm(np.inf), optim.InvalidConfig),
        (lambda: optim.clip_grad_norm([matrix()], 1, eps=-1), optim.InvalidConfig),
        (lambda: optim.clip_grad_norm([matrix()], 1, dtype="float16"), optim.InvalidConfig),
        (lambda: optim.WarmupDecay(1, 5, warmup_steps=6), optim.InvalidConfig),
        (lambda: optim.WarmupDecay(1, 5)(-1), optim.InvalidConfig),
    ],
)
def test_kinds_of_refusal(build, error):
    assert issubclass(error, ValueError)
    with pytest.raises(error):
        build()


def freeze_but_keep_the_gradient(weight, _):
    weight.requires_grad, weight.grad = False, weight.grad


def spoil_the_state(**arrays):
    return lambda weight, optimizer: optimizer.state[weight].arrays.update(arrays)


@pytest.mark.parametrize("masters", [False, True])
@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda weight, _: setattr(weight, "grad", np.ones((1, 4), "f4")), optim.ShapeMismatch),
        (lambda weight, _: setattr(weight, "grad", np.ones((4, 1))), optim.DTypeMismatch),
        (lambda weight, _: weight._convert(dtype="float16"), optim.ModelChanged),
        (lambda weight, _: setattr(weight, "data", np.ones(4, "f4")), optim.ModelChanged),
        (lambda _, optimizer: optimizer.param_groups[1]["params"].clear(), optim.ModelChanged),
        (lambda _, optimizer: optimizer.param_groups.append({}), optim.ModelChanged),
        (lambda _, optimizer: optimizer.param_groups[1].update(lr=-1), optim.InvalidConfig),
        (
            lambda _, optimizer: optimizer.param_groups[1].update(amsgrad=True),
            optim.IncompatibleRecord,
        ),
        (lambda _, optimizer: optimizer.param_groups[1].update(amsgrad=0), optim.InvalidConfig),
        (spoil_the_state(exp_avg=np.ones(4, "f4")), optim.ShapeMismatch),
        (spoil_the_state(exp_avg=np.ones((4, 1))), optim.DTypeMismatch),
        (spoil_the_state(other=np.ones((4, 1), "f4")), optim.IncompatibleRecord),
        (freeze_but_keep_the_gradient, optim.UnusedGradients),
    ],
)
def test_a_fault_in_the_last_parameter_leaves_the_first_as_it_was(spoil, error, masters):
    first, last = matrix(), matrix()
    optimizer = optim.MuonAdamW([first], [last], 0.1)
    optimizer = optim.Fp32MasterOptimizer(optimizer) if masters else optimizer
    optimizer.step()
    before = first.data.copy()
    spoil(last, optimizer)
    with pytest.raises(error):
        optimizer.step()
    np.testing.assert_array_equal(first.data, before)
    assert optimizer.state[first].step == 1


def test_a_group_may_lack_only_the_options_that_may_be_none():
    weight = rn.Parameter(np.ones((2, 3), np.float32))
    optimizer = optim.Muon([weight], 0.1)
    weight.grad = np.ones((2, 3), np.float32)
    del optimizer.param_groups[0]["ns_dtype"]
    assert optimizer.step()
    del optimizer.param_groups[0]["momentum"]
    with pytest.raises(optim.InvalidConfig, match="momentum is None, expected"):
        optimizer.step()
