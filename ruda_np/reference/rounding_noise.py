"""Tell the noise of a coarser precision inside a kernel from a small bug of the same size."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import FLOAT32, FLOAT64, HostArray, is_float, use_backend
from ruda_np.optim.muon import MuonRule
from ruda_np.reference.conventions import is_ours
from ruda_np.reference.discrepancies import Discrepancy, Tensors
from ruda_np.reference.evaluation import evaluate, widened
from ruda_np.reference.records import OpRecord

FLOAT32_INSIDE = "it computes in float32, though given float64"
TF32_PRODUCTS = 'its products round their operands to TF32; to allow that, check with dtype="tf32"'
BFLOAT16_ITERATION = "the Newton–Schulz iteration runs in bfloat16, as in torch.optim.Muon"

_WITH_PRODUCTS = re.compile(
    r"attention|bmm|conv(_transpose)?\dd|delta_rule|einsum|gemm|gru|^(grouped_)?linear|lstm"
    r"|mamba3_(mimo|siso)|matmul|rnn"
)

# How many of the reference's budgets the coarser precision's may be, with room to spare.
_TF32_REACH, _FLOAT32_REACH = 2.0**14, 2.0**27
# Errors in float64 below this many budgets are too small to come of float32.
_FLOAT32_LEAST = 2.0**14

_TF32_DROPS, _BFLOAT16_DROPS = 13, 16
# A correlation must be this strong, and this many standard errors from none.
_CORRELATION, _SIGNIFICANCE = 0.1, 5.0
# Random changes that show what chance does. From this many elements on it does little.
_DECOYS, _MANY = 16, 2**14

# Two draws of an iteration's rounding noise differ in size by less than this factor.
_SCATTER = 2.8
_TF32_OVER_BFLOAT16 = 2.0**-3
# Rounding to nearest leaves next to nothing that a change of hyperparameters could take away.
_UNBIASED = 1.5
# In a smaller matrix, noise is known only if it is that of our own roundings, to within this share.
_FEWEST_WEIGHTS, _SAME_ROUNDINGS = 256, 0.5
_STEP = 2.0**-20


def explain_as_rounding(discrepancy: Discrepancy, record: OpRecord, exact: Tensors) -> str | None:
    """The precision whose rounding parts the results from `exact`, the answers of `record`."""
    dtype, is_tf32 = discrepancy.expectation.dtype, discrepancy.expectation.tf32
    worst = max(discrepancy.errors(key, exact).max(initial=0) for key in discrepancy.evidence)
    if dtype == FLOAT64 and worst < _FLOAT32_REACH:
        fits = worst > _FLOAT32_LEAST and discrepancy.fits(record, FLOAT32)
        return FLOAT32_INSIDE if fits else None
    may_be_tf32 = dtype == FLOAT32 and not is_tf32 and worst < _TF32_REACH
    if _iterates(record, discrepancy.arguments):
        noise = _iteration_noise(discrepancy, record, exact)
        if noise == BFLOAT16_ITERATION:
            return noise
        may_be_tf32 = may_be_tf32 and noise == TF32_PRODUCTS
    else:
        may_be_tf32 = may_be_tf32 and may_have_products(record)
        may_be_tf32 = may_be_tf32 and _follows_dropped_bits(discrepancy, record, exact)
    return TF32_PRODUCTS if may_be_tf32 and discrepancy.fits(record, tf32=True) else None


def may_have_products(record: OpRecord) -> bool:
    """What is inside a user's formula cannot be seen."""
    return not is_ours(record) or bool(_WITH_PRODUCTS.search(record.name))


