"""What both forms of the gated delta rule need around their kernels."""

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.backend.portable.gated_delta import Inputs, Options
from ruda_np_cuda.kernels._scans import Sizes


def sizes_of(inputs: Inputs) -> Sizes:
    (_, heads, _, key_size), (_, value_heads, _, value_size) = inputs.key.shape, inputs.value.shape
    return Sizes(value_heads, value_heads // heads, key_size, value_size)


def edges_of(inputs: Inputs, options: Options) -> HostArray:
    return np.array([0, inputs.key.shape[2]]) if options.boundaries is None else options.boundaries
