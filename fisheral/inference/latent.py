"""A pytree of NumPyro distributions, as a density on an unconstrained vector.

NumPyro maps each distribution's support to the whole real line, for instance by the logarithm. Here
`values` are parameters on their own scale, and `free` is their unconstrained form.
"""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, namespace, pytree
from fisheral.errors import InputError
from fisheral.inference.distributions import Joint, dist, distributions_in, family
from fisheral.linalg import lapack
from fisheral.linalg.factorization import invert, join
from fisheral.models.parameters import Layout
from fisheral.observations.observation_model import Parameters
from fisheral.typing import Array, Float, Positions, PyTree, Scalar

if TYPE_CHECKING:
    from numpyro.distributions import Distribution
    from numpyro.distributions.transforms import Transform


@pytree
@dataclass(frozen=True)
class Latent:
    """A proper prior on a flat vector of parameters, for samplers and for searches of its mode.

    Attributes:
        distributions: the NumPyro distributions, which are independent of each other.
        layout: the pytree of parameters that they define.
        order: for each entry of the flat vector, its position among the distributions' values laid
            end to end. The two orders can differ if the prior has a joint key.
    """

    distributions: tuple["Distribution", ...]
    layout: Layout = field(metadata=STATIC)
    order: tuple[int, ...] = field(metadata=STATIC)

    @classmethod
    def of(cls, prior: PyTree) -> "Latent":
        """Build it from a pytree that has a continuous, proper distribution for every parameter."""
        named, structure = distributions_in(prior)
        if not named:
            raise InputError("prior must give a NumPyro distribution for each parameter.")
        positions, start = [], 0
        for name, distribution, parts in named:
            if distribution.support.is_discrete or isinstance(distribution, dist().ImproperUniform):
                raise InputError(f"The prior of {name!r} must be continuous and proper.")
            if parts and distribution.shape()[:1] != (len(parts),):
                raise InputError(
                    f"The prior of {name!r} has the shape {distribution.shape()}, and needs an "
                    f"entry for each of those {len(parts)} names."
                )
            size = math.prod(distribution.shape())
            positions.append(np.arange(start, start := start + size).reshape(distribution.shape()))
        layout, order = Layout.of(_by_name(structure.unflatten(positions)))
        distributions = tuple(entry.distribution for entry in named)
        return cls(distributions, layout, tuple(order.astype(int).tolist()))

    @property
    def is_normal(self) -> bool:
        """Whether every distribution is normal."""
        return all(
            isinstance(family(distribution), dist().Normal | dist().MultivariateNormal)
            for distribution in self.distributions
        )

    @property
    def entries(self) -> list[Positions]:
        """For each distribution, where its values lie in the flat vector."""
        sizes = [math.prod(distribution.shape()) for distribution in self.distributions]
        return np.split(np.argsort(self.order), np.cumsum(sizes)[:-1])

    def plus(self, distribution: "Distribution") -> "Latent":
        """Append the values of one more distribution to the vector."""
        whole = Latent.of((*self.distributions, distribution))
        return replace(whole, order=self.order + whole.order[len(self.order) :])

    def constrain(self, free: Float[Array, " dimension"]) -> tuple[Parameters, Scalar]:
        """Map an unconstrained vector to the parameters.

        Returns:
            The parameters in the order of `layout`, and the log prior density of `free`, which
            includes the log Jacobian of the map.
        """
        values, log_density, start = [], 0.0, 0
        for distribution, transform in zip(self.distributions, self._transforms, strict=True):
            shape = transform.inverse_shape(distribution.shape())
            unconstrained = free[start : (start := start + math.prod(shape))].reshape(shape)
            values.append(value := transform(unconstrained))
            log_density += (
                distribution.log_prob(value).sum()
                + transform.log_abs_det_jacobian(unconstrained, value).sum()
            )
        return self._arranged(jnp.concatenate([value.ravel() for value in values])), log_density

    def release(self, values: Parameters) -> Float[Array, " dimension"]:
        """Map parameters to the unconstrained vector, which inverts `constrain`."""
        parts = zip(self._transforms, self.entries, self.distributions, strict=True)
        return jnp.concatenate(
            [
                transform.inv(values[entries].reshape(distribution.shape())).ravel()
                for transform, entries, distribution in parts
            ]
        )

    @jax.jit(static_argnums=2)
    def draw(self, key: jax.Array, count: int) -> Float[Array, "draw parameter"]:
        """Draw `count` vectors from the prior."""
        keys = jax.random.split(key, len(self.distributions))
        parts = [
            distribution.sample(k, (count,))
            for distribution, k in zip(self.distributions, keys, strict=True)
        ]
        draws = jnp.concatenate([part.reshape(count, -1) for part in parts], axis=1)
        return self._arranged(draws.astype(float))

    @jax.jit
    def root(self) -> Float[Array, "parameter parameter"]:
        """Return R such that R'R is the inverse of the prior's covariance.

        This serves as the prior's information, since a uniform prior has a variance but no
        curvature. Where the variance is infinite or unknown, it is estimated from the quartiles of
        draws.
        """
        draws, blocks = self.draw(jax.random.key(0), 4096), []
        for distribution, entries in zip(self.distributions, self.entries, strict=True):
            if (
                isinstance(
                    distribution, dist().MultivariateNormal | dist().LowRankMultivariateNormal
                )
                and not distribution.batch_shape
            ):
                blocks.append(lapack.invert_triangular(distribution.scale_tril.T).T)
                continue
            if family(distribution).event_shape:  # such as a simplex, whose sum is known exactly
                blocks.append(information_of(draws[:, entries], 1e-6))
                continue
            try:
                spread = (
                    jnp.broadcast_to(distribution.variance, distribution.shape()).ravel() ** 0.5
                )
            except NotImplementedError:
                spread = jnp.full(len(entries), jnp.inf)
            usable = jnp.isfinite(spread) & (spread > 0)
            blocks.append(jnp.diag(1 / jnp.where(usable, spread, widths(draws[:, entries]))))
        return self._arranged(jax.scipy.linalg.block_diag(*blocks))

    def _arranged(
        self, array: Float[Array, "*leading parameter"]
    ) -> Float[Array, "*leading parameter"]:
        """Reorder the last axis from the order of `distributions` to that of `layout`."""
        return (
            array if self.order == tuple(sorted(self.order)) else array[..., np.array(self.order)]
        )

    @property
    def _transforms(self) -> list["Transform"]:
        return [dist().biject_to(distribution.support) for distribution in self.distributions]


