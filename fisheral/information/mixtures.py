"""The mutual information between a batch's labels and the index of a posterior draw.

This is the quantity that BatchBALD maximises (Kirsch, van Amersfoort and Gal, 2019). The posterior
is a set of equally likely draws and a label has finitely many outcomes. A candidate is described by
its `channel`: the probability of each outcome under each draw.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Float, Int

from fisheral.typing import Array

Channel = Float[Array, "outcome draw"]


class Scenarios(NamedTuple):
    """The joint outcomes that the labels of the batch so far may have.

    They are enumerated while they fit a fixed number of slots, and sampled after that.

    Attributes:
        weights: each scenario's posterior over the draws.
        shares: each scenario's probability.
    """

    weights: Float[Array, "scenario draw"]
    shares: Float[Array, " scenario"]

    @classmethod
    def start(cls, count: int, draws: int, dtype: jnp.dtype) -> "Scenarios":
        """Return `count` slots for an empty batch, whose one scenario has uniform weights."""
        return cls(jnp.full((count, draws), 1 / draws, dtype), jnp.eye(count, dtype=dtype)[0])

    def gains(self, channel: Channel, groups: int | None) -> Float[Array, " 2"]:
        """Compute the information in one more label, given the labels of the batch so far.

        Args:
            channel: the candidate's outcome probabilities.
            groups: the number of equal groups of consecutive draws, each of which stands for one
                value of the targets. With `None`, each draw is its own group.

        Returns:
            Two mutual informations in nats: with the draw's group, and with the draw itself.
        """
        label_entropy = self.shares @ entr(self.weights @ channel.T).sum(axis=1)
        about_draw = label_entropy - (self.shares @ self.weights) @ entr(channel).sum(axis=0)
        if groups is None:
            return jnp.stack([about_draw, about_draw])
        weights, rows = (
            a.reshape(len(a), groups, -1).swapaxes(0, 1) for a in (self.weights, channel)
        )
        entropy_given_group = entr(weights @ rows.mT).sum(axis=2) - entr(weights.sum(axis=2))
        return jnp.stack(
            [label_entropy - entropy_given_group.sum(axis=0) @ self.shares, about_draw]
        )

    def after(self, channel: Channel) -> "Scenarios":
        """Return the scenarios once the candidate with this channel has joined the batch.

        Each scenario splits by the new label's outcome. If the possible ones no longer fit the
        slots, they are thinned by systematic resampling.
        """
        count, outcomes = len(self.shares), len(channel)
        joint = (self.shares[:, None] * (self.weights @ channel.T)).ravel()
        likeliest = jax.lax.top_k(joint, count)[1]
        quantiles = (jnp.arange(count, dtype=joint.dtype) + 0.5) / count * joint.sum()
        sample = jnp.searchsorted(jnp.cumsum(joint), quantiles).astype(likeliest.dtype)
        fits = (joint > 0).sum() <= count
        kept = jnp.where(fits, likeliest, sample)
        weights = self.weights[kept // outcomes] * channel[kept % outcomes]
        sums = weights.sum(axis=1, keepdims=True)
        shares = jnp.where(fits, joint[kept], 1 / count)
        return Scenarios(weights / jnp.where(sums > 0, sums, 1), shares)


def resolvable(draws: float) -> float:
    """Return the most nats for which an estimate from this many draws is trusted.

    The estimate cannot exceed the logarithm of the number of draws, however much the labels tell.
    """
    return 0.55 * math.log(draws)


def grouped(values: Float[Array, "draw column"], bins: int) -> Int[Array, " draw"]:
    """Order the draws so that consecutive groups of them have similar values in every column.

    The draws are cut into `bins` quantile bins by the first column of `values`. Each bin is then
    cut by the second column, and so on. The number of draws must be a multiple of the number of
    groups, `bins` to the power of the number of columns.
    """
    order = jnp.arange(len(values))[None]
    for column in values.T:
        ranks = jnp.argsort(column[order], axis=1)
        order = jnp.take_along_axis(order, ranks, axis=1).reshape(len(order) * bins, -1)
    return order.ravel()
