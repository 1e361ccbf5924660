"""Fisher scoring in a trust region, on the host or under `jit`.

For Gaussian labels this is the Levenberg-Marquardt method with the scaling of Moré (1978). Steps
for the parameters of f alternate with those for the noise parameters (`noise_scoring.py`). The two
sets are orthogonal, so each step is one block of the joint scoring step.
"""

from typing import NamedTuple

import numpy as np

from fisheral.arrays import cond, namespace, tree_where, while_loop
from fisheral.errors import Status
from fisheral.linalg import lapack
from fisheral.linalg.factorization import column_norms
from fisheral.sources.fits.noise_scoring import Components, secant_step
from fisheral.sources.fits.objective import Free, Local, Objective
from fisheral.typing import Array, Bool, Float, Int

MOST_STEPS = 2000

_ACCEPTABLE_DISTANCE = 0.02
"""How near the optimum, in standard errors, a search must be if it can get no nearer."""


class Search(NamedTuple):
    """The state of a search.

    Attributes:
        free: the current free parameters.
        variance: the current variance components, such as each output's squared scatter.
        local: the quadratic approximation of the objective there.
        scale: each parameter's scale in the trust region's norm, which is the largest norm that its
            column of the root has had, adjusted for changes of the variance.
        radius: the radius of the trust region.
        misses: the number of rejected steps that were too small to gain anything measurable, since
            the last clear gain or change of the variance.
        last_variance: the variance before its latest change.
        last_variance_step: the scoring step at that earlier variance.
        best_rank: the highest rank that the information has had.
        steps: the number of steps so far.
    """

    free: Free
    variance: Components
    local: Local
    scale: Free
    radius: Float[Array, ""]
    misses: Int[Array, ""]
    last_variance: Components
    last_variance_step: Components
    best_rank: Int[Array, ""]
    steps: Int[Array, ""]


def solve(
    objective: Objective, free: Free | None = None, initial_radius: float = 100.0
) -> tuple[Search, Int[Array, ""]]:
    """Minimise the objective over the parameters, and estimate the open noise parameters.

    Args:
        objective: the problem.
        free: the values to search from, by default its starting values.
        initial_radius: the first trust region's radius, relative to the scaled parameters' norm.

    Returns:
        The final state, and its `Status` as an integer array.
    """
    xp, point = namespace(objective.start), objective.start
    tolerance = 1e-9 if objective.dtype == np.float64 else 1e-4

    def progress(search: Search) -> tuple[Bool[Array, ""], Bool[Array, ""], Float[Array, ""]]:
        """Whether the parameters and the variance have converged, and the variance's next step.

        That step is measured in standard errors.
        """
        local = search.local
        change = objective.noise.moved(search.variance, local.noise.step) - search.variance
        variance_distance = xp.abs(change * local.noise.precision).max()
        settled = (local.distance <= xp.maximum(tolerance, local.distance_rounding)) | (
            search.misses >= 4
        )
        return (
            settled,
            variance_distance <= 10 * xp.maximum(tolerance, local.distance_rounding),
            variance_distance,
        )

    def unfinished(search: Search) -> Bool[Array, ""]:
        settled, variance_settled, _ = progress(search)
        return (
            ~(settled & variance_settled)
            & (search.steps < MOST_STEPS)
            & xp.isfinite(search.local.loss)
        )

    def step(search: Search) -> Search:
        settled, variance_settled, variance_distance = progress(search)
        updates_variance = ~variance_settled & (
            settled | (search.local.distance < 0.01 * xp.minimum(variance_distance, 1))
        )
        stretched = secant_step(
            search.variance - search.last_variance, search.last_variance_step, search.local.noise
        )
        variance = objective.noise.moved(search.variance, xp.where(updates_variance, stretched, 0))
        free = xp.where(
            updates_variance,
            search.free,
            xp.clip(search.free + _trust_region_step(search), *objective.limits),
        )
        trial = objective.evaluate(free, variance)
        search = tree_where(
            updates_variance,
            _after_variance_step(search, variance, trial),
            _after_parameter_step(search, free, trial),
        )
        return search._replace(
            steps=search.steps + 1, best_rank=xp.maximum(search.best_rank, search.local.rank)
        )

    free = xp.clip(
        point.values[point.model.layout.free] if free is None else free, *objective.limits
    )
    variance = point.variance.reshape(objective.noise.least.shape)
    local = objective.evaluate(free, variance)
    scale = column_norms(local.root, 0.0)
    size = xp.linalg.norm(scale * free)
    radius = xp.where(size > 0, initial_radius * size, xp.inf)
    zero = xp.zeros_like(local.rank)
    start = Search(
        free,
        variance,
        local,
        scale,
        radius,
        zero,
        variance,
        xp.zeros_like(variance),
        local.rank,
        zero,
    )
    search = while_loop(unfinished, step, start)
    variance = objective.noise.rounded(search.variance, search.local.noise, 1e3 * tolerance)
    return search._replace(variance=variance), _status(search, objective)


