"""Check that the processes that share a call were given the same arguments.

Each process computes a part of the result from its own copy of the arguments. If their labels, fits
or seeds differed, the joined parts would be wrong for all of them, without any error.
"""

import hashlib
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.errors import InputError
from fisheral.runtime.devices import Devices, active
from fisheral.typing import PyTree

_MOST_ENTRIES = 2**20
"""Of a larger array, only this many evenly spaced entries are compared."""

_ROUNDING = 1e-6
"""The relative tolerance: each process may have made its own fit, on another number of threads."""


def check_same_arguments(arguments: Callable[[], PyTree], devices: Devices | None = None) -> None:
    """Raise `InputError` in every process unless `arguments()` is the same in all of them.

    The processes are those of `devices`, by default the active ones. With a single process,
    `arguments` is not called.
    """
    if (devices := devices or active()).hosts == 1:
        return
    (digest, sums), *others = devices.gather(lambda: _summary(arguments()))
    for process, (other_digest, other_sums) in enumerate(others, 1):
        if other_digest != digest or (abs(other_sums - sums) > _ROUNDING * sums[:, :1]).any():
            raise InputError(
                f"Process {process} was given other data, settings or seeds than process 0. Make "
                "the same call in every process, or give each a mesh of only its own devices."
            )


def _summary(tree: PyTree) -> tuple[bytes, np.ndarray]:
    """Return a digest of the shapes and integers, and two checksums for each real array.

    These are the sum of its absolute values, which sets the scale, and a weighted sum.
    """
    digest, sums = hashlib.blake2b(), []
    for leaf in arrays_in(tree):
        if leaf.dtype.kind in "OSU":  # objects, text and programs' digests vary between processes
            continue
        entries = leaf.flat[:: 1 + leaf.size // _MOST_ENTRIES]
        digest.update(repr(leaf.shape).encode())
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            entries = np.nan_to_num(entries.astype(np.float64), posinf=0, neginf=0)
            sums.append([abs(entries).sum(), entries @ np.cos(np.arange(len(entries)))])
        else:
            digest.update(entries.tobytes())
    return digest.digest(), np.reshape(sums, (-1, 2))


def arrays_in(tree: PyTree) -> Iterator[np.ndarray]:
    """Yield the leaves of `tree` as NumPy arrays, in an order that is the same in every process."""
    for leaf in jax.tree.leaves(tree, is_leaf=_is_distribution):
        if _is_distribution(leaf):  # NumPyro lists its fields in another order in every process
            names = leaf.gather_pytree_data_fields()
            yield from arrays_in({name: vars(leaf).get(name) for name in names})
        elif isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            yield np.asarray(jax.random.key_data(leaf))
        else:
            yield np.asarray(leaf)


def _is_distribution(node: object) -> bool:
    return hasattr(node, "gather_pytree_data_fields")