def _follows_dropped_bits(discrepancy: Discrepancy, record: OpRecord, exact: Tensors) -> bool:
    """Whether the error correlates with the effect of the inputs' bits that TF32 has no room for.

    Some of a kernel's operands are nearly always its inputs. Their last bits are as good as random,
    so no fault in the mathematics correlates with them, however small it is.
    """
    keys = discrepancy.evidence
    cotangents = discrepancy.expectation.cotangents if keys[0].startswith("grad.") else {}
    call = widened((dict(discrepancy.arguments), cotangents))
    operands = _likely_operands(trees.arrays(call))
    if not operands:
        return False

    def pooled(tensors: Tensors) -> HostArray:
        return np.concatenate([_noise(discrepancy, key, tensors, exact) for key in keys])

    def cosine(change: Callable[[HostArray], HostArray]) -> float:
        moved = trees.map_arrays(lambda path, x: change(x) if path in operands else x.copy(), call)
        with use_backend("portable"):
            effects = pooled(evaluate(record, *moved).by_key())
        return float(errors @ effects / np.sqrt((errors @ errors) * (effects @ effects)))

    def correlation(dropped: int, truncate: bool) -> float:
        return cosine(lambda x: _shortened(x, dropped, truncate))

    def chance() -> float:
        """The spread of the correlation with random changes. An error of low rank widens it."""
        rng = np.random.default_rng(0)
        decoys = [
            cosine(lambda x: x * (1 + 2.0**-12 * rng.uniform(-1, 1, x.shape)))
            for _ in range(_DECOYS if count < _MANY else _DECOYS // 8)
        ]
        return float(np.sqrt(np.mean(np.square(decoys))))

    errors = pooled(discrepancy.found)
    count = min(int(np.count_nonzero(errors)), sum(x.size for x in operands.values()))
    for truncate in (False, True):
        found = correlation(_TF32_DROPS, truncate)
        strength = np.arctanh(min(found, 1))  # Fisher's z
        if found > _CORRELATION and strength * np.sqrt(count - 8) > _SIGNIFICANCE:
            # bfloat16 drops the same bits, and three more.
            coarser = (correlation(_BFLOAT16_DROPS, cut) for cut in (False, True))
            return bool(strength > _SIGNIFICANCE * chance() and found > max(coarser))
    return False


def _likely_operands(arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
    """Matrices, and the larger arrays. Biases and gates would only blur the correlation."""
    floats = {path: x for path, x in arrays.items() if is_float(x.dtype) and x.ndim > 1}
    rank = max((x.ndim for x in floats.values()), default=0)
    largest = max((x.size for x in floats.values()), default=0)
    return {p: x for p, x in floats.items() if x.ndim in (2, rank) or 2 * x.size >= largest}


def _shortened(x: HostArray, dropped: int, truncate: bool) -> HostArray:
    """Truncation also shrinks all values alike, as a wrong scale would. That part is undone."""
    bits = x.astype(FLOAT32).view(np.uint32)
    half = 0 if truncate else 1 << (dropped - 1)
    changes = ((bits + half) >> dropped << dropped).view(FLOAT32) / x - 1
    inexact = np.isfinite(changes) & (changes != 0)
    return np.where(inexact, x * (1 + changes - changes[inexact].sum() / inexact.sum()), x)


def _noise(discrepancy: Discrepancy, key: str, tensors: Tensors, exact: Tensors) -> HostArray:
    """A tensor's departure from `exact`, less any constant factor, with no element dominant."""
    base = discrepancy.sample(key, exact[key])
    departure, sizes = (
        np.nan_to_num(discrepancy.in_budgets(key, x), posinf=0, neginf=0)
        for x in (discrepancy.sample(key, tensors[key]) - base, base)
    )
    rest = _without(departure, [sizes])
    if not rest.any():
        return rest
    limit = 3 * np.quantile(np.abs(rest[rest != 0]), 0.68)
    return np.clip(rest / limit, -1, 1)


def _without(vector: HostArray, directions: Sequence[HostArray]) -> HostArray:
    """What least squares leaves."""
    basis = np.stack([x / (np.linalg.norm(x) or 1) for x in directions], axis=1)
    return vector - basis @ np.linalg.lstsq(basis, vector, rcond=1e-6)[0]


def _iterates(record: OpRecord, arguments: Mapping[str, Any]) -> bool:
    is_muon = record.name == "muon_steps" or arguments.get("inner") == "muon"
    return is_muon and is_ours(record) and arguments.get("ns_dtype") is None


def _iteration_noise(discrepancy: Discrepancy, record: OpRecord, exact: Tensors) -> str | None:
    """Compare the weight's error with that of our own iteration in bfloat16.

    Noise is spread over the matrix, and no change of the hyperparameters takes it away.
    """
    key = "out.master" if "out.master" in discrepancy.found else "out.weight"
    others = [k for k in discrepancy.found if k not in ("out.master", "out.weight")]
    if key not in discrepancy.failed or discrepancy.found[key].shape != exact[key].shape:
        return None
    if any(discrepancy.errors(other, exact).max() > 1 for other in others):
        return None

    def departure(tensors: Tensors) -> HostArray:
        return discrepancy.sample(key, tensors[key]) - discrepancy.sample(key, exact[key])

    error = departure(discrepancy.found)
    noise = departure(discrepancy.answers(record, ns_dtype="bfloat16"))
    size = np.linalg.norm(error) / np.linalg.norm(noise)
    if np.linalg.norm(error - noise) < _SAME_ROUNDINGS * np.linalg.norm(noise):
        return BFLOAT16_ITERATION
    if error.size < _FEWEST_WEIGHTS or not _TF32_OVER_BFLOAT16 / _SCATTER < size < _SCATTER:
        return None
    smooth = [departure(discrepancy.answers(record, **c)) for c in _slips(discrepancy.arguments)]
    error, noise = _without(error, smooth), _without(noise, smooth)
    typical, largest = (np.quantile(abs(error), q) / np.quantile(abs(noise), q) for q in (0.5, 1))
    if largest > _SCATTER * typical:
        return None
    if typical > 1 / _SCATTER:
        return BFLOAT16_ITERATION if size < _UNBIASED * typical else None
    # Truncation leaves a bias as well.
    return TF32_PRODUCTS if typical > _TF32_OVER_BFLOAT16 / _SCATTER else None


def _slips(arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Small changes of Muon's arguments, whose effects span those of the likely bugs."""
    names = "momentum", "ns_coefficients", "ns_steps"
    rule = MuonRule(
        nesterov=False, **{name: arguments[name] for name in names if name in arguments}
    )
    weight, gradients = widened((arguments["weight"], arguments["gradients"]))
    yield {"lr": arguments["lr"] * (1 - _STEP)}
    yield {"weight": weight * (1 - _STEP)}
    yield {"momentum": rule.momentum * (1 - _STEP)}
    for step in {0, len(gradients) - 1}:
        yield {"gradients": gradients * (1 - _STEP * np.eye(len(gradients))[step, :, None, None])}
    polynomials = np.array(rule.polynomials)
    for column in np.eye(3):
        yield {"ns_coefficients": (polynomials * (1 - _STEP * column)).tolist()}
    polynomials[0] *= (1 - _STEP) ** np.array([1, 3, 5])  # as if the norm were wrong
    yield {"ns_coefficients": polynomials.tolist()}
