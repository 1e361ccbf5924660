"""The estimation problem of a fit, shared by `fit` on the host and the pure `core.fit`.

The host evaluates the labelled rows in chunks, and the core evaluates them all inside `jit`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Inexact, Int

from fisheral.arrays import namespace
from fisheral.inference.forecast_scatter import forecast_variance
from fisheral.inference.priors import Bounds, Limits, Names, Prior, PriorTerms, box
from fisheral.models.model import Model, as_real
from fisheral.models.parameters import Layout
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.observation_model import ObservationModel, Parameters
from fisheral.observations.response import Errors
from fisheral.sources.fits.fisher_scoring import Search, solve
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.noise_scoring import Components, NoiseScoring
from fisheral.sources.fits.objective import Free, Local, Settings, Terms, examine, masked_terms
from fisheral.typing import Array, ModelFn, PyTree


@dataclass(frozen=True)
class Estimation:
    """The problem of estimating a model's parameters and its noise parameters from labelled rows.

    Attributes:
        start: the model at the starting values of both.
        terms: computes the labelled rows' terms at a point, with zeros for padding.
        prior: computes the prior's terms at a vector of all parameters, or `None` without one.
        settings: the bounds and the other constants of the search.
        mask: false for the rows that are padding.
    """

    start: ObservationModel
    terms: Callable[[ObservationModel], Terms]
    prior: Callable[[Parameters], PriorTerms | None]
    settings: Settings
    mask: Bool[Array, " example"]

    @classmethod
    def of(
        cls,
        model: Model,
        values: Parameters,
        likelihood: Likelihood,
        terms: Callable[[ObservationModel], Terms],
        prior: Callable[[Parameters], PriorTerms | None],
        *,
        limits: Limits,
        y: Float[Array, " example *label"],
        error: Errors,
        mask: Bool[Array, " example"],
        output_shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> "Estimation":
        """Set up the problem, and choose the values that the noise parameters start from.

        Args:
            model: the model.
            values: the starting values of all parameters.
            likelihood: the labels' distribution. Its open noise parameters are estimated.
            terms: as the attribute.
            prior: as the attribute.
            limits: the lower and the upper bounds of all parameters.
            y: the labels, with the example on the first axis.
            error: their known standard deviations, as one number or by example.
            mask: false for the rows that are padding.
            output_shape: the shape of f's output for one example.
            dtype: the precision in which f runs.
        """
        xp, epsilon = namespace(values, y), float(np.finfo(dtype).eps)
        ranges = {p: p.search_range(y, error, mask, epsilon) for p in likelihood.open_parameters}
        firsts = {p.name: first for p, (first, _) in ranges.items()}
        start = ObservationModel.of(values, model, likelihood).with_noise(firsts)
        start = start.broadcast(output_shape)
        noise = NoiseScoring.of(start, {p: least for p, (_, least) in ranges.items()})
        lower, upper = (xp.asarray(limit[model.layout.free], values.dtype) for limit in limits)
        settings = Settings(lower, upper, noise, epsilon, not isinstance(likelihood, Scattered))
        return cls(start, terms, prior, settings, mask)

    def at(self, free: Free, variance: Components) -> ObservationModel:
        """Return the model at these free parameters and variance components."""
        layout = self.start.model.layout
        frozen = ~np.isin(np.arange(len(self.start.values)), layout.free)
        values = namespace(free).where(frozen, self.start.values, layout.with_frozen(free))
        return replace(
            self.start, values=values, variance=variance.reshape(self.start.variance.shape)
        )

    def evaluate(self, free: Free, variance: Components) -> Local:
        """Compute the objective and its scoring steps at these free parameters and components."""
        point = self.at(free, variance)
        return examine(self.terms(point), self.prior(point.values), free, variance, self.settings)

    def solve(
        self, free: Free | None = None, initial_radius: float = 100.0
    ) -> tuple[Search, Int[Array, ""]]:
        """Search from `free`, by default the starting values. Return the end and its `Status`."""
        free = self.start.values[self.start.model.layout.free] if free is None else free
        free = namespace(free).clip(free, self.settings.lower, self.settings.upper)
        return solve(
            self.evaluate,
            free,
            self.start.variance.reshape(self.settings.noise.least.shape),
            self.settings._replace(initial_radius=initial_radius),
        )

    def result(self, search: Search) -> Fit:
        """Build the `Fit` at the end of a search.

        If a noise parameter was estimated, the information is computed a second time at the
        wider value that forecasts use.
        """
        point, local = self.at(search.free, search.variance), search.local
        terms = self.terms(point)
        fit = terms.fit(point, local.root, self.mask, local.leverage)
        if not self.settings.noise.is_open.any():
            return fit
        variance = forecast_variance(
            terms.about_noise(local.leverage),
            search.variance.ravel(),
            point.likelihood.scatter_efficiency,
        ).reshape(search.variance.shape)
        variance = namespace(variance).where(local.noise.estimable, variance, search.variance)
        wider = self.at(search.free, variance)
        terms = self.terms(wider)
        return replace(
            fit,
            forecast_variance=wider.variance,
            root=terms.root(self.prior(point.values))[None],
            seen=terms.seen(self.mask),
            root_at_estimate=fit.root,
        )


def fit(
    f: ModelFn,
    params: PyTree,
    x: PyTree,
    y: Inexact[Array, "example ..."],
    error: Errors | None,
    likelihood: Likelihood,
    prior: PyTree,
    *,
    bounds: Bounds | None,
    frozen: Names | None,
    mask: Bool[Array, " example"] | None,
    initial_scatter: Float[Array, "..."] | None,
) -> tuple[Fit, Int[Array, ""]]:
    """The pure fit; see `fisheral.core.fit`.

    The square of `initial_scatter` is where the open variance components start, if it is allowed.
    """
    layout, initial_values = Layout.of(params)
    layout = layout if frozen is None else layout.freeze(frozen)
    parsed_prior = Prior.of(prior, layout)
    x, y = jax.tree.map(jnp.asarray, x), as_real(jnp.asarray(y))
    dtype = jnp.result_type(
        1.0, *(a.dtype for a in (y, *jax.tree.leaves(x)) if jnp.issubdtype(a.dtype, jnp.floating))
    )
    values, error = (
        jnp.asarray(initial_values, dtype),
        jnp.asarray(0.0 if error is None else error, dtype),
    )
    values = values if parsed_prior is None else parsed_prior.inside(values)
    mask = jnp.ones(len(y), bool) if mask is None else jnp.asarray(mask)
    model, output_shape = traced_model(f, layout, values, x)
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
    if initial_scatter is not None:
        start, noise = estimation.start, estimation.settings.noise
        given = jnp.broadcast_to(jnp.asarray(initial_scatter, dtype) ** 2, start.variance.shape)
        by_output = given.reshape(noise.least.shape)
        usable = noise.is_open & jnp.isfinite(by_output) & (by_output >= noise.least)
        variance = jnp.where(usable.reshape(given.shape), given, start.variance)
        estimation = replace(estimation, start=replace(start, variance=variance))
    search, status = estimation.solve()
    return estimation.result(search), status


def traced_model(
    f: ModelFn, layout: Layout, values: Parameters, x: PyTree
) -> tuple[Model, tuple[int, ...]]:
    """Wrap f for the pure core. Return the model with its traits, and the shape of its output."""
    example = jax.tree.map(lambda leaf: leaf[0], x)
    model = Model.of(f, layout).with_traits(values, example)
    return model, jax.eval_shape(model, values, example).shape
