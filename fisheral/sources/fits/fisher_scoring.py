"""Fisher scoring in a trust region, on the host or under `jit`.

For Gaussian labels this is the Levenberg-Marquardt method with the scaling of Moré (1978). Steps
for the parameters alternate with scoring steps for the squared scatter, which maximise the
restricted likelihood. Without errors, that maximum is RSS / (n - p).
"""

from collections.abc import Callable
from typing import NamedTuple

from fisheral.arrays import Array, cond, namespace, tree_where, while_loop
from fisheral.errors import Status
from fisheral.linalg import lapack
from fisheral.linalg.factorization import column_norms
from fisheral.observations.likelihoods.poisson import LEAST_FREEDOM_FOR_DISPERSION
from fisheral.sources.fits.objective import Local

MOST_STEPS = 2000

_ACCEPTABLE_DISTANCE = 0.02
"""How near the optimum, in standard errors, a search must be if it can get no nearer."""


class Settings(NamedTuple):
    """What stays fixed during a search.

    Attributes:
        lower: the lower bound of each free parameter.
        upper: the upper bound of each free parameter.
        least_variance: the lower limit of each output's estimated variance, or `None` if the
            variance is known.
        unit_outputs: whether the outputs have a natural unit, as logits and log rates do, so that a
            change of 1 is material.
        epsilon: the machine epsilon of the precision in which f runs.
        initial_radius: the first trust region's radius, relative to the scaled parameters' norm.
    """

    lower: Array
    upper: Array
    least_variance: Array | None
    unit_outputs: bool
    epsilon: float
    initial_radius: float = 100.0

    @property
    def least_freedom(self) -> float:
        """With fewer residual degrees of freedom a dispersion stays 1, and a scatter is refused."""
        return LEAST_FREEDOM_FOR_DISPERSION if self.unit_outputs else 1e-3


class Search(NamedTuple):
    """The state of a search.

    Attributes:
        free: the current free parameters.
        variance: the current squared scatter of each output.
        local: the quadratic approximation of the objective there.
        scale: each parameter's scale in the trust region's norm, which is the largest norm that its
            column of the root has had, adjusted for changes of the variance.
        radius: the radius of the trust region.
        misses: the number of rejected steps whose predicted gain was lost in rounding, since the
            last clear gain or change of the variance.
        last_variance: the variance before its latest change.
        last_variance_step: the scoring step at that earlier variance.
        best_rank: the highest rank that the information has had.
        steps: the number of steps so far.
    """

    free: Array
    variance: Array
    local: Local
    scale: Array
    radius: Array
    misses: Array
    last_variance: Array
    last_variance_step: Array
    best_rank: Array
    steps: Array


def solve(
    evaluate: Callable[[Array, Array], Local], free: Array, variance: Array, settings: Settings
) -> tuple[Search, Array]:
    """Minimise the objective over the parameters, and estimate the variance if it is unknown.

    Args:
        evaluate: computes the quadratic approximation at (free parameters, variance).
        free: the starting values, as (free parameter,).
        variance: the squared scatter to start from, as (output,).
        settings: the bounds and the other constants of the search.

    Returns:
        The final state, and its `Status` as an integer array.
    """
    xp = namespace(free)
    tolerance = 1e-9 if settings.epsilon < 1e-10 else 1e-4

    def moved_variance(search: Search, stretch: Array) -> Array:
        if settings.least_variance is None:
            return search.variance
        least = xp.maximum(settings.least_variance, 1e-6 * search.variance)
        moved = xp.maximum(search.variance + stretch * search.local.variance_step, least)
        return xp.where(search.local.freedom < settings.least_freedom, search.variance, moved)

    def progress(search: Search) -> tuple[Array, Array, Array]:
        """Whether the parameters and the variance have converged, and the variance's next step.

        That step is measured in standard errors.
        """
        local = search.local
        variance_distance = xp.abs(
            (moved_variance(search, 1) - search.variance) * local.variance_precision
        ).max()
        settled = (local.distance <= xp.maximum(tolerance, local.distance_rounding)) | (
            search.misses >= 4
        )
        return (
            settled,
            variance_distance <= 10 * xp.maximum(tolerance, local.distance_rounding),
            variance_distance,
        )

    def unfinished(search: Search) -> Array:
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
        variance = xp.where(
            updates_variance, moved_variance(search, _secant_factor(search)), search.variance
        )
        free = xp.where(
            updates_variance,
            search.free,
            xp.clip(search.free + _trust_region_step(search), settings.lower, settings.upper),
        )
        trial = evaluate(free, variance)
        search = tree_where(
            updates_variance,
            _after_variance_step(search, variance, trial),
            _after_parameter_step(search, free, trial),
        )
        return search._replace(
            steps=search.steps + 1, best_rank=xp.maximum(search.best_rank, search.local.rank)
        )

    local = evaluate(free, variance)
    scale = column_norms(local.root, 0.0)
    size = xp.linalg.norm(scale * free)
    radius = xp.where(size > 0, settings.initial_radius * size, xp.inf)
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
    if settings.least_variance is not None:
        negligible = search.variance * search.local.variance_precision < 1e3 * tolerance
        search = search._replace(
            variance=xp.where(negligible & (settings.least_variance == 0), 0, search.variance)
        )
    return search, _status(search, settings)


