"""The pure fit, and the `Fit` at the end of a search, which the checked `fit` builds alike."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from fisheral.arrays import namespace
from fisheral.inference.forecast_scatter import forecast_variance
from fisheral.inference.priors import Bounds, Names, Prior
from fisheral.models.model import Model, as_real
from fisheral.models.parameters import Layout
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.observation_model import ObservationModel, Parameters
from fisheral.observations.response import Errors
from fisheral.sources.fits.fisher_scoring import Search, solve
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.labelled import LabelledRows
from fisheral.sources.fits.objective import Objective
from fisheral.typing import Array, Bool, Float, Inexact, Int, ModelFn, PyTree


def fit_at(objective: Objective, search: Search) -> Fit:
    """Build the `Fit` at the end of a search.

    If a noise parameter was estimated, the information is computed a second time at the wider value
    that forecasts use.
    """
    point, local = objective.at(search.free, search.variance), search.local
    labelled = objective.terms(point)._replace(leverage=local.leverage)
    if not objective.noise.is_open.any():
        return Fit(point, labelled, root=local.root[None], seen=labelled.seen)
    variance = forecast_variance(
        labelled.about_noise(),
        search.variance.ravel(),
        point.likelihood.scatter_efficiency,
    ).reshape(search.variance.shape)
    variance = namespace(variance).where(local.noise.estimable, variance, search.variance)
    wider = objective.at(search.free, variance)
    terms = objective.terms(wider)
    return Fit(
        point,
        labelled,
        forecast_variance=wider.variance,
        root=terms.root(objective.prior.terms(point.values).root)[None],
        seen=terms.seen,
        root_at_estimate=local.root[None],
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
    parsed = Prior.of(prior, bounds, layout if frozen is None else layout.freeze(frozen))
    x, y = jax.tree.map(jnp.asarray, x), as_real(jnp.asarray(y))
    dtype = jnp.result_type(
        1.0, *(a.dtype for a in (y, *jax.tree.leaves(x)) if jnp.issubdtype(a.dtype, jnp.floating))
    )
    values = parsed.inside(jnp.asarray(initial_values, dtype))
    point, shape = traced_model(f, parsed.layout, values, likelihood, x)
    rows = LabelledRows(
        x,
        y.astype(dtype).reshape(len(y), *likelihood.label_shape(shape)),
        jnp.asarray(0.0 if error is None else error, dtype),
        jnp.ones(len(y), bool) if mask is None else jnp.asarray(mask),
    )
    objective = Objective.of(point.broadcast(shape), likelihood, parsed, rows, rows.terms, dtype)
    if initial_scatter is not None:
        start, noise = objective.start, objective.noise
        given = jnp.broadcast_to(jnp.asarray(initial_scatter, dtype) ** 2, start.variance.shape)
        by_output = given.reshape(noise.least.shape)
        usable = noise.is_open & jnp.isfinite(by_output) & (by_output >= noise.least)
        variance = jnp.where(usable.reshape(given.shape), given, start.variance)
        objective = replace(objective, start=replace(start, variance=variance))
    search, status = solve(objective)
    return replace(fit_at(objective, search), examples=rows.examples(point.model)), status


def traced_model(
    f: ModelFn, layout: Layout, values: Parameters, likelihood: Likelihood, x: PyTree
) -> tuple[ObservationModel, tuple[int, ...]]:
    """Wrap f for the pure core. Return the observation model, and the shape of f's output."""
    example = jax.tree.map(lambda leaf: leaf[0], x)
    model = Model.of(f, layout).with_traits(values, example)
    shape = jax.eval_shape(model, values, example).shape
    return ObservationModel.of(values, model, likelihood), shape
