"""Arrays of more than 2³¹ elements and full grids: samples match float64, and the bits repeat.

On the stand-in the same code runs at a tiny size. On a GPU these tests need it to themselves.
"""

import functools
import gc
import math
import traceback
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import ruda_np as rn
from bench.gpu import shapes
from bench.gpu.arrays import normal, uniform
from ruda_np import distributed as dist
from ruda_np import losses, models, ops, optim
from ruda_np.backend import BFLOAT16, FLOAT32, FLOAT64, get_backend, is_float, to_host
from tests.cuda.support import ON_GPU, skip_for_want_of

ELEMENTS = 2**31

# Of ‖found − exact‖ / ‖exact‖. A few roundings to bfloat16, of 2⁻⁹ each, and sums that cancel.
TOLERANCE = 0.02


def size(full, tiny):
    return full if ON_GPU else tiny


def beyond_32_bits(*item):
    """The shape of a batch of such items. The last one starts beyond element 2³¹."""
    return (size(ELEMENTS // math.prod(item) + 2, 4), *item)


class Workload(NamedTuple):
    """Each item along the first axis of the batched inputs gives that item of the output."""

    function: Callable
    batched: list
    shared: tuple = ()
    has_dropout: bool = False
    """The masks depend on the place in the batch, so only the first item can be run alone."""


def elementwise(function, inputs=1, **options):
    shape = beyond_32_bits(size(256, 2), size(4096, 16))
    return Workload(function, [normal(shape, seed) for seed in range(inputs)], **options)


def norm(function, width, inputs=1, weights=1):
    shape = beyond_32_bits(size(256, 2), width)
    vectors = [normal((width,), 5 + seed) for seed in range(weights)]
    return Workload(function, [normal(shape, seed) for seed in range(inputs)], vectors)


def linear():
    x = normal(beyond_32_bits(size(256, 2), size(1024, 16)), 0)
    return Workload(ops.linear, [x], [normal((x.shape[-1],) * 2, 1), normal(x.shape[-1:], 2)])


def rope():
    x = normal(beyond_32_bits(size(256, 3), 2, 128), 0)
    return Workload(lambda x: ops.rope(x, 2, 128), [x])


def short_conv():
    x = normal(beyond_32_bits(size(300, 9), size(2048, 8)), 0)
    weight = normal((x.shape[-1], 4), 1)
    return Workload(lambda *xs: ops.short_conv(*xs, activation="silu").output, [x], [weight])


def ids(shape, vocabulary):
    return np.random.default_rng(0).integers(vocabulary, size=shape)


def embedding():
    *shape, width = beyond_32_bits(size(256, 9), size(4096, 16))
    table = normal((size(50_257, 11), width), 0)
    return Workload(ops.embedding, [ids(shape, len(table))], [table])


def cross_entropy():
    logits = normal(beyond_32_bits(size(248_320, 320)), 0)
    labels = ids(*logits.shape)
    return Workload(
        lambda *xs: losses.CrossEntropyLoss().forward_terms(*xs).values, [logits, labels]
    )


def head(vocabulary):
    *shape, _ = beyond_32_bits(size(64, 2), vocabulary)
    width = size(1024, 16)

    def function(hidden, labels, weight):
        return losses.linear_cross_entropy(hidden, weight, labels, shift=False).values

    weight = normal((vocabulary, width), 1, scale=0.02)
    return Workload(function, [normal((*shape, width), 0), ids(shape, vocabulary)], [weight])


def attention(query_shape, keys=None, **options):
    batch, heads, queries, width = query_shape
    keys = keys or queries
    key_shape = (batch, max(1, heads // 4), keys, width)
    function = functools.partial(
        ops.flash_attention, causal=True, query_offset=keys - queries, **options
    )
    arrays = [normal(query_shape, 0), normal(key_shape, 1), normal(key_shape, 2)]
    return Workload(function, arrays, has_dropout="dropout" in options)


def many_heads(width):
    return beyond_32_bits(size(8, 1), size(510, 18), width)


def delta(value_shape, op=ops.chunk_gated_delta_rule, channels=()):
    batch, heads, tokens, width = value_shape
    keys, gates = (batch, max(1, heads // 4), tokens, width), value_shape[:3]

    def function(query, key, value, beta, log_decay):
        return op(query, key, value, beta=beta, log_decay=log_decay, l2norm=True).output

    arrays = [normal(keys, 0), normal(keys, 1), normal(value_shape, 2)]
    gates = [uniform(gates, 3, 0, 1, BFLOAT16), uniform(gates + channels, 4, -0.05, 0, FLOAT32)]
    return Workload(function, arrays + gates)


def mamba():
    """The grid is full, but the arrays are under 2³¹ elements."""
    arrays = shapes.mamba_inputs(*size((8, 1024, 24, 64, 128), (2, 18, 1, 16, 16)))
    return Workload(ops.mamba3_siso, arrays[:-3], arrays[-3:])


WORKLOADS = {
    "add": lambda: elementwise(ops.add, 2),
    "cast": lambda: elementwise(lambda x: ops.cast(x, FLOAT32)),
    "gelu": lambda: elementwise(ops.gelu),
    "swiglu": lambda: elementwise(ops.swiglu, 2),
    "sigmoid gate": lambda: elementwise(ops.sigmoid_gate, 2),
    "dropout": lambda: elementwise(lambda x: ops.dropout(x, 0.1, seed=1), has_dropout=True),
    "rms norm": lambda: norm(ops.rms_norm, 1024),
    "layer norm": lambda: norm(ops.layer_norm, 768, weights=2),
    "gated rms norm": lambda: norm(lambda x, z, w: ops.rms_norm_gated(x, w, None, z), 128, 2),
    "linear": linear,
    "rope": rope,
    "short convolution": short_conv,
    "embedding": embedding,
    "cross entropy": cross_entropy,
    "fused head": lambda: head(size(248_320, 320)),
    "fused head, odd vocabulary": lambda: head(size(50_257, 301)),
    "attention, heads of 64, dropout": lambda: attention(many_heads(64), dropout=0.1, seed=1),
    "attention, heads of 128": lambda: attention(many_heads(128)),
    "attention, heads of 256": lambda: attention(many_heads(256)),
    "attention, a long sequence": lambda: attention((1, size(4, 1), size(8200, 70), 128)),
    "attention, decoding": lambda: attention((2, 8, 1, 256), keys=size(20_001, 70)),
    "gated delta": lambda: delta(many_heads(128)),
    "gated delta, a long sequence": lambda: delta((1, size(4, 1), size(32_790, 70), 128)),
    "gated delta by tokens": lambda: delta(
        size((64, 16, 70, 128), (2, 1, 3, 16)), ops.gated_delta_rule
    ),
    "KDA": lambda: delta(size((8, 32, 2050, 128), (2, 1, 18, 128)), channels=(128,)),
    "mamba-3": mamba,
}


def with_the_card(test):
    """A card that is too small for a test is named in the record, and has not failed it."""

    @functools.wraps(test)
    def run(**arguments):
        gc.collect()
        get_backend("cuda").xp.get_default_memory_pool().free_all_blocks()
        try:
            return test(**arguments)
        except MemoryError:
            pass
        except Exception as error:  # its traceback would hold the memory from the next test
            traceback.clear_frames(error.__traceback__)
            raise
        return skip_for_want_of(f"GPU memory for {test.__name__} {arguments.get('name', '')}")

    return run


def checksums(array):
    """Of each item's bits."""
    bits = array.reshape(1, -1) if array.ndim < 2 else array
    return to_host(bits.view(f"u{array.itemsize}").sum(tuple(range(1, bits.ndim)), np.uint64))


def assert_near(found, exact, what):
    assert found.shape == exact.shape, what
    error, scale = (float(to_host((x * x).sum())) for x in (wide(found) - exact, wide(exact)))
    assert math.sqrt(error / scale) <= TOLERANCE, f"{what} is off by {math.sqrt(error / scale):.3g}"


def wide(array):
    return array.astype(FLOAT64) if is_float(array.dtype) else array


@pytest.mark.parametrize("name", WORKLOADS)
@with_the_card
def test_samples_match_float64_and_the_bits_repeat(name):
    function, batched, shared, has_dropout = WORKLOADS[name]()
    count, xp = len(batched[0]), get_backend("cuda").xp
    items = [0] if has_dropout else sorted({0, count // 2, count - 1})
    output = function(*batched, *shared)
    cotangent = normal(output.shape, 20, output.dtype)
    del output

    def chosen(array):
        join = np.stack if isinstance(array, np.ndarray) else xp.stack
        return join([array[item] for item in items])

    def evaluate(arrays, cotangent):
        output, pullback = rn.vjp(function, *arrays)
        return [output, *pullback(cotangent.astype(output.dtype, copy=False))]

    def digest():
        """The samples, and the checksums of everything."""
        results = evaluate([*batched, *shared], cotangent)
        samples = [x if x is None else chosen(x) for x in results[: 1 + len(batched)]]
        return samples, [checksums(x) for x in results if x is not None]

    # The portable kernels serve float64.
    exact = evaluate([*map(wide, [*map(chosen, batched), *shared])], chosen(cotangent))
    (samples, first), (_, second) = digest(), digest()
    for number, (found, expected) in enumerate(zip(samples, exact, strict=False)):
        if expected is not None:
            assert_near(found, expected, f"result {number}")
    for number, pair in enumerate(zip(first, second, strict=True)):
        assert np.array_equal(*pair), f"the bits of result {number} changed"

    if shared:  # With no other cotangents, their gradients are those of the samples.
        kept = chosen(cotangent)
        cotangent[...] = 0
        for item, values in zip(items, kept, strict=True):
            cotangent[item] = values
        gradients = evaluate([*batched, *shared], cotangent)[-len(shared) :]
        for number, pair in enumerate(zip(gradients, exact[-len(shared) :], strict=True)):
            assert_near(*pair, f"the gradient of shared input {number}")


@with_the_card
def test_adamw_with_a_master_and_clipping():
    """The first moment holds the clipped gradient, and so shows whether its norm was right."""
    shape, lr = beyond_32_bits(size(2**20, 64)), 0.5
    weight, gradient = rn.Parameter(normal(shape, 0)), normal(shape, 1)
    items = (0, shape[0] - 1)
    before, slopes = ([wide(x[item]) for item in items] for x in (weight.data, gradient))
    squares = sum(float(to_host((wide(x) ** 2).sum())) for x in _in_pieces(gradient))
    weight.grad = gradient
    inner = optim.AdamW([weight], lr, betas=(0.9, 0.99), eps=1e-12, weight_decay=0)
    optimizer = optim.Fp32MasterOptimizer(inner, clipping=optim.ClipByGlobalNorm(1.0))
    optimizer.step()
    for item, old, slope in zip(items, before, slopes, strict=True):
        assert_near(weight.data[item], old - lr * slope / (abs(slope) + 1e-12), "the weight")
        moment = optimizer.state[weight].arrays["exp_avg"].reshape(shape)[item]
        assert_near(moment, 0.1 * slope / math.sqrt(squares), "the first moment")


def _in_pieces(array):
    return (array[start : start + 128] for start in range(0, len(array), 128))


@pytest.mark.parametrize("name", ["Qwen3.5", "GPT-2"])
@with_the_card
def test_training_steps_repeat_their_bits(name):
    """With Muon, AdamW, clipping and, in GPT-2, dropout."""
    config, batch = {
        "Qwen3.5": size((shapes.QWEN, (4, 2048)), (shapes.SMALL_QWEN, (1, 18))),
        "GPT-2": size((shapes.GPT2, (8, 1024)), (shapes.SMALL_GPT2, (1, 18))),
    }[name]
    tokens = ids(batch, min(1000, config.vocab_size))  # so that rows of the table are hit often

    def train():
        model = shapes.our_model(config)
        models.parallelize(model, dist.Mesh(dist.world()), grad_dtype="float32")
        inner = optim.MuonAdamW(*models.muon_split(model), 1e-3, ns_dtype="bfloat16")
        optimizer = optim.Fp32MasterOptimizer(inner, clipping=optim.ClipByGlobalNorm(1.0))
        history = []
        for _ in range(3):
            with rn.Tape() as tape:
                loss = model(tokens, labels=tokens).mean()
            tape.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            history.append(loss.item())
        masters = {p.name: optimizer.state[p].arrays["master"] for p in model.parameters()}
        return history, {name: checksums(master).tolist() for name, master in masters.items()}

    history, bits = train()
    gc.collect()
    assert history[-1] < history[0]
    assert train() == (history, bits)
