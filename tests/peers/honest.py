"""Make a plain PyTorch function treat half precision as a kernel does."""

import functools

import torch

from ruda_np.autograd import trees
from ruda_np.reference.evaluation import named_outputs
from ruda_np.reference.records import is_listed


def widening(record, function):
    """Compute in float32, and round each result once."""

    def widen(_, x):
        return x.float() if x.is_floating_point() else x

    def narrow(name, y):
        return y.bfloat16() if y.is_floating_point() and not is_listed(name, record.wide) else y

    @functools.wraps(function)
    def widened(*args, **kwargs):
        if not any(x.dtype == torch.bfloat16 for x in trees.arrays((args, kwargs)).values()):
            return function(*args, **kwargs)
        args, kwargs = trees.map_arrays(widen, (args, kwargs))
        result = function(*args, **kwargs)
        outputs = {name: narrow(name, y) for name, y in named_outputs(result).items()}
        return outputs if isinstance(result, dict) else list(outputs.values())

    return widened