def improvement(objective: Objective, old: Search, new: Search) -> float:
    """How far the loss at the end of `new` is below that of `old`, both at the noise of `new`."""
    return float(objective.evaluate(old.free, new.variance).loss - new.local.loss)


def running_off(search: Search) -> Bool[Array, " free"]:
    """Mark the parameters that the next scoring step would still move far.

    Where the loss has stopped falling, these are diverging, as under perfect separation.
    """
    xp = namespace(search)
    reach = search.local.reach
    return xp.abs(reach * search.local.newton) > 1e-4 * xp.linalg.norm(reach * search.free) + 1e-3


def _status(search: Search, objective: Objective) -> Int[Array, ""]:
    """Judge how a search ended, as a `Status`."""
    xp, local = namespace(search), search.local
    near = local.distance <= xp.maximum(_ACCEPTABLE_DISTANCE, 10 * local.distance_rounding)
    status = xp.where(near & (search.steps < MOST_STEPS), Status.OK, Status.NOT_CONVERGED)
    # A direction that was estimable on the way, and is not at the end, has gone to infinity.
    diverged = (local.rank < search.best_rank) & local.movable.all()
    if objective.unit_outputs:
        diverged |= running_off(search).any() & (local.distance < 1e-3)
    status = xp.where(diverged, Status.NO_OPTIMUM, status)
    status = xp.where(
        objective.noise.lacks_labels(local.noise).any(), Status.TOO_FEW_LABELS, status
    )
    return xp.where(xp.isfinite(local.loss), status, Status.NOT_FINITE).astype(xp.int32)


def _trust_region_step(search: Search) -> Free:
    """The scoring step, with Levenberg-Marquardt damping if it would leave the trust region."""
    xp, local = namespace(search), search.local
    scale = xp.where(search.scale > 0, search.scale, 1)

    def damped(_: Free) -> Free:
        _, singular_values, directions = lapack.svd(local.root * (local.movable / scale)[None])
        rotated_gradient = directions @ (local.gradient / scale)
        damping = xp.maximum(
            (xp.abs(rotated_gradient) / search.radius - singular_values**2).max(),
            (1e-15 * singular_values[0]) ** 2,
        )
        # Newton's method on 1 / length, which from below converges in a few steps (Hebden, 1973).
        for _iteration in range(4):
            components = rotated_gradient / (singular_values**2 + damping)
            length = xp.linalg.norm(components)
            damping += (
                xp.maximum(length / search.radius - 1, 0)
                / ((components / length) ** 2 / (singular_values**2 + damping)).sum()
            )
        return (
            -(rotated_gradient / (singular_values**2 + damping))
            @ directions
            / scale
            * local.movable
        )

    return cond(xp.linalg.norm(scale * local.newton) > search.radius, damped, local.newton)


def _after_parameter_step(search: Search, free: Free, trial: Local) -> Search:
    """Accept or reject a step by its actual over its predicted gain, and resize the region."""
    xp, local = namespace(search), search.local
    step = free - search.free
    length = xp.linalg.norm(search.scale * step)
    predicted = -local.gradient @ step - ((local.root @ step) ** 2).sum() / 2
    actual = local.loss - trial.loss
    # Near the optimum, rounding hides changes of the loss long before those of the gradient.
    within_rounding = (xp.abs(predicted) <= local.loss_rounding) & (
        xp.abs(actual) <= 10 * local.loss_rounding
    )
    accept = xp.where(
        within_rounding, trial.distance < local.distance, actual > 1e-4 * xp.abs(predicted)
    )
    poor = ~accept | (~within_rounding & (actual < predicted / 4))
    good = within_rounding | (actual > 3 * predicted / 4)
    radius = xp.where(
        poor,
        xp.minimum(search.radius, length) / xp.where(accept, 2, 4),
        xp.maximum(search.radius, 2 * length * good),
    )
    # An adaptive ODE solver's derivative is slightly off, so near the optimum no step may gain.
    is_stuck = (local.distance <= _ACCEPTABLE_DISTANCE) & (
        length < 1e-3 * xp.linalg.norm(search.scale * local.newton)
    )
    is_miss = ~accept & (is_stuck | ~(xp.abs(predicted) > local.loss_rounding))
    misses = xp.where(accept & ~within_rounding, 0, search.misses + is_miss)
    moved = search._replace(
        free=free, local=trial, scale=xp.maximum(search.scale, column_norms(trial.root, 0.0))
    )
    return tree_where(accept, moved, search)._replace(radius=radius, misses=misses)


def _after_variance_step(search: Search, variance: Components, trial: Local) -> Search:
    """Move the search to a new variance, and rescale its trust region to match."""
    xp = namespace(search)
    ratio = column_norms(trial.root) / column_norms(search.local.root)
    radius = xp.where(search.misses > 0, xp.inf, search.radius * ratio.max())
    return search._replace(
        variance=variance,
        last_variance=search.variance,
        last_variance_step=search.local.noise.step,
        local=trial,
        scale=search.scale * ratio,
        radius=radius,
        misses=0 * search.misses,
    )
