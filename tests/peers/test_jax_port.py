"""A Llama in functional JAX, recorded under jit, grad, checkpoint and scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ruda_np import reference
from tests.support.small_llama import HEAD_DIM, IDS, LAYERS, faulty_modules, small_llama


class Port:
    """It keeps activations as [T, B, D] and matrices as [in, out], and scans over its layers."""

    def __init__(self, ours, faults=()):
        self.recorder, self.faults = reference.JaxRecorder(), faults
        self.weights = {
            name: jnp.asarray(weight.T if name.endswith(("proj.weight", "head.weight")) else weight)
            for name, weight in ours.state_dict().items()
        }

    def module(self, name, function, x, layer=None):
        return self.recorder.output(name, function(self.recorder.input(name, x, layer)), layer)

    def wrong(self, fault, layer, wrong, right):
        return jnp.where(layer == 1, wrong, right) if fault in self.faults else right

    def block(self, x, layer, weights, cache, start):
        def inner(name, function, x):
            return self.module(f"model.layers.{{}}.{name}", function, x, layer)

        def linear(name, x):
            return inner(name, lambda x: x @ weights[f"{name}.weight"], x)

        def norm(name, x):
            return inner(name, lambda x: rms_norm(x, weights[f"{name}.weight"]), x)

        def attention(x):
            nonlocal cache
            q, k, v = (linear(f"self_attn.{n}_proj", x) for n in "qkv")
            q, k, v = (each.reshape(*x.shape[:2], -1, HEAD_DIM) for each in (q, k, v))
            positions = start + jnp.arange(len(x))
            angles_at = self.wrong("positions", layer, jnp.minimum(positions, 8), positions)
            q, k = rope(q, angles_at), rope(k, angles_at)
            k = self.wrong("stop_gradient", layer, jax.lax.stop_gradient(k), k)
            cache = jax.lax.dynamic_update_slice_in_dim(cache, jnp.stack([k, v]), start, 1)
            k, v = jnp.repeat(cache, 2, axis=3)
            scores = jnp.einsum("tbhd,sbhd->bhts", q, k) * HEAD_DIM**-0.5
            scores = jnp.where(jnp.arange(len(k)) <= positions[:, None], scores, -jnp.inf)
            shares = jax.nn.softmax(scores.astype(jnp.float32)).astype(x.dtype)
            mixed = jnp.einsum("bhts,sbhd->tbhd", shares, v)
            return linear("self_attn.o_proj", mixed.reshape(x.shape))

        def mlp(x):
            gate = linear("mlp.gate_proj", x)
            gate = self.wrong("gelu", layer, jax.nn.gelu(gate), jax.nn.silu(gate))
            return linear("mlp.down_proj", gate * linear("mlp.up_proj", x))

        def whole(x):
            x = x + inner("self_attn", attention, norm("input_layernorm", x))
            return x + inner("mlp", mlp, norm("post_attention_layernorm", x))

        return self.module("model.layers.{}", whole, x, layer), cache

    def logits(self, weights, ids, caches, start):
        names = [name.split(".", 3)[3] for name in weights if name.startswith("model.layers.0.")]
        stacked = {
            name: jnp.stack([weights[f"model.layers.{n}.{name}"] for n in range(LAYERS)])
            for name in names
        }
        x = self.recorder.output("model.embed_tokens", weights["model.embed_tokens.weight"][ids.T])
        block = jax.checkpoint(lambda x, each: self.block(x, *each, start))
        x, caches = jax.lax.scan(block, x, (jnp.arange(LAYERS), stacked, caches))
        x = self.module("model.norm", lambda x: rms_norm(x, weights["model.norm.weight"]), x)
        return self.module("lm_head", lambda x: x @ weights["lm_head.weight"], x), caches

    def empty_caches(self):
        shape = (LAYERS, 2, *IDS.shape[::-1], 2, HEAD_DIM)
        return jnp.zeros(shape, self.weights["lm_head.weight"].dtype)

    def trace_of_loss(self):
        def loss(weights):
            logits = self.logits(weights, IDS, self.empty_caches(), 0)[0]
            logs = jax.nn.log_softmax(logits[:-1].astype(jnp.float32))
            return self.recorder.output(
                "", -jnp.take_along_axis(logs, IDS.T[1:, :, None], 2).mean()
            )

        self.recorder.gradients(jax.jit(jax.grad(loss))(self.weights))
        return self.recorder.trace(IDS, labels=IDS)

    def trace_of_decoding(self):
        step, caches = jax.jit(self.logits), self.empty_caches()
        for start in range(IDS.shape[1]):
            caches = step(self.weights, IDS[:, start : start + 1], caches, start)[1]
        return self.recorder.trace(IDS, steps=[1] * IDS.shape[1])


def rms_norm(x, weight):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * weight


def rope(x, positions):
    angles = positions[:, None, None, None] * 10000.0 ** -np.arange(0, 1, 2 / HEAD_DIM)
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "faults", "culprits"),
    [
        ("float32", [], set()),
        ("bfloat16", ["gelu", "stop_gradient"], {"model.layers.1.mlp", "model.layers.1.self_attn"}),
    ],
)
def test_a_loss_and_its_gradients(dtype, faults, culprits, tmp_path):
    ours = small_llama(dtype)
    Port(ours, faults).trace_of_loss().save(tmp_path / "trace")
    report = reference.compare_trace(ours, tmp_path / "trace")
    assert (report.passed, faulty_modules(report)) == (not faults, culprits), report
    points = [difference.point for difference in report.differences]
    assert sum(point.is_parameter for point in points) == len([*ours.parameters()])
    assert ("model.layers.2.self_attn.k_proj", "gradient of the input", 0) in points


def test_decoding_names_the_module_and_the_step():
    ours = small_llama("bfloat16")
    report = reference.compare_trace(ours, Port(ours, ["positions"]).trace_of_decoding())
    assert [(fault.module, fault.step) for fault in report.faults] == [
        ("model.layers.1.self_attn", 9)
    ]
