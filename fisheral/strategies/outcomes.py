"""A posterior's draws, as what they predict of each candidate's label."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr

from fisheral.arrays import STATIC, Array, PyTree, pytree
from fisheral.information.mixtures import Scenarios, grouped, resolvable
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.observation_model import ObservationModel
from fisheral.sources.bayes.posterior import Posterior, thinned
from fisheral.sources.targets import Target

DRAWS, NODES, SCENARIOS = 2048, 64, 256

_BINS = {1: 16, 2: 8, 3: 4}
"""How finely draws are grouped along each of 1 to 3 targets."""

_LEAST_IN_A_GROUP = 16
_TAIL = np.array([1, 2, 3, 5, 8, 14])


@pytree
@dataclass(frozen=True)
class Outcomes:
    """The model at many draws, in `groups` of like targets.

    Attributes:
        labels: how many outcomes a label has, and `complete` whether those are all it can have.
    """

    points: ObservationModel
    groups: int | None = field(metadata=STATIC)
    labels: int = field(metadata=STATIC)
    complete: bool = field(metadata=STATIC)

    @classmethod
    def of(cls, source: object, target: Target | None, example: PyTree) -> "Outcomes | None":
        """`None` if the log determinant is exact, or if the draws cannot tell."""
        if not isinstance(source, Posterior) or source.has_ordered_rows:
            return None
        points, count, groups = source.draws.points, min(DRAWS, len(source.values)), None
        model, first = (
            points.model,
            jax.ShapeDtypeStruct(points.values.shape[1:], jnp.result_type(float)),
        )
        if (
            source.normal
            and points.likelihood == Gaussian()
            and model.with_traits(first, example).traits.linear
        ):
            return None
        order = thinned(np.arange(len(source.values)), count)
        if target is not None and len(target.names) < points.values.shape[1]:
            bins = _BINS.get(len(target.names), count)
            if (groups := bins ** len(target.names)) * _LEAST_IN_A_GROUP > count:
                return None
            order = jnp.asarray(order[: count // groups * groups])
            order = order[grouped(jnp.asarray(target.draws)[order], bins)]
        support = points.likelihood.support(jax.eval_shape(model, first, example).size)
        points = jax.tree.map(lambda draws: jnp.asarray(draws, float)[order], points)
        return cls(points, groups, NODES if support is None else len(support), support is not None)

    def start(self, picks: int) -> Scenarios:
        """With room for the labels of all but the last of `picks`."""
        count = min(SCENARIOS, self.labels ** min(8, max(0, picks - 1)))
        return Scenarios.start(count, len(self.points.values), self.points.values.dtype)

    def trusts(self, so_far: Array, gains: Array) -> Array:
        """Whether the draws can still resolve these gains: about the target, and about the draw."""
        total, draws = so_far + gains, len(self.points.values)
        sound = self.complete | (gains[1] < math.log(NODES) - 2)
        if self.groups is None:
            return sound & (total[1] < resolvable(draws))
        most = 0.4 * math.log(self.groups)
        return sound & (total[0] < most) & (total[1] < resolvable(draws / self.groups))

    def channel(self, x: PyTree, error: Array) -> Array:
        """Each draw's probabilities for one candidate's label, as (outcome, draw)."""
        likelihood = self.points.likelihood

        def predict(point: ObservationModel) -> tuple[Array, Array]:
            output = point.model(point.values, x).ravel().astype(point.values.dtype)
            return output, point.total_variance(output, error)

        outputs, variances = jax.vmap(predict)(self.points)

        def log_probs(labels: Array) -> Array:
            each = jax.vmap(lambda o, y, v: likelihood.log_prob(o, y, v).sum(), (0, None, 0))
            return jax.vmap(each, (None, 0, None))(outputs, labels, variances)

        if self.complete:
            return jax.nn.softmax(log_probs(likelihood.support(outputs.shape[1])), axis=0)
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

    def gains(self, scenarios: Scenarios, pool: PyTree, error: Array) -> Array:
        """As (candidate, 2), in nats."""
        size = len(jax.tree.leaves(pool)[0])
        error = error if error.ndim else jnp.broadcast_to(error, size)
        together = max(1, 2**20 // (self.labels * len(self.points.values)))
        return jax.lax.map(
            lambda row: scenarios.gains(self.channel(*row), self.groups),
            (pool, error),
            batch_size=min(size, together),
        )


def _nodes(sample: Array) -> tuple[Array, Array]:
    """Quadrature nodes at a sample's quantiles and out into its tails, and their widths.

    Whole labels give whole nodes, and repeats of one share its width.
    """
    ranks = ndtr(np.linspace(-2.4, 2.4, NODES - 2 * len(_TAIL))) * (len(sample) - 1)
    nodes = jnp.sort(sample)[np.round(ranks).astype(int)]
    gaps = jnp.diff(nodes)
    low, high = (own[jnp.argmax(own > 0)] for own in (gaps, gaps[::-1]))
    low, high = (jnp.where(gap > 0, gap, 1) * _TAIL.astype(nodes.dtype) for gap in (low, high))
    nodes = jnp.concatenate([nodes[0] - low[::-1], nodes, nodes[-1] + high])
    return nodes, jnp.gradient(nodes)
