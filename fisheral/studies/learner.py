"""The experimenter in a study, and how the model is fitted again after each round."""

from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisheral import core
from fisheral.arrays import tree_where
from fisheral.errors import InputError, Status
from fisheral.inference.latent import Latent
from fisheral.inference.nuts import Nuts
from fisheral.inference.priors import Bounds, Names
from fisheral.linalg.factorization import Inverse, join, rank_tolerance, triangular
from fisheral.linalg.unrolled import matmul
from fisheral.observations.candidates import cast
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.observation_model import ObservationModel, Parameters
from fisheral.sources.base import Source
from fisheral.sources.bayes.posterior import Posterior
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.fitting import unfitted
from fisheral.sources.fits.labelled import LabelledRows
from fisheral.typing import Array, Bool, Float, Index, Mask, ModelFn, PyTree, Scalar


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
        f: the model that is fitted and selected with, if it is not the study's own. The target
            and the arguments above then refer to its parameters, and `simulate` needs `params`.
    """

    params: PyTree = None
    prior: PyTree = None
    likelihood: Likelihood | None = None
    bounds: Bounds | None = None
    frozen: Names | None = None
    sampler: Nuts | None = None
    f: ModelFn | None = None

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


class Arm(NamedTuple):
    """What one strategy carries from round to round, as one arm of a comparative trial.

    Attributes:
        values: the last estimates from a fit that succeeded.
        variance: the noise's variance components from that fit, or NaN before the first.
        rows: its labelled rows, followed by room for those to come.
        unpicked: the candidates that it has not picked, or `None` if each pool is new.
        root: for `RecursiveRefit`, the triangular factor of all labelled rows so far.
    """

    values: Parameters
    variance: Float[Array, "..."]
    rows: LabelledRows
    unpicked: Mask | None
    root: Float[Array, "column column"] | None = None


Refitted = tuple[Arm, Fit | Posterior, Bool[Array, ""]]
"""An arm with its new estimates, the round's fit, and whether that succeeded."""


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
        prior = learner.prior if learner.sampler is None else None
        source, parsed = unfitted(
            f, learner.params, likelihood, prior, learner.bounds, learner.frozen
        )
        start = source.linearization.broadcast(output_shape)
        if learner.sampler is not None:
            if learner.bounds is not None or Latent.of(learner.prior).layout != source.layout:
                raise InputError(
                    "A learner with a sampler needs a prior of each parameter's shape, and takes "
                    "no frozen or bounds."
                )
            return SamplingRefit(start, learner, likelihood)
        plain = type(likelihood) is Gaussian and not likelihood.proportional
        fixed_weights = not (likelihood.open_parameters and (errors or start.variance.size > 1))
        flat = not parsed.distributions and learner.bounds is None
        recursive = linear and plain and fixed_weights and flat
        return (RecursiveRefit if recursive else Refit)(start, learner, likelihood)

    def add_labels(self, arm: Arm, new: LabelledRows, count: Index) -> Arm:
        """Write new labels after the `count` that the arm has."""
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=count, axis=0)
        return arm._replace(rows=jax.tree.map(write, arm.rows, new))

    def fit_each(self, arms: list[Arm], key: jax.Array) -> list[Refitted]:
        """Call `fit` for each strategy's arm."""
        return [self.fit(arm, key) for arm in arms]

    def fit(self, arm: Arm, key: jax.Array) -> Refitted:
        """Fit the arm's labelled rows. Only a sampler uses the random `key`."""
        fit, status = core.fit(
            self.start.model.f,
            self.start.model.layout.tree(arm.values),
            likelihood=self.likelihood,
            prior=self.learner.prior,
            bounds=self.learner.bounds,
            frozen=self.learner.frozen,
            initial_scatter=jnp.sqrt(arm.variance),
            **arm.rows._asdict(),
        )
        estimates = fit.linearization.values, fit.linearization.variance
        values, variance = tree_where(status == Status.OK, estimates, (arm.values, arm.variance))
        return arm._replace(values=values, variance=variance), fit, status == Status.OK


class SamplingRefit(Refit):
    """Samples the posterior of all the labels by NUTS."""

    def fit_each(self, arms: list[Arm], key: jax.Array) -> list[Refitted]:
        """Run all strategies under one `vmap`, so that the sampler is compiled only once."""
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *arms)
        results = jax.vmap(lambda arm: self.fit(arm, key))(stacked)
        return [jax.tree.map(itemgetter(i), results) for i in range(len(arms))]

    def fit(self, arm: Arm, key: jax.Array) -> Refitted:
        assert self.learner.sampler is not None
        posterior, status = core.sample_posterior(
            self.start.model.f,
            self.learner.prior,
            key=key,
            likelihood=self.likelihood,
            sampler=self.learner.sampler,
            **arm.rows._asdict(),
        )
        values = jnp.where(status == Status.OK, posterior.linearization.values, arm.values)
        return arm._replace(values=values), posterior, status == Status.OK


class RecursiveRefit(Refit):
    """Recursive least squares, for a linear Gaussian model whose relative weights never change.

    It gives the same fit as `Refit` from the new rows alone. The arm holds the triangular factor
    of the weighted matrix [J, r], where J is the Jacobian and r the residuals at the starting
    values. If that factor is [[R, z], [0, ρ]], the estimates lie R⁻¹z from the starting values, and
    ρ² is the residual sum of squares (Golub and Van Loan, Matrix Computations, section 6.5).
    On a CPU, the default simulation of a line runs about 5 times as fast as with `Refit`.
    """

    def add_labels(self, arm: Arm, new: LabelledRows, count: Index) -> Arm:
        terms = new.terms(cast(self.start, arm.values.dtype))
        residuals = terms.residuals.reshape(terms.noise.shape) / terms.noise
        rows = jnp.concatenate([terms.rows, residuals[..., None]], axis=-1)
        rows = rows.reshape(-1, rows.shape[-1])
        root = triangular(rows) if arm.root is None else join(arm.root, rows)
        return super().add_labels(arm, new, count)._replace(root=root)

    def fit(self, arm: Arm, key: jax.Array) -> Refitted:
        assert arm.root is not None
        start = cast(self.start, arm.values.dtype)
        root, rotated = arm.root[:-1, :-1], arm.root[:-1, -1:]
        inverse = Inverse.of(root, rank_tolerance(root.dtype))
        step = matmul(inverse.whiten, matmul(matmul(root, inverse.whiten).T, rotated))
        values = start.values + start.model.layout.with_frozen(step[:, 0])
        factor: Scalar = 1.0  # the squared scatter over its starting value
        if self.likelihood.open_parameters:
            squares = arm.root[-1, -1] ** 2 + ((rotated - matmul(root, step)) ** 2).sum()
            factor = squares / (arm.rows.mask.sum() - inverse.rank).astype(root.dtype)
        point = replace(start, values=values, variance=jnp.asarray(start.variance) * factor)
        terms = arm.rows.terms(point)
        traced = start.model.with_traits(values, jax.tree.map(itemgetter(0), arm.rows.x))
        fit = Fit(
            point,
            terms,
            root=root[None] / factor**0.5,
            seen=terms.seen,
            examples=arm.rows.examples(traced),
        )
        good = jnp.isfinite(values.sum() + factor) & (factor > 0)
        return arm._replace(values=jnp.where(good, values, arm.values)), fit, good
