"""Check a JAX gated delta kernel at your own shapes, and see a planted fault located."""

import functools

import jax
import jax.numpy as jnp

from ruda_np import reference


def my_kernel(query, key, value, *, beta, log_decay, forgetful_step=None):
    """A scan over time, head-major: [B, H, T, ·]. At `forgetful_step` it forgets to decay."""
    if forgetful_step is not None:
        log_decay = log_decay.at[:, :, forgetful_step].set(0)

    def step(state, token):
        q, k, v, b, g = token
        state *= jnp.exp(g)[..., None, None]
        error = v - jnp.einsum("bhkv,bhk->bhv", state, k)
        state += jnp.einsum("bhk,bh,bhv->bhkv", k, b, error)
        return state, jnp.einsum("bhkv,bhk->bhv", state, q) * q.shape[-1] ** -0.5

    zeros = jnp.zeros((*key.shape[:2], key.shape[-1], value.shape[-1]))
    tokens = [jnp.moveaxis(x, 2, 0) for x in (query, key, value, beta, log_decay)]
    state, outputs = jax.lax.scan(step, zeros, tokens)
    return jnp.moveaxis(outputs, 0, 2), state


shapes = dict.fromkeys(("query", "key", "value"), (1, 4, 100, 16))
shapes |= dict.fromkeys(("beta", "log_decay"), (1, 4, 100))
options = {"framework": "jax", "dtype": "float32", "shapes": shapes, "hard": False}

reference.assert_matches("gated_delta_rule", my_kernel, **options)
print("The kernel matches. With a fault at step 64:\n")
report = reference.check(
    "gated_delta_rule", functools.partial(my_kernel, forgetful_step=64), **options
)
print(report)
report.save_error_map("errors.png")
