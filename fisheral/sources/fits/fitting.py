"""`fit` and `assume`: check the input, solve in float64 on the host, and explain any failure."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fisheral.arrays import Array, PyTree, precision
from fisheral.errors import Argument, ConvergenceError, InputError, Row, Status
from fisheral.inference.distributions import particular
from fisheral.inference.priors import Prior, box
from fisheral.linalg.factorization import Inverse, column_norms, rank_tolerance, triangular
from fisheral.messages import listing
from fisheral.models.binding import DOUBLE, SINGLE, all_single, checked_dtype
from fisheral.models.model import Model, as_real
from fisheral.models.parameters import Layout
from fisheral.models.pinning import pinned
from fisheral.models.switches import check_switches
from fisheral.observations.candidates import (
    GRADIENT_ADVICE,
    Candidates,
    cast,
    chunk_size,
    zero_noise_error,
)
from fisheral.observations.likelihoods.base import Likelihood, check_likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.linearization import Linearization
from fisheral.observations.x_errors import fit_with_x_errors, x_variances
from fisheral.pools.pool import slices
from fisheral.sources.base import check_dimensions, check_rows_fit
from fisheral.sources.fits.estimation import Estimation
from fisheral.sources.fits.fisher_scoring import Search, running_off
from fisheral.sources.fits.fit import Conventions, Fit
from fisheral.sources.fits.objective import Terms, row_terms
from fisheral.sources.fits.restarts import best_optimum
from fisheral.tables.columns import Columns, as_array, first_row, numbers, rows_of


def fit(
    f: Any,
    params: PyTree,
    x: Any,
    y: Any,
    error: Any = None,
    likelihood: Likelihood = Gaussian(),
    prior: PyTree = None,
    *,
    x_error: Any = None,
    bounds: dict[Any, Any] | None = None,
    frozen: Any = None,
    dtype: Any = None,
) -> Fit:
    """Fit `f` by maximum likelihood, or with a prior at the posterior's mode.

    Args:
        f: `f(params, x)` for one example, or a Flax module. It returns what the likelihood expects.
        params: starting values, as any pytree.
        x: the labelled examples: an array, a pytree of arrays or a data frame.
        y: their labels, or a column's name.
        error: each row's known standard deviation: a number, an array, a column's name or a
            function of one example.
        likelihood: the labels' distribution.
        prior: NumPyro distributions, in a pytree like `params`. It may leave some out.
        x_error: known standard deviations of x, in a form that `error` takes, or for a table a dict
            of those by column. They count to first order.
        bounds: `{name: (lower, upper)}`, with `None` for an open side.
        frozen: the names of parameters that keep their starting values.
        dtype: float32 or float64. By default it follows the input.

    Raises:
        ConvergenceError: if no optimum was found.
    """
    forced_dtype = checked_dtype(dtype)
    start, parsed_prior = unfitted(f, params, likelihood, prior, frozen, forced_dtype)
    free_count = len(start.linearization.model.layout.free)
    check_rows_fit((1, 1, free_count), 2 * Columns.of(x, "x").size)
    source, candidates = start.read(x, "x", DOUBLE if forced_dtype is None else forced_dtype)
    candidates = candidates.with_error(error, x)
    output_shape = candidates.shapes.mean.shape[1:]
    labels = checked_labels(y, x, likelihood, output_shape)
    assert isinstance(candidates.response, Linearization)
    model, limits = candidates.response.model, _box(start.linearization, bounds, parsed_prior)
    initial_values = start.linearization.values
    if parsed_prior is not None:
        with precision():
            initial_values = np.asarray(parsed_prior.inside(initial_values))

    def solved(rows: Candidates, labels: np.ndarray, values: np.ndarray) -> tuple[Fit, Search]:
        estimation = Estimation.of(
            model,
            values,
            likelihood,
            lambda point: labelled_terms(point, rows, labels),
            lambda values: _prior_terms(parsed_prior, values),
            limits=limits,
            y=labels,
            error=rows.error,
            mask=np.ones(len(labels), bool),
            output_shape=output_shape,
            dtype=rows.dtype,
        )
        with np.errstate(all="ignore"):
            search, status = _solve(estimation)
            if status == Status.OK:
                search = best_optimum(estimation, search, rows)
            if status != Status.NOT_FINITE:
                end = estimation.at(search.free, search.variance).values
                check_switches(model, end, rows.columns, rows.dtype, limits)
            if status != Status.OK:
                raise _failure(estimation, search, Status(status))
            return estimation.result(search).witnessed(rows), search

    variances = {} if x_error is None else x_variances(x_error, x, candidates)
    if had_x_errors := any(variance.any() for variance in variances.values()):
        at_start = replace(candidates, response=replace(candidates.response, values=initial_values))
        result, search = fit_with_x_errors(solved, at_start, labels, variances)
    else:
        result, search = solved(candidates, labels, initial_values)
    runs_in_float32 = candidates.dtype == SINGLE
    if forced_dtype is None and not runs_in_float32 and _is_single(candidates, y):
        result_dtype = SINGLE if _survives_float32(search) else DOUBLE
    else:
        result_dtype = candidates.dtype
    had_errors = bool(np.any(candidates.error))
    return replace(
        result,
        conventions=Conventions(
            result_dtype,
            runs_in_float32 or forced_dtype is not None,
            had_errors,
            source.conventions.levels,
            had_x_errors=had_x_errors,
            at_bounds=tuple(model.layout.free[~search.local.movable].tolist()),
            witness=result.conventions.witness,
            bounds=_hashable(limits),
        ),
    )


def assume(
    f: Any,
    params: PyTree,
    likelihood: Likelihood = Gaussian(scatter=1.0),
    prior: PyTree = None,
    *,
    frozen: Any = None,
    dtype: Any = None,
) -> Fit:
    """A source with no labels yet: `f` at parameter values that you guess.

    The arguments are those of `fit`, but the likelihood's scatter must be given.
    """
    source, parsed_prior = unfitted(f, params, likelihood, prior, frozen, checked_dtype(dtype))
    if likelihood.split()[1] is None:
        raise InputError(
            "With no labels the scatter cannot be estimated. Pass ",
            Argument("scatter", f"{type(likelihood).__name__}(scatter=...)"),
            ".",
        )
    limits = _hashable(_box(source.linearization, None, parsed_prior))
    source = replace(source, conventions=source.conventions._replace(guessed=True, bounds=limits))
    if parsed_prior is None:
        return source
    terms = _prior_terms(parsed_prior, parsed_prior.off_the_edges(source.linearization.values))
    if not all(np.isfinite(term).all() for term in terms):
        raise InputError("The prior's density is zero or not smooth at the assumed parameters.")
    return replace(source, root=triangular(terms.root)[None])


def unfitted(
    f: Any, params: PyTree, likelihood: Any, prior: PyTree, frozen: Any, dtype: np.dtype | None
) -> tuple[Fit, Prior | None]:
    """Check the arguments that `fit` and `assume` share.

    Returns:
        A `Fit` at the starting values whose information is zero, and the prior if there is one.
    """
    check_likelihood(likelihood)
    layout, values = Layout.of(params)
    layout = layout if frozen is None else layout.freeze(frozen)
    check_dimensions(len(layout.free), "free parameters")
    if not np.isfinite(values).all():
        raise InputError(
            f"The parameter {layout.names[first_row(~np.isfinite(values))]} is not finite."
        )
    without_scatter, scatter = likelihood.split()
    point = Linearization(
        values,
        np.asarray(1.0 if scatter is None else scatter, float) ** 2,
        Model.of(pinned(f), layout),
        without_scatter,
    )
    conventions = Conventions() if dtype is None else Conventions(dtype, dtype_is_forced=True)
    if (parsed := Prior.of(prior, layout)) is not None:
        conventions = conventions._replace(
            particular=particular(parsed.distributions, parsed.entries)
        )
    root = np.zeros((1, len(layout.free), len(layout.free)))
    return Fit(point, None, conventions, root=root), parsed


def checked_labels(
    y: Any, x: Any, likelihood: Likelihood, output_shape: tuple[int, ...]
) -> np.ndarray:
    """Check that `y` suits x and the likelihood, and return it as float64 (example, *label shape).

    `y` may be the name of a column of x. Complex labels are split into their two parts.
    """
    count = (table := Columns.of(x, "x")).size
    y = as_array(table.column(y) if isinstance(y, str) else y, "y")
    labels = np.atleast_1d(numbers(as_real(y) if output_shape[-1:] == (2,) else y, "y"))
    labels = labels.astype(np.float64)
    shape = likelihood.label_shape(output_shape)
    if len(labels) != count:
        raise InputError(f"y has {len(labels)} rows but x has {count}.")
    if [n for n in labels.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise InputError(
            f"y has the shape {labels.shape}, but this f and likelihood need {(count, *shape)}."
        )
    labels = labels.reshape(count, *shape)
    if (faults := ~likelihood.accepts(labels, math.prod(output_shape))).any():
        row = first_row(faults)
        raise InputError(
            f"y is {labels[row]} at ",
            Row(row),
            f", but {type(likelihood).__name__} labels are {likelihood.labels}.",
        )
    return labels


def _hashable(limits: tuple[np.ndarray, np.ndarray]) -> tuple[Any, Any]:
    return tuple(limits[0].tolist()), tuple(limits[1].tolist())


def _box(point: Linearization, bounds: Any, prior: Prior | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds of all parameters, and refuse starting values outside them."""
    lower, upper = box(point.model.layout, bounds, prior)
    if (outside := (point.values < lower) | (point.values > upper)).any():
        i = first_row(outside)
        raise InputError(
            f"{point.model.layout.names[i]} starts at {point.values[i]}, outside its bounds or "
            f"its prior's support, {lower[i]} to {upper[i]}."
        )
    return lower, upper


