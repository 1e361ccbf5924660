"""Find the NumPyro distributions in a user's prior, and the parameter names that they are for."""

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from fisheral.compat import is_traced
from fisheral.errors import InputError, optional
from fisheral.typing import Int, PyTree

if TYPE_CHECKING:
    from numpyro.distributions import Distribution


class Joint(str):
    """A joint prior's key: a tuple of names, held as text so that JAX can sort a dict's keys."""

    names: tuple[str | int, ...]

    def __new__(cls, names: tuple[str | int, ...]) -> "Joint":
        key = super().__new__(cls, ", ".join(map(str, names)))
        key.names = names
        return key


class Named(NamedTuple):
    """One distribution of a prior.

    Attributes:
        name: its path in the prior's pytree.
        distribution: the NumPyro distribution.
        parts: if its key is a tuple of names, the full path of each name; otherwise empty.
    """

    name: str
    distribution: "Distribution"
    parts: list[str]


def dist() -> ModuleType:
    """Return `numpyro.distributions`, which only priors need."""
    return optional("numpyro.distributions", "priors")


def distributions_in(prior: PyTree) -> tuple[list[Named], jax.tree_util.PyTreeDef]:
    """Check a prior, and return its distributions and the pytree structure that holds them."""
    leaves, structure = jax.tree.flatten_with_path(_sortable(prior), _is_distribution)
    named = []
    for path, distribution in leaves:
        name, branch = (
            jax.tree_util.keystr(p, simple=True, separator=".") for p in (path, path[:-1])
        )
        if not _is_distribution(distribution):
            raise InputError(
                f"The prior of {name!r} must be a NumPyro distribution; got {distribution!r}."
            )
        if _float32_blurs_centre(distribution):
            raise InputError(
                f"The prior of {name!r} holds its centre in float32, which is too coarse for its "
                "width. Make it from NumPy float64 values under `with jax.enable_x64(True):`."
            )
        key = getattr(path[-1], "key", None) if path else None
        parts = key.names if isinstance(key, Joint) else ()
        named.append(Named(name, distribution, [f"{branch}.{part}".lstrip(".") for part in parts]))
    return named, structure


def family(distribution: "Distribution") -> "Distribution":
    """Strip the wrappers that only give a distribution its shape, from `expand` or `to_event`."""
    while isinstance(distribution, dist().ExpandedDistribution | dist().Independent):
        distribution = distribution.base_dist
    return distribution


def particular(
    distributions: Sequence["Distribution"], entries: Sequence[Int[np.ndarray, "..."]]
) -> tuple[int, ...]:
    """The entries whose distribution has settings, such as a mean, that differ between them."""
    return tuple(
        int(entry)
        for distribution, covered in zip(distributions, entries, strict=True)
        if any(np.unique(setting).size > 1 for setting in jax.tree.leaves(distribution))
        for entry in np.ravel(covered)
    )


def _is_distribution(node: object) -> bool:
    return hasattr(node, "log_prob")


def _sortable(prior: PyTree) -> PyTree:
    """Replace tuple keys by `Joint`, and their siblings by text, so that JAX can sort them."""

    def renamed(node: object) -> object:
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


def _float32_blurs_centre(distribution: "Distribution") -> bool:
    """Return whether float32 holds a distribution's centre too coarsely for its width.

    That is so if neighbouring float32 numbers at `loc` are over half a standard deviation apart,
    as for a time of 2,459,000.5 ± 0.01 days. The prior would then lie elsewhere than the user
    meant.
    """
    attributes = vars(distribution)
    centre, width = attributes.get("loc"), attributes.get("scale_tril", attributes.get("scale"))
    if width is None or getattr(centre, "dtype", None) != np.float32 or is_traced((centre, width)):
        return False
    width = np.linalg.norm(width, axis=-1) if "scale_tril" in attributes else np.asarray(width)
    return bool((np.spacing(np.abs(np.asarray(centre))) > width / 2).any())
