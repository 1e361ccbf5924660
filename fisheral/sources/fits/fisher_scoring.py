"""Fisher scoring in a trust region, on the host or under `jit`.

For Gaussian labels this is Levenberg-Marquardt with Moré's scaling. It takes turns with scoring
steps for the scatter, which maximise the restricted likelihood: without errors, RSS / (n - p).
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

_ACCEPTABLE = 0.02
"""How near the optimum, in standard errors, a search must be if it can get no nearer."""


class Settings(NamedTuple):
    """What stays fixed during a search. `least_variance` is `None` for a known scatter."""

    lower: Array
    upper: Array
    least_variance: Array | None
    unit_outputs: bool  # logits or log rates, which a step of 1 changes materially
    epsilon: float
    initial_radius: float = 100.0  # the first step's limit, relative to the parameters' size

    @property
    def least_freedom(self) -> float:
        """With fewer residual degrees of freedom a dispersion stays 1, and a scatter is refused."""
        return LEAST_FREEDOM_FOR_DISPERSION if self.unit_outputs else 1e-3


class Search(NamedTuple):
    """A search so far."""

    free: Array
    variance: Array
    local: Local
    scale: Array
    radius: Array
    misses: Array  # steps too small to judge that did not help
    last_variance: Array  # before its latest move, with the scoring step that was found there
    last_variance_step: Array
    best_rank: Array
    steps: Array


def solve(
    evaluate: Callable[[Array, Array], Local], free: Array, variance: Array, settings: Settings
) -> tuple[Search, Array]:
    """Minimise from `free` and `variance`. Returns the end point and a `Status`."""
    xp = namespace(free)
    tolerance = 1e-9 if settings.epsilon < 1e-10 else 1e-4

    def moved_variance(search: Search, stretch: Array) -> Array:
        if settings.least_variance is None:
            return search.variance
        least = xp.maximum(settings.least_variance, 1e-6 * search.variance)
        moved = xp.maximum(search.variance + stretch * search.local.variance_step, least)
        return xp.where(search.local.freedom < settings.least_freedom, search.variance, moved)

    def progress(search: Search) -> tuple[Array, Array, Array]:
        local = search.local
        gap = xp.abs((moved_variance(search, 1) - search.variance) * local.variance_precision).max()
        settled = (local.distance <= xp.maximum(tolerance, local.distance_rounding)) | (
            search.misses >= 4
        )
        return settled, gap <= 10 * xp.maximum(tolerance, local.distance_rounding), gap

    def going(search: Search) -> Array:
        settled, variance_settled, _ = progress(search)
        return (
            ~(settled & variance_settled)
            & (search.steps < MOST_STEPS)
            & xp.isfinite(search.local.loss)
        )

    def step(search: Search) -> Search:
        settled, variance_settled, gap = progress(search)
        rescale = ~variance_settled & (
            settled | (search.local.distance < 0.01 * xp.minimum(gap, 1))
        )
        variance = xp.where(rescale, moved_variance(search, _secant(search)), search.variance)
        free = xp.where(
            rescale,
            search.free,
            xp.clip(search.free + _limited_step(search), settings.lower, settings.upper),
        )
        trial = evaluate(free, variance)
        search = tree_where(
            rescale,
            _rescaled(search, variance, trial),
            _judged(search, free, trial),
        )
        return search._replace(
            steps=search.steps + 1, best_rank=xp.maximum(search.best_rank, search.local.rank)
        )

    local = evaluate(free, variance)
    scale = column_norms(local.root, 0.0)
    size = xp.linalg.norm(scale * free)
    radius = xp.where(size > 0, settings.initial_radius * size, xp.inf)
    none = xp.zeros_like(local.rank)
    start = Search(
        free,
        variance,
        local,
        scale,
        radius,
        none,
        variance,
        xp.zeros_like(variance),
        local.rank,
        none,
    )
    search = while_loop(going, step, start)
    if settings.least_variance is not None:
        negligible = search.variance * search.local.variance_precision < 1e3 * tolerance
        search = search._replace(
            variance=xp.where(negligible & (settings.least_variance == 0), 0, search.variance)
        )
    return search, _status(search, settings)


def running_off(search: Search) -> Array:
    """Which parameters would still move far, although the loss has stopped falling."""
    xp = namespace(search)
    reach = search.local.reach
    return xp.abs(reach * search.local.newton) > 1e-4 * xp.linalg.norm(reach * search.free) + 1e-3


def _status(search: Search, settings: Settings) -> Array:
    xp, local = namespace(search), search.local
    near = local.distance <= xp.maximum(_ACCEPTABLE, 10 * local.distance_rounding)
    status = xp.where(near & (search.steps < MOST_STEPS), Status.OK, Status.NOT_CONVERGED)
    # A direction that was identified on the way and is not at the end has gone to infinity.
    escaped = (local.rank < search.best_rank) & local.movable.all()
    if settings.unit_outputs:
        escaped |= running_off(search).any() & (local.distance < 1e-3)
    status = xp.where(escaped, Status.NO_OPTIMUM, status)
    if settings.least_variance is not None and not settings.unit_outputs:
        too_few = local.freedom.min() < settings.least_freedom
        status = xp.where(too_few, Status.TOO_FEW_LABELS, status)
    return xp.where(xp.isfinite(local.loss), status, Status.NOT_FINITE).astype(xp.int32)


def _limited_step(search: Search) -> Array:
    """The scoring step, damped until it fits the trust region."""
    xp, local = namespace(search), search.local
    scale = xp.where(search.scale > 0, search.scale, 1)

    def damped(_: Array) -> Array:
        _, values, directions = lapack.svd(local.root * (local.movable / scale)[None])
        pull = directions @ (local.gradient / scale)
        damping = xp.maximum(
            (xp.abs(pull) / search.radius - values**2).max(), (1e-15 * values[0]) ** 2
        )
        # Newton's method on 1 / length, which from below converges in a few steps (Hebden, 1973).
        for _ in range(4):
            parts = pull / (values**2 + damping)
            length = xp.linalg.norm(parts)
            damping += (
                xp.maximum(length / search.radius - 1, 0)
                / ((parts / length) ** 2 / (values**2 + damping)).sum()
            )
        return -(pull / (values**2 + damping)) @ directions / scale * local.movable

    return cond(xp.linalg.norm(scale * local.newton) > search.radius, damped, local.newton)


def _judged(search: Search, free: Array, trial: Local) -> Search:
    """Accept or refuse a step of the parameters, and resize the trust region."""
    xp, local = namespace(search), search.local
    step = free - search.free
    length = xp.linalg.norm(search.scale * step)
    expected = -local.gradient @ step - ((local.root @ step) ** 2).sum() / 2
    actual = local.loss - trial.loss
    # Near the optimum the loss drowns in rounding long before the gradient does.
    blurred = (xp.abs(expected) <= local.loss_rounding) & (
        xp.abs(actual) <= 10 * local.loss_rounding
    )
    accept = xp.where(blurred, trial.distance < local.distance, actual > 1e-4 * xp.abs(expected))
    poor = ~accept | (~blurred & (actual < expected / 4))
    good = blurred | (actual > 3 * expected / 4)
    radius = xp.where(
        poor,
        xp.minimum(search.radius, length) / xp.where(accept, 2, 4),
        xp.maximum(search.radius, 2 * length * good),
    )
    misses = xp.where(
        accept & ~blurred, 0, search.misses + (~accept & ~(xp.abs(expected) > local.loss_rounding))
    )
    moved = search._replace(
        free=free, local=trial, scale=xp.maximum(search.scale, column_norms(trial.root, 0.0))
    )
    return tree_where(accept, moved, search)._replace(radius=radius, misses=misses)


def _secant(search: Search) -> Array:
    """How far to stretch the variance's scoring step. Unequal errors make it crawl or swing."""
    xp = namespace(search)
    moved = search.variance - search.last_variance
    fall = search.last_variance_step - search.local.variance_step
    concave = xp.sign(moved) * xp.sign(fall) > 0
    stretch = xp.where(concave, xp.clip(moved / xp.where(concave, fall, 1), 0.1, 20), 3)
    return xp.where(moved == 0, 1, stretch)


def _rescaled(search: Search, variance: Array, trial: Local) -> Search:
    """Carry the trust region over to a new scatter."""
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
