"""JAX's default random numbers, bit for bit, in a form that a CPU runs twice as fast.

JAX compiles Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011) for a CPU as a loop that goes
through memory five times.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array

_TURNS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def unrolled(name: str, inputs: list[Array], options: dict[str, Any]) -> Array | None:
    """The result of one of JAX's random primitives; `None` for any other case."""
    if name not in ("random_bits", "random_split", "random_fold_in"):
        return None
    key, shape, width = inputs[0], options.get("shape", ()), options.get("bit_width")
    counted = jax.config.jax_threefry_partitionable and math.prod(shape) < 2**32  # type: ignore[attr-defined]
    if key.shape or jax.random.key_impl(key) != "threefry2x32" or not counted or width in (8, 16):
        return None
    counts = inputs[1] if inputs[1:] else jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)

    def words() -> Array:
        high, low = _hashed(jax.random.key_data(key), jnp.asarray(counts, np.uint32))
        if width is None:
            return jnp.stack([high, low], axis=-1)
        return high ^ low if width == 32 else high.astype(np.uint64) << 32 | low

    # A branch keeps XLA from hashing again inside each step that uses the result.
    blank = jax.eval_shape(words)
    found = jax.lax.cond(jax.lax.optimization_barrier(True), words, lambda: jnp.zeros_like(blank))
    return found if width else jax.random.wrap_key_data(found, impl="threefry2x32")


@jax.jit
def _hashed(key: Array, counts: Array) -> tuple[Array, Array]:
    schedule = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    high, low = jnp.full_like(counts, key[0]), counts + key[1]
    for group in range(1, 6):
        for turn in _TURNS[(group - 1) % 2]:
            high += low
            low = (low << turn | low >> 32 - turn) ^ high
        high, low = high + schedule[group % 3], low + schedule[(group + 1) % 3] + group
    return high, low
