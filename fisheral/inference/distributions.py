"""The NumPyro distributions in a user's prior, with the names that they are given for."""

from typing import Any, NamedTuple

import jax
import numpy as np

from fisheral.arrays import PyTree
from fisheral.compat import is_traced
from fisheral.errors import InputError


class Joint(str):
    """A dict's key that is a tuple of names, as text that JAX can sort among the other keys."""

    names: tuple[Any, ...]

    def __new__(cls, names: tuple[Any, ...]) -> "Joint":
        key = super().__new__(cls, ", ".join(map(str, names)))
        key.names = names
        return key


class Named(NamedTuple):
    """A distribution and its path. If its own key is a tuple, `parts` has a path for each name."""

    name: str
    distribution: Any
    parts: list[str]


def distributions_in(prior: PyTree) -> tuple[list[Named], Any]:
    """Each distribution, and the structure that holds them."""
    leaves, structure = jax.tree.flatten_with_path(_sortable(prior), _is_distribution)
    found = []
    for path, one in leaves:
        name, branch = (
            jax.tree_util.keystr(p, simple=True, separator=".") for p in (path, path[:-1])
        )
        if not _is_distribution(one):
            raise InputError(f"The prior of {name!r} must be a NumPyro distribution; got {one!r}.")
        if _is_rounded(one):
            raise InputError(
                f"The prior of {name!r} holds its centre in float32, which is too coarse for its "
                "width. Make it from NumPy float64 values under `with jax.enable_x64(True):`."
            )
        key = getattr(path[-1], "key", None) if path else None
        parts = key.names if isinstance(key, Joint) else ()
        found.append(Named(name, one, [f"{branch}.{part}".lstrip(".") for part in parts]))
    return found, structure


def family(distribution: Any) -> Any:
    """The distribution without the wrappers that only give it a shape."""
    while type(distribution).__name__ in ("ExpandedDistribution", "Independent"):
        distribution = distribution.base_dist
    return distribution


def _is_distribution(node: Any) -> bool:
    return hasattr(node, "log_prob")


def _sortable(prior: PyTree) -> PyTree:
    def renamed(node: Any) -> Any:
        if type(node) is not dict:
            return node
        joint = any(isinstance(key, tuple) for key in node)
        return {
            Joint(key) if isinstance(key, tuple) else str(key) if joint else key: _sortable(value)
            for key, value in node.items()
        }

    return jax.tree.map(
        renamed, prior, is_leaf=lambda node: type(node) is dict or _is_distribution(node)
    )


def _is_rounded(distribution: Any) -> bool:
    own = vars(distribution)
    centre, width = own.get("loc"), own.get("scale_tril", own.get("scale"))
    if width is None or getattr(centre, "dtype", None) != np.float32:
        return False
    if is_traced((centre, width)):
        return False
    width = np.linalg.norm(width, axis=-1) if "scale_tril" in own else np.asarray(width)
    return bool((np.spacing(np.abs(np.asarray(centre))) > width / 2).any())
