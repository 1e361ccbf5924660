"""The part of a checked pool on which the model's own error is allowed for.

A small pool is taken whole. A large one is represented by a stratified sample, together with the
candidates that matter most to the classical criterion, each weighted by the rows that it stands
for.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fisheral.arrays import precision
from fisheral.information.criteria import DCriterion
from fisheral.observations.candidates import Candidates
from fisheral.observations.response import Error, Measurement, Response
from fisheral.problems.insurance import MOST_WORK, Insured, draw_count, insure, work
from fisheral.problems.request import DenseRequest, Request
from fisheral.sources.fits.examples import MOST_PARAMETERS, Examples
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.parametric import Parametric
from fisheral.sources.targets import Target
from fisheral.typing import Float, InformationRoot, Positions, PyTree, Square, TargetJacobian


def is_insurable(request: Request) -> bool:
    """Return whether the source is a parametric model that is small enough for an allowance."""
    if not isinstance(request, DenseRequest) or not isinstance(request.source, Parametric):
        return False
    return max(request.candidates.shapes.factors.shape[2:]) <= MOST_PARAMETERS


def capacity(request: DenseRequest) -> int:
    """Return how many candidates one search scores, which is fewer if each costs more.

    It depends on the candidates and the known rows together, so it stays the same from round to
    round.
    """
    source, shape = request.conditioned, request.candidates.shapes.factors.shape[1:]
    assert isinstance(source, Parametric)
    cost = work(draw_count(source, shape), *shape[1:])
    everyone = request.eligible.count + (0 if source.seen is None else len(source.seen.mask))
    most = 4096 if cost <= 256 else 1024 if cost <= MOST_WORK else 512
    return min(most, 256 if everyone <= 256 else 1024 if everyone <= 1024 else 4096)


@dataclass(frozen=True)
class WorkingSet:
    """A copy of some candidates, which outlives the request that they came from.

    Attributes:
        source: the source, with the pending rows.
        roots: its information root at each stage of regularisation.
        jacobian: the gradients of what is forecast.
        target: what that is, or `None` for the predictions, whose variances add up to one forecast.
        candidates: the candidates.
        positions: their places in the pool, ascending.
        weights: for how many of the pool's eligible rows each stands.
        size: the request's `capacity`.
        allowance: the size of the departures, or `None` to learn it.
    """

    source: Parametric
    roots: list[InformationRoot]
    jacobian: TargetJacobian
    target: Target | None
    candidates: Candidates
    positions: Positions
    weights: Float[np.ndarray, " candidate"]
    size: int
    allowance: float | None

    @classmethod
    def of(
        cls, request: DenseRequest, wanted: Positions, total: int, allowance: float | None
    ) -> "WorkingSet":
        """Take the candidates at `wanted`, and as many others as make `total` in all."""
        eligible, wanted, source = request.eligible, np.unique(wanted), request.conditioned
        assert isinstance(source, Parametric)
        if eligible.count <= total:
            positions = np.union1d(eligible.first(), wanted)
            weights = np.ones(len(positions))
        else:
            edges = np.linspace(0, eligible.count, 1 + max(total - len(wanted), total // 4)).astype(
                int
            )
            sample = eligible.nth(np.random.default_rng(0).integers(edges[:-1], edges[1:]))
            positions = np.union1d(sample, wanted)
            each = (eligible.count - len(wanted)) / max(1, len(positions) - len(wanted))
            weights = np.where(np.isin(positions, wanted), 1, each)
        return cls(
            source,
            request.stage_roots[:7:2],  # the state's normal equations cannot bear less than 1e-6
            request.forecast_jacobian,
            request.target,
            request.candidates.subset(positions),
            positions,
            weights,
            capacity(request),
            allowance,
        )

    @cached_property
    def insured(self) -> Insured:
        """The candidates with their departures and draws."""

        def each_row(function: PyTree, response: Response) -> PyTree:
            return self.candidates.each_row(function, response, (), min(self.size, 1024))

        examples = Examples.read(self.candidates, self.source.linearization.model.reads)
        with precision():
            measurement = each_row(_measure, self.source.response)
            examples = examples._replace(weights=self.weights)
            return insure(self.source, self.roots, measurement, examples, each_row, self.allowance)

    def rmse(
        self, positions: Positions, stderr: Float[np.ndarray, " target"]
    ) -> Float[np.ndarray, " target"]:
        """Forecast the root mean squared errors once the candidates at `positions` are labelled.

        They are never below `stderr`, the forecast for that batch if the model is right.
        """
        insured = self.insured
        with precision():
            targets = insured.targets(self.jacobian, self.target)
        state = insured.states(DCriterion(), None)[-1]
        errors = state.given(self.positions.searchsorted(positions)).errors()

        def averaged(matrices: Square) -> Float[np.ndarray, " target"]:
            """The geometric mean over the blocks, which one wild draw cannot take over."""
            variances = np.diagonal(matrices, axis1=1, axis2=2)
            variances = variances if self.target else variances.sum(axis=1, keepdims=True)
            return np.exp(np.log(variances + np.finfo(float).tiny).mean(axis=0))

        squares = insured.allowance.scale * averaged(errors.mean_square(targets))
        if not isinstance(self.source, Fit):  # a posterior's stderr is calibrated to its draws
            squares *= stderr**2 / averaged(targets.mT @ errors.covariance @ targets)
        return np.fmax(np.sqrt(squares), stderr).astype(stderr.dtype)


def _measure(response: Response, x: PyTree, error: Error) -> Measurement:
    return response(x, error)
