"""The mixer contract as a check, for those who write a mixer."""

from typing import Any

import numpy as np

from ruda_np.autograd import no_grad
from ruda_np.models.configs import DecoderConfig
from ruda_np.models.hf.weights import build_aside

_TOLERANCE = 1e-6  # of the largest logit; it leaves room for a mixer's float32 constants


def check_mixer(name: str, *, hidden_size: int = 64, **options: Any) -> None:
    """Raise ValueError unless a registered mixer, with these options, keeps its contract.

    In a float64 decoder of one block, logits must not depend on later tokens, on other rows or
    documents, or on whether tokens come through a cache.
    """
    config = DecoderConfig(
        hidden_size=hidden_size, layer_types=(name,), mixer_options={name: options}
    )
    model, rng = build_aside(config, "float64").eval(), np.random.default_rng(0)
    for parameter in model.blocks[0].mixer.parameters():
        # A projection that starts at zero would hide every fault.
        parameter.data = parameter.data + rng.normal(0, 0.05, parameter.shape)
    ids = rng.integers(config.vocab_size, size=(2, 9))

    def logits(tokens: Any, **how: Any) -> Any:
        return model(tokens, **how).numpy()

    def require(found: Any, expected: Any, fault: str) -> None:
        if not (error := abs(found - expected).max() / abs(expected).max()) <= _TOLERANCE:
            raise ValueError(f"check_mixer: {name!r} {fault} (logits differ by {error:.1e})")

    with no_grad():
        whole = logits(ids)
        require(logits(ids[1:]), whole[1:], "lets the rows of a batch see each other")
        require(logits(ids[:, :5]), whole[:, :5], "lets a token see later ones")
        packed, edges = np.concatenate([ids[0, :3], ids[1, :7]])[None], [0, 3, 10]
        require(
            logits(packed, cu_seqlens=edges)[0, 3:],
            whole[1, :7],
            "lets packed documents see each other; pass sequence.cu_seqlens to every op that "
            "looks along the sequence, or leave handles_documents False",
        )
        cache = model.new_cache()
        require(
            np.concatenate([logits(part, cache=cache) for part in np.split(ids, [4, 5], 1)], 1),
            whole,
            "gives other results through its cache; read and renew every state in forward, and "
            "take positions from sequence.positions",
        )
        cache = model.new_cache()
        logits(packed, cu_seqlens=edges, cache=cache)
        cache.select([1, 0])
        rows, places = [1, 0], [7, 3]
        require(
            logits(ids[rows, places][:, None], cache=cache)[:, 0],
            whole[rows, places],
            "gives other results for rows of unequal lengths; leave a row in the cache for each "
            "document, and let its select reach every state",
        )
