"""How far bfloat16 takes a real model from float32: ours against PyTorch's."""

import numpy as np
import torch
import transformers as hf

from ruda_np import models
from ruda_np.reference.frameworks import as_host_array

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
TOKENS = 12
# Every token attends to the first, and shares its error, so no two prompts start alike.
PROMPTS = [
    "The naïve capital of France, 東京 or not, is",
    "Once upon a time, there was a little girl who lived by the sea.",
    "If the river rises again tonight, we will have to move the horses.",
    "Water boils at a lower temperature on a mountain, where the air is thin.",
    "In 1905 Einstein published four papers, each of which changed physics.",
    "Preheat the oven, then beat the eggs with sugar until they are pale.",
    "Why does the moon always show us the same face, night after night?",
    "Shares fell sharply on Monday, after the bank raised its rates again.",
    "def fibonacci(n):\n    if n < 2:\n        return n",
    "for (int i = 0; i < count; i++) total += values[i];",
    "import numpy as np\n\nx = np.linspace(0, 1, 100)",
    "SELECT name, COUNT(*) FROM orders GROUP BY name ORDER BY 2;",
]


def our_layer_outputs(model, ids):
    outputs = []

    def keep(call, *args, **kwargs):
        result = call(*args, **kwargs)
        outputs.append(as_host_array(result).astype(np.float32))
        return result

    for block in model.blocks:
        block.wrap_calls(keep)
    model(ids)
    return np.array(outputs)


def peer_layer_outputs(dtype, ids):
    peer, outputs = hf.AutoModel.from_pretrained(SMOLLM, dtype=dtype), []
    for layer in peer.layers:
        layer.register_forward_hook(lambda _, __, result: outputs.append(result.float().numpy()))
    with torch.no_grad():
        peer(torch.tensor(ids), use_cache=False)
    return np.array(outputs)


def test_no_layer_is_further_from_float32_than_pytorch_s():
    """One prompt's largest error says little: its ratio runs from 1/7 to 4 by chance.

    In some tokens, the first among them, channel 507 reaches about 600, where bfloat16's step is 4.
    Layers 9 and 10 cancel that to about 50 and keep its errors. So this takes geometric means over
    many tokens, which show a single bit lost in the norms' outputs.
    """
    model = models.load(SMOLLM, dtype="bfloat16")
    ids = np.array([model.tokenizer.encode(prompt)[:TOKENS] for prompt in PROMPTS])
    exact = peer_layer_outputs(torch.float32, ids)
    ours, theirs = (
        np.linalg.norm(found - exact, axis=-1)
        for found in (our_layer_outputs(model, ids), peer_layer_outputs(torch.bfloat16, ids))
    )
    ratios = np.exp(np.log(ours / theirs).mean(axis=(1, 2)))
    assert ratios.max() < 1.1, ratios.round(2)  # a tenth is left to chance
