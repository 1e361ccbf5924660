"""The experimenter in a study, and how the model is fitted again after each round."""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from fisheral import core
from fisheral.arrays import tree_where
from fisheral.errors import InputError, Status
from fisheral.inference.latent import Latent
from fisheral.inference.nuts import Nuts
from fisheral.inference.priors import Bounds, Names, box
from fisheral.linalg.factorization import Inverse, join, rank_tolerance
from fisheral.linalg.unrolled import matmul
from fisheral.observations.candidates import cast, map_rows
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.observation_model import ObservationModel, Parameters
from fisheral.observations.response import Errors
from fisheral.sources.base import Source
from fisheral.sources.bayes.posterior import Posterior
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.fitting import unfitted
from fisheral.sources.fits.objective import masked_terms, row_terms
from fisheral.typing import Array, ModelFn, PyTree, Scalar


@dataclass(frozen=True, eq=False)
class Learner:
    """What the experimenter in a study knows. It never holds the truth.

    To select from another source than the fit, subclass it and override `source`.

    Args:
        params: starting values. By default `replay`'s `init`; in `simulate`, zeros for a model
            that is linear in its parameters and ones for any other.
        prior, bounds, frozen: as for `fit`.
        likelihood: the one that is fitted. By default the study's own, and in `simulate` with
            its noise parameters left open.
        sampler: `Nuts(...)` to sample the posterior each round, which needs a prior for every
            parameter. Estimates are then the draws' means. By default a point is fitted.
    """

    params: PyTree = None
    prior: PyTree = None
    likelihood: Likelihood | None = None
    bounds: Bounds | None = None
    frozen: Names | None = None
    sampler: Nuts | None = None

    def source(self, fit: Fit | Posterior) -> Source:
        """Return the source that a round selects from, which by default is the round's fit.

        It is traced, so it must be pure. Estimates and their errors always come from the fit.
        """
        return fit


def checked_learner(learner: object) -> Learner:
    """Check a user's `learner`, and supply the default."""
    if learner is not None and not isinstance(learner, Learner):
        raise InputError(f"learner must be a Learner(...); got {learner!r}.")
    return learner or Learner()


class Labels(NamedTuple):
    """Labelled rows, with their known errors."""

    x: PyTree
    error: Errors
    y: Float[Array, " example *label"]


class FitState(NamedTuple):
    """What one round's fit hands on to the next.

    Attributes:
        values: the last estimates from a fit that succeeded.
        variance: the noise's variance components from that fit, or NaN before the first.
        root: for `RecursiveRefit`, the triangular factor of all labelled rows so far.
    """

    values: Parameters
    variance: Float[Array, "..."]
    root: Float[Array, "column column"] | None = None


class Refitted(NamedTuple):
    """One round's fit, whether it succeeded, and the state to go on with."""

    state: FitState
    fit: Fit | Posterior
    succeeded: Bool[Array, ""]


@dataclass(frozen=True)
class Refit:
    """Runs `core.fit` on all the labels, starting from the last estimates.

    Attributes:
        start: the model at the learner's starting values.
        learner: the learner.
        likelihood: the likelihood that is fitted.
    """

    start: ObservationModel
    learner: Learner
    likelihood: Likelihood

    @staticmethod
    def of(
        f: ModelFn,
        learner: Learner,
        likelihood: Likelihood,
        output_shape: tuple[int, ...],
        linear: bool,
        errors: bool,
    ) -> "Refit":
        """Check the learner, and choose the fastest kind of refit that is exact for this model.

        Args:
            f: the model.
            learner: the learner, with its starting values.
            likelihood: the likelihood that is fitted.
            output_shape: the shape of f's output for one example.
            linear: whether f is linear in its parameters.
            errors: whether the rows have known errors.
        """
        sampling = learner.sampler is not None
        source, prior = unfitted(
            f, learner.params, likelihood, None if sampling else learner.prior, learner.frozen, None
        )
        start = source.linearization.broadcast(output_shape)
        box(start.model.layout, learner.bounds, prior)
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
        fixed_weights = not (likelihood.open_parameters and (errors or start.variance.size > 1))
        recursive = linear and plain and fixed_weights and prior is None and learner.bounds is None
        return (RecursiveRefit if recursive else Refit)(start, learner, likelihood)

    def initial_state(self, dtype: np.dtype) -> FitState:
        """The state before any label."""
        return FitState(
            jnp.asarray(self.start.values, dtype),
            jnp.full(self.start.variance.shape, jnp.nan, dtype),
        )

    def add_labels(self, state: FitState, new: Labels) -> FitState:
        """Take in new labels before the next call of `fit`."""
        return state

    def fit_each(
        self,
        states: list[FitState],
        labels: list[Labels],
        mask: Bool[Array, " example"],
        key: jax.Array,
    ) -> list[Refitted]:
        """Call `fit` for each strategy's state and labels."""
        return [self.fit(*pair, mask, key) for pair in zip(states, labels, strict=True)]

    def fit(
        self, state: FitState, labels: Labels, mask: Bool[Array, " example"], key: jax.Array
    ) -> Refitted:
        """Fit the rows of `labels` that `mask` marks. Only a sampler uses the random `key`."""
        model, learner = self.start.model, self.learner
        fit, status = core.fit(
            model.f,
            model.layout.tree(state.values),
            labels.x,
            labels.y,
            labels.error,
            self.likelihood,
            learner.prior,
            bounds=learner.bounds,
            frozen=learner.frozen,
            mask=mask,
            initial_scatter=jnp.sqrt(state.variance),
        )
        estimates = FitState(fit.linearization.values, fit.linearization.variance)
        return Refitted(tree_where(status == Status.OK, estimates, state), fit, status == Status.OK)


