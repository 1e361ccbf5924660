"""How a study refits after each round."""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral import core
from fisheral.arrays import Array, PyTree, tree_where
from fisheral.errors import InputError, Status
from fisheral.inference.latent import Latent
from fisheral.inference.nuts import Nuts
from fisheral.inference.priors import box
from fisheral.linalg.factorization import Inverse, join, rank_tolerance
from fisheral.linalg.unrolled import matmul
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.linearization import Linearization
from fisheral.sources.base import Source
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.fitting import unfitted
from fisheral.sources.fits.objective import masked_terms, row_terms


@dataclass(frozen=True, eq=False)
class Learner:
    """What the experimenter in a study knows. It never holds the truth.

    Args:
        params: starting values. By default `replay`'s `init`; in `simulate`, zeros for a model
            that is linear in its parameters and ones for any other.
        prior, bounds, frozen: as for `fit`.
        likelihood: the one that is fitted. By default the study's own, and in `simulate` with
            its scatter unknown.
        sampler: `Nuts(...)` to sample the posterior each round, which needs a prior for every
            parameter. Estimates are then the draws' means. By default a point is fitted.
    """

    params: PyTree = None
    prior: PyTree = None
    likelihood: Likelihood | None = None
    bounds: dict[Any, Any] | None = None
    frozen: Any = None
    sampler: Nuts | None = None


def checked_learner(learner: Any) -> Learner:
    if learner is not None and not isinstance(learner, Learner):
        raise InputError(f"learner must be a Learner(...); got {learner!r}.")
    return learner or Learner()


class Labels(NamedTuple):
    """Labelled rows."""

    x: PyTree
    error: Array
    y: Array


class Belief(NamedTuple):
    """What one round hands to the next: the last good estimates, and any running sums."""

    values: Array
    scatter: Array
    sums: Array | None


@dataclass(frozen=True)
class Refit:
    """`core.fit` on all the labels, from the last good estimates."""

    start: Linearization
    learner: Learner
    likelihood: Likelihood

    @staticmethod
    def of(
        f: Any,
        learner: Learner,
        likelihood: Likelihood,
        output_shape: tuple[int, ...],
        linear: bool,
        errors: bool,
    ) -> "Refit":
        """The fastest refit that is exact for this model."""
        sampling = learner.sampler is not None
        source, prior = unfitted(
            f, learner.params, likelihood, None if sampling else learner.prior, learner.frozen, None
        )
        start = source.linearization
        box(start.model.layout, learner.bounds, prior)
        start = replace(start, variance=np.broadcast_to(start.variance, output_shape))
        if sampling:
            if learner.frozen is not None or learner.bounds is not None:
                raise InputError(
                    "A learner with a sampler takes no frozen or bounds; use its prior."
                )
            if Latent.of(learner.prior).layout != start.model.layout:
                raise InputError(
                    "A learner with a sampler needs a prior of each parameter's shape."
                )
            return SamplingRefit(start, learner, likelihood)
        plain = type(likelihood) is Gaussian and not likelihood.proportional
        fixed_weights = likelihood.split()[1] is not None or not (errors or start.variance.size > 1)
        running = linear and plain and fixed_weights and prior is None and learner.bounds is None
        return (RunningRefit if running else Refit)(start, learner, likelihood)

    def begin(self, dtype: Any) -> Belief:
        return Belief(
            jnp.asarray(self.start.values, dtype),
            jnp.full(self.start.variance.shape, jnp.nan, dtype),
            None,
        )

    def note(self, belief: Belief, new: Labels) -> Belief:
        """Take in new labels before the next call of `fit`."""
        return belief

    def fit_each(
        self, beliefs: list[Belief], labels: list[Labels], mask: Array, key: Array
    ) -> list[tuple[Belief, Source, Array]]:
        """`fit`, for each strategy."""
        return [self.fit(*own, mask) for own in zip(beliefs, labels, strict=True)]

    def fit(self, belief: Belief, labels: Labels, mask: Array) -> tuple[Belief, Fit, Array]:
        """The belief to go on with, the fit, and whether it succeeded."""
        model, learner = self.start.model, self.learner
        fit, status = core.fit(
            model.f,
            model.layout.tree(belief.values),
            labels.x,
            labels.y,
            labels.error,
            self.likelihood,
            learner.prior,
            bounds=learner.bounds,
            frozen=learner.frozen,
            mask=mask,
            initial_scatter=belief.scatter,
        )
        found = Belief(fit.linearization.values, jnp.sqrt(fit.linearization.variance), None)
        return tree_where(status == Status.OK, found, belief), fit, status == Status.OK


