"""Algorithm 1 of the Fisher paper: the top scores by adjusted Fisher information."""

from dataclasses import dataclass, replace

import numpy as np
from jax.tree_util import Partial

from fisheral.arrays import namespace, pytree
from fisheral.errors import InputError, Status
from fisheral.observations.likelihoods.base import Scattered
from fisheral.observations.likelihoods.bernoulli import Bernoulli
from fisheral.observations.observation_model import ObservationModel
from fisheral.observations.response import Error, Measurement, Response
from fisheral.pools.positions import Batch
from fisheral.problems.problem import Problem
from fisheral.problems.request import Request
from fisheral.search.ranking import ranked
from fisheral.sources.base import Source
from fisheral.sources.bayes.posterior import Posterior
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.labelled import Labelled
from fisheral.sources.targets import Target
from fisheral.strategies.base import Strategy
from fisheral.strategies.optimal import require_gain
from fisheral.typing import Array, Float, Index, PerCandidate, PyTree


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

    def init(self, problem: Problem) -> tuple[PerCandidate, Index]:
        response = self._response(problem.source, problem.target)
        return _score(
            response.over(problem.pool, problem.error if self.errors else None)
        ), Status.OK

    def score(self, state: PerCandidate) -> PerCandidate:
        return state

    def choose(self, request: Request, n: int) -> Batch:
        response = self._response(request.source, request.target)
        candidates = request.dense.candidates
        error = candidates.error if self.errors else np.zeros(())
        scores = replace(candidates, response=response, error=error).collect(Partial(_score))
        batch = ranked(scores, request.eligible, n, request.replicates)
        require_gain(batch, request)
        return batch

    def _response(self, source: Source, target: Target | None) -> Response:
        """Return the response whose gradient and noise give the score of Eq. 10."""
        source = source.centre if isinstance(source, Posterior) else source
        if not isinstance(source, Fit):
            raise InputError(
                f"AdjustedFisher needs a source with named parameters; got {type(source).__name__}."
            )
        response, labelled = source.linearization, source.labelled
        columns = target_columns(target) if target else tuple(range(source.root.shape[-1]))
        origin: Array = np.zeros((1, len(columns)), source.root.dtype)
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


def target_columns(target: Target) -> tuple[int, ...]:
    """Return the dimensions of the information that Eq. 10 sums over."""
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
    origin: Float[Array, "output target"]

    def __call__(self, x: PyTree, error: Error) -> Measurement:
        output, jacobian = self.inner.model.linearize(self.inner.values, x)
        return self.inner.measure(output, jacobian - self.origin, error)


def _score(measurement: Measurement) -> PerCandidate:
    return ((measurement.gradient / measurement.noise[..., None]) ** 2).sum(axis=(1, 2, 3))


def _origin(point: ObservationModel, labelled: Labelled) -> Float[Array, "output parameter"]:
    """Return the point from which each parameter's gradient is measured.

    A parameter whose gradient is the same at every labelled row is an intercept. If there is one,
    the others are centred at their labelled mean, and otherwise nothing is centred.
    """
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
