"""`gaussian_process`: with hyperparameters that are fixed, fitted or sampled."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fisheral.arrays import precision
from fisheral.errors import ConvergenceError, InputError, checked_count
from fisheral.inference import nuts
from fisheral.inference.forecast_scatter import Residuals, forecast_variance
from fisheral.inference.latent import Latent
from fisheral.inference.nuts import Chains, Nuts
from fisheral.linalg import lapack
from fisheral.linalg.newton import Mode, find_mode
from fisheral.models.binding import DOUBLE
from fisheral.models.derivatives import with_mended_slopes
from fisheral.models.parameters import Layout
from fisheral.observations.candidates import cast, checked_errors
from fisheral.observations.likelihoods.base import check_spread
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.runtime.footprint import refusing_what_cannot_fit
from fisheral.sources.bayes.kernel import Draws, Kernel, Values
from fisheral.sources.bayes.process import (
    BLOCKS,
    GaussianProcess,
    Known,
    centred_labels,
    check_conditioning,
    label_covariance,
)
from fisheral.sources.bayes.sampling import with_scatter
from fisheral.sources.fits.fitting import checked_labels
from fisheral.tables.columns import Columns
from fisheral.typing import (
    Array,
    Float,
    Int,
    ModelFn,
    PerRow,
    PRNGKeyArray,
    PyTree,
    Scalar,
    Square,
    TableLike,
)

Spectrum = Float[np.ndarray, " labelled"]

_JITTER = 1e-10
"""Added to the diagonal, relatively, only while hyperparameters are sought."""


_LABELS_A_VALUE = 30
"""With this many labels for each fitted value, their uncertainty hardly changes an error bar."""

_STEPS, _TAPER = 200, 2.0

_STUCK = 8.0
"""A chain whose log likelihood trails by this, beyond one for each value, has found no mode."""


def gaussian_process(
    kernel: ModelFn,
    x: TableLike,
    y: PerRow = None,
    scatter: float | None = None,
    *,
    error: PerRow = None,
    mean: ModelFn | float = 0.0,
    params: PyTree = None,
    prior: PyTree = None,
    scatter_prior: PyTree = None,
    sampler: Nuts = Nuts(draws=500, warmup=200),
    seed: int = 0,
    mesh: Mesh | None = None,
) -> GaussianProcess:
    """A Gaussian process given labelled rows. It computes in float64.

    Args:
        kernel: `kernel(x1, x2)` returns a Gram matrix. With `params` or `prior`, it is a function
            of the hyperparameters that returns such a kernel.
        x: the labelled examples.
        y: their labels, one number each. With `None`, x only shows what rows look like.
        scatter: the noise's standard deviation, which may be 0. `None` has it fitted or sampled.
        error: each row's known standard deviation on top of that, as for `fit`.
        mean: a number, or `mean(x)` of one example; with hyperparameters, `mean(params, x)`.
        params: starting values of hyperparameters to fit, by the marginal likelihood.
        prior: NumPyro distributions of hyperparameters to sample by NUTS.
        scatter_prior, sampler, seed, mesh: as for `sample_posterior`.
    """
    if params is not None and prior is not None:
        raise InputError(
            "Pass params to fit the hyperparameters or prior to sample them, not both."
        )
    if scatter is not None:
        check_spread(scatter, "scatter")
        if np.ndim(scatter):
            raise InputError(
                "scatter is one number; give noise that differs between rows as error."
            )
    if not callable(mean) and not (np.ndim(mean) == 0 and np.isreal(mean) and np.isfinite(mean)):
        raise InputError(f"mean must be a number or a function; got {mean!r}.")
    if y is None and (params is not None or (scatter is None and scatter_prior is None)):
        raise InputError("With no labels nothing can be fitted. Give the scatter, and no params.")
    latent = None if prior is None else Latent.of(prior)
    layout, values = (None, np.empty(0)) if params is None else Layout.of(params)
    if latent is not None:
        layout, values = latent.layout, np.ones(latent.layout.offsets[-1])
    bound, table = Kernel.of(kernel, mean, layout, values, x, (y, error)), Columns.of(x, "x")
    leaves = bound.read(x, "x")
    if y is None:
        known = Known.of(tuple(leaf[:1] for leaf in leaves), np.zeros(1), np.zeros(1))
        known = known._replace(mask=np.zeros_like(known.mask))
    else:
        errors = 0.0 if error is None else checked_errors(error, table, ())
        labels = checked_labels(y, x, Gaussian(), ())
        known = Known.of(leaves, labels, np.broadcast_to(errors, table.size).astype(DOUBLE))

    diagnostics = None
    draws: Draws
    with precision():
        if latent is not None:
            if scatter is None:
                latent = with_scatter(latent, scatter_prior, known.y, known.mask, ())
            key, names = jax.random.key(checked_count(seed, "seed")), [*layout.names, "scatter"]  # type: ignore[union-attr]
            arguments = bound, known, scatter, cast(latent, DOUBLE), key
            chains, diagnostics = nuts.converged(
                _sample, arguments, sampler, names[: latent.layout.offsets[-1]], mesh
            )
            draws = np.asarray(chains.flat)
        elif params is not None:
            draws = _fitted(bound, known, scatter, values)[None]
        else:
            draws = np.empty((1, 0))

    def split(draws: Draws) -> tuple[Draws, Float[Array, " draw"]]:
        """Separate the kernel's hyperparameters from the scatter."""
        scatters = np.abs(draws[:, -1]) if scatter is None else np.full(len(draws), float(scatter))
        return draws[:, : len(values)], scatters

    if latent is None and scatter is None:
        fitted = draws[:, : len(values)]
        spectrum = _spectrum(bound, known, fitted[0])
        estimate = _best_scatter(*spectrum) if params is None else abs(float(draws[0, -1]))
        wider = _forecast_scatter(*spectrum, estimate)
        process = GaussianProcess.conditioned(
            bound, known, fitted, wider, estimated_scatter=estimate
        )
    else:
        process = GaussianProcess.conditioned(bound, known, *split(draws), diagnostics)
    if params is None or known.mask.sum() >= _LABELS_A_VALUE * draws.shape[1]:
        return process
    start = np.append(values, 0.3 * _spread(known))[: draws.shape[1]]
    with precision():
        draws = np.asarray(_plausible(bound, known, scatter, start, draws[0]))
    return replace(process, plausible=GaussianProcess.conditioned(bound, known, *split(draws)))


