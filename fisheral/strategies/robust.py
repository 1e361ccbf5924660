"""The default for a parametric model: batches that stay good if the model is only roughly right."""

from dataclasses import dataclass, replace
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.errors import Argument, InputError, Status
from fisheral.information.criteria import (
    Criterion,
    DCriterion,
    DsCriterion,
    LCriterion,
)
from fisheral.information.dense import DenseState
from fisheral.information.state import InformationState
from fisheral.observations.candidates import map_rows
from fisheral.pools.positions import Batch
from fisheral.problems.insurance import insure
from fisheral.problems.problem import Problem
from fisheral.problems.request import DenseRequest, Request
from fisheral.problems.working_set import WorkingSet, capacity, is_insurable
from fisheral.search.constraints import Constraints
from fisheral.search.dense import DenseDesignProblem
from fisheral.search.misspecified import MisspecifiedProblem, is_worth_compiling
from fisheral.search.planning.plan import Plan, Preferences, plan
from fisheral.search.ranking import best_positions, evenly_spaced
from fisheral.search.sweep import Merit
from fisheral.sources.base import Source
from fisheral.sources.fits.examples import MOST_PARAMETERS, Examples
from fisheral.sources.fits.parametric import Parametric
from fisheral.strategies.d_optimal import DOptimal
from fisheral.strategies.optimal import Minimising, Optimal
from fisheral.typing import Index, Positions, TableLike


@dataclass(frozen=True)
class InsuredPlan(Plan):
    """A robust batch. Its `efficiency` is the classical one, which takes the model to be right.

    Attributes:
        working: the candidates from which it was chosen.
        rival: the classical batch.
    """

    working: WorkingSet
    rival: Positions


@dataclass(frozen=True)
class Robust(Minimising):
    """Minimise a criterion of the targets' mean squared error, allowing for the model's own.

    The classical optimum stakes everything on the extreme rows, where a real model is most wrong.
    This rule allows for three things: smooth departures from the model, in the inputs and in the
    quoted error; noisier labels at outlying rows; and parameters that are off. The error is that of
    the plain fit, measured from the fit that the whole pool would give if it were all labelled.

    Args:
        criterion: `DOptimal`, `AOptimal` or `IOptimal`, which is applied to the mean squared error
            in place of the covariance. Its `refine` says whether exchange improves the batch.
        allowance: the mean square of the departures, as a multiple of the noise variance. By
            default it is learned from the residuals, so that the batch approaches the classical one
            as a correct model earns trust. With 0 the rule is `criterion` itself.
    """

    criterion: Optimal = DOptimal()
    allowance: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.criterion, Optimal):
            raise InputError(
                f"Robust needs DOptimal(), AOptimal() or IOptimal(); got {self.criterion!r}."
            )
        size = self.allowance
        if size is not None and not (isinstance(size, Real) and 0 <= size < np.inf):
            raise InputError(
                Argument("allowance", "allowance"), f" must be a number from 0 up; got {size!r}."
            )

    @property
    def points(self) -> TableLike:
        """Where the criterion's predictions matter, if it has such points."""
        return getattr(self.criterion, "points", None)

    def state(self, problem: Problem) -> tuple[InformationState, Index]:
        source, measurement = _parametric(problem.source), problem.measure()
        classical, status = self.criterion.state(problem)
        if self.allowance == 0 or max(measurement.factors.shape[2:]) > MOST_PARAMETERS:
            return classical, status
        assert isinstance(classical, DenseState)
        point, error = source.linearization, 0.0 if problem.error is None else problem.error
        example = jax.tree.map(lambda leaf: leaf[0], problem.pool)
        model = point.model.with_traits(point.values, example)
        insured = insure(
            replace(source, linearization=replace(point, model=model)),
            [replace(problem, n=1).starting_root, problem.root]
            if not problem.n
            else [classical.root],
            measurement,
            Examples.of(problem.pool, model.reads, error, problem.mask),
            lambda function, response: map_rows(
                function, response, problem.pool, jnp.asarray(error)
            ),
            self.allowance,
        )
        state = insured.states(_supported(classical.criterion), problem.target)[-1]
        is_finite = jnp.isfinite(measurement.weighted).all() & jnp.isfinite(state.loss())
        return state, jnp.where(is_finite, status, Status.NOT_FINITE)

    def plan(self, request: Request, constraints: Constraints, preferences: Preferences) -> Plan:
        """Find the classical batch in the whole pool, and then the robust one in a working set."""
        _parametric(request.source)
        classical = self.criterion.plan(request, constraints, preferences)
        if self.allowance == 0 or not is_insurable(request):
            return classical
        assert isinstance(request, DenseRequest)
        problem = request.design_problem(self.criterion.criterion(request))
        rival = classical.batch.positions
        total = max(capacity(request), 4 * len(rival))
        wanted = (
            rival
            if request.eligible.count <= total
            else _promising(problem, constraints, preferences, rival, total // 2)
        )
        working = WorkingSet.of(request, wanted, total, self.allowance)
        states = working.insured.states(_supported(problem.criterion), request.target)
        is_compiled = is_worth_compiling(states[0], constraints, len(rival))
        states = [replace(state, is_compiled=is_compiled) for state in states]
        batch = plan(
            MisspecifiedProblem(states, working.size),
            constraints.among(working.positions),
            preferences.among(working.positions),
            self.criterion.refine,
        ).batch
        positions = working.positions[batch.positions]
        ours, theirs = (problem.precision(problem.loss(one)) for one in (positions, rival))
        efficiency = classical.efficiency and min(1.0, classical.efficiency * ours / theirs)
        return InsuredPlan(Batch(positions, batch.gains), efficiency, working, rival)


def _promising(
    problem: DenseDesignProblem,
    constraints: Constraints,
    preferences: Preferences,
    members: Positions,
    room: int,
) -> Positions:
    """List the classical batch, which meets the constraints, and about `room` strong candidates."""
    forced, eligible = constraints.forced, constraints.eligible
    groups = []
    if not constraints.are_plain:
        listed = problem.shortlist(constraints, forced, eligible, Merit(), forced[:0])
        groups.append(listed[evenly_spaced(len(listed), room // 3)])
    if preferences.values is not None:
        groups.append(
            best_positions(np.where(eligible.mask, preferences.values, -np.inf), room // 3)
        )
    count = max(1, room - len(members) - sum(map(len, groups)))
    best = problem.stages[0].best(forced, eligible, count)
    return np.concatenate([members, best, *groups])


def _parametric(source: Source) -> Parametric:
    if not isinstance(source, Parametric):
        raise InputError(
            f"Robust needs a fit, a guess or a posterior; got {type(source).__name__}. Use ",
            Argument("strategy", "IOptimal, DOptimal or AOptimal"),
            ".",
        )
    return source


def _supported(criterion: Criterion) -> Criterion:
    if not isinstance(criterion, LCriterion | DCriterion | DsCriterion):
        raise InputError(
            f"Robust takes a trace or a log determinant, and not {type(criterion).__name__}."
        )
    return criterion
