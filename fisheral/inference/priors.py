"""The priors and bounds of a point estimate, on the flat vector of parameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from fisheral.arrays import STATIC, namespace, precision, pytree, set_at
from fisheral.errors import InputError
from fisheral.inference.distributions import Named, dist, distributions_in, family
from fisheral.linalg import lapack
from fisheral.linalg.newton import find_mode
from fisheral.models.parameters import Layout
from fisheral.observations.observation_model import Parameters
from fisheral.typing import Array, Bool, Float, Int, Name, PyTree

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

Names: TypeAlias = Name | list[Name]
"""The name of a parameter or of a branch of them, or a list of such names."""

Bounds: TypeAlias = dict[Name, PyTree]
"""A user's bounds: a pair (lower, upper) for each name, or a further dict for a branch."""

Interval: TypeAlias = tuple[Int[np.ndarray, "..."], ArrayLike | None, ArrayLike | None]
"""The positions of some parameters, and their lower and upper bounds. `None` is an open side."""


class PriorTerms(NamedTuple):
    """The prior's contribution to the objective of a fit.

    Attributes:
        loss: the negative log density.
        gradient: its gradient with respect to the free parameters.
        root: R such that R'R is its Hessian without the directions of negative curvature.
    """

    loss: Float[Array, ""]
    gradient: Float[Array, " free"]
    root: Float[Array, "row free"]


@pytree
@dataclass(frozen=True)
class Prior:
    """Bounds, and NumPyro distributions over some parameters. The others have a flat prior.

    The mode is that of the density in NumPyro's unconstrained space: the logarithm of a parameter's
    distance from the edge of its support, or the logit between two edges. That density includes the
    Jacobian (θ − lower)(upper − θ), so a spike at an edge cannot attract the mode, and the
    curvature at the mode gives the Laplace approximation in that space. A uniform prior only sets
    bounds.

    Attributes:
        distributions: the NumPyro distributions.
        entries: for each of them, the positions in the flat vector that it covers.
        limits: every parameter's lower and upper bound, which lie within the user's `bounds` and
            the supports. An open side is infinite.
        edges: the edges of the free parameters' supports, but infinite for a uniform prior.
        layout: the layout of the model's parameters.
    """

    distributions: tuple["Distribution", ...]
    entries: tuple[Int[np.ndarray, "..."], ...]
    limits: Float[np.ndarray, "2 parameter"]
    edges: Float[np.ndarray, "2 free"]
    layout: Layout = field(metadata=STATIC)

    @classmethod
    def of(cls, prior: PyTree, bounds: Bounds | None, layout: Layout) -> "Prior":
        """Match a pytree of distributions and a dict of bounds to the parameters.

        Either may be `None`. What is given for a branch covers every parameter below that branch.
        """
        named = distributions_in(prior)[0]
        supports = [_support(entry, layout) for entry in named]
        edged = [
            support
            for support, entry in zip(supports, named, strict=True)
            if not isinstance(family(entry.distribution), dist().Uniform | dist().ImproperUniform)
        ]
        return cls(
            tuple(entry.distribution for entry in named),
            tuple(entries for entries, _, _ in supports),
            _box(layout, [*supports, *_intervals(bounds, layout)]),
            _box(layout, edged)[:, layout.free],
            layout,
        )

    def inside(self, values: Parameters) -> Parameters:
        """Move any parameter that lies exactly on an edge a little way into the support."""
        xp, free = namespace(values), values[self.layout.free]
        lower, upper = self.edges.astype(values.dtype)
        step = 1e-3 * xp.minimum(upper - lower, 1 + xp.abs(free))
        moved = xp.where(free == lower, free + step, xp.where(free == upper, free - step, free))
        return set_at(values, self.layout.free, moved)

    def off_the_edges(self, guess: Parameters) -> Parameters:
        """Return the guess, with the parameters whose support has an edge at the prior's mode.

        The log density curves most near an edge, so a guess there would otherwise count as precise
        knowledge.
        """
        with precision():
            has_edge = np.isfinite(self.edges).any(axis=0)
            return np.asarray(self._mode(self.inside(guess), has_edge)) if has_edge.any() else guess

    @jax.jit
    def _mode(self, values: Parameters, moving: Bool[Array, " free"]) -> Parameters:
        """Maximise the density over the parameters marked `moving`, with the others held fixed."""
        start = values[self.layout.free]

        def loss(free: Float[Array, " free"]) -> Float[Array, ""]:
            held = jnp.where(moving, 0, free - start)
            return self.loss(values, jnp.where(moving, free, start)) + held @ held

        mode = find_mode(loss, start, jnp.full_like(start, 1e100), 1e-16)
        return set_at(values, self.layout.free, mode.point)

    def loss(self, values: Parameters, free: Float[Array, " free"]) -> Float[Array, ""]:
        """The negative log density in the unconstrained space, which includes the Jacobian.

        Args:
            values: all parameters, of which only the frozen ones matter.
            free: the free parameters, on their own scale.
        """
        full = set_at(values, self.layout.free, free)
        lower, upper = self.edges.astype(free.dtype)
        gaps = jnp.concatenate([free - lower, upper - free])
        log_jacobian = jnp.log(jnp.where(jnp.isinf(gaps), 1, gaps)).sum()
        pairs = zip(self.distributions, self.entries, strict=True)
        return (
            -sum(distribution.log_prob(full[entries]).sum() for distribution, entries in pairs)
            - log_jacobian
        )

    def terms(self, values: Parameters) -> PriorTerms:
        """Evaluate the loss at all parameters `values`, and differentiate it by the free ones."""
        if not self.distributions:
            zeros = np.zeros(len(self.layout.free), values.dtype)
            return PriorTerms(zeros.sum(), zeros, zeros[None][:0])
        if namespace(values) is jnp:
            return self._terms(values)
        with precision():
            return jax.device_get(self._terms(values))

    @jax.jit
    def _terms(self, values: Parameters) -> PriorTerms:
        loss, free = partial(self.loss, values), values[self.layout.free]
        hessian = jax.hessian(loss)(free)
        scale = jnp.sqrt(jnp.abs(jnp.diag(hessian)))
        safe = jnp.where(scale > 0, scale, 1)
        curvatures, directions = lapack.eigh(hessian / safe[:, None] / safe[None])
        kept = jnp.where(curvatures > 100 * jnp.finfo(values.dtype).eps, curvatures, 0)
        root = jnp.sqrt(kept)[:, None] * directions.T * scale[None]
        return PriorTerms(*jax.value_and_grad(loss)(free), root)


