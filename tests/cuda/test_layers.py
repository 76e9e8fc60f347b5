"""Layers and models give on the GPU what they give on the CPU."""

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import checkpoint, models, nn
from tests.cuda.support import assert_same_on_both_devices, normal, with_gradients
from tests.models.support import IDS, KINDS, tiny
from tests.models.variants import VARIANTS, any_tiny
from tests.support.configs import GROUPED

SEQUENCE, IMAGE = (2, 5, 8), (2, 4, 6, 6)
VISIBLE = np.arange(5) < np.array([[5], [3]])
TOKENS = IDS[:, :5] % 7


class Call(nn.Module):
    """A layer with its own way of being called."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def head():
    return nn.TransformerHead(8, 3, norm=nn.LayerNorm(8), dropout=0.1)


def embeddings():
    return nn.TransformerEmbeddings(*(nn.Embedding(7, 8) for _ in range(3)), dropout=0.1)


def against(loss, target):
    return lambda: Call(loss(), lambda f, x: f(x.sigmoid(), target(x)))


def flat_lstm(lstm, x):
    states, last = lstm(x)
    return states, *last


LAYERS = {
    **{
        name: (against(getattr(nn, name), lambda x: x.flip(0).sigmoid()), SEQUENCE)
        for name in ("BCELoss", "BCEWithLogitsLoss", "L1Loss", "MSELoss", "SmoothL1Loss")
    },
    **{
        name: (
            against(lambda n=name: getattr(nn, n)(np.arange(1.0, 6)), lambda x: x.argmax(1)),
            SEQUENCE,
        )
        for name in ("CrossEntropyLoss", "NLLLoss")
    },
    **{name: (lambda n=name: getattr(nn, n)(1), SEQUENCE) for name in ("LogSoftmax", "Softmax")},
    **{
        name: (getattr(nn, name), SEQUENCE)
        for name in "ELU GELU LeakyReLU Mish ReLU SiLU Sigmoid Softplus Tanh".split()  # noqa: SIM905
    },
    "AdaptedTransformerHead": (lambda: nn.AdaptedTransformerHead(head(), 2, 4.0), SEQUENCE),
    "AdaptiveAvgPool2d": (lambda: nn.AdaptiveAvgPool2d(4), IMAGE),
    "Attention": (
        lambda: Call(nn.Attention(8, 2, 1, dropout=0.2), lambda f, x: f(x, key_mask=VISIBLE)),
        SEQUENCE,
    ),
    "AvgPool2d": (lambda: nn.AvgPool2d(3, 2, 1), IMAGE),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(5), SEQUENCE),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(4), IMAGE),
    "ChannelNorm": (lambda: nn.ChannelNorm(4, relu=True), (2, 4, 6)),
    "Conv1d": (lambda: nn.Conv1d(5, 3, 2), SEQUENCE),
    "Conv2d": (lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2), IMAGE),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(5, 3, 2, 2), SEQUENCE),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 2, 3, 2), IMAGE),
    "Dropout": (nn.Dropout, SEQUENCE),
    "Embedding": (
        lambda: Call(nn.Embedding(7, 8), lambda f, x: f(rn.tensor(TOKENS, device=x.device))),
        SEQUENCE,
    ),
    "Flatten": (nn.Flatten, IMAGE),
    "GRU": (lambda: nn.GRU(8, 3, 2, bidirectional=True, dropout=0.1), SEQUENCE),
    "GRUCell": (lambda: nn.GRUCell(8, 3), (2, 8)),
    "GatedDeltaNet": (lambda: nn.GatedDeltaNet(8, 1, 8, num_value_heads=2), (2, 20, 8)),
    "GatedMLP": (lambda: nn.GatedMLP(8, 16), SEQUENCE),
    "GatedRMSNorm": (lambda: Call(nn.GatedRMSNorm(8, groups=5), lambda f, x: f(x, x)), SEQUENCE),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "Identity": (nn.Identity, SEQUENCE),
    "KDA": (lambda: nn.KDA(8, 2, 8), (2, 20, 8)),
    "LSTM": (lambda: Call(nn.LSTM(8, 3, 2, True, True, 0.1, True), flat_lstm), SEQUENCE),
    "LSTMCell": (lambda: nn.LSTMCell(8, 3), (2, 8)),
    "LayerNorm": (lambda: nn.LayerNorm(8), SEQUENCE),
    "Linear": (lambda: nn.Linear(8, 3), SEQUENCE),
    "LoRALinear": (lambda: nn.LoRALinear(nn.Linear(8, 3), 2, 4.0, dropout=0.1), SEQUENCE),
    "MLP": (lambda: nn.MLP(8, 16, bias=True), SEQUENCE),
    "Mamba2": (lambda: nn.Mamba2(8, state_size=8, head_dim=4, num_groups=2), SEQUENCE),
    "Mamba3": (lambda: nn.Mamba3(8, state_size=8, head_dim=4), SEQUENCE),
    "MaxPool2d": (lambda: nn.MaxPool2d(2, return_indices=True), IMAGE),
    "MoE": (
        lambda: Call(nn.MoE(8, 4, 3, 2), lambda f, x: f(x, return_balance_loss=True)),
        SEQUENCE,
    ),
    "MultiheadAttention": (
        lambda: Call(nn.MultiheadAttention(8, 2), lambda f, x: f(x, x, x, ~VISIBLE, True)),
        SEQUENCE,
    ),
    "RMSNorm": (lambda: nn.RMSNorm(8, weight_offset=1.0), SEQUENCE),
    "RNN": (lambda: nn.RNN(8, 3, 2), SEQUENCE),
    "RNNCell": (lambda: nn.RNNCell(8, 3), (2, 8)),
    "Sequential": (lambda: nn.Sequential(nn.Linear(8, 3), nn.Tanh()), SEQUENCE),
    "ShortConv": (lambda: nn.ShortConv(8, bias=True), SEQUENCE),
    "TransformerEmbeddings": (
        lambda: Call(embeddings(), lambda f, _: f(TOKENS, TOKENS, TOKENS)),
        SEQUENCE,
    ),
    "TransformerHead": (
        lambda: Call(head(), lambda f, x: f.forward_sequence(x, VISIBLE)),
        SEQUENCE,
    ),
    "Upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE),
}
# Both sides round each result in a chain of ops, and not always the same way.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "bfloat16": 2.0**-4}


def test_every_layer_is_listed():
    classes = {name for name in nn.__all__ if isinstance(getattr(nn, name), type)}
    layers = {name for name in classes if issubclass(getattr(nn, name), nn.Module)}
    assert layers - LAYERS.keys() == {
        "Mixer",
        "Module",
        "ModuleDict",
        "ModuleList",
        "ParameterList",
    }


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, dtype):
    build, shape = LAYERS[name]

    def run(device):
        layer = build().to(device=device, dtype=dtype)
        x = rn.tensor(normal(*shape), dtype=dtype, device=device, requires_grad=True)
        results = with_gradients(lambda: layer(x), {"x": x, **dict(layer.named_parameters())})
        return results | {f"state {name}": array for name, array in layer.state_dict().items()}

    assert_same_on_both_devices(run, TOLERANCES[dtype])


@pytest.mark.parametrize("kind", [*KINDS, *VARIANTS])
def test_model(kind):
    def run(device):
        model = any_tiny(kind, "float32").to(device=device)
        # A key bias has no true gradient, only rounding noise.
        leaves = {name: x for name, x in model.named_parameters() if "k_proj.bias" not in name}
        if kind == "bert":
            return with_gradients(lambda: model(IDS), leaves)
        model.recompute = True
        return with_gradients(lambda: model(IDS, labels=IDS, cu_seqlens=[0, 4, 22]).mean(), leaves)

    assert_same_on_both_devices(run, 1e-3)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next", "gpt2"])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 1}]
)
def test_generation(kind, options):
    with rn.use_backend("portable"):
        cpu, cuda = (
            list(models.generate(tiny(kind, "float32").to(device=device), IDS[0, :4], 6, **options))
            for device in ("cpu", "cuda")
        )
    assert cuda == cpu


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt2"])
def test_batched_generation(kind):
    prompts = [IDS[0, :4], IDS[1, :1], IDS[0, :4]]
    options = {"temperature": 1.0, "seed": range(3), "stop_ids": range(50)}
    with rn.use_backend("portable"):
        cpu, cuda = (
            models.generate_batch(tiny(kind, "float32").to(device=device), prompts, 5, **options)
            for device in ("cpu", "cuda")
        )
    assert cuda.ids == cpu.ids
    assert len({len(ids) for ids in cpu.ids}) > 1
    for found, expected in zip(cuda.log_probabilities, cpu.log_probabilities, strict=True):
        assert found == pytest.approx(expected, abs=1e-4)


def test_kda_and_the_mambas_pack_documents_and_decode_unequal_rows():
    def run(device):
        model = models.Decoder(GROUPED, device=device)
        model.recompute = True
        results = with_gradients(
            lambda: model(IDS, labels=IDS, cu_seqlens=[0, 4, 22]).mean(),
            dict(model.named_parameters()),
        )
        cache = model.new_cache()
        model(IDS[:1], cu_seqlens=[0, 4, 11], cache=cache)
        cache.select([1, 0])
        return results | {"decoded": model(IDS[:, :1], cache=cache).data}

    assert_same_on_both_devices(run, 1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_saved_models_and_checkpoints_move_between_devices(tmp_path, dtype):
    model = tiny(dtype=dtype).to(device="cuda")
    models.save(model, tmp_path / "model")
    checkpoint.save(tmp_path / "checkpoint", model)

    def run(device):
        restored = tiny(dtype=dtype, initializer_range=0.1).to(device=device)
        checkpoint.load(tmp_path / "checkpoint", restored)
        loaded = models.load(tmp_path / "model", dtype=dtype, device=device).state_dict()
        for name, array in restored.state_dict().items():
            assert bool((array == loaded[name]).all()), name
        return loaded

    assert_same_on_both_devices(run, 0)
