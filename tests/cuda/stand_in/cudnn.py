"""The calls of cuDNN's frontend that attention makes, on raw pointers and with its conditions."""

from types import SimpleNamespace

import numpy as np

from ruda_np.backend import BFLOAT16, FLOAT16, FLOAT32
from tests.cuda.stand_in.cublas import memory

data_type = SimpleNamespace(HALF=FLOAT16, BFLOAT16=BFLOAT16, FLOAT=FLOAT32)
heur_mode = SimpleNamespace(A="A")


class cudnnGraphNotSupportedError(Exception):
    pass


def create_handle():
    return SimpleNamespace(stream=None)


def set_stream(handle, stream):
    handle.stream = stream


class Tensor:
    def __init__(self, dim=None, stride=None, data_type=None, is_output=False):
        self.dim, self.stride, self.data_type, self.is_output = dim, stride, data_type, is_output

    def _with(self, **fields):
        vars(self).update(fields)
        return self

    def set_output(self, value):
        return self._with(is_output=value)

    def set_dim(self, dim):
        return self._with(dim=dim)

    def set_stride(self, stride):
        return self._with(stride=stride)

    def set_data_type(self, data_type):
        return self._with(data_type=data_type)

    def at(self, pointer):
        assert pointer % 16 == 0
        assert self.stride[-1] == 1
        assert min(self.stride) > 0
        flat = memory(pointer, 1 + np.dot(np.subtract(self.dim, 1), self.stride), self.data_type)
        strides = [step * self.data_type.itemsize for step in self.stride]
        return np.ndarray(self.dim, self.data_type, flat.view(np.uint8), strides=strides)


class pygraph:
    def __init__(self, *, io_data_type, intermediate_data_type, compute_data_type, handle):
        assert io_data_type in (FLOAT16, BFLOAT16)
        assert intermediate_data_type == compute_data_type == FLOAT32
        self._is_built = False

    def tensor(self, dim, stride, data_type):
        return Tensor(dim, stride, data_type)

    def sdpa(self, q, k, v, *, generate_stats, attn_scale, use_causal_mask):
        assert generate_stats
        return self._describe([q, k, v], 2, attn_scale, use_causal_mask)

    def sdpa_backward(
        self, q, k, v, o, dO, stats, *, use_deterministic_algorithm, attn_scale, use_causal_mask
    ):
        assert use_deterministic_algorithm
        assert stats.stride == [int(np.prod(stats.dim[axis + 1 :])) for axis in range(4)]
        return self._describe([q, k, v, o, dO, stats], 3, attn_scale, use_causal_mask)

    def _describe(self, inputs, count, scale, causal):
        self._inputs, self._scale, self._causal = inputs, scale, causal
        self._outputs = [Tensor() for _ in range(count)]
        return self._outputs

    def build(self, heuristics):
        assert all(tensor.is_output for tensor in self._outputs)
        self._is_built = True

    def get_workspace_size(self):
        assert self._is_built
        return 16

    def execute(self, pointers, workspace, handle):
        assert self._is_built
        assert workspace
        assert handle.stream is not None
        inputs = [tensor.at(pointers[tensor]).astype(np.float64) for tensor in self._inputs]
        for tensor, result in zip(self._outputs, self._results(*inputs), strict=True):
            tensor.at(pointers[tensor])[...] = result

    def _results(self, q, k, v, y=None, grad=None, lse=None):
        batch, key_heads, length, size = k.shape
        k, v = (x.repeat(q.shape[1] // key_heads, axis=1) for x in (k, v))
        scores = self._scale * q @ k.mT
        if self._causal:
            scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
        if lse is None:
            lse = np.logaddexp.reduce(scores, axis=3, keepdims=True)
            return np.exp(scores - lse) @ v, lse
        weights = np.exp(scores - lse)
        dscores = self._scale * weights * (grad @ v.mT - (grad * y).sum(3, keepdims=True))
        by_head = dscores.mT @ q, weights.mT @ grad
        return dscores @ k, *(x.reshape(batch, key_heads, -1, length, size).sum(2) for x in by_head)