def _support(named: Named, layout: Layout) -> Interval:
    """The positions that a distribution covers, and the edges of its support."""
    whole = named.distribution.support
    support = getattr(whole, "base_constraint", whole)
    lower, upper = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    is_real = isinstance(support, type(dist().constraints.real))
    if whole.is_discrete or (lower is None and upper is None and not is_real):
        raise InputError(
            f"The prior of {named.name!r} has the support {whole}, and only intervals can be "
            "kept. Fit free parameters and transform them inside f."
        )
    return _covered(named, layout), lower, upper


def _covered(named: Named, layout: Layout) -> Int[np.ndarray, "..."]:
    """The positions that a distribution covers, in its order and a shape that it broadcasts to."""
    name, shape = named.name, named.distribution.shape()
    if named.parts and not layout.has(name):  # a tuple may also be one parameter's path
        groups = [layout.find(part, "prior") for part in named.parts]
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


def _intervals(bounds: Bounds | None, layout: Layout) -> Iterator[Interval]:
    """Check a user's `bounds`, and find the parameters that each pair is for."""
    if bounds is not None and not isinstance(bounds, dict):
        raise InputError(f"bounds must be a dict such as {{'b': (0, None)}}; got {bounds!r}.")
    by_name = {
        ".".join(map(str, key)) if isinstance(key, tuple) else str(key): pair
        for key, pair in (bounds or {}).items()
    }
    for path, pair in jax.tree.leaves_with_path(by_name, lambda node: not isinstance(node, dict)):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"The bounds of {name!r} must be a pair (lower, upper); got {pair!r}.")
        yield layout.find(name, "bounds"), pair[0], pair[1]


def _box(layout: Layout, intervals: list[Interval]) -> Float[np.ndarray, "2 parameter"]:
    """Intersect the intervals, and return the lower and the upper bound of every parameter."""
    lower, upper = np.full(layout.offsets[-1], -np.inf), np.full(layout.offsets[-1], np.inf)
    for entries, low, high in intervals:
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
    return np.array([lower, upper])
