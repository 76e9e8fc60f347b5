import copy

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3, bias=False))
        self.layers[1].weight = self.layers[0].weight
        self.register_buffer("count", np.zeros((), np.int64))
        self.register_buffer("scratch", np.zeros(2, np.float32), persistent=False)

    def forward(self, x):
        return self.layers(x)


def test_a_tie_is_one_parameter_with_two_keys():
    model = Tied()
    assert [name for name, _ in model.named_parameters()] == ["layers.0.weight", "layers.0.bias"]
    assert list(model.state_dict()) == [
        "layers.0.weight",
        "layers.0.bias",
        "layers.1.weight",
        "count",
    ]


def test_state_round_trips_and_shares_no_memory():
    source, target, x = Tied(), Tied(), np.eye(3, dtype=np.float32)
    assert not np.array_equal(source(x), target(x))
    state = source.state_dict()
    del state["layers.1.weight"]
    target.load_state_dict(state)
    state["layers.0.weight"][:] = np.nan
    assert np.array_equal(source(x), target(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": np.zeros(2)}, r"count has shape \[2\], expected \[\]"),
        ({"layers.1.weight": np.ones((3, 3))}, "are tied in this module"),
        ({"extra": np.ones(1)}, r"unexpected keys \['extra'\]"),
        ({"layers.0.bias": None}, r"missing keys \['layers.0.bias'\]"),
    ],
)
def test_a_bad_state_changes_nothing(change, message):
    model = Tied()
    before = model.state_dict()
    state = {k: v for k, v in {**Tied().state_dict(), **change}.items() if v is not None}
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    np.testing.assert_equal(model.state_dict(), before)


def test_to_converts_floats_and_keeps_ties():
    model = Tied().to("bfloat16")
    assert model.layers[0].weight is model.layers[1].weight
    assert model.layers[0].weight.data.dtype == model.scratch.dtype == rn.bfloat16
    assert model.count.dtype == np.int64
    with pytest.raises(ValueError, match="the target is 'float33'"):
        model.to("float33")


def test_initial_weights_depend_on_the_seed_and_not_on_dtype_or_order_of_use():
    def build(seed, dtype):
        rn.manual_seed(seed)
        return nn.Linear(5, 4, dtype=dtype)

    wide, narrow = build(1, "float64"), build(1, "float32")
    np.testing.assert_array_equal(wide.bias.data.astype(np.float32), narrow.bias.data)
    np.testing.assert_array_equal(narrow.weight.data, wide.weight.data.astype(np.float32))
    assert not np.array_equal(build(2, "float64").weight.data, wide.weight.data)
    assert 0.3 < np.abs(wide.weight.data).max() <= 5**-0.5


def test_modes_reach_every_module():
    model = Tied().eval()
    assert not any(module.training for module in model.modules())
    assert all(module.training for module in model.train().modules())


def test_wrappers_nest_and_come_off():
    class Echo(nn.Module):
        def forward(self, text):
            return text

    echo = Echo()
    remove = echo.wrap_calls(lambda call, text: f"({call(text)})")
    echo.wrap_calls(lambda call, text: f"[{call(text)}]")
    assert echo("x") == "[(x)]"
    remove()
    assert echo("x") == "[x]"


def test_a_module_list_indexes_like_a_list():
    a, b, c = (nn.Linear(1, 1) for _ in range(3))
    modules = nn.ModuleList([a, b])
    modules[-2] = c
    assert (list(modules), modules[-1], list(modules[1:]), len(modules)) == ([c, b], b, [b], 2)
    assert b.weight.name == "1.weight"


def test_modules_in_a_plain_list_are_refused():
    with pytest.raises(ValueError, match=r"wrap it in nn\.ModuleList"):
        Tied().blocks = [nn.Linear(1, 1)]


def test_a_tensor_cannot_take_a_parameters_place_and_an_array_can_take_a_buffers():
    model = Tied()
    with pytest.raises(ValueError, match=r"Linear\.bias is given a Tensor"):
        model.layers[0].bias = 2 * model.layers[0].bias
    model.count = np.array(7)
    assert model.state_dict()["count"] == 7


def test_a_childs_own_train_is_called():
    class Frozen(nn.Dropout):
        def train(self, mode=True):
            return super().train(False)

    assert [layer.training for layer in nn.Sequential(Frozen(), nn.Tanh()).train()] == [False, True]


@pytest.mark.parametrize("name", ["a.b", "", "forward", 0])
def test_a_name_that_would_spoil_the_paths_or_hide_a_method_is_refused(name):
    with pytest.raises(ValueError, match="the name is"):
        nn.Sequential({name: nn.Tanh()})


def test_a_deep_copy_keeps_ties_and_shares_nothing():
    model = Tied()
    twin = copy.deepcopy(model)
    np.testing.assert_equal(twin.state_dict(), model.state_dict())
    twin.layers[0].weight.data[:] = 0
    assert not twin.layers[1].weight.data.any()
    assert model.layers[1].weight.data.all()
