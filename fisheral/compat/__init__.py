"""Everything that relies on the internals of JAX or Flax. An upgrade may need changes here alone.

| module            | what it relies on                                                        |
| this one          | tracers, configuration options, batching rules and an error's wording    |
| `jaxprs.py`       | the structure of traced programs, and the names of their primitives      |
| `traits.py`       | which primitives have derivatives that are infinite or misleading        |
| `rewriting.py`    | how to evaluate a traced program, and the parameters of convolutions     |
| `flax_modules.py` | Linen's interceptors, and the fields of its dropout and batch norm layers |
"""

from typing import Any

import jax
from jax.custom_batching import custom_vmap, sequential_vmap

__all__ = ["custom_vmap", "is_traced", "mentions_float32", "sequential_vmap", "setting"]


def is_traced(tree: object) -> bool:
    """Whether any leaf is a tracer, whose value is unknown until the program runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def setting(name: str) -> Any:
    """The value that one of JAX's options, such as `jax_default_device`, has in this thread."""
    return getattr(jax.config, name)


def mentions_float32(error: Exception) -> bool:
    """Whether tracing in float64 may have failed because the function holds a float32 array.

    A trace that fails leaves no program whose types could be inspected, and JAX raises a plain
    `TypeError`, so the message is the only evidence. That the function can be traced in float32 is
    no evidence, since a clash of int32 with int64 disappears there too. If the wording changes, the
    user sees JAX's error, and never an answer in a lower precision.
    """
    return "float32" in str(error)
