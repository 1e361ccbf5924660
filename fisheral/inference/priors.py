"""Priors and bounds, on the flat vector of parameters."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, Array, PyTree, precision, pytree
from fisheral.errors import InputError
from fisheral.inference.distributions import Named, distributions_in, family
from fisheral.linalg import lapack
from fisheral.linalg.newton import find_mode
from fisheral.models.parameters import Layout


class PriorTerms(NamedTuple):
    """Minus a prior's log density, its gradient, and a root of its positive curvature."""

    loss: Array
    gradient: Array
    root: Array


@pytree
@dataclass(frozen=True)
class Prior:
    """NumPyro distributions, each over some entries. Entries without one have a flat prior.

    A mode is sought in NumPyro's unconstrained space: the logarithm of a parameter's distance from
    the edge of its support, or the logit between two edges. The density there has the Jacobian
    (θ − lower)(upper − θ), so a spike at an edge cannot attract the mode, and the curvature at the
    mode is the Laplace approximation in that space. A uniform prior only sets bounds.
    """

    distributions: tuple[Any, ...]
    entries: tuple[np.ndarray, ...]
    layout: Layout = field(metadata=STATIC)

    @classmethod
    def of(cls, prior: PyTree, layout: Layout) -> "Prior | None":
        """From a pytree like the parameters. A distribution at a branch covers all below it."""
        found, entries = distributions_in(prior)[0], []
        for own in found:
            name, distribution = own.name, own.distribution
            support = getattr(distribution.support, "base_constraint", distribution.support)
            box_like = hasattr(support, "lower_bound") or hasattr(support, "upper_bound")
            if distribution.support.is_discrete or not (
                box_like or type(support).__name__ == "_Real"
            ):
                raise InputError(
                    f"The prior of {name!r} has the support {distribution.support}, and only "
                    "intervals can be kept. Fit free parameters and transform them inside f."
                )
            entries.append(_covered(own, layout))
        distributions = tuple(own.distribution for own in found)
        return cls(distributions, tuple(entries), layout) if found else None

    def bounds(self) -> list[tuple[np.ndarray, Any, Any]]:
        """(entries, lower, upper) from each distribution's support."""
        supports = [getattr(d.support, "base_constraint", d.support) for d in self.distributions]
        return [
            (entries, getattr(support, "lower_bound", None), getattr(support, "upper_bound", None))
            for entries, support in zip(self.entries, supports, strict=True)
        ]

    @jax.jit
    def edges(self, values: Array) -> tuple[Array, Array]:
        """Each free parameter's lower and upper edge, in the type of `values`; infinite if none."""
        lower, upper = jnp.full_like(values, -jnp.inf), jnp.full_like(values, jnp.inf)
        for one, (entries, low, high) in zip(self.distributions, self.bounds(), strict=True):
            if type(family(one)).__name__ not in ("Uniform", "ImproperUniform"):
                lower = (
                    lower if low is None else lower.at[entries].max(jnp.asarray(low, lower.dtype))
                )
                upper = (
                    upper if high is None else upper.at[entries].min(jnp.asarray(high, upper.dtype))
                )
        return lower[self.layout.free], upper[self.layout.free]

    @jax.jit
    def inside(self, values: Array) -> Array:
        """`values`, with any that lies on an edge moved a little way in."""
        (lower, upper), free = self.edges(values), values[self.layout.free]
        step = 1e-3 * jnp.minimum(upper - lower, 1 + jnp.abs(free))
        moved = jnp.where(free == lower, free + step, jnp.where(free == upper, free - step, free))
        return values.at[self.layout.free].set(moved)

    def off_the_edges(self, guess: np.ndarray) -> np.ndarray:
        """The guess, but this prior's own mode where it has an edge.

        That a guess lies near an edge, where the density curves most, is no knowledge.
        """
        with precision():
            edged = np.isfinite(self.edges(guess)).any(axis=0)
            return np.asarray(self._mode(self.inside(guess), edged)) if edged.any() else guess

    @jax.jit
    def _mode(self, values: Array, moving: Array) -> Array:
        start = values[self.layout.free]

        def loss(free: Array) -> Array:
            held = jnp.where(moving, 0, free - start)
            return self.loss(values, jnp.where(moving, free, start)) + held @ held

        mode = find_mode(loss, start, jnp.full_like(start, 1e100), 1e-16)
        return values.at[self.layout.free].set(mode.point)

    def loss(self, values: Array, free: Array) -> Array:
        """Minus the log density in the unconstrained space, with `free` put into `values`."""
        (lower, upper), full = self.edges(values), values.at[self.layout.free].set(free)
        gaps = jnp.concatenate([free - lower, upper - free])
        log_jacobian = jnp.log(jnp.where(jnp.isinf(gaps), 1, gaps)).sum()
        each = zip(self.distributions, self.entries, strict=True)
        return -sum(one.log_prob(full[entries]).sum() for one, entries in each) - log_jacobian

    @jax.jit
    def terms(self, values: Array) -> PriorTerms:
        """At a vector of all parameters, by the free ones."""
        loss, free = partial(self.loss, values), values[self.layout.free]
        hessian = jax.hessian(loss)(free)
        scale = jnp.sqrt(jnp.abs(jnp.diag(hessian)))
        safe = jnp.where(scale > 0, scale, 1)
        curvatures, directions = lapack.eigh(hessian / safe[:, None] / safe[None])
        kept = jnp.where(curvatures > 100 * jnp.finfo(values.dtype).eps, curvatures, 0)
        root = jnp.sqrt(kept)[:, None] * directions.T * scale[None]
        return PriorTerms(*jax.value_and_grad(loss)(free), root)


