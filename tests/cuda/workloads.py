"""Cases that reach what the catalogue's small ones do not: tiles, vectors, several warps."""

import importlib
import pkgutil
from contextlib import contextmanager
from unittest import mock

import numpy as np

from ruda_np.backend import get_backend
from ruda_np.ops import Mamba3State
from ruda_np.reference import catalogue
from ruda_np.reference.records import Case
from tests.support.tuned import tuned_calls


def families():
    """The self-checking families of kernels, by name."""
    package = importlib.import_module("ruda_np_cuda.kernels")
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    return {
        name: importlib.import_module(f"{package.__name__}.{name}").family
        for name in names
        if not name.startswith("_")
    }


def draws():
    generator = np.random.default_rng(0)
    return (lambda *shape: generator.normal(size=shape)), generator.uniform


def delta(tokens=150, key_size=64, value_size=64, *, batch=1, heads=1, group=1, **options):
    normal, uniform = draws()
    gates = (batch, heads * group, tokens)
    sequences = len(options["cu_seqlens"]) - 1 if "cu_seqlens" in options else batch
    return {
        "query": normal(batch, heads, tokens, key_size),
        "key": normal(batch, heads, tokens, key_size) / np.sqrt(key_size),
        "value": normal(*gates, value_size),
        "beta": uniform(0, 1, gates),
        "log_decay": uniform(-0.1, 0, gates),
        "initial_state": normal(sequences, heads * group, key_size, value_size),
        **options,
    }


def kda(*sizes, **options):
    """`delta` with a decay for each channel."""
    arguments = delta(*sizes, **options)
    shape = *arguments["beta"].shape, arguments["key"].shape[3]
    return arguments | {"log_decay": draws()[1](-0.1, 0, shape)}


def with_decays(arguments, log_decay, tokens=slice(None)):
    arguments["log_decay"][:, :, tokens] = log_decay
    return arguments


def with_channels(arguments, *steepest):
    """KDA's channels take turns to decay by up to each of these."""
    log_decay = arguments["log_decay"]
    return arguments | {"log_decay": -10 * log_decay * np.resize(steepest, log_decay.shape[3])}


def with_keys(arguments, key):
    """With each key replaced by `key` of them all."""
    return {**arguments, "key": key(arguments["key"])}


def mamba(tokens=150, size=64, width=64, angles=16, *, rank=0, batch=1, heads=2, **options):
    """Rank 0 stands for SISO."""
    normal, uniform = draws()
    ranks, gates = [rank] * bool(rank), (batch, tokens, heads)
    groups, steepest = options.pop("groups", 1), options.pop("steepest", -0.1)
    each = (len(options["cu_seqlens"]) - 1 if "cu_seqlens" in options else batch, heads)
    scales = ("mimo_x", "mimo_z", "mimo_o") if rank else ()
    return {
        **{name: normal(batch, tokens, max(rank, 1) * groups, size) / 4 for name in "cb"},
        **{name: normal(*gates, width) for name in "xz"},
        "adt": uniform(steepest, 0, gates),
        "dt": uniform(0.05, 0.6, gates),
        "trap": normal(*gates),
        "angle": normal(batch, tokens, angles),
        **{name: normal(heads, *ranks, size) / 4 for name in ("c_bias", "b_bias")},
        "d": normal(heads),
        **{name: normal(heads, rank, width) for name in scales},
        "state": Mamba3State(
            normal(*each, width, size),
            uniform(1, 5, (*each, angles)),
            normal(*each, *ranks, size),
            normal(*each, *ranks, width),
        ),
        "return_state": True,
        **options,
    }


def attention(queries=150, keys=150, size=64, value_size=None, *, batch=1, group=1, **options):
    normal, _ = draws()
    return {
        "q": normal(batch, 2 * group, queries, size),
        "k": normal(batch, 2, keys, size),
        "v": normal(batch, 2, keys, value_size or size),
        "causal": True,
        **options,
    }


def arrays(options=(), **shapes):
    normal, _ = draws()
    return {**{name: normal(*shape) for name, shape in shapes.items()}, **dict(options)}


PACKED = np.array([0, 0, 70, 71, 199, 199, 210])