def label_moments(
    kernel: Kernel, known: Known, scatter: Scalar | None, values: Values
) -> tuple[Square, Float[Array, " dimension"]]:
    """Return the labels' prior covariance and mean. An unknown scatter is the last of `values`."""
    values, scatter = (values[:-1], values[-1]) if scatter is None else (values, scatter)
    gram, used = kernel.gram(values, known.x, known.x), known.mask
    noise = scatter**2 + known.error**2 + _JITTER * jnp.diag(gram)
    covariance = jnp.where(used[:, None] & used[None], gram, 0) + jnp.diag(
        jnp.where(used, noise, 1)
    )
    return covariance, jnp.where(used, kernel.mean(values, known.x), 0)


def log_evidence(
    kernel: Kernel, known: Known, scatter: Scalar | None, values: Values
) -> Float[Array, ""]:
    """Return the log marginal likelihood, less a constant."""
    covariance, mean = label_moments(kernel, known, scatter, values)
    return _log_normal(covariance, jnp.where(known.mask, known.y - mean, 0))


@jax.custom_jvp
def _log_normal(covariance: Square, centred: Float[Array, " dimension"]) -> Float[Array, ""]:
    """Return the log density of a centred normal vector, less a constant."""
    whiten = lapack.whitening(covariance)
    return jnp.log(jnp.diag(whiten)).sum() - jnp.square(whiten @ centred).sum() / 2


@_log_normal.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The closed form is several times faster than going back through the Cholesky factor."""
    whiten = lapack.whitening(primals[0])
    whitened = whiten @ primals[1]
    weights = whitened @ whiten
    slope = ((jnp.outer(weights, weights) - whiten.T @ whiten) * tangents[0]).sum() / 2
    return jnp.log(jnp.diag(whiten)).sum() - whitened @ whitened / 2, slope - weights @ tangents[1]


def _fitted(kernel: Kernel, known: Known, scatter: float | None, start: Values) -> Values:
    """Maximise the marginal likelihood, with an unknown scatter as the last value.

    Several starts are tried, since a search from a long length scale ends by calling all noise.
    """
    spread = _spread(known)
    modes = [
        jax.device_get(
            _search(
                kernel,
                known,
                scatter,
                np.append(start * stretch, share * spread)[: len(start) + (scatter is None)],
            )
        )
        for stretch, share in ((1, 0.1), (1, 0.5), (0.2, 0.1), (5, 0.1))
    ]
    least = min(mode.loss for mode in modes)
    best = next(mode for mode in modes if mode.loss <= least + 1e-3)
    if not (np.isfinite(best.loss) and best.gap < 0.01):
        raise ConvergenceError(
            "The marginal likelihood has no maximum that could be found from params. Start nearer, "
            "write positive values as exp(...), give a scatter, or sample with prior=."
        )
    return best.point


def _spread(known: Known) -> float:
    """Return the labels' standard deviation, or 1 if they are all equal."""
    return float(known.y[known.mask].std()) or 1.0


def _on_arcsinh_scale(
    kernel: Kernel, known: Known, scatter: Scalar | None, start: Values
) -> tuple[Callable[[Values], Float[Array, ""]], Values]:
    """Return the loss as a function of arcsinh(value / unit), and that unit.

    On this scale a search crosses orders of magnitude quickly, and can also change a sign.
    """
    unit = jnp.where(start == 0, 1, jnp.abs(start)) / 10
    return lambda free: -log_evidence(kernel, known, scatter, unit * jnp.sinh(free)), unit