def _by_name(tree: PyTree) -> PyTree:
    """Replace each joint key by its names, each with its own entry of the key's array."""

    def expanded(node: object) -> object:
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

    return jax.tree.map(expanded, tree, is_leaf=lambda node: type(node) is dict)


def widths(draws: Float[Array, "draw dimension"]) -> Float[Array, " dimension"]:
    """Estimate each column's standard deviation as its interquartile range over 1.349.

    This is consistent for normal draws, and robust to heavy tails.
    """
    ordered, quarter = jnp.sort(draws, axis=0), len(draws) // 4
    return (ordered[-quarter - 1] - ordered[quarter]) / 1.349


def information_of(
    draws: Float[Array, "draw parameter"], floor: float = 0.0
) -> Float[Array, "parameter parameter"]:
    """Return R such that R'R is the inverse sample covariance of `draws`.

    A ridge keeps the standard deviation in every direction at no less than `floor` times that of
    the widest parameter.
    """
    xp = namespace(draws)
    centred = (draws - draws.mean(axis=0, keepdims=True)) / (len(draws) - 1) ** 0.5
    ridge = (
        floor * xp.linalg.norm(centred, axis=0).max() * xp.eye(draws.shape[1], dtype=draws.dtype)
    )
    return invert(join(centred, ridge)).T
