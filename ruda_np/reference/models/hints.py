"""Likely causes of a failure that lie in how the comparison was set up."""

from collections.abc import Collection, Iterator

import numpy as np

from ruda_np import nn
from ruda_np.backend import FLOAT64, DType, as_float_dtype
from ruda_np.reference.models.measures import roundoff
from ruda_np.reference.models.pairing import Pairing, Survey
from ruda_np.reference.models.report import Fault
from ruda_np.reference.models.traces import INPUT, OUTPUT, Trace


def coarsest_dtype(model: nn.Module) -> DType:
    return max((each.dtype for each in model.parameters()), key=roundoff, default=FLOAT64)


def on_faults(survey: Survey, pairing: Pairing, faults: Collection[Fault]) -> Iterator[str]:
    modules = dict(survey.model.named_modules())
    for fault in faults:
        has_weights = bool([*modules[fault.module].parameters(recurse=False)])
        if has_weights and fault.difference.point.is_forward:
            yield f"See first that the weights of {fault.module or 'the model'} loaded right."
            break
    for point in (fault.difference.point for fault in faults):
        handed = point._replace(what=INPUT)
        is_unseen = handed in survey.shapes and not pairing.has(handed)
        if point.module and point.what == OUTPUT and is_unseen:
            yield f"The fault may lie just before {point.module}; record its input to tell."
            break
    if any(isinstance(m, nn.Dropout) and m.training and m.p for m in modules.values()):
        yield "Our model uses dropout; call eval() on both."
    if any(isinstance(modules[name], nn.MoE) for name in pairing.unpaired):
        yield "Record each MoE layer's output too, or a tie in its router counts as a fault."


def on_dtypes(model: nn.Module, trace: Trace, dtype: DType) -> Iterator[str]:
    if roundoff(own := coarsest_dtype(model)) > roundoff(dtype):
        yield (
            f"Our weights are {own.name} and the port computes in {dtype.name}. If loading "
            "rounded ours, load them in float32."
        )
    tensors = [x for point, x in trace.values.items() if point.is_forward and x.ndim]
    if trace.dtype or dtype.itemsize == 2 or not tensors:
        return
    for name in ("bfloat16", "float16"):
        with np.errstate(over="ignore"):
            fitting = sum(np.array_equal(x.astype(as_float_dtype(name)), x) for x in tensors)
        if fitting > len(tensors) / 2:
            yield (
                f"Most of the port's tensors hold only {name} values. If it computed in that, "
                f'give the trace the dtype "{name}".'
            )
            return


def on_names(pairing: Pairing, trace: Trace) -> Iterator[str]:
    """A wrapper, such as DDP or torch.compile, puts its own name before all others."""
    ours = max(pairing.unpaired, key=len, default="")
    if ours and pairing.paired <= {""}:
        for point in trace.values:
            if point.module.endswith(f".{ours}"):
                prefix = point.module.removesuffix(ours)
                yield f"The port's names start with {prefix!r}; unwrap it, or give `names`."
                return
