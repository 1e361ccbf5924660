"""A pytree of NumPyro distributions, as a density on unconstrained vectors."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, Array, PyTree, namespace, pytree
from fisheral.errors import InputError, optional
from fisheral.inference.distributions import Joint, distributions_in, family
from fisheral.linalg import lapack
from fisheral.linalg.factorization import invert, join
from fisheral.models.parameters import Layout

_DRAWS_FOR_WIDTHS = 256


@pytree
@dataclass(frozen=True)
class Latent:
    """The prior of a flat vector of values, in the order of `layout`.

    Attributes:
        order: where each of those values lies among the distributions' own, end to end.
    """

    distributions: tuple[Any, ...]
    layout: Layout = field(metadata=STATIC)
    order: tuple[int, ...] = field(metadata=STATIC)

    @classmethod
    def of(cls, prior: PyTree) -> "Latent":
        found, structure = distributions_in(prior)
        if not found:
            raise InputError("prior must give a NumPyro distribution for each parameter.")
        places, start = [], 0
        for name, one, parts in found:
            if one.support.is_discrete or type(one).__name__ == "ImproperUniform":
                raise InputError(f"The prior of {name!r} must be continuous and proper.")
            if parts and one.shape()[:1] != (len(parts),):
                raise InputError(
                    f"The prior of {name!r} has the shape {one.shape()}, and needs an entry for "
                    f"each of those {len(parts)} names."
                )
            size = math.prod(one.shape())
            places.append(np.arange(start, start := start + size).reshape(one.shape()))
        layout, order = Layout.of(_by_name(structure.unflatten(places)))
        distributions = tuple(own.distribution for own in found)
        return cls(distributions, layout, tuple(order.astype(int).tolist()))

    @property
    def is_normal(self) -> bool:
        return all(
            type(family(one)).__name__ in ("Normal", "MultivariateNormal")
            for one in self.distributions
        )

    def plus(self, distribution: Any) -> "Latent":
        """With more values at the end."""
        whole = Latent.of((*self.distributions, distribution))
        return replace(whole, order=self.order + whole.order[len(self.order) :])

    def constrain(self, free: Array) -> tuple[Array, Array]:
        """The values, and the log density of `free`."""
        values, density, start = [], 0.0, 0
        for one, transform in zip(self.distributions, self._transforms, strict=True):
            shape = transform.inverse_shape(one.shape())
            own = free[start : (start := start + math.prod(shape))].reshape(shape)
            values.append(value := transform(own))
            density += one.log_prob(value).sum() + transform.log_abs_det_jacobian(own, value).sum()
        return self._arranged(jnp.concatenate([value.ravel() for value in values])), density

    def release(self, values: Array) -> Array:
        """The inverse of `constrain`."""
        pieces = jnp.split(values[np.argsort(self.order)], self._offsets[1:-1])
        leaves = [a.reshape(one.shape()) for a, one in zip(pieces, self.distributions, strict=True)]
        return jnp.concatenate(
            [t.inv(v).ravel() for t, v in zip(self._transforms, leaves, strict=True)]
        )

    def draw(self, key: Array, count: int) -> Array:
        """(draw, value) from the prior."""
        return self._arranged(self._draw(key, count))

    def _draw(self, key: Array, count: int) -> Array:
        keys = jax.random.split(key, len(self.distributions))
        parts = [one.sample(k, (count,)) for one, k in zip(self.distributions, keys, strict=True)]
        return jnp.concatenate([part.reshape(count, -1) for part in parts], axis=1).astype(float)

    def free_draws(self, key: Array) -> Array:
        return jax.vmap(self.release)(self.draw(key, _DRAWS_FOR_WIDTHS))

    @jax.jit
    def root(self) -> Array:
        """The root of its information: one over its variance, which a bounded prior has too."""
        draws, blocks = self._draw(jax.random.key(0), 16 * _DRAWS_FOR_WIDTHS), []
        for one, start in zip(self.distributions, self._offsets, strict=False):
            size = math.prod(one.shape())
            if type(one).__name__.endswith("MultivariateNormal") and not one.batch_shape:
                blocks.append(lapack.invert_triangular(one.scale_tril.T).T)
                continue
            if family(one).event_shape:  # such as a simplex, whose sum is known exactly
                blocks.append(information_of(draws[:, start:][:, :size], 1e-6))
                continue
            try:
                spread = jnp.broadcast_to(one.variance, one.shape()).ravel() ** 0.5
            except NotImplementedError:
                spread = jnp.full(size, jnp.inf)
            usable = jnp.isfinite(spread) & (spread > 0)
            blocks.append(
                jnp.diag(1 / jnp.where(usable, spread, widths(draws[:, start:][:, :size])))
            )
        return self._arranged(jax.scipy.linalg.block_diag(*blocks))

    def _arranged(self, own: Array) -> Array:
        """With the last axis in the order of `layout`."""
        return own if self.order == tuple(sorted(self.order)) else own[..., np.array(self.order)]

    @property
    def _offsets(self) -> list[int]:
        return [0, *np.cumsum([math.prod(one.shape()) for one in self.distributions]).tolist()]

    @property
    def _transforms(self) -> list[Any]:
        biject = optional("numpyro.distributions", "priors").biject_to
        return [biject(one.support) for one in self.distributions]


def _by_name(tree: PyTree) -> PyTree:
    """With the array under each tuple of names dealt out to those names."""

    def dealt(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        pairs = [
            pair
            for key, value in node.items()
            for pair in (
                zip(key.names, value, strict=True)
                if isinstance(key, Joint)
                else [(key, _by_name(value))]
            )
        ]
        if len(dict(pairs)) < len(pairs):
            raise InputError("prior gives one parameter two distributions.")
        return dict(pairs)

    return jax.tree.map(dealt, tree, is_leaf=lambda node: type(node) is dict)


def widths(draws: Array) -> Array:
    """Standard deviations by the quartiles, which heavy tails do not upset."""
    ordered, quarter = jnp.sort(draws, axis=0), len(draws) // 4
    return (ordered[-quarter - 1] - ordered[quarter]) / 1.349


def information_of(draws: Array, floor: float = 0.0) -> Array:
    """A root of their inverse covariance, with each spread at least `floor` of the largest."""
    xp, centred = (
        namespace(draws),
        (draws - draws.mean(axis=0, keepdims=True)) / (len(draws) - 1) ** 0.5,
    )
    ridge = (
        floor * xp.linalg.norm(centred, axis=0).max() * xp.eye(draws.shape[1], dtype=draws.dtype)
    )
    return invert(join(centred, ridge)).T