DELTA = {
    "small": delta(70, 72, 16, l2norm=True),
    "heads of 64": delta(),
    "heads of 128, grouped": delta(130, 128, 128, group=2, l2norm=True),
    "heads of 256": delta(70, 256, 136),
    "ragged heads, a batch": delta(65, 24, 72, batch=2, heads=2, initial_state=None),
    "three slices of keys": delta(64, 136, 8),
    "odd heads": delta(40, 37, 69, heads=2, l2norm=True),
    "packed": delta(210, 16, 16, group=2, cu_seqlens=PACKED, l2norm=True),
    "one token": delta(1, 128, 128, batch=2),
    "a step, ragged": delta(1, 37, 44, batch=2, heads=2, group=2, l2norm=True),
    "a first step": delta(1, 256, 8, initial_state=None),
    "keys that repeat": with_keys(delta(70, 16, 16, l2norm=True), lambda k: k[:, :, :1] + k / 2),
    "long keys": with_keys(delta(70, 16, 16, l2norm=True), lambda k: 300 * k),
    "no decay": with_decays(delta(200, 32, 16), 0.0),
    "strong decay": with_decays(delta(70, 16, 16, initial_state=None), -28.0),
    "erased state": with_decays(delta(150, 16, 16), -np.inf, [0, 30, 63, 64]),
    "one steep decay": with_decays(delta(70, 16, 16), -9999.0, [3]),
    "KDA, small": kda(70, 72, 16, l2norm=True),
    "KDA, heads of 64": kda(),
    "KDA, heads of 128, grouped": kda(130, 128, 128, group=2, l2norm=True),
    "KDA, four slices of keys": kda(70, 256, 8),
    "KDA, ragged heads, a batch": kda(65, 24, 72, batch=2, heads=2, initial_state=None),
    "KDA, packed": kda(210, 16, 16, group=2, cu_seqlens=PACKED, l2norm=True),
    "KDA, keys that repeat": with_keys(kda(70, 16, 16, l2norm=True), lambda k: k[:, :, :1] + k / 2),
    "KDA, long keys": with_keys(kda(70, 16, 16, l2norm=True), lambda k: 300 * k),
    "KDA, slow and fast channels": with_channels(kda(200, 32, 16), 0, -0.01, -1, -60),
    "KDA, strong decay": with_decays(kda(70, 16, 16, initial_state=None), -28.0),
    "KDA, erased state": with_decays(kda(150, 16, 16), -np.inf, [0, 30, 63, 64]),
    "KDA, one steep decay": with_decays(kda(70, 16, 16), -9999.0, [3]),
    "KDA, odd heads": kda(35, 37, 69, heads=2, l2norm=True),
    "KDA, heads of 256": kda(3, 256, 40, group=2),
    "KDA, a step": kda(1, 37, 44, batch=2, heads=2, group=2, l2norm=True),
}

SISO = {
    "small": mamba(70, 72, 16, 35, heads=1),
    "the usual sizes": mamba(130, 128, 64, 32, state=None, return_state=False),
    "wide heads": mamba(70, 256, 136, 128, heads=1),
    "groups, a batch": mamba(65, 24, 72, 5, batch=2, heads=4, groups=2, pairing="half"),
    "packed": mamba(210, 16, 8, 4, cu_seqlens=PACKED),
    "plain": mamba(70, 16, 8, 0, z=None, d=None, state=None),
    "an angle for each head": mamba(
        70, 16, 8, 8, groups=2, angle=draws()[0](1, 70, 2, 8), angle_map="identity"
    ),
    "Mamba-2": mamba(70, 16, 8, 0, trap=np.full((1, 70, 2), np.inf)),
    "one token": mamba(1, 16, 8, 4, batch=2),
    "strong decay": mamba(70, 16, 8, 4, steepest=-9.0),
}

MIMO = {
    "small": mamba(20, 72, 16, 35, rank=4, heads=1, norm_weight=draws()[0](1, 16)),
    "rank 1": mamba(70, 16, 8, 4, rank=1),
    "rank 2, packed": mamba(210, 16, 8, 4, rank=2, cu_seqlens=PACKED, pairing="interleaved"),
    "rank 8, groups": mamba(11, 16, 72, 8, rank=8, heads=4, groups=2, z=None, mimo_z=None),
    "rank 3": mamba(30, 16, 8, 4, rank=3),
}

