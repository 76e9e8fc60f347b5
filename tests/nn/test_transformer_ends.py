"""Transformer embeddings, heads, packing and LoRA, against their formulas."""

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import nn, ops
from tests.support.compare import assert_close

F64 = {"dtype": "float64"}
IDS = np.array([[0, 3, 4], [2, 2, 1]])


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def embeddings(dtypes=("float64",) * 3, **options):
    tables = (nn.Embedding(5, 4, dtype=dtype) for dtype in dtypes)
    return nn.TransformerEmbeddings(*tables, **options)


def test_packed_ids_give_the_rows_of_one_sequence():
    layer, ids = embeddings(norm=nn.LayerNorm(4, **F64)), (IDS[0], IDS[1], IDS[0])
    np.testing.assert_array_equal(layer(*ids), layer(*(each[None] for each in ids))[0])


def test_rows_are_cast_before_the_sum_and_the_output_last():
    layer = embeddings(("bfloat16", "float16", "float64"), norm=nn.RMSNorm(4, dtype="bfloat16"))
    tables = (layer.token, layer.position, layer.token_type)
    summed = sum(table.weight.data[IDS].astype("float32") for table in tables)
    expected = summed / np.sqrt((summed**2).mean(-1, keepdims=True) + 1e-5)
    with rn.Tape() as tape:
        found = layer(IDS, IDS, IDS, embedding_dtypes=("float32", "float64"))
    tape.backward(found, normal(2, 3, 4))
    assert found.dtype == "float64"
    assert_close(found, expected, 1e-6)
    assert all(parameter.grad.dtype == parameter.dtype for parameter in layer.parameters())
    with pytest.raises(ValueError, match="positions has dtype float16, expected bfloat16"):
        layer(IDS, IDS, IDS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: embeddings()(IDS, IDS), "token_types are missing"),
        (lambda: embeddings(["float32"])(IDS, IDS), "positions are given without a table"),
        (lambda: embeddings()(IDS, IDS[:1], IDS), r"shape \[1, 3\], expected \[2, 3\]"),
        (lambda: embeddings(["float32"])(IDS[None]), r"expected \[B, T\]"),
        (lambda: embeddings(norm=nn.RMSNorm(3)), "norm has width 3, expected 4"),
        (lambda: nn.TransformerEmbeddings(nn.Embedding(5, 4), nn.Embedding(5, 3)), "position has"),
        (lambda: nn.TransformerHead(4, 5, norm=nn.RMSNorm(3)), "norm has width 3, expected 4"),
        (lambda: nn.TransformerHead(4, 5, dropout=1.5), "1.5"),
        (lambda: nn.TransformerHead(4, 5, tied_to=nn.Embedding(4, 5).weight), r"\[5, 4\]"),
        (lambda: nn.TransformerHead(4, 5, tied_to=nn.Embedding(5, 4)), "an Embedding's weight"),
        (lambda: nn.AdaptedTransformerHead(nn.Linear(2, 2), 1, 1.0), "head is a Linear"),
        (lambda: nn.LoRALinear(nn.Linear(2, 2), 0, 1.0), "rank is 0"),
        (lambda: nn.LoRALinear(nn.Linear(2, 2), 1, np.inf), "alpha is inf"),
        (lambda: nn.LoRALinear(nn.Linear(2, 2), 1, 1.0, dropout=1.0), "dropout is 1.0"),
        (lambda: nn.attach_lora(nn.MLP(2, 2), "proj", 1, 1.0), r"\[up_proj, down_proj\]"),
        (lambda: nn.PackedSequenceLayout([0, 3, 2, 4], 4), "never fall"),
        (lambda: nn.PackedSequenceLayout([], 0), "boundaries has shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_packed_layout():
    layout = nn.PackedSequenceLayout([0, 0, 3, 3, 5], 5)
    assert (layout.documents, layout.max_length) == (4, 3)
    assert layout.positions.tolist() == [0, 1, 2, 0, 1]
    assert layout.document_starts.tolist() == [True, False, False, True, False]
    none = nn.PackedSequenceLayout([0], 0)
    assert (none.documents, none.max_length, none.positions.dtype) == (0, 0, "int64")


def test_an_empty_row_gives_the_head_of_zero():
    head, hidden = nn.TransformerHead(4, 5, norm=nn.LayerNorm(4, **F64), **F64), normal(2, 3, 4)
    visible = np.array([[True, False, True], [False] * 3])
    logits, valid_rows, counts = head.forward_sequence(hidden, visible)
    assert_close(logits[0], head(hidden[0, ::2].mean(0)), 1e-14)
    np.testing.assert_array_equal(logits[1], head.projection.bias)
    assert (valid_rows.tolist(), counts.tolist()) == ([True, False], [2, 0])
    packed = head.forward_packed(hidden[0, ::2], nn.PackedSequenceLayout([0, 2, 2], 2))
    np.testing.assert_array_equal(packed.logits, logits)


def test_an_adapted_head_has_two_dropouts_and_a_trainable_norm():
    head = nn.TransformerHead(4, 5, norm=nn.RMSNorm(4, **F64), dropout=0.5, **F64)
    head = nn.AdaptedTransformerHead(head, 2, 3.0, dropout=0.25)
    trainable = [name for name, parameter in head.named_parameters() if parameter.requires_grad]
    assert trainable == ["norm.weight", "projection.lora_a", "projection.lora_b"]
    assert (head.hidden_width, head.classes) == (4, 5)

    head.projection.lora_b.data = normal(2, 5)
    _, weight, bias, a, b = head.state_dict().values()
    with rn.random_step(0):
        found = head(normal(7, 4))
    with rn.random_step(0):
        x = ops.dropout(head.norm(normal(7, 4)).data, 0.5)
        assert_close(found, x @ weight + bias + 1.5 * ops.dropout(x, 0.25) @ a @ b, 1e-14)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize(("rslora", "scale"), [(False, -1.5), (True, -3.0)])
def test_lora_starts_as_its_base_and_merges(layout, rslora, scale):
    base, x = nn.Linear(3, 5, layout=layout, **F64), normal(2, 3)
    layer = nn.LoRALinear(base, 4, -6.0, rslora=rslora)
    np.testing.assert_array_equal(layer(x), base(x))
    assert np.abs(layer.lora_a.data).max() <= 3**-0.5
    layer.lora_b.data = normal(4, 5)
    expected = base(x).data + scale * x @ layer.lora_a.data @ layer.lora_b.data
    assert_close(layer(x), expected, 1e-14)
    merged = layer.merged()
    assert_close(merged(x), expected, 1e-14)
    assert not any(parameter.requires_grad for parameter in merged.parameters())


def test_a_float32_adapter_on_a_half_base():
    layer = nn.LoRALinear(nn.Linear(3, 5, dtype="bfloat16"), 2, 2.0, dtype="float32")
    layer.lora_b.data = normal(2, 5).astype("float32")
    with rn.Tape() as tape:
        y = layer(normal(2, 3).astype(rn.bfloat16))
    tape.backward(y, normal(2, 5))
    assert (y.dtype, layer.lora_a.grad.dtype, layer.weight.grad) == (rn.bfloat16, "float32", None)
    exact = layer.weight.data.astype("float32") + (layer.lora_a.data @ layer.lora_b.data).T
    np.testing.assert_array_equal(layer.merged().weight.data, exact.astype(rn.bfloat16))


def test_attaching_and_merging_keep_names_and_leave_a_tied_table_alone():
    model = nn.Module()
    model.table, model.mlp = nn.Embedding(5, 4, **F64), nn.GatedMLP(4, 6, **F64)
    model.head = nn.TransformerHead(4, 5, tied_to=model.table.weight)
    before = model.eval().state_dict()
    paths = nn.attach_lora(model, ["up_proj", "head.projection"], 2, 2.0, dropout=0.5)
    assert paths == ["mlp.up_proj", "head.projection"]
    trainable = [parameter.name for parameter in model.parameters() if parameter.requires_grad]
    assert trainable == [f"{path}.lora_{factor}" for path in paths for factor in "ab"]

    model.head.projection.lora_b.data = normal(2, 5)
    expected = model.head(normal(2, 4))
    assert nn.merge_lora(model).state_dict().keys() == before.keys()
    assert_close(model.head(normal(2, 4)), expected, 1e-14)
    np.testing.assert_array_equal(model.table.weight, before["table.weight"])
