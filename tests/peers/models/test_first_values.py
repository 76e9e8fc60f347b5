"""A new model's weights against those of a new model of transformers, tensor by tensor."""

import numpy as np
import pytest
import torch
from scipy import stats

import ruda_np as rn
from ruda_np import models
from tests.peers.models.checkpoints import DECODERS, ENCODERS, opened

# Many heads, so that the weights with one value for each can be told apart.
DELTA = {"linear_num_value_heads": 512, "linear_value_head_dim": 1}
MAMBA = {"num_heads": 384, "head_dim": 1, "expand": 16}
CASES = [
    *[(name, {}) for name in ("llama_biases", "llama", "qwen2", "qwen3", "qwen3_moe", "mistral")],
    *[(name, {}) for name in ("smollm3", "gpt2", "gpt2_other_scale", *ENCODERS)],
    *[(name, DELTA) for name in ("qwen3_5", "qwen3_next", "qwen3_5_moe", "olmo_hybrid")],
    ("olmo_hybrid", DELTA | {"linear_a_log_min": 4.0, "linear_dt_init_floor": 0.01}),
    ("mamba2", MAMBA),
    ("mamba2_biases", MAMBA | {"rescale_prenorm_residual": True, "time_step_max": 0.9}),
]


@pytest.mark.parametrize(("name", "changes"), CASES)
def test_each_weight_has_the_distribution_of_transformers(name, changes, tmp_path):
    model_class, settings = (DECODERS | ENCODERS)[name]
    torch.manual_seed(0)
    rn.manual_seed(0)
    peer = model_class(model_class.config_class(**settings | changes, initializer_range=0.05))
    peer.save_pretrained(tmp_path / "theirs")
    models.save(models.from_config(tmp_path / "theirs"), tmp_path / "ours")
    ours = opened(model_class, tmp_path / "ours").state_dict()
    for path, theirs in peer.state_dict().items():
        assert torch.equal(ours[path] == 0, theirs == 0), path
        # Rounding keeps a constant, such as a floor, the same value on both sides.
        found, expected = (
            each.double().flatten().numpy().round(5) for each in (ours[path], theirs)
        )
        if np.ptp(expected) == 0:
            assert np.array_equal(found, expected), path
        else:
            assert stats.ks_2samp(found, expected, method="asymp").pvalue > 1e-4, path
