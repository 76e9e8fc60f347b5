"""A Llama of MLX's modules, recorded under grad and while it decodes."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

from ruda_np import reference
from tests.support.small_llama import IDS, faulty_modules, small_llama


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        self.q_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in "qo")
        self.k_proj, self.v_proj = (nn.Linear(width, width // 2, bias=False) for _ in "kv")
        self.rope = nn.RoPE(self.head_dim)

    def __call__(self, x, cache):
        q, k, v = (
            layer(x).reshape(*x.shape[:2], -1, self.head_dim).swapaxes(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        past = sum(keys.shape[2] for keys, _ in cache)
        cache.append((self.rope(k, offset=past), v))
        k, v = (mx.concatenate(parts, axis=2) for parts in zip(*cache, strict=True))
        y = mx.fast.scaled_dot_product_attention(
            self.rope(q, offset=past), k, v, scale=self.head_dim**-0.5, mask="causal"
        )
        return self.o_proj(y.swapaxes(1, 2).reshape(x.shape))


class MLP(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, inner, bias=False) for _ in "gu")
        self.down_proj = nn.Linear(inner, width, bias=False)

    def __call__(self, x):
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.self_attn = Attention(config)
        self.mlp = MLP(config.hidden_size, config.intermediate_size)
        self.input_layernorm = nn.RMSNorm(config.hidden_size, 1e-6)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, 1e-6)

    def __call__(self, x, cache):
        x = x + self.self_attn(self.input_layernorm(x), cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Port(nn.Module):
    def __init__(self, ours):
        super().__init__()
        config, self.model = ours.config, nn.Module()
        self.model.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.model.layers = [Block(config) for _ in config.layer_types]
        self.model.norm = nn.RMSNorm(config.hidden_size, 1e-6)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.load_weights(
            [
                (name, mx.array(weight.astype(np.float32)).astype(getattr(mx, weight.dtype.name)))
                for name, weight in ours.state_dict().items()
            ]
        )

    def __call__(self, ids, labels=None, caches=None):
        x = self.model.embed_tokens(ids)
        for number, layer in enumerate(self.model.layers):
            x = layer(x, caches[number] if caches else [])
        logits = self.lm_head(self.model.norm(x))
        if labels is None:
            return logits
        return nn.losses.cross_entropy(logits[:, :-1].astype(mx.float32), labels[:, 1:]).mean()


def trace_of_loss(port, ids=IDS):
    with reference.MlxRecorder(port) as recorder:
        _, gradients = nn.value_and_grad(port, port)(mx.array(ids), mx.array(ids))
    recorder.gradients(gradients)
    return recorder.trace(ids, labels=ids)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_loss_and_its_gradients(dtype):
    ours = small_llama(dtype)
    port = Port(ours)
    report = reference.compare_trace(ours, trace_of_loss(port))
    assert report.passed, report
    points = [difference.point for difference in report.differences]
    assert sum(point.is_parameter for point in points) == len([*ours.parameters()])
    assert ("model.layers.2.self_attn.k_proj", "gradient of the input", 0) in points
    assert type(port.lm_head) is nn.Linear

    port.model.layers[1].self_attn.rope.traditional = True
    port.model.layers[2].mlp.up_proj.weight *= 1.05
    assert faulty_modules(reference.compare_trace(ours, trace_of_loss(port))) == {
        "model.layers.1.self_attn",
        "model.layers.2.mlp.up_proj",
    }


@pytest.mark.parametrize("forgets", [False, True])
def test_decoding_and_a_cache_that_drops_a_token(forgets):
    ours = small_llama("bfloat16")
    port, caches = Port(ours), [[], [], []]
    with reference.MlxRecorder(port) as recorder:
        for step, ids in enumerate(np.split(IDS, [7, 8, 9, 10], axis=1)):
            if forgets and step == 3:
                caches[2].pop()
            port(mx.array(ids), caches=caches)
    report = reference.compare_trace(ours, recorder.trace(IDS, steps=[7, 1, 1, 1, 1]))
    found = [(fault.module, fault.step, fault.token) for fault in report.faults]
    assert found == [("model.layers.2.self_attn", 3, 9)] * forgets
    assert report.passed != forgets


def test_mlx_opens_a_trace_and_writes_one(tmp_path):
    ours = small_llama("bfloat16")
    trace_of_loss(Port(ours)).save(tmp_path / "a.safetensors")
    arrays = mx.load(str(tmp_path / "a.safetensors"))
    metadata = {"format": "ruda_np.trace", "version": "1"}
    mx.save_safetensors(str(tmp_path / "b.safetensors"), arrays, metadata)
    assert reference.compare_trace(ours, tmp_path / "b.safetensors")
