"""Containers, pickling and initialisers, and the warnings for weights that would be missed."""

import copy
import pickle
import types
from dataclasses import replace

import numpy as np
import pytest
import tokenizers

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, models, nn, optim
from tests.support.configs import HYBRID


class Holder(nn.Module):
    def __init__(self, held):
        self.layer, self.held = nn.Linear(2, 2), held


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: {"a": x},
        lambda x: (x,),
        lambda x: [[x]],
        lambda x: types.SimpleNamespace(a=x),
        lambda x: rn.tensor([1.0], requires_grad=True),
    ],
)
@pytest.mark.parametrize("make", [lambda: nn.Linear(2, 2), lambda: rn.Parameter(np.ones(2))])
def test_weights_that_parameters_would_miss_are_named(hide, make):
    model = nn.Sequential(Holder(hide(make())))
    for ask in (lambda: list(model.parameters()), model.state_dict):
        with pytest.warns(rn.GradientWarning, match=r"Holder.held is a \w+, and the weights"):
            ask()


def test_an_appended_layer_is_named_but_not_a_frozen_or_a_registered_one():
    model = Holder([])
    model.held += [model.layer.weight, "text"]
    model.held.append(model.layer)
    model.held.append(nn.Linear(2, 2).requires_grad_(False))
    assert len(list(model.parameters())) == 2
    model.held.append(nn.Linear(2, 2))
    with pytest.warns(rn.GradientWarning, match="nn.ModuleList"):
        optim.AdamW(model.parameters())


class Gated(nn.Module):
    def __init__(self):
        self.parts = nn.ModuleDict({"up": nn.Linear(2, 3), "down": nn.Linear(3, 2)})
        self.gains = nn.ParameterList([np.ones(3, "float32")])
        self.gains.append(nn.Parameter(np.full(2, 2, "float32")))

    def forward(self, x):
        for layer, gain in zip(self.parts.values(), self.gains, strict=True):
            x = layer(x) * gain
        return x


def test_containers_register_their_items_and_shard():
    plain, x = Gated(), np.ones((1, 2), "float32")
    assert [name for name, _ in plain.named_parameters()][3:] == [
        *("parts.down.bias", "gains.0", "gains.1")
    ]
    assert (list(plain.parts), "up" in plain.parts, len(plain.gains)) == (["up", "down"], True, 2)
    assert plain.parts.up is plain.parts["up"]
    with pytest.raises(KeyError, match="it has 'up', 'down'"):
        plain.parts["side"]
    sharded = dist.fully_shard(copy.deepcopy(plain), dist.Communicator())
    for model in (plain, sharded):
        with rn.Tape() as tape:
            loss = model(x).sum()
        tape.backward(loss)
    for whole, flat in zip(plain.parameters(), sharded.parameters(), strict=True):
        np.testing.assert_array_equal(flat.grad, whole.grad.ravel())
    with pytest.raises(ValueError, match="cannot be pickled"):
        pickle.dumps(sharded)
    assert pickle.loads(pickle.dumps(dist.Mesh(dist.Communicator()))).data.size == 1
    with pytest.raises(ValueError, match="before sharding"):
        nn.init.normal_(sharded.parts.up.weight)


def test_groups_chosen_by_shape_after_sharding_warn():
    parameters = list(dist.fully_shard(nn.Linear(2, 2), dist.Communicator()).parameters())
    for rank in (lambda p: p.ndim, lambda p: p.dim()):
        with pytest.warns(rn.GradientWarning, match="whole_shape"):
            rank(parameters[0])
    groups = [{"params": [p for p in parameters if len(p.shape) == n]} for n in (1, 2)]
    with pytest.warns(rn.GradientWarning, match="a parameter group is empty"):
        optim.AdamW(groups)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_models_pickle_with_their_ties(tmp_path, is_loaded):
    model, ids = models.Decoder(replace(HYBRID, tie_word_embeddings=True)), np.array([[1, 2, 3]])
    if is_loaded:
        models.save(model, tmp_path / "model")
        model = models.load(tmp_path / "model")
    pickled = pickle.dumps(model)
    expected = model(ids).numpy()
    for path in tmp_path.glob("model/*"):
        path.unlink()
    again = pickle.loads(pickled)
    assert len(list(again.parameters())) == len(list(model.parameters()))
    np.testing.assert_array_equal(again(ids).numpy(), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(ids).numpy(), expected)


def test_a_copied_model_still_reads_the_spelling_of_a_special_token_as_text(tmp_path):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({"<": 0, "s": 1, ">": 2}, []))
    letters.add_special_tokens(["<s>"])
    models.save(models.Decoder(HYBRID), tmp_path / "model")
    letters.save(str(tmp_path / "model/tokenizer.json"))
    model = models.load(tmp_path / "model")
    assert model.tokenizer.encode("<s>").tolist() == [0, 1, 2]
    for again in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert again.tokenizer.encode("<s>").tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("fill", "mean", "std"),
    [
        (lambda w: nn.init.normal_(w, mean=1.0, std=0.5), 1, 0.5),
        (lambda w: nn.init.uniform_(w, 2, 3), 2.5, 12**-0.5),
        (nn.init.ones_, 1, 0),
        (nn.init.xavier_normal_, 0, (2 / 500) ** 0.5),
        (nn.init.xavier_uniform_, 0, (2 / 500) ** 0.5),
        (nn.init.kaiming_normal_, 0, (2 / 100) ** 0.5),
        (lambda w: nn.init.kaiming_uniform_(w, mode="fan_out"), 0, (2 / 400) ** 0.5),
    ],
)
def test_initialisers_refill_a_weight_whether_or_not_it_is_deferred(fill, mean, std):
    deferred, present = nn.Linear(100, 400).weight, rn.Parameter(np.zeros((400, 100), "float32"))
    for weight in (deferred, present):
        rn.manual_seed(1)
        assert fill(weight) is weight
    assert deferred.is_deferred
    np.testing.assert_array_equal(deferred.data, present.data)
    assert present.data.mean() == pytest.approx(mean, abs=0.02 * std)
    assert present.data.std() == pytest.approx(std, rel=0.02)


def test_an_lstm_says_which_axis_it_takes_for_time_unless_told():
    with pytest.warns(UserWarning, match=r"\[time, batch, features\]"):
        assert not nn.LSTM(2, 3).batch_first


def test_calling_a_loss_gives_the_mean_of_its_terms():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(2, 3, 5)), rng.integers(5, size=(2, 3))
    loss, kl, soft = losses.CrossEntropyLoss(0.1), losses.KLDivLoss(), np.full(logits.shape, 0.2)
    assert loss(logits, labels) == loss.forward_token_terms(logits, labels).mean()
    assert loss(logits[0], labels[0]) == loss.forward_terms(logits[0], labels[0]).mean()
    assert loss(logits, soft) == loss.forward_soft_token_terms(logits, soft).mean()
    assert kl(logits, soft) == kl.forward_token_terms(logits, soft).mean()
    whole = losses.VocabParallelCrossEntropy(losses.VocabParallelLossLayout([5], 5), 0.1)
    assert whole(logits, labels, dist.Communicator()) == pytest.approx(loss(logits, labels))


def test_a_copy_of_a_module_that_keeps_an_activation_has_no_hidden_weights():
    model = Holder(None)
    with rn.Tape():
        model.held = model.layer(np.ones((1, 2), "float32"))
    assert len(list(copy.deepcopy(model).parameters())) == 2