@refusing_what_cannot_fit("Fit the hyperparameters to fewer labels, and then fix the kernel.")
@jax.jit(static_argnums=0)
def _search(kernel: Kernel, known: Known, scatter: Scalar | None, start: Values) -> Mode:
    loss, unit = _on_arcsinh_scale(kernel, known, scatter, start)
    smooth = with_mended_slopes(loss) if kernel.singular else loss
    mode = find_mode(smooth, jnp.arcsinh(start / unit), jnp.full(len(start), 10.0), 1e-9)
    return mode._replace(point=unit * jnp.sinh(mode.point))


@jax.jit(static_argnums=0)
def _plausible(
    kernel: Kernel, known: Known, scatter: Scalar | None, start: Values, estimate: Values
) -> Draws:
    """Draw hyperparameters that few labels cannot rule out, for the error bars of a fitted kernel.

    Each is the end of a chain of differential-evolution Metropolis (ter Braak, 2006) on the
    marginal likelihood. That often levels off, as towards a short length scale, so it is tapered:
    beyond the range from the user's `start` to the `estimate`, by a normal curve on the search's
    nearly logarithmic scale.
    """
    loss, unit = _on_arcsinh_scale(kernel, known, scatter, start)
    start, estimate = jnp.arcsinh(start / unit), jnp.arcsinh(estimate / unit)
    low, high = jnp.minimum(start, estimate), jnp.maximum(start, estimate)

    def tapered(point: Values) -> Scalar:
        beyond = (point - jnp.clip(point, low, high)) / _TAPER
        return loss(point) + beyond @ beyond / 2

    def step(state: tuple[Array, Array], key: PRNGKeyArray) -> tuple[tuple[Array, Array], None]:
        (points, losses), keys = state, jax.random.split(key, 4)
        others = points[jax.random.permutation(keys[0], BLOCKS)]
        stride = jax.random.uniform(keys[1], (BLOCKS, 1)) * 2.38 / points.shape[1] ** 0.5
        jitter = jax.random.normal(keys[2], points.shape) * (0.2 * points.std(axis=0) + 1e-3)[None]
        trials = points + stride * (others - jnp.roll(others, 1, axis=0) + jitter)
        trial_losses = jax.vmap(tapered)(trials)
        accept = trial_losses < losses + jax.random.exponential(keys[3], (BLOCKS,))
        return (
            jnp.where(accept[:, None], trials, points),
            jnp.where(accept, trial_losses, losses),
        ), None

    # Chains that all began at the estimate would seldom find another mode.
    points: Array = jnp.linspace(estimate, start, BLOCKS)
    first: tuple[Array, Array] = (
        points,
        jnp.nan_to_num(jax.vmap(tapered)(points), nan=jnp.inf, posinf=jnp.inf),
    )
    points, losses = jax.lax.scan(step, first, jax.random.split(jax.random.key(0), _STEPS))[0]
    has_mode = losses < loss(estimate) + _STUCK + len(start)
    return unit[None] * jnp.sinh(jnp.where(has_mode[:, None], points, estimate[None]))


def _spectrum(kernel: Kernel, known: Known, values: Values) -> tuple[Spectrum, Spectrum]:
    """Rotate the labels into independent combinations.

    Returns:
        The variances of those without a scatter, and their squares.
    """
    check_conditioning(0, len(known.y))
    centred = centred_labels(kernel, known, values)
    variances, directions = np.linalg.eigh(
        label_covariance(kernel, known, values, 0.0, len(centred))
    )
    return np.maximum(variances, _JITTER * variances.max()), (centred @ directions) ** 2


def _best_scatter(variances: Spectrum, squares: Spectrum) -> float:
    """Maximise the marginal likelihood over the scatter alone, given the result of `_spectrum`."""
    from scipy import optimize

    def loss(logarithm: float) -> float:
        total = variances + np.exp(2 * logarithm)
        return (np.log(total) + squares / total).sum()

    grid = np.log(np.sqrt(squares.mean()) or 1.0) + np.arange(-14, 1.1, 0.5)
    near = grid[np.argmin([loss(value) for value in grid])]
    return np.exp(optimize.minimize_scalar(loss, bounds=(near - 0.5, near + 0.5)).x)


def _forecast_scatter(variances: Spectrum, squares: Spectrum, estimate: float) -> np.ndarray:
    """Widen an estimated scatter as a fit does, given the result of `_spectrum`."""
    precisions = 1 / (variances + estimate**2)[:, None]
    residuals = Residuals(precisions, np.ones_like(precisions), squares[:, None] * precisions)
    return np.sqrt(forecast_variance(residuals, np.array([estimate**2]), 1.0))


def _sample(
    kernel: Kernel,
    known: Known,
    scatter: Scalar | None,
    latent: Latent,
    key: PRNGKeyArray,
    settings: Nuts,
    acceptance: Scalar,
    numbers: Int[Array, " chain"],
) -> Chains:
    return nuts.run(
        partial(log_evidence, kernel, known, scatter),
        latent,
        key,
        settings,
        acceptance,
        None,
        numbers,
        singular=kernel.singular,
    )