class SamplingRefit(Refit):
    """Samples the posterior of all the labels by NUTS."""

    def fit_each(
        self,
        states: list[FitState],
        labels: list[Labels],
        mask: Bool[Array, " example"],
        key: jax.Array,
    ) -> list[Refitted]:
        """Run all strategies under one `vmap`, so that the sampler is compiled only once."""
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *zip(states, labels, strict=True))
        results = jax.vmap(lambda state, rows: self.fit(state, rows, mask, key))(*stacked)
        return [jax.tree.map(itemgetter(i), results) for i in range(len(states))]

    def fit(
        self, state: FitState, labels: Labels, mask: Bool[Array, " example"], key: jax.Array
    ) -> Refitted:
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
        values = jnp.where(status == Status.OK, posterior.values.mean(axis=0), state.values)
        return Refitted(state._replace(values=values), posterior, status == Status.OK)


class RecursiveRefit(Refit):
    """Recursive least squares, for a linear Gaussian model whose relative weights never change.

    It gives the same fit as `Refit` from the new rows alone. The state holds the triangular factor
    of the weighted matrix [J, r], where J is the Jacobian and r the residuals at the starting
    values. If that factor is [[R, z], [0, ρ]], the estimates lie R⁻¹z from the starting values, and
    ρ² is the residual sum of squares (Golub and Van Loan, Matrix Computations, section 6.5).
    On a CPU, the default simulation of a line runs about 5 times as fast as with `Refit`.
    """

    def initial_state(self, dtype: np.dtype) -> FitState:
        width = len(self.start.model.layout.free) + 1
        return super().initial_state(dtype)._replace(root=jnp.zeros((width, width), dtype))

    def add_labels(self, state: FitState, new: Labels) -> FitState:
        assert state.root is not None
        terms = map_rows(row_terms, cast(self.start, state.values.dtype), *new)
        residuals = terms.residuals.reshape(terms.noise.shape) / terms.noise
        rows = jnp.concatenate([terms.rows, residuals[..., None]], axis=-1)
        return state._replace(root=join(state.root, rows.reshape(-1, rows.shape[-1])))

    def fit(
        self, state: FitState, labels: Labels, mask: Bool[Array, " example"], key: jax.Array
    ) -> Refitted:
        assert state.root is not None
        start = cast(self.start, state.values.dtype)
        root, rotated = state.root[:-1, :-1], state.root[:-1, -1:]
        inverse = Inverse.of(root, rank_tolerance(root.dtype))
        step = matmul(inverse.whiten, matmul(matmul(root, inverse.whiten).T, rotated))
        values = start.values + start.model.layout.with_frozen(step[:, 0])
        factor: Scalar = 1.0  # the squared scatter over its starting value
        if self.likelihood.open_parameters:
            squares = state.root[-1, -1] ** 2 + ((rotated - matmul(root, step)) ** 2).sum()
            factor = squares / (mask.sum() - inverse.rank).astype(root.dtype)
        point = replace(start, values=values, variance=jnp.asarray(start.variance) * factor)
        terms = masked_terms(point, labels.x, labels.error, labels.y, mask)
        good = jnp.isfinite(values.sum() + factor) & (factor > 0)
        state = state._replace(values=jnp.where(good, values, state.values))
        return Refitted(state, terms.fit(point, root / factor**0.5, mask), good)
