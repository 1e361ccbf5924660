"""The information in labels about which of many draws is true, jointly over a batch.

A channel is (outcome, draw): each draw's probabilities for one candidate's label.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import entr

from fisheral.arrays import Array


class Scenarios(NamedTuple):
    """Ways that the batch so far may turn out: all of them while they fit, and then a sample.

    Attributes:
        weights: each scenario's posterior over the draws, as (scenario, draw).
        shares: its probability.
    """

    weights: Array
    shares: Array

    @classmethod
    def start(cls, count: int, draws: int, dtype: jnp.dtype) -> "Scenarios":
        return cls(jnp.full((count, draws), 1 / draws, dtype), jnp.eye(count, dtype=dtype)[0])

    def gains(self, channel: Array, groups: int | None) -> Array:
        """What one more label tells of the draw's group, and of the draw. A group is a run."""
        total = self.shares @ entr(self.weights @ channel.T).sum(axis=1)
        whole = total - (self.shares @ self.weights) @ entr(channel).sum(axis=0)
        if groups is None:
            return jnp.stack([whole, whole])
        weights, rows = (
            a.reshape(len(a), groups, -1).swapaxes(0, 1) for a in (self.weights, channel)
        )
        within = entr(weights @ rows.mT).sum(axis=2) - entr(weights.sum(axis=2))
        return jnp.stack([total - within.sum(axis=0) @ self.shares, whole])

    def after(self, channel: Array) -> "Scenarios":
        """With one more label in the batch."""
        count, outcomes = len(self.shares), len(channel)
        children = (self.shares[:, None] * (self.weights @ channel.T)).ravel()
        everyone = jax.lax.top_k(children, count)[1]
        marks = (jnp.arange(count, dtype=children.dtype) + 0.5) / count * children.sum()
        sample = jnp.searchsorted(jnp.cumsum(children), marks).astype(everyone.dtype)
        fits = (children > 0).sum() <= count
        kept = jnp.where(fits, everyone, sample)
        weights = self.weights[kept // outcomes] * channel[kept % outcomes]
        sums = weights.sum(axis=1, keepdims=True)
        shares = jnp.where(fits, children[kept], 1 / count)
        return Scenarios(weights / jnp.where(sums > 0, sums, 1), shares)


def resolvable(draws: float) -> float:
    """The most nats that an estimate from this many draws is trusted for. It stops at their log."""
    return 0.55 * math.log(draws)


def grouped(values: Array, bins: int) -> Array:
    """An order in which consecutive groups of draws are close in every column of (draw, column)."""
    order = jnp.arange(len(values))[None]
    for column in values.T:
        ranks = jnp.argsort(column[order], axis=1)
        order = jnp.take_along_axis(order, ranks, axis=1).reshape(len(order) * bins, -1)
    return order.ravel()
