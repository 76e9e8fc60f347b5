"""Random shapes, strides, dtypes and options: the tuned kernels against float64."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes

import ruda_np as rn
from ruda_np import ops
from ruda_np.reference.catalogue import find_record
from ruda_np.reference.records import Case
from ruda_np.reference.samples import booleans, integers, normal, uniform
from tests.support.catalogue_checks import assert_matches_float64, strided
from tests.support.compare import assert_close
from tests.support.differentiate import normals, value_and_gradients


def padded(array):
    """The same values with a gap after each row, like a piece of a fused projection."""
    if not array.ndim:
        return array
    view = np.zeros((*array.shape[:-1], array.shape[-1] + 3), array.dtype)[..., 1:-2]
    view[...] = array
    return view


def read_only(array):
    array.flags.writeable = False
    return array


def check(data, op, **arguments):
    dtype = data.draw(st.sampled_from(["float32", "bfloat16", "float16"]))
    layout = data.draw(st.sampled_from([read_only, padded, strided]))
    assert_matches_float64(find_record(op), Case("drawn", arguments), dtype, layout=layout)


def sizes(data, *ranges):
    return [data.draw(st.integers(*bounds)) for bounds in ranges]


def maybe(data, value):
    return value if data.draw(st.booleans()) else None


def offsets(data, total):
    return np.array([0, *sorted(data.draw(st.lists(st.integers(0, total), max_size=3))), total])


@given(shapes.mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=3))
def test_arithmetic_broadcasts(drawn):
    a, b = map(np.exp, normals(*drawn.input_shapes))
    for op in (ops.add, ops.sub, ops.mul, ops.div, ops.pow):
        assert op(a, b).shape == drawn.result_shape
        assert rn.gradcheck(op, a, b, directions=1)


@given(shapes.mutually_broadcastable_shapes(signature=np.matmul.signature, max_side=3))
def test_matmul_broadcasts(drawn):
    a, b = normals(*drawn.input_shapes)
    assert_close(ops.matmul(a, b), a @ b, 1e-13)
    assert rn.gradcheck(ops.matmul, a, b, directions=1)


@given(st.data(), shapes.array_shapes(max_dims=4, max_side=4))
def test_reductions_and_indexing(data, shape):
    (x,) = normals(shape)
    axes = data.draw(shapes.valid_tuple_axes(len(shape)))
    key, keepdim = (
        data.draw(shapes.basic_indices(shape, allow_newaxis=True)),
        data.draw(st.booleans()),
    )
    for name in ("sum", "mean", "max", "min"):
        op = getattr(ops, name)
        assert_close(op(x, axes, keepdim), getattr(x, name)(axes, keepdims=keepdim), 1e-13)
        assert rn.gradcheck(lambda x, op=op: op(x, axes, keepdim), x, directions=1)
    assert rn.gradcheck(lambda x: x[key], x, directions=1)


@given(st.data(), st.sampled_from(["add", "sub", "mul", "scale", "concat", "split"]))
def test_large_arrays(data, op):
    width = data.draw(st.sampled_from([5, 33, 2100]))
    shape = (40_000 // width, width)
    other = normal(*data.draw(st.sampled_from([shape, (width,), (shape[0], 1)])))
    arguments = {
        "scale": {"x": normal(*shape), "s": -0.3},
        "concat": {"xs": [normal(*shape)] * 2, "dim": 1},
        "split": {"x": normal(*shape), "sizes": (width - 1, 1), "dim": 1},
    }.get(op, {"a": normal(*shape), "b": other})
    check(data, op, **arguments)


@given(st.data(), st.sampled_from(["gelu", "silu", "relu", "mish", "silu_mul", "softmax"]))
def test_activations(data, op):
    rows, half = sizes(data, (2, 5), (2, 2200))
    check(data, op, x=normal(rows, 2 * half, scale=2))


@given(st.data(), st.sampled_from(["rms_norm", "layer_norm", "rms_norm_gated"]))
def test_row_norms(data, op):
    rows, groups, width = sizes(data, (0, 300), (1, 3), (8, 70))
    x, affine = normal(rows, groups, width), normal(width)
    if op == "rms_norm":
        check(data, op, x=x, weight=affine, weight_offset=data.draw(st.sampled_from([0, 1])))
    elif op == "layer_norm":
        check(data, op, x=x, weight=affine, bias=maybe(data, affine))
    else:
        affine = normal(groups, width)
        check(data, op, x=x, weight=affine, bias=maybe(data, affine), gate=x)


@given(st.data())
def test_channel_norms(data):
    batch, channels, length = sizes(data, (1, 3), (4, 9), (5, 150))
    affine = {"weight": normal(channels), "bias": maybe(data, normal(channels))}
    check(data, "channel_norm", x=normal(batch, channels, length), **affine)
    running = {"running_mean": normal(channels), "running_var": uniform(channels, low=0.5)}
    x, training = (
        normal(batch, channels, length, data.draw(st.sampled_from([1, 20]))),
        data.draw(st.booleans()),
    )
    if training:
        check(data, "batch_norm2d", x=x, **affine)
    else:
        check(data, "batch_norm2d", x=x, **affine, **running, training=False)


@given(st.data())
def test_rope_and_embedding(data):
    batch, length, heads, pairs, rest = sizes(data, (0, 3), (1, 9), (1, 3), (1, 40), (0, 19))
    width = 2 * pairs + rest
    check(
        data,
        "rope",
        x=normal(batch, length, heads * width),
        num_heads=heads,
        head_dim=width,
        rotary_dim=2 * pairs,
        positions=maybe(data, integers(batch, length, below=99)),
        interleaved=data.draw(st.booleans()),
    )
    check(
        data, "embedding", indices=integers(batch, length, below=pairs), weight=normal(pairs, width)
    )


@given(st.data())
def test_short_conv(data):
    batch, length, channels, taps = sizes(data, (1, 3), (0, 140), (4, 270), (1, 6))
    edges = offsets(data, length) if batch == 1 else None
    sequences = batch if edges is None else len(edges) - 1
    check(
        data,
        "short_conv",
        x=normal(batch, length, channels),
        weight=normal(channels, taps),
        bias=maybe(data, normal(channels)),
        activation=maybe(data, "silu"),
        cu_seqlens=edges,
        initial_state=maybe(data, normal(sequences, taps - 1, channels)),
    )


@given(st.data())
def test_tuned_flash_attention(data):
    batch, groups, members, queries, width, values = sizes(
        data, (1, 2), (1, 2), (1, 3), (8, 140), (2, 40), (2, 40)
    )
    keys = queries + data.draw(st.sampled_from([0, 0, 70, -3]))
    check(
        data,
        "flash_attention",
        q=normal(batch, groups * members, queries, width),
        k=normal(batch, groups, keys, width),
        v=normal(batch, groups, keys, values),
        causal=data.draw(st.booleans()),
        query_offset=data.draw(st.sampled_from([0, abs(keys - queries)])),
        window=maybe(data, data.draw(st.integers(3, 80))),
        cu_seqlens=offsets(data, keys) if keys == queries else None,
        key_mask=maybe(data, booleans(batch, keys, share=0.8)),
        dropout=data.draw(st.sampled_from([0, 0.25])),
        seed=1,
    )


@given(st.data())
def test_flash_attention_equals_plain_attention_with_its_mask(data):
    queries, extra, window = sizes(data, (2, 150), (0, 9), (2, 160))
    causal, keys = data.draw(st.booleans()), queries + extra
    behind = np.arange(extra, keys)[:, None] - np.arange(keys)
    mask = (np.abs(behind) < window) & ((behind >= 0) | (not causal))
    inputs = normals((2, queries, 3), (2, keys, 3), (2, keys, 2))
    found = value_and_gradients(
        lambda *a: ops.flash_attention(*a, causal=causal, window=window, query_offset=extra),
        *inputs,
    )
    expected = value_and_gradients(lambda *a: ops.scaled_dot_product_attention(*a, mask), *inputs)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, 1e-12)