def running_off(search: Search) -> Array:
    """Mark the parameters that the next scoring step would still move far.

    Where the loss has stopped falling, these are diverging, as under perfect separation.
    """
    xp = namespace(search)
    reach = search.local.reach
    return xp.abs(reach * search.local.newton) > 1e-4 * xp.linalg.norm(reach * search.free) + 1e-3


def _status(search: Search, settings: Settings) -> Array:
    """Judge how a search ended, as a `Status`."""
    xp, local = namespace(search), search.local
    near = local.distance <= xp.maximum(_ACCEPTABLE_DISTANCE, 10 * local.distance_rounding)
    status = xp.where(near & (search.steps < MOST_STEPS), Status.OK, Status.NOT_CONVERGED)
    # A direction that was estimable on the way, and is not at the end, has gone to infinity.
    diverged = (local.rank < search.best_rank) & local.movable.all()
    if settings.unit_outputs:
        diverged |= running_off(search).any() & (local.distance < 1e-3)
    status = xp.where(diverged, Status.NO_OPTIMUM, status)
    if settings.least_variance is not None and not settings.unit_outputs:
        too_few = local.freedom.min() < settings.least_freedom
        status = xp.where(too_few, Status.TOO_FEW_LABELS, status)
    return xp.where(xp.isfinite(local.loss), status, Status.NOT_FINITE).astype(xp.int32)


def _trust_region_step(search: Search) -> Array:
    """The scoring step, with Levenberg-Marquardt damping if it would leave the trust region."""
    xp, local = namespace(search), search.local
    scale = xp.where(search.scale > 0, search.scale, 1)

    def damped(_: Array) -> Array:
        _, singular_values, directions = lapack.svd(local.root * (local.movable / scale)[None])
        rotated_gradient = directions @ (local.gradient / scale)
        damping = xp.maximum(
            (xp.abs(rotated_gradient) / search.radius - singular_values**2).max(),
            (1e-15 * singular_values[0]) ** 2,
        )
        # Newton's method on 1 / length, which from below converges in a few steps (Hebden, 1973).
        for _ in range(4):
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


def _after_parameter_step(search: Search, free: Array, trial: Local) -> Search:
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
    misses = xp.where(
        accept & ~within_rounding,
        0,
        search.misses + (~accept & ~(xp.abs(predicted) > local.loss_rounding)),
    )
    moved = search._replace(
        free=free, local=trial, scale=xp.maximum(search.scale, column_norms(trial.root, 0.0))
    )
    return tree_where(accept, moved, search)._replace(radius=radius, misses=misses)


def _secant_factor(search: Search) -> Array:
    """The secant method's factor on the variance's scoring step.

    With unequal errors, the plain scoring step converges slowly or oscillates.
    """
    xp = namespace(search)
    variance_change = search.variance - search.last_variance
    step_decrease = search.last_variance_step - search.local.variance_step
    concave = xp.sign(variance_change) * xp.sign(step_decrease) > 0
    stretch = xp.where(
        concave, xp.clip(variance_change / xp.where(concave, step_decrease, 1), 0.1, 20), 3
    )
    return xp.where(variance_change == 0, 1, stretch)


def _after_variance_step(search: Search, variance: Array, trial: Local) -> Search:
    """Move the search to a new variance, and rescale its trust region to match."""
    xp = namespace(search)
    ratio = column_norms(trial.root) / column_norms(search.local.root)
    radius = xp.where(search.misses > 0, xp.inf, search.radius * ratio.max())
    return search._replace(
        variance=variance,
        last_variance=search.variance,
        last_variance_step=search.local.variance_step,
        local=trial,
        scale=search.scale * ratio,
        radius=radius,
        misses=0 * search.misses,
    )
