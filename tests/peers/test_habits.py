"""Code written by PyTorch's habits gives PyTorch's values and gradients."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ruda_np as rn
from ruda_np import nn, ops
from ruda_np.autograd import trees
from tests.support.torch_methods import METHODS

THEIRS = SimpleNamespace(nn=torch.nn, F=torch.nn.functional, tensor=torch.tensor, cat=torch.cat)
OURS = SimpleNamespace(nn=nn, F=ops, tensor=rn.tensor, cat=ops.concat)
RNG = np.random.default_rng(0)


def assert_same(ours, theirs):
    ours = ours.numpy() if isinstance(ours, rn.Tensor) else ours
    np.testing.assert_allclose(ours, theirs.detach().numpy(), 1e-9, 1e-11, strict=True)


@pytest.mark.parametrize("method", METHODS)
def test_methods(method):
    x = RNG.normal(size=(2, 4, 3))
    theirs = torch.tensor(x, requires_grad=True)
    result, pullback = rn.vjp(method, x)
    expected = method(theirs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    seeds = trees.map_arrays(lambda _, y: RNG.normal(size=y.shape), result)
    total = 0
    for y, seed, wanted in zip(*(trees.arrays(t).values() for t in (result, seeds)), expected):  # noqa: B905
        assert_same(y, wanted)
        total = total + (wanted * torch.tensor(seed)).sum()
    total.backward()
    assert len(trees.arrays(result)) == len(expected)
    assert_same(pullback(seeds)[0], theirs.grad)


def gpt(lib, fused):
    """A GPT in nanoGPT's manner."""
    nn, F = lib.nn, lib.F

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.ln, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
            self.register_buffer("seen", lib.tensor(np.ones((6, 6))).tril().view(1, 1, 6, 6))

        def forward(self, x):
            B, T, C = x.size()
            pieces = self.qkv(
                F.layer_norm(x, self.ln.weight.shape, self.ln.weight, self.ln.bias, 1e-5)
            ).split(C, dim=2)
            q, k, v = (piece.view(B, T, 2, C // 2).transpose(1, 2) for piece in pieces)
            if fused:
                options = {"attn_mask": None, "dropout_p": 0, "is_causal": True}
                y = F.scaled_dot_product_attention(q, k, v, **options)
            else:
                scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
                scores = scores.masked_fill(self.seen[:, :, :T, :T] == 0, float("-inf"))
                y = F.dropout(F.softmax(scores, dim=-1), 0.5, training=False) @ v
            return x + self.out(y.transpose(1, 2).contiguous().view(B, T, C))

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            blocks = nn.ModuleList([Block() for _ in range(2)])
            self.body = nn.ModuleDict({"wte": nn.Embedding(11, 8), "h": blocks})
            self.positions = nn.Parameter(lib.tensor(np.zeros((6, 8))))
            self.head = nn.Linear(8, 11, bias=False)
            self.body.wte.weight = self.head.weight
            for name, p in self.named_parameters():
                if p.dim() >= 2 and not name.endswith("out.weight"):
                    nn.init.normal_(p, mean=0.0, std=0.5)

        def forward(self, ids, targets):
            x = self.body.wte(ids) + self.positions[: ids.size(1)]
            for block in self.body.h:
                x = block(x)
            logits = self.head(x)
            return F.cross_entropy(
                logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1
            )

    return GPT()


def classifier(lib):
    nn = lib.nn

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Sequential(
                nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)
            )
            self.lines = nn.BatchNorm1d(4)
            self.head = nn.Sequential(nn.Linear(36, 7), nn.BatchNorm1d(7), nn.Linear(7, 5))
            self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)

        def forward(self, images, labels):
            x = self.lines(self.features(images).flatten(2))
            return self.criterion(self.head(x.view(x.size(0), -1)), labels)

    return Classifier()


def tagger(lib, batch_first):
    nn = lib.nn

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 5, num_layers=2, batch_first=batch_first, bidirectional=True)
            self.cell = nn.LSTMCell(20, 2)
            self.first = nn.ParameterList(lib.tensor(np.full((4, 1, 5), 0.3)) for _ in "hc")

        def forward(self, x, targets):
            first = tuple(state.expand(-1, 4, -1) for state in self.first)
            states, (h, c) = self.lstm(x if batch_first else x.transpose(0, 1), first)
            summary = lib.cat([states.mean(int(batch_first)), h[-1], c[0]], dim=1)
            h, c = self.cell(summary, self.cell(summary))
            return nn.BCEWithLogitsLoss()(h + c, targets)

    return Tagger()