def labelled_terms(point: Linearization, candidates: Candidates, labels: np.ndarray) -> Terms:
    """Compute the labelled rows' terms at `point`, as float64 arrays on the host.

    The rows are evaluated in chunks of a fixed size, so that more labels need no new compilation.
    """
    size = chunk_size(len(labels), math.prod(candidates.shapes.gradient.shape), small=256)
    point, parts = cast(point, candidates.dtype), []
    with precision(candidates.dtype):
        for which in slices(range(len(labels)), size):
            y = rows_of(labels, which, size).astype(candidates.dtype)
            parts.append(row_terms(point, *candidates.inputs(which, size), y))
    return Terms(
        *(
            np.concatenate(column, dtype=np.float64)[: len(labels)]
            for column in zip(*parts, strict=True)
        )
    )


def _prior_terms(prior: Prior | None, values: Array) -> Any:
    with precision():
        return None if prior is None else cast(prior.terms(values), DOUBLE)


def _solve(estimation: Estimation) -> tuple[Search, int]:
    """Run Fisher scoring, and retry if it fails or may have stopped at a saddle point.

    A search that fails is repeated with smaller initial trust regions. One that ends with a
    singular information is repeated from a nearby point.
    """
    search, status = estimation.solve()
    for initial_radius in (1.0, 0.01):
        if status in (Status.NOT_CONVERGED, Status.NO_OPTIMUM):
            retry, retry_status = estimation.solve(initial_radius=initial_radius)
            if retry_status == Status.OK and _excess(estimation, retry, search) < 1e-3:
                search, status = retry, retry_status
    if status == Status.OK and search.local.rank < search.local.movable.sum():
        # a·b·x at a = b = 0 has no gradient, and is not a minimum.
        unidentified = _inverse(estimation, search).involved(rank_tolerance(DOUBLE))
        nudge = np.random.default_rng(0).uniform(0.05, 0.15, len(unidentified)) * np.where(
            search.free, search.free, 1
        )
        retry, retry_status = estimation.solve(search.free + unidentified * nudge)
        if _excess(estimation, retry, search) < -1e-3 - 10 * search.local.loss_rounding:
            search, status = retry, retry_status
    return search, int(status)


