"""Other stacks' honest kernels, in the form that `reference.check` takes."""

import functools
import inspect

import jax
import jax.numpy as jnp
import optax
import torch

from ruda_np import reference
from ruda_np.autograd import trees
from ruda_np.reference.evaluation import named_outputs
from ruda_np.reference.records import is_listed
from tests.peers.equivalents import equivalent_of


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


def check_pytorch(record, dtype, *, widen=False, **options):
    """PyTorch's own op runs in the dtype. A form that a test wrote widens, as a kernel would."""
    function = equivalent_of(record)
    if widen or not record.torch or record.wide:
        function = widening(record, function)

    def by_name(*arrays, **keywords):
        names = inspect.signature(record.function).parameters
        return function(**dict(zip(names, arrays, strict=False)), **keywords)

    options = {"framework": "torch", "dtype": dtype, "save": False, **options}
    return reference.check(record.name, by_name, **options)


def jax_layer_norm(x, weight, bias=None, eps=1e-5):
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    y = jax.nn.standardize(wide, epsilon=eps, algorithm="stable") * weight
    return (y if bias is None else y + bias).astype(x.dtype)


@functools.partial(jax.jit, static_argnames=("scale", "causal", "window"))
def jax_attention(q, k, v, scale=None, *, causal, window=None):
    if q.ndim != 4 or v.shape != k.shape or not q.size or (window and q.shape[2] > k.shape[2]):
        raise NotImplementedError
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    options = {"is_causal": causal, "local_window_size": window and window - 1}
    return jax.nn.dot_product_attention(q, k, v, scale=scale, **options).swapaxes(1, 2)


def jax_cross_entropy(logits, targets):
    wide = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    return optax.softmax_cross_entropy_with_integer_labels(wide, targets).mean()


JAX_OPS = {
    "bmm": jnp.matmul,
    "cross_entropy": jax_cross_entropy,
    "cumsum": lambda x, dim: jnp.cumsum(x, dim),
    "gelu": lambda x, approximate="tanh": jax.nn.gelu(x, approximate == "tanh"),
    "layer_norm": jax_layer_norm,
    "log_softmax": lambda x, dim=-1: jax.nn.log_softmax(x, dim),
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softmax": lambda x, dim=-1: jax.nn.softmax(x, dim),
    "softplus": jax.nn.softplus,
    "tanh": jnp.tanh,
}


def head_major(kernel):
    def function(query, key, value, *, beta, log_decay, initial_state=None, l2norm=False, **size):
        if size.keys() - {"chunk_size"}:
            raise NotImplementedError
        query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
        query, key, value, beta, g = (
            x.transpose(1, 2) for x in (query, key, value, beta, log_decay)
        )
        output, state = kernel(
            query,
            key,
            value,
            g=g,
            beta=beta,
            initial_state=initial_state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=l2norm,
            **size,
        )
        return output.transpose(1, 2), state

    return function
