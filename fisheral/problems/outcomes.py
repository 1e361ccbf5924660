"""The information in a batch's labels, estimated from a posterior's draws.

This is the mutual information between the labels and the index of a draw, which BatchBALD maximises
(Kirsch, van Amersfoort and Gal, 2019). The draws are equally likely, and a label is given finitely
many outcomes. A candidate is described by its `channel`: the probability of each outcome under each
draw. The estimate saturates at the logarithm of the number of draws, so it is trusted only for the
first few nats of a batch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from scipy.special import ndtr

from fisheral.arrays import STATIC, precision, pytree
from fisheral.information.state import first_best
from fisheral.observations.candidates import Candidates, cast
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.observation_model import ObservationModel
from fisheral.search.lazy import tighten
from fisheral.sources.base import Source
from fisheral.sources.bayes.posterior import Posterior, thinned
from fisheral.sources.targets import Target
from fisheral.typing import Array, Flag, Float, Int, Mask, PerCandidate, Positions, PyTree

Channel = Float[Array, "outcome draw"]
Nats = Float[Array, "*candidate 2"]
"""Two mutual informations of a label: with the targets, and with all parameters."""

DRAWS, NODES, SCENARIOS = 2048, 64, 256

_BINS = {1: 16, 2: 8, 3: 4}
"""Into how many bins the draws are cut along each target, if there are 1, 2 or 3 targets."""

_LEAST_IN_A_GROUP = 16
_TAIL = np.array([1, 2, 3, 5, 8, 14])
_CHUNK = 128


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


def _grouped(values: Float[Array, "draw column"], bins: int) -> Int[Array, " draw"]:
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


@pytree
@dataclass(frozen=True)
class Outcomes:
    """The model at many draws, and the labels that the batch so far may have.

    Attributes:
        points: the model at each draw.
        scenarios: the joint outcomes of the batch's labels.
        so_far: the information that those labels hold.
        groups: into how many groups of like targets the draws are sorted, if there is a target.
        labels: how many outcomes of one label are considered.
        complete: whether those are all that it can have.
    """

    points: ObservationModel
    scenarios: Scenarios
    so_far: Nats
    groups: int | None = field(metadata=STATIC)
    labels: int = field(metadata=STATIC)
    complete: bool = field(metadata=STATIC)

    @classmethod
    def of(cls, source: Source, target: Target | None, example: PyTree) -> Self | None:
        """Start a batch of one, or return `None` if the log determinant must serve in its place.

        That is so without draws, where the determinant is exact, and where the draws are too few to
        tell the targets' values apart.
        """
        if not isinstance(source, Posterior) or source.has_ordered_rows:
            return None
        points, count, groups = source.draws.points, min(DRAWS, len(source.values)), None
        model, dtype = points.model, jnp.result_type(float)
        first = jax.ShapeDtypeStruct(points.values.shape[1:], dtype)
        is_normal = source.normal and points.likelihood == Gaussian()
        if is_normal and model.with_traits(first, example).traits.linear:
            return None
        order = thinned(np.arange(len(source.values)), count)
        if target is not None and len(target.names) < points.values.shape[1]:
            bins = _BINS.get(len(target.names), count)
            if (groups := bins ** len(target.names)) * _LEAST_IN_A_GROUP > count:
                return None
            order = jnp.asarray(order[: count // groups * groups])
            order = order[_grouped(jnp.asarray(target.draws)[order], bins)]
        support = points.likelihood.support(jax.eval_shape(model, first, example).size)
        points = jax.tree.map(lambda draws: jnp.asarray(draws, float)[order], points)
        labels = NODES if support is None else len(support)
        scenarios = Scenarios.start(1, len(order), dtype)
        return cls(points, scenarios, jnp.zeros(2), groups, labels, support is not None)

    def with_room(self, picks: int) -> Self:
        """Start again, with scenarios for the labels of all but the last of `picks`."""
        count = min(SCENARIOS, self.labels ** min(8, max(0, picks - 1)))
        draws = self.points.values
        return replace(self, scenarios=Scenarios.start(count, len(draws), draws.dtype))

    @jax.jit
    def gains(self, pool: PyTree, error: Array) -> Nats:
        """Compute what each candidate's label would add to the batch so far."""
        size = len(jax.tree.leaves(pool)[0])
        error = error if error.ndim else jnp.broadcast_to(error, size)
        together = max(1, 2**20 // (self.labels * len(self.points.values)))
        return jax.lax.map(
            lambda row: self.scenarios.gains(self._channel(*row), self.groups),
            (pool, error),
            batch_size=min(size, together),
        )

    @jax.jit
    def after(self, pool: PyTree, error: Array, index: int, gains: Nats) -> Self:
        """Add the candidate `index` of `pool`, which has these `gains`, to the batch."""
        row = jax.tree.map(lambda leaf: leaf[index] if leaf.ndim else leaf, (pool, error))
        scenarios = self.scenarios.after(self._channel(*row))
        return replace(self, scenarios=scenarios, so_far=self.so_far + gains)

    @jax.jit
    def trusts(self, gains: Nats) -> Flag:
        """Return whether the draws can still resolve a pick with these gains."""
        total, draws = self.so_far + gains, len(self.points.values)
        has_enough_nodes = self.complete | (gains[1] < math.log(NODES) - 2)
        if self.groups is None:
            return has_enough_nodes & (total[1] < resolvable(draws))
        resolves_groups = total[0] < 0.4 * math.log(self.groups)
        return has_enough_nodes & resolves_groups & (total[1] < resolvable(draws / self.groups))

    def _channel(self, x: PyTree, error: Array) -> Channel:
        """Compute the probabilities of one candidate's outcomes under each draw."""
        likelihood = self.points.likelihood

        def predict(point: ObservationModel) -> tuple[Array, Array]:
            output = point.model(point.values, x).ravel().astype(point.values.dtype)
            return output, point.total_variance(output, error)

        outputs, variances = jax.vmap(predict)(self.points)

        def log_probs(labels: Array) -> Array:
            each = jax.vmap(lambda o, y, v: likelihood.log_prob(o, y, v).sum(), (0, None, 0))
            return jax.vmap(each, (None, 0, None))(outputs, labels, variances)

        if (support := likelihood.support(outputs.shape[1])) is not None:
            return jax.nn.softmax(log_probs(support), axis=0)
        # One key for all candidates, so that its noise does not reorder them.
        some = thinned(np.arange(len(outputs)), 4 * NODES if outputs.shape[1] == 1 else NODES)
        keys = jax.random.split(jax.random.key(0), len(some))
        labels = jax.vmap(likelihood.sample)(keys, outputs[some], variances[some])
        if labels[0].size == 1:
            nodes, widths = _nodes(labels.ravel())
            logs = log_probs(nodes.reshape(-1, *labels.shape[1:])) + jnp.log(widths)[:, None]
            logs = jnp.where(jnp.isnan(logs), -jnp.inf, logs)  # a tail node may be no label at all
        else:
            logs = log_probs(jnp.resize(labels, (NODES, *labels.shape[1:])))
            logs -= jax.nn.logsumexp(logs, axis=1, keepdims=True)
        return jax.nn.softmax(logs, axis=0)


class SampledGains:
    """`Outcomes` on a checked pool of any size, by lazy evaluation.

    What a label tells of all the parameters never rises as the batch grows, and bounds what it
    tells of a target. So a candidate is scored again only while its old bound could win.
    """

    def __init__(self, outcomes: Outcomes, candidates: Candidates) -> None:
        self.outcomes, self.candidates, self.is_empty = outcomes, candidates, True
        self.gains = np.full((candidates.size, 2), np.inf)

    @classmethod
    def of(cls, source: Source, candidates: Candidates, target: Target | None) -> Self | None:
        """Return `None` where `Outcomes.of` does."""
        candidates = candidates.whole()
        with precision(candidates.dtype):
            source, target = cast((source, target), candidates.dtype)
            outcomes = Outcomes.of(source, target, candidates.example())
        return None if outcomes is None else cls(outcomes, candidates)

    def follow(self, positions: Positions) -> Iterator[float]:
        """Make these picks, and yield their gains for as long as they can be trusted."""
        for position in positions:
            self._score(np.array([position]), 1)
            if not self._take(position):
                return
            yield self.gains[position, 0]

    def best(self, eligible: Mask) -> tuple[int, float] | None:
        """Make the next pick, and return its position and its gain if that can be trusted."""
        bounds = np.where(eligible, self.gains[:, 1], -np.inf)
        tighten(bounds, self._score, _CHUNK, -np.inf)
        position = int(first_best(bounds))
        return (position, bounds[position]) if eligible.any() and self._take(position) else None

    def _score(self, positions: Positions, size: int = _CHUNK) -> PerCandidate:
        with precision(self.candidates.dtype):
            gains = self.outcomes.gains(*self.candidates.inputs(positions, size))
        self.gains[positions] = np.asarray(gains)[: len(positions)]
        return self.gains[positions, 0]

    def _take(self, position: int) -> bool:
        gains = self.gains[position].astype(self.candidates.dtype)
        with precision(self.candidates.dtype):
            if not self.outcomes.trusts(gains):
                return False
            # The first pick was scored with one scenario, which is far cheaper.
            outcomes = self.outcomes.with_room(9) if self.is_empty else self.outcomes
            row = self.candidates.inputs(np.array([position]), 1)
            self.outcomes, self.is_empty = outcomes.after(*row, 0, gains), False
        return True


def _nodes(sample: Float[Array, " draw"]) -> tuple[Float[Array, " node"], Float[Array, " node"]]:
    """Place quadrature nodes at a sample's quantiles and out into its tails, with their widths.

    Whole labels give whole nodes, and repeats of one share its width.
    """
    ranks = ndtr(np.linspace(-2.4, 2.4, NODES - 2 * len(_TAIL))) * (len(sample) - 1)
    nodes = jnp.sort(sample)[np.round(ranks).astype(int)]
    gaps = jnp.diff(nodes)
    low, high = (side[jnp.argmax(side > 0)] for side in (gaps, gaps[::-1]))
    low, high = (jnp.where(gap > 0, gap, 1) * _TAIL.astype(nodes.dtype) for gap in (low, high))
    nodes = jnp.concatenate([nodes[0] - low[::-1], nodes, nodes[-1] + high])
    return nodes, jnp.asarray(jnp.gradient(nodes))