def _excess(estimation: Estimation, search: Search, other: Search) -> float:
    """The loss at the end of `search` less that of `other`, both at the scatter of `other`."""
    return float(estimation.evaluate(search.free, other.variance).loss - other.local.loss)


def _inverse(estimation: Estimation, search: Search) -> Inverse:
    return Inverse.of(
        search.local.root[None],
        rank_tolerance(DOUBLE if estimation.settings.epsilon < 1e-10 else SINGLE),
    )


def _failure(estimation: Estimation, search: Search, status: Status) -> Exception:
    """Build the error that explains why a search ended with this status."""
    layout = estimation.start.model.layout
    names = np.array(layout.names)[layout.free]
    if status == Status.TOO_FEW_LABELS:
        return InputError(
            f"{len(estimation.mask)} labels leave nothing from which to estimate the scatter once "
            f"{len(names)} parameters are fitted. State it, as in ",
            Argument("scatter", "Gaussian(scatter=...)"),
            ", or label more rows.",
        )
    if status == Status.NOT_FINITE:
        return _not_finite(estimation.terms(estimation.at(search.free, search.variance)), names)
    diverging = running_off(search) | _inverse(estimation, search).involved(rank_tolerance(DOUBLE))
    end_point = listing(
        f"{name} = {value:.6g}" for name, value in zip(names, search.free, strict=True)
    )
    if status == Status.NO_OPTIMUM:
        cause = (
            "The labels may be perfectly separated or all equal. "
            if estimation.settings.unit_outputs
            else ""
        )
        return ConvergenceError(
            "The likelihood has no finite maximum in "
            f"{listing(names[diverging] if diverging.any() else names)} from this start; the "
            f"search ended at {end_point}. {cause}Add a prior (",
            Argument("prior"),
            ") or bounds, or start elsewhere.",
        )
    return ConvergenceError(
        f"The fit did not converge: it ended at {end_point}, {search.local.distance:.2g} standard "
        "errors from the next optimum. Try other starting values, bounds or a prior, and check "
        "that f and any prior are smooth there (a Laplace prior is not)."
    )