class SamplingRefit(Refit):
    """NUTS on all the labels. The strategies go under one `vmap`, so that it compiles once."""

    def fit_each(
        self, beliefs: list[Belief], labels: list[Labels], mask: Array, key: Array
    ) -> list[tuple[Belief, Source, Array]]:
        def one(belief: Belief, labels: Labels) -> tuple[Belief, Source, Array]:
            assert self.learner.sampler is not None
            posterior, status = core.sample_posterior(
                self.start.model.f,
                self.learner.prior,
                labels.x,
                labels.y,
                key,
                self.likelihood,
                error=labels.error,
                mask=mask,
                sampler=self.learner.sampler,
            )
            values = jnp.where(status == Status.OK, posterior.values.mean(axis=0), belief.values)
            return belief._replace(values=values), posterior, status == Status.OK

        stacked = jax.tree.map(lambda *each: jnp.stack(each), *zip(beliefs, labels, strict=True))
        found = jax.vmap(one)(*stacked)
        return [jax.tree.map(itemgetter(i), found) for i in range(len(beliefs))]


class RunningRefit(Refit):
    """The same fit for a linear Gaussian model whose weights never change, from the new rows alone.

    `sums` is the QR root of the weighted [gradient, residual at the starting values].
    """

    def begin(self, dtype: Any) -> Belief:
        width = len(self.start.model.layout.free) + 1
        return super().begin(dtype)._replace(sums=jnp.zeros((width, width), dtype))

    def note(self, belief: Belief, new: Labels) -> Belief:
        terms = row_terms(self._start(belief), new.x, new.error, new.y)
        residuals = terms.residuals.reshape(terms.noise.shape) / terms.noise
        rows = jnp.concatenate([terms.rows, residuals[..., None]], axis=-1)
        return belief._replace(sums=join(belief.sums, rows.reshape(-1, rows.shape[-1])))

    def fit(self, belief: Belief, labels: Labels, mask: Array) -> tuple[Belief, Fit, Array]:
        assert belief.sums is not None
        start, sums = self._start(belief), belief.sums
        root, aim = sums[:-1, :-1], sums[:-1, -1:]
        inverse = Inverse.of(root, rank_tolerance(root.dtype))
        step = matmul(inverse.whiten, matmul(matmul(root, inverse.whiten).T, aim))
        values, factor = start.values + start.model.layout.with_frozen(step[:, 0]), 1.0
        if self.likelihood.split()[1] is None:
            squares = sums[-1, -1] ** 2 + ((aim - matmul(root, step)) ** 2).sum()
            factor = squares / (mask.sum() - inverse.rank).astype(root.dtype)
        point = replace(start, values=values, variance=start.variance * factor)
        fit = masked_terms(point, labels.x, labels.error, labels.y, mask).fit(
            point, root / factor**0.5, mask
        )
        good = jnp.isfinite(values.sum() + factor) & (factor > 0)
        return belief._replace(values=jnp.where(good, values, belief.values)), fit, good

    def _start(self, belief: Belief) -> Linearization:
        dtype = belief.values.dtype
        return replace(
            self.start,
            values=jnp.asarray(self.start.values, dtype),
            variance=jnp.asarray(self.start.variance, dtype),
        )
