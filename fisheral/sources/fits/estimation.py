"""The estimation problem of a fit, shared by `fit` on the host and the pure `core.fit`.

The host evaluates the labelled rows in chunks, and the core evaluates them all inside `jit`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree, namespace
from fisheral.inference.forecast_scatter import forecast_variance
from fisheral.inference.priors import Prior, PriorTerms, box
from fisheral.models.model import Model, as_real
from fisheral.models.parameters import Layout
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.linearization import Linearization
from fisheral.sources.fits.fisher_scoring import Search, Settings, solve
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.objective import Local, Terms, examine, masked_terms


@dataclass(frozen=True)
class Estimation:
    """The problem of estimating a model's parameters and scatter from labelled rows.

    Attributes:
        start: the model at the starting values of the parameters and the squared scatter.
        terms: computes the labelled rows' terms at a point, with zeros for padding.
        prior: computes the prior's terms at a vector of all parameters, or `None` without one.
        settings: the bounds and the other constants of the search.
        mask: false for the rows that are padding.
    """

    start: Linearization
    terms: Callable[[Linearization], Terms]
    prior: Callable[[Array], PriorTerms | None]
    settings: Settings
    mask: Array

    @classmethod
    def of(
        cls,
        model: Model,
        values: Array,
        likelihood: Likelihood,
        terms: Callable[[Linearization], Terms],
        prior: Callable[[Array], PriorTerms | None],
        *,
        limits: tuple[np.ndarray, np.ndarray],
        y: Array,
        error: Array,
        mask: Array,
        output_shape: tuple[int, ...],
        dtype: Any,
    ) -> "Estimation":
        """Set up the problem, and choose the squared scatter to start from.

        Args:
            model: the model.
            values: the starting values of all parameters.
            likelihood: the labels' distribution. A scatter of `None` is estimated.
            terms: as the attribute.
            prior: as the attribute.
            limits: the lower and the upper bounds of all parameters.
            y: the labels, with the example on the first axis.
            error: their known standard deviations, as one number or by example.
            mask: false for the rows that are padding.
            output_shape: the shape of f's output for one example.
            dtype: the precision in which f runs.
        """
        xp = namespace(values, y)
        epsilon = float(np.finfo(dtype).eps)
        likelihood, scatter = likelihood.split()
        least_variance = None
        if scatter is None:
            variance, least_variance = _variance_range(y.reshape(len(y), -1), error, mask, epsilon)
        elif likelihood.estimates_dispersion:
            variance = least_variance = xp.zeros(math.prod(output_shape), values.dtype)
        else:
            variance = xp.asarray(scatter, values.dtype) ** 2
        variance = xp.broadcast_to(
            variance.reshape(output_shape) if least_variance is not None else variance, output_shape
        )
        lower, upper = (xp.asarray(limit[model.layout.free], values.dtype) for limit in limits)
        settings = Settings(
            lower, upper, least_variance, not isinstance(likelihood, Scattered), epsilon
        )
        return cls(Linearization(values, variance, model, likelihood), terms, prior, settings, mask)

    def at(self, free: Array, variance: Array) -> Linearization:
        """Return the model at these free parameters and this squared scatter."""
        layout = self.start.model.layout
        frozen = ~np.isin(np.arange(len(self.start.values)), layout.free)
        values = namespace(free).where(frozen, self.start.values, layout.with_frozen(free))
        return replace(
            self.start, values=values, variance=variance.reshape(self.start.variance.shape)
        )

    def evaluate(self, free: Array, variance: Array) -> Local:
        """Compute the objective and its scoring steps at these free parameters and variance."""
        point, settings = self.at(free, variance), self.settings
        return examine(
            self.terms(point),
            self.prior(point.values),
            free,
            free <= settings.lower,
            free >= settings.upper,
            settings.epsilon,
        )

    def solve(
        self, free: Array | None = None, initial_radius: float = 100.0
    ) -> tuple[Search, Array]:
        """Search from `free`, by default the starting values. Return the end and its `Status`."""
        free = self.start.values[self.start.model.layout.free] if free is None else free
        free = namespace(free).clip(free, self.settings.lower, self.settings.upper)
        return solve(
            self.evaluate,
            free,
            self.start.variance.ravel(),
            self.settings._replace(initial_radius=initial_radius),
        )

    def result(self, search: Search) -> Fit:
        """Build the `Fit` at the end of a search.

        If the scatter or dispersion was estimated, the information is computed a second time at the
        wider value that forecasts use.
        """
        point, local = self.at(search.free, search.variance), search.local
        terms = self.terms(point)
        fit = terms.fit(point, local.root, self.mask, local.leverage)
        if self.settings.least_variance is None:
            return fit
        variance = forecast_variance(
            terms.about_scatter(local.leverage),
            search.variance,
            point.likelihood.scatter_efficiency,
        )
        too_few = local.freedom < self.settings.least_freedom
        wider = self.at(search.free, namespace(variance).where(too_few, search.variance, variance))
        terms = self.terms(wider)
        return replace(
            fit,
            forecast_variance=wider.variance,
            root=terms.root(self.prior(point.values))[None],
            seen=terms.seen(self.mask),
            root_at_estimate=fit.root,
        )


def fit(
    f: Any,
    params: PyTree,
    x: PyTree,
    y: Array,
    error: Array | None,
    likelihood: Likelihood,
    prior: PyTree,
    *,
    bounds: Any,
    frozen: Any,
    mask: Array | None,
    initial_scatter: Array | None,
) -> tuple[Fit, Array]:
    """The pure fit; see `fisheral.core.fit`."""
    layout, given = Layout.of(params)
    layout = layout if frozen is None else layout.freeze(frozen)
    model, parsed_prior = Model.of(f, layout), Prior.of(prior, layout)
    x, y = jax.tree.map(jnp.asarray, x), as_real(jnp.asarray(y))
    dtype = jnp.result_type(
        1.0, *(a.dtype for a in (y, *jax.tree.leaves(x)) if jnp.issubdtype(a.dtype, jnp.floating))
    )
    values, error = jnp.asarray(given, dtype), jnp.asarray(0.0 if error is None else error, dtype)
    values = values if parsed_prior is None else parsed_prior.inside(values)
    mask = jnp.ones(len(y), bool) if mask is None else jnp.asarray(mask)
    example = jax.tree.map(lambda leaf: leaf[0], x)
    model = model.with_traits(values, example)
    output_shape = jax.eval_shape(model, values, example).shape
    y = y.astype(dtype).reshape(len(y), *likelihood.label_shape(output_shape))

    estimation = Estimation.of(
        model,
        values,
        likelihood,
        lambda point: masked_terms(point, x, error, y, mask),
        lambda values: None if parsed_prior is None else parsed_prior.terms(values),
        limits=box(layout, bounds, parsed_prior),
        y=y,
        error=error,
        mask=mask,
        output_shape=output_shape,
        dtype=dtype,
    )
    if initial_scatter is not None and estimation.settings.least_variance is not None:
        start = estimation.start
        variance = jnp.broadcast_to(jnp.asarray(initial_scatter, dtype) ** 2, output_shape)
        usable = jnp.isfinite(variance) & (
            variance >= estimation.settings.least_variance.reshape(output_shape)
        )
        estimation = replace(
            estimation, start=replace(start, variance=jnp.where(usable, variance, start.variance))
        )
    search, status = estimation.solve()
    return estimation.result(search), status


def _variance_range(y: Array, error: Array, mask: Array, epsilon: float) -> tuple[Array, Array]:
    """Return each output's starting value and lower limit for the squared scatter.

    The start is the labels' variance. The limit is 0 if every row has an error, and otherwise the
    least variance that rounding can resolve.
    """
    xp = namespace(y, error, mask)
    used, count = mask[:, None], mask.sum().astype(y.dtype)
    y = xp.where(used, y, 0)
    mean_square = (y**2).sum(axis=0) / count
    mean_square = xp.where(mean_square > 0, mean_square, 1)
    variance = (xp.where(used, y - y.sum(axis=0, keepdims=True) / count, 0) ** 2).sum(
        axis=0
    ) / count
    error = error.reshape(len(y), -1) if error.ndim else error.reshape(1, 1)
    least = xp.where(((error > 0) | ~used).all(axis=0), 0, epsilon**2 * mean_square)
    return xp.where(variance > epsilon**2 * mean_square, variance, mean_square), least