ATTENTION = {
    "small": attention(66, 130, 8, query_offset=64),
    "causal": attention(),
    "heads of 128, grouped": attention(70, 70, 128, group=2),
    "heads of 256": attention(70, 70, 256, 136),
    "everything visible": attention(65, 130, 24, 72, causal=False),
    "decoding": attention(1, 131, 16, batch=2, query_offset=130),
    "decoding in pieces": attention(1, 300, 256, 136, group=3, query_offset=299),
    "decoding several": attention(3, 70, 72, group=2, query_offset=67, window=50),
    "decoding, masked": attention(
        2, 66, 8, batch=2, query_offset=64, key_mask=np.arange(66) > np.array([[64], [9]])
    ),
    "dropout": attention(70, 140, 8, batch=2, query_offset=70, window=90, dropout=0.3, seed=5),
    "dropout, packed": attention(210, 210, 8, cu_seqlens=PACKED, dropout=0.6, seed=1),
    "dropout, heads of 256": attention(66, 66, 136, 8, dropout=0.1, seed=2, head_offset=3),
    "queries without keys": attention(140, 20, 8, window=10),
    "window": attention(200, 200, 8, window=40),
    "packed": attention(210, 210, 8, cu_seqlens=PACKED),
    "masked": attention(70, 70, 8, batch=2, key_mask=np.arange(70) % np.array([[3], [100]]) > 1),
}

OTHERS = {
    "rms_norm": {
        "many rows": arrays(x=(150, 128), weight=(128,)),
        "wide": arrays(x=(3, 4104), weight=(4104,)),
        "wide and odd": arrays(x=(2, 777), weight=(777,)),
        "beyond the kernel": arrays(x=(2, 8200), weight=(8200,)),
    },
    "layer_norm": {"several warps": arrays(x=(45, 520), weight=(520,), bias=(520,))},
    "add_rms_norm": {
        f"{width} wide": arrays(x=(rows, width), branch=(rows, width), weight=(width,))
        for rows, width in ((37, 40), (20, 520))
    },
    "add_layer_norm": {
        "narrow": arrays(x=(70, 13), branch=(70, 13), weight=(13,), bias=(13,)),
    },
    "delta_gates": {
        "several blocks": arrays(b=(2, 150, 3), a=(2, 150, 3), a_log=(3,), dt_bias=(3,)),
    },
    "rms_norm_gated": {
        "groups": arrays(x=(30, 3, 16), weight=(3, 16), bias=(3, 16), gate=(30, 3, 16)),
    },
    "silu_mul": {"several blocks": arrays(x=(9, 528))},
    "rope": {
        f"interleaved: {flag}": arrays(
            {"num_heads": 3, "head_dim": 64, "rotary_dim": 32, "interleaved": flag}, x=(2, 9, 192)
        )
        for flag in (False, True)
    },
    "short_conv": {
        f"{taps} taps": arrays(
            {"activation": "silu", "cu_seqlens": np.array([0, 0, 129, 130, 194, 196])},
            x=(1, 196, channels),
            weight=(channels, taps),
            bias=(channels,),
            initial_state=(5, taps - 1, channels),
        )
        for taps, channels in ((1, 8), (4, 516), (8, 7), (9, 4))
    },
}

CASES = {
    "chunk_gated_delta_rule": DELTA,
    "gated_delta_rule": {
        name: DELTA[name] for name in ("small", "odd heads", "packed", "one token")
    },
    "mamba3_siso": SISO,
    "mamba3_mimo": MIMO,
    "flash_attention": ATTENTION,
    **OTHERS,
}


def record_and_case(op, name):
    return catalogue.all_records()[op], Case(name, CASES[op][name])


@contextmanager
def on_the_ops_own_kernels():
    """A check of the kernels proves nothing on a case that goes to the portable forms."""
    with tuned_calls(get_backend("cuda")) as ran:
        yield
    own = [name for name in ran if name.endswith("backward") and "activation" not in name]
    assert own, f"only {sorted(ran)} ran"


def little_shared_memory():
    """As on compute capability 8.6 and 8.9, where pipelines have one stage."""
    return mock.patch("ruda_np_cuda.kernels._tiles.device_attribute", return_value=99 * 1024)