def _covered(own: Named, layout: Layout) -> np.ndarray:
    """The entries that a distribution is for, in its own order and a shape that it fits."""
    name, shape = own.name, own.distribution.shape()
    if own.parts and not layout.has(name):  # a tuple may also be one parameter's path
        groups = [layout.find(part, "prior") for part in own.parts]
        entries = np.concatenate([group.ravel() for group in groups])
    else:
        groups = [entries := layout.find(name, "prior")]
    if math.prod(shape) > 1 and any(map(layout.spans_a_dict, groups)):
        raise InputError(
            f"The prior of {name!r} has the shape {shape}, but a dict of parameters has no order "
            "to match it by. Key it by a tuple of their names in the distribution's own order, as "
            f"in {{{tuple(layout.names[i] for i in entries[:2])}: ...}}."
        )
    if len(np.unique(entries)) < entries.size:
        raise InputError(f"The prior of {name!r} names a parameter twice.")
    sizes = zip(shape[::-1], entries.shape[::-1], strict=False)
    if len(shape) > entries.ndim or any(a not in (1, b) for a, b in sizes):
        raise InputError(
            f"The prior of {name!r} has the shape {shape}, but the parameter has {entries.shape}."
        )
    return entries


def box(layout: Layout, bounds: Any, prior: Prior | None) -> tuple[np.ndarray, np.ndarray]:
    """Every entry's lower and upper bound, from `bounds` and the priors' supports."""
    limits = [] if prior is None else prior.bounds()
    if bounds is not None and not isinstance(bounds, dict):
        raise InputError(f"bounds must be a dict such as {{'b': (0, None)}}; got {bounds!r}.")
    for path, pair in jax.tree.leaves_with_path(
        _by_name(bounds or {}), is_leaf=lambda node: not isinstance(node, dict)
    ):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"The bounds of {name!r} must be a pair (lower, upper); got {pair!r}.")
        limits.append((layout.find(name, "bounds"), pair[0], pair[1]))
    lower, upper = np.full(layout.offsets[-1], -np.inf), np.full(layout.offsets[-1], np.inf)
    for entries, low, high in limits:
        try:
            lower[entries] = np.maximum(
                lower[entries], -np.inf if low is None else np.asarray(low, float)
            )
            upper[entries] = np.minimum(
                upper[entries], np.inf if high is None else np.asarray(high, float)
            )
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The bounds of {layout.names[entries.flat[0]]} do not fit its shape: {error}"
            ) from error
    if (empty := ~(lower < upper)).any():
        i = int(np.argmax(empty))
        raise InputError(
            f"The bounds of {layout.names[i]} leave no room: {lower[i]} to {upper[i]}. To fix a "
            "value, use frozen=."
        )
    return lower, upper


def _by_name(bounds: dict[Any, Any]) -> dict[str, Any]:
    return {
        ".".join(map(str, key)) if isinstance(key, tuple) else str(key): pair
        for key, pair in bounds.items()
    }
