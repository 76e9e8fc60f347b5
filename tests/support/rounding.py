"""Dithered rounding of masters, worked out one number at a time, and a check of any backend."""

import numpy as np

import ruda_np as rn
from ruda_np import optim
from ruda_np.backend import to_host

OPTIMIZERS = {
    "adamw": lambda weights: optim.AdamW(weights, 1e-4, weight_decay=0),
    "muon": lambda weights: optim.Muon(weights, 5e-4, adjust_lr_fn="match_rms_adamw"),
    "a rule": lambda weights: optim.SGD(weights, 1e-4),
}


def by_hand(masters):
    words = masters.ravel().view(np.uint32).tolist()
    halves = [(word + word // 2**16 * 40503 % 2**16) // 2**16 for word in words]
    return np.array(halves, np.uint16).view(rn.bfloat16).reshape(masters.shape)


def stepped(name, start, gradient, rounding, device="cpu"):
    """The parameter and its optimizer after one step."""
    weight = rn.Parameter(rn.tensor(start, device=device).data)
    weight.grad = rn.tensor(gradient, device=device).data
    optimizer = optim.Fp32MasterOptimizer(OPTIMIZERS[name]([weight]), rounding=rounding)
    optimizer.step()
    return weight, optimizer


def check_rounding(name, device):
    """Updates of about a thirtieth of a last place arrive whole on average, or else not at all."""
    rng = np.random.default_rng(0)
    start = (rng.uniform(0.25, 1, (301, 517)) * rng.choice([-1, 1], 517)).astype(rn.bfloat16)
    gradient = rng.normal(size=start.shape).astype(np.float32)
    np.testing.assert_array_equal(
        to_host(stepped(name, start.copy(), gradient, "nearest", device)[0].data), start
    )

    weight, optimizer = stepped(name, start.copy(), gradient, "dithered", device)
    found, master = to_host(weight.data), to_host(optimizer.state[weight].arrays["master"])
    np.testing.assert_array_equal(found, by_hand(master))
    seen, update = (x.astype(float) - start.astype(float) for x in (found, master))
    assert 0.8 < (seen * update).sum() / (update * update).sum() < 1.2


def check_special_values(device):
    words = [0, 2**31, 0x7F800000, 0xFF800000, 0x3F800000, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF]
    start = np.array(words, np.uint32).view(np.float32)
    weight, optimizer = stepped(
        "adamw", np.ones(8, rn.bfloat16), np.zeros(8, np.float32), "dithered", device
    )
    optimizer.state[weight].arrays["master"][...] = rn.tensor(start, device=device).data
    optimizer.step()
    np.testing.assert_array_equal(to_host(weight.data).astype(np.float32), start)
