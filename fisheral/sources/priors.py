"""Priors and bounds, on the flat vector of parameters."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design import lapack
from fisheral.design.arrays import STATIC, Array, PyTree, pytree
from fisheral.errors import InputError
from fisheral.sources.parameters import Layout


def distributions_in(prior: PyTree) -> tuple[list[tuple[str, Any]], Any]:
    """Each distribution with its name, and the structure that holds them."""
    leaves, structure = jax.tree.flatten_with_path(prior, lambda node: hasattr(node, "log_prob"))
    found = [(jax.tree_util.keystr(path, simple=True, separator="."), one) for path, one in leaves]
    for name, one in found:
        if not hasattr(one, "log_prob"):
            raise InputError(f"The prior of {name!r} must be a NumPyro distribution; got {one!r}.")
        if _is_rounded(one):
            raise InputError(
                f"The prior of {name!r} holds its centre in float32, which is too coarse for its "
                "width. Make it from NumPy float64 values under `with jax.enable_x64(True):`."
            )
    return found, structure


def _is_rounded(distribution: Any) -> bool:
    own = vars(distribution)
    centre, width = own.get("loc"), own.get("scale_tril", own.get("scale"))
    if width is None or getattr(centre, "dtype", None) != np.float32:
        return False
    if any(isinstance(part, jax.core.Tracer) for part in (centre, width)):
        return False
    width = np.linalg.norm(width, axis=-1) if "scale_tril" in own else np.asarray(width)
    return bool((np.spacing(np.abs(np.asarray(centre))) > width / 2).any())


class PriorTerms(NamedTuple):
    """Minus a prior's log density, its gradient, and a root of its positive curvature."""

    loss: Array
    gradient: Array
    root: Array


@pytree
@dataclass(frozen=True)
class Prior:
    """NumPyro distributions, each over some entries. Entries without one have a flat prior."""

    distributions: tuple[Any, ...]
    entries: tuple[np.ndarray, ...]
    layout: Layout = field(metadata=STATIC)

    @classmethod
    def of(cls, prior: PyTree, layout: Layout) -> "Prior | None":
        """From a pytree like the parameters. A distribution at a branch covers all below it."""
        found, entries = distributions_in(prior)[0], []
        for name, distribution in found:
            support = getattr(distribution.support, "base_constraint", distribution.support)
            box_like = hasattr(support, "lower_bound") or hasattr(support, "upper_bound")
            if distribution.support.is_discrete or not (
                box_like or type(support).__name__ == "_Real"
            ):
                raise InputError(
                    f"The prior of {name!r} has the support {distribution.support}, and only "
                    "intervals can be kept. Fit free parameters and transform them inside f."
                )
            entries.append(layout.find(name, "prior"))
            shape, own = distribution.batch_shape + distribution.event_shape, entries[-1].shape
            if len(shape) > len(own) or any(
                a not in (1, b) for a, b in zip(shape[::-1], own[::-1], strict=False)
            ):
                raise InputError(
                    f"The prior of {name!r} has the shape {shape}, but the parameter has {own}."
                )
        return cls(tuple(d for _, d in found), tuple(entries), layout) if found else None

    def bounds(self) -> list[tuple[np.ndarray, Any, Any]]:
        """(entries, lower, upper) from each distribution's support."""
        supports = [getattr(d.support, "base_constraint", d.support) for d in self.distributions]
        return [
            (entries, getattr(support, "lower_bound", None), getattr(support, "upper_bound", None))
            for entries, support in zip(self.entries, supports, strict=True)
        ]

    @jax.jit
    def terms(self, values: Array) -> PriorTerms:
        """At a vector of all parameters, by the free ones."""

        def loss(free: Array) -> Array:
            full = values.at[self.layout.free].set(free)
            return -sum(
                d.log_prob(full[e]).sum()
                for d, e in zip(self.distributions, self.entries, strict=True)
            )

        free = values[self.layout.free]
        hessian = jax.hessian(loss)(free)
        scale = jnp.sqrt(jnp.abs(jnp.diag(hessian)))
        safe = jnp.where(scale > 0, scale, 1)
        curvatures, directions = lapack.eigh(hessian / safe[:, None] / safe[None])
        kept = jnp.where(curvatures > 100 * jnp.finfo(values.dtype).eps, curvatures, 0)
        root = jnp.sqrt(kept)[:, None] * directions.T * scale[None]
        return PriorTerms(*jax.value_and_grad(loss)(free), root)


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