def _not_finite(terms: Terms, names: np.ndarray) -> InputError:
    """Say which quantity is not finite, and at which row."""
    advice = ". Check that row and the starting values."
    if (faults := ~np.isfinite(terms.output)).any():
        return InputError("f is not finite at ", Row(first_row(faults), "x"), advice)
    if (faults := ~np.isfinite(terms.jacobian)).any():
        row = first_row(faults)
        return InputError(
            f"The gradient by {listing(names[faults[row].any(axis=0)])} is not finite at ",
            Row(row, "x"),
            f". {GRADIENT_ADVICE}",
        )
    if (faults := ~np.isfinite(terms.noise_slope)).any():
        return zero_noise_error(faults, "x")
    if (faults := ~np.isfinite(terms.loss) | ~np.isfinite(terms.rows).all(axis=(1, 2))).any():
        return InputError("The likelihood is not finite at ", Row(first_row(faults), "x"), advice)
    return InputError(
        "The prior's density is zero or not smooth at the starting values. Start inside its "
        "support."
    )


def _is_single(candidates: Candidates, y: Any) -> bool:
    """Whether every float in the input came as float32."""
    columns = [leaf for leaf in candidates.columns.leaves if leaf.strides[0]]
    return all_single([*columns, np.asarray(y)])


def _survives_float32(search: Search) -> bool:
    """Whether the fit is well enough conditioned for its results to be given in float32.

    The root's condition number on unit-norm columns must be under 1,000, and rounding must move the
    estimates by less than 0.01 standard errors.
    """
    root = search.local.root
    singular_values = np.linalg.svd(root / column_norms(root), compute_uv=False)
    shift = search.local.root @ (search.free * np.finfo(SINGLE).eps)
    return bool(singular_values[-1] > 1e-3 * singular_values[0] and np.linalg.norm(shift) < 0.01)