@pytest.mark.parametrize(
    ("build", "batch"),
    [
        *(
            (lambda lib, f=fused: gpt(lib, f), RNG.integers([[[0]], [[-1]]], 11, (2, 3, 5)))
            for fused in (False, True)
        ),
        (classifier, (RNG.normal(size=(6, 3, 6, 6)), RNG.integers(5, size=6))),
        *(
            (lambda lib, f=first: tagger(lib, f), (RNG.normal(size=(4, 7, 3)), RNG.random((4, 2))))
            for first in (False, True)
        ),
    ],
)
def test_one_source_trains_alike_in_both_libraries(build, batch):
    theirs, ours = build(THEIRS).double(), build(OURS).to("float64")
    ours.load_state_dict(theirs.state_dict())
    for _ in range(3):
        expected = theirs(*map(torch.tensor, batch))
        expected.backward()
        with rn.Tape() as tape:
            loss = ours(*map(rn.tensor, batch))
        tape.backward(loss)
        assert_same(loss, expected)
        for model, no_grad in ((theirs, torch.no_grad), (ours, rn.no_grad)):
            with no_grad():
                for p in model.parameters():
                    p -= 0.1 * p.grad
            model.zero_grad(set_to_none=False)
    for name, array in ours.state_dict().items():
        assert_same(array, theirs.state_dict()[name])


SCORES, LABELS = RNG.normal(size=(4, 3, 5)), RNG.integers(3, size=(4, 5))
WEIGHT = RNG.random(3) + 0.5


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "options", "input", "target"),
    [
        *((name, {}, SCORES, SCORES[::-1] * 2) for name in ("MSELoss", "L1Loss", "SmoothL1Loss")),
        ("BCELoss", {}, RNG.random(7), RNG.random(7)),
        ("BCEWithLogitsLoss", {"pos_weight": WEIGHT, "weight": WEIGHT}, SCORES[..., 0], WEIGHT / 2),
        ("CrossEntropyLoss", {"weight": WEIGHT, "ignore_index": 1}, SCORES, LABELS),
        (
            "CrossEntropyLoss",
            {"weight": WEIGHT, "label_smoothing": 0.2},
            SCORES,
            RNG.random((4, 3, 5)),
        ),
        ("NLLLoss", {"weight": WEIGHT, "ignore_index": 1}, SCORES, LABELS),
        ("NLLLoss", {}, SCORES[..., 0], LABELS[:, 0]),
    ],
)
def test_losses(name, options, input, target, reduction):
    target = np.broadcast_to(target, input.shape).copy() if target.dtype.kind == "f" else target

    def loss(lib, x):
        given = trees.map_arrays(lambda _, array: lib.tensor(array), options)
        return getattr(lib.nn, name)(**given, reduction=reduction)(x, lib.tensor(target))

    theirs = torch.tensor(input, requires_grad=True)
    (expected := loss(THEIRS, theirs)).sum().backward()
    found, pullback = rn.vjp(lambda x: loss(OURS, x), input)
    assert_same(found, expected)
    assert_same(pullback(np.ones_like(found))[0], theirs.grad)


@pytest.mark.parametrize("mask", [None, RNG.normal(size=(5, 5)), RNG.random((5, 5)) < 0.9])
def test_attention_dropout_drops_the_weights_that_pytorch_forms(mask):
    q, k, v = RNG.normal(size=(3, 2, 5, 4))
    hidden = torch.zeros(5, 5, dtype=torch.float64).masked_fill(
        torch.ones(5, 5).triu(1) > 0, -np.inf
    )
    if mask is not None:
        hidden += torch.tensor(np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    eye = torch.eye(5, dtype=torch.float64).expand(2, 5, 5)
    weights = THEIRS.F.scaled_dot_product_attention(torch.tensor(q), torch.tensor(k), eye, hidden)
    expected = ops.dropout(weights.numpy(), 0.5) @ v
    rn.manual_seed(0)
    found = ops.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=0.5, is_causal=True)
    assert_same(found, torch.tensor(expected))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_view_crosses_by_dlpack(dtype):
    t = rn.tensor([[1.0, 2], [3, 4]], dtype=dtype)
    for view in (t[::-1], t[:, ::-1].T, t[0].expand(3, 2)):
        assert torch.from_dlpack(view).tolist() == view.tolist()


def test_pytorchs_own_objects_are_named_as_such():
    with pytest.raises(ValueError, match=r"x is a torch\.Tensor, expected an rn\.Tensor"):
        nn.Linear(2, 2)(torch.ones(1, 2))
    with pytest.raises(ValueError, match=r"is a torch\.Linear, expected a Module"):
        nn.Sequential(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"torch\.Parameter"):
        rn.optim.AdamW(torch.nn.Linear(2, 2).parameters())
    with pytest.raises(rn.TapeError, match=r"root is a torch\.Tensor"):
        rn.Tape().backward(torch.ones(()))
