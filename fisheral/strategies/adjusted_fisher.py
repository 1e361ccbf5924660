"""Algorithm 1 of the Fisher paper: the top scores by adjusted Fisher information."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from fisheral.arrays import Array, PyTree, namespace, pytree
from fisheral.errors import InputError, Status, UnidentifiedError
from fisheral.observations.likelihoods.base import Scattered
from fisheral.observations.likelihoods.bernoulli import Bernoulli
from fisheral.observations.observation_model import ObservationModel
from fisheral.observations.response import Measurement, Response
from fisheral.pools.batch import Batch
from fisheral.search.ranking import ranked
from fisheral.sources.base import Source
from fisheral.sources.bayes.posterior import Posterior
from fisheral.sources.fits.fit import Fit, Labelled
from fisheral.sources.targets import Target
from fisheral.strategies.base import Problem, Strategy
from fisheral.strategies.request import Request


@dataclass(frozen=True, kw_only=True)
class AdjustedFisher(Strategy):
    """Centre the targets' gradients, score by Eq. 10, and take the top n.

    The score is Σ (∂mean/∂θ)² / (scatter² + error²) over the targets. It is right only where
    targets and nuisances are uncorrelated, and it does not spread a batch; `DOptimal` has neither
    limit. A posterior is taken at its mean.

    Args:
        centre: measure gradients from their labelled mean, if the model has an intercept. A
            logistic regression is centred where its logit is zero.
        errors: use the candidates' errors. Without them, the variance is the mean squared residual.
        literal_variance: use the mean squared residual for scatter², as printed, although it
            already holds the errors that are then added.
    """

    sums_blocks = False

    centre: bool = True
    errors: bool = True
    literal_variance: bool = False

    def init(self, problem: Problem) -> tuple[Array, Array]:
        response = self._response(problem.source, problem.target)
        return _score(
            response.over(problem.pool, problem.error if self.errors else None)
        ), jnp.int32(Status.OK)

    def score(self, state: Array) -> Array:
        return state

    def choose(self, request: Request) -> Batch:
        response = self._response(request.source, request.target)
        error = request.candidates.error if self.errors else np.zeros(())
        scores = replace(request.candidates, response=response, error=error).collect(
            Partial(_score)
        )
        if not scores[request.eligible.mask].any():
            goal = "any parameter" if request.target is None else request.target.describe()
            raise UnidentifiedError(f"No candidate carries information about {goal}.")
        positions = ranked(
            np.where(request.eligible.mask, scores, -1), 1 if request.replicates else request.n
        )
        positions = np.resize(positions, request.n)
        return Batch(positions, scores[positions])

    def _response(self, source: Source, target: Target | None) -> Response:
        source = source.centre if isinstance(source, Posterior) else source
        if not isinstance(source, Fit):
            raise needs_parameters(source)
        response, labelled = source.linearization, source.labelled
        columns = target_columns(source, target)
        origin = np.zeros((1, len(columns)), source.root.dtype)
        if labelled is not None:
            if self.centre:
                origin = _origin(response, labelled)[:, np.array(columns)]
            scattered = isinstance(response.likelihood, Scattered)
            if scattered and (self.literal_variance or not self.errors):
                squares = (labelled.residuals**2).sum(axis=0) / labelled.mask.sum().astype(
                    labelled.output.dtype
                )
                response = response.with_noise({"scatter": squares**0.5})
        return _Centred(response.only(columns), origin)


def needs_parameters(source: Source) -> InputError:
    return InputError(
        f"AdjustedFisher needs a source with named parameters; got {type(source).__name__}."
    )


def target_columns(source: Any, target: Target | None) -> tuple[int, ...]:
    """The dimensions that Eq. 10 sums over."""
    if target is None:
        return tuple(range(source.root.shape[-1]))
    if target.columns is None:
        raise InputError(
            "Eq. 10 needs targets that are parameters. For a function of them, select with "
            "DOptimal()."
        )
    return tuple(sorted(set(target.columns)))


@pytree
@dataclass(frozen=True)
class _Centred(Response):
    """The targets' gradients, measured from `origin`."""

    inner: ObservationModel
    origin: Array

    def __call__(self, x: PyTree, error: Array) -> Measurement:
        output, jacobian = self.inner.model.linearize(self.inner.values, x)
        return self.inner.measure(output, jacobian - self.origin, error)


def _score(measurement: Measurement) -> Array:
    return ((measurement.gradient / measurement.noise[..., None]) ** 2).sum(axis=(1, 2, 3))


def _origin(point: ObservationModel, labelled: Labelled) -> Array:
    """Where each parameter's gradient is centred, as (output, parameter)."""
    xp = namespace(labelled)
    jacobian, used = labelled.jacobian, labelled.mask[:, None, None]
    count, near = used.sum().astype(jacobian.dtype), xp.finfo(jacobian.dtype).eps * 1e3
    mean = jacobian.sum(axis=0) / count
    deviation = xp.where(used, jacobian - mean[None], 0)
    intercept = (xp.abs(deviation).max(axis=0) <= near * xp.abs(mean)) & (mean != 0)
    if isinstance(point.likelihood, Bernoulli):
        # The gradient's regression on the logit, read at logit zero: -α/β for one covariate.
        free = point.values[point.model.layout.free]
        logit = labelled.output.sum(axis=0) / count
        swing = xp.where(used[..., 0], labelled.output - logit[None], 0)
        spread = (swing**2).sum(axis=0)
        linear = xp.abs(deviation @ free - swing).max(axis=0) <= near**0.5 * xp.abs(swing).max(
            axis=0
        )
        shift = xp.where(linear & (spread > 0), logit / xp.where(spread > 0, spread, 1), 0)
        mean = mean - (deviation * swing[..., None]).sum(axis=0) * shift[:, None]
    return xp.where(intercept.any(axis=1, keepdims=True) & ~intercept, mean, 0)
