"""`fit` and `assume`: check the input, solve in float64 on the host, and explain any failure."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from fisheral.errors import Argument, ConvergenceError, InputError, Row, Status
from fisheral.inference.distributions import particular
from fisheral.inference.priors import Bounds, Names, Prior
from fisheral.linalg.factorization import Inverse, column_norms, rank_tolerance, triangular
from fisheral.messages import listing
from fisheral.models.binding import DOUBLE, SINGLE, all_single, checked_dtype
from fisheral.models.model import Model, as_real
from fisheral.models.parameters import Layout
from fisheral.models.pinning import pinned
from fisheral.models.switches import check_switches
from fisheral.observations.candidates import (
    GRADIENT_ADVICE,
    ZERO_NOISE,
    Candidates,
    refuse_rows,
)
from fisheral.observations.likelihoods.base import (
    Likelihood,
    check_likelihood,
    require_stated,
    stating,
)
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.observation_model import ObservationModel, Parameters
from fisheral.observations.x_errors import x_variances
from fisheral.sources.dense import check_dimensions, check_rows_fit
from fisheral.sources.fits.errors_in_variables import fit_with_x_errors
from fisheral.sources.fits.estimation import fit_at
from fisheral.sources.fits.fisher_scoring import Search, improvement, running_off, solve
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.labelled import Labelled, LabelledRows, chunked_terms
from fisheral.sources.fits.objective import Objective
from fisheral.sources.fits.parametric import Conventions
from fisheral.sources.fits.restarts import best_optimum
from fisheral.tables.columns import Columns, as_array, first_row, numbers
from fisheral.typing import Array, Bool, Float, ModelFn, PerRow, PyTree, Shaped, TableLike


def fit(
    f: ModelFn,
    params: PyTree,
    x: TableLike,
    y: PerRow,
    error: PerRow = None,
    likelihood: Likelihood = Gaussian(),
    prior: PyTree = None,
    *,
    x_error: PerRow = None,
    bounds: Bounds | None = None,
    frozen: Names | None = None,
    dtype: DTypeLike | None = None,
) -> Fit:
    """Fit `f` by maximum likelihood, or with a prior at the posterior's mode.

    Args:
        f: `f(params, x)` for one example, or a Flax module. It returns what the likelihood expects.
        params: starting values, as any pytree.
        x: the labelled examples: an array, a pytree of arrays or a data frame.
        y: their labels, or a column's name.
        error: each row's known standard deviation: a number, an array, a column's name or a
            function of one example.
        likelihood: the labels' distribution. The noise parameters that it leaves open, such as a
            scatter, are estimated by restricted maximum likelihood.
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
    start, parsed = unfitted(f, params, likelihood, prior, bounds, frozen, forced_dtype)
    _check_start(start.linearization.values, parsed)
    check_rows_fit((1, 1, len(start.layout.free)), 2 * Columns.of(x, "x").size)
    source, candidates = start.read(x, "x", DOUBLE if forced_dtype is None else forced_dtype)
    candidates = candidates.with_error(error, x)
    point = source.linearization.broadcast(candidates.shapes.mean.shape[1:])
    point = replace(point, values=parsed.inside(point.values))
    labels = checked_labels(y, x, likelihood, point.components.shape[:-1])
    variances = {} if x_error is None else x_variances(x_error, x, candidates)
    had_x_errors = any(variance.any() for variance in variances.values())

    def solved(
        rows: Candidates, labels: Float[np.ndarray, " example *label"], values: Parameters
    ) -> Fit:
        objective = Objective.of(
            replace(point, values=values),
            likelihood,
            parsed,
            LabelledRows(None, labels, rows.error, np.ones(len(labels), bool)),
            partial(chunked_terms, rows, labels),
            rows.dtype,
        )
        with np.errstate(all="ignore"):
            search, status = _solve(objective)
            if status == Status.OK:
                search = best_optimum(objective, search, rows)
            if status != Status.NOT_FINITE:
                end = np.asarray(objective.at(search.free, search.variance).values)
                check_switches(point.model, end, rows.columns, rows.dtype, start.conventions.bounds)
            if status != Status.OK:
                raise _failure(objective, search, Status(status))
            result = fit_at(objective, search).witnessed(rows).with_examples(rows)
        is_forced = forced_dtype is not None or rows.dtype == SINGLE
        conventions = result.conventions._replace(
            dtype=SINGLE if not is_forced and _suits_float32(candidates, y, search) else rows.dtype,
            dtype_is_forced=is_forced,
            had_errors=bool(np.any(candidates.error)),
            levels=source.conventions.levels,
            had_x_errors=had_x_errors,
            at_bounds=tuple(start.layout.free[~search.local.movable].tolist()),
            bounds=start.conventions.bounds,
        )
        return replace(result, conventions=conventions)

    if had_x_errors:
        return fit_with_x_errors(solved, point, candidates, labels, variances)
    return solved(candidates, labels, point.values)


def assume(
    f: ModelFn,
    params: PyTree,
    likelihood: Likelihood = Gaussian(scatter=1.0),
    prior: PyTree = None,
    *,
    frozen: Names | None = None,
    dtype: DTypeLike | None = None,
) -> Fit:
    """A source with no labels yet: `f` at parameter values that you guess.

    The arguments are those of `fit`, but the likelihood's noise parameters must be stated. A
    quasi-Poisson dispersion that is left open is 1.
    """
    source, parsed = unfitted(f, params, likelihood, prior, None, frozen, checked_dtype(dtype))
    require_stated(likelihood)
    _check_start(source.linearization.values, parsed)
    source = replace(source, conventions=source.conventions._replace(guessed=True))
    if not parsed.distributions:
        return source
    terms = parsed.terms(parsed.off_the_edges(source.linearization.values))
    if not all(np.isfinite(term).all() for term in terms):
        raise InputError("The prior's density is zero or not smooth at the assumed parameters.")
    return replace(source, root=triangular(terms.root)[None])


def unfitted(
    f: ModelFn,
    params: PyTree,
    likelihood: Likelihood,
    prior: PyTree = None,
    bounds: Bounds | None = None,
    frozen: Names | None = None,
    dtype: np.dtype | None = None,
) -> tuple[Fit, Prior]:
    """Check the arguments that `fit` and `assume` share.

    Returns:
        A `Fit` at the starting values whose information is zero, and the prior with the bounds.
    """
    check_likelihood(likelihood, parametric=True)
    layout, values = Layout.of(params)
    layout = layout if frozen is None else layout.freeze(frozen)
    check_dimensions(len(layout.free), "free parameters")
    if not np.isfinite(values).all():
        raise InputError(
            f"The parameter {layout.names[first_row(~np.isfinite(values))]} is not finite."
        )
    point = ObservationModel.of(values, Model.of(pinned(f), layout), likelihood)
    parsed = Prior.of(prior, bounds, layout)
    conventions = Conventions(
        DOUBLE if dtype is None else dtype,
        dtype_is_forced=dtype is not None,
        bounds=tuple(map(tuple, parsed.limits.tolist())),
        particular=particular(parsed.distributions, parsed.entries),
    )
    root = np.zeros((1, len(layout.free), len(layout.free)))
    return Fit(point, None, conventions, root=root), parsed


def checked_labels(
    y: PerRow, x: TableLike, likelihood: Likelihood, output_shape: tuple[int, ...]
) -> Float[np.ndarray, " example *label"]:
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


def _check_start(values: Parameters, prior: Prior) -> None:
    """Refuse starting values outside the bounds."""
    lower, upper = prior.limits
    if (outside := (values < lower) | (values > upper)).any():
        i = first_row(outside)
        raise InputError(
            f"{prior.layout.names[i]} starts at {values[i]}, outside its bounds or its prior's "
            f"support, {lower[i]} to {upper[i]}."
        )


def _solve(objective: Objective) -> tuple[Search, int]:
    """Run Fisher scoring, and retry if it fails or may have stopped at a saddle point.

    A search that fails is repeated with smaller initial trust regions. One that ends with a
    singular information is repeated from a nearby point.
    """
    search, status = solve(objective)
    for initial_radius in (1.0, 0.01):
        if status in (Status.NOT_CONVERGED, Status.NO_OPTIMUM):
            retry, retry_status = solve(objective, initial_radius=initial_radius)
            if retry_status == Status.OK and improvement(objective, retry, search) < 1e-3:
                search, status = retry, retry_status
    if status == Status.OK and search.local.rank < search.local.movable.sum():
        # a·b·x at a = b = 0 has no gradient, and is not a minimum.
        unidentified = _unidentified(objective, search)
        nudge = np.random.default_rng(0).uniform(0.05, 0.15, len(unidentified)) * np.where(
            search.free, search.free, 1
        )
        retry, retry_status = solve(objective, search.free + unidentified * nudge)
        if improvement(objective, retry, search) < -1e-3 - 10 * search.local.loss_rounding:
            search, status = retry, retry_status
    return search, int(status)


def _unidentified(objective: Objective, search: Search) -> Bool[Array, " free"]:
    """Mark the parameters in a direction about which the information is singular."""
    inverse = Inverse.of(search.local.root[None], rank_tolerance(objective.dtype))
    return inverse.involved(rank_tolerance(DOUBLE))


def _failure(objective: Objective, search: Search, status: Status) -> Exception:
    """Build the error that explains why a search ended with this status."""
    names = objective.names
    terms = objective.terms(objective.at(search.free, search.variance))
    if status == Status.NOT_FINITE:
        _check_finite(terms, names)
        return InputError(
            "The prior's density is zero or not smooth at the starting values. Start inside its "
            "support."
        )
    if status == Status.TOO_FEW_LABELS:
        likelihood = objective.start.likelihood
        which = objective.noise.lacks_labels(search.local.noise).argmax()
        parameter = likelihood.noise_parameters[which]
        if not (terms.noise_rows[..., which] > 0).any():
            return InputError(
                f"{type(likelihood).__name__}.noise must rise with the noise parameter "
                f"{parameter.name!r}. Write a shape or a precision as its reciprocal."
            )
        return InputError(
            f"{len(terms.mask)} labels leave nothing from which to estimate the "
            f"{parameter.name} once {len(names)} parameters are fitted. State it, as in ",
            stating(likelihood, parameter),
            ", or label more rows.",
        )
    diverging = running_off(search) | _unidentified(objective, search)
    end_point = objective.describe(search.free)
    if status == Status.NO_OPTIMUM:
        cause = (
            "The labels may be perfectly separated or all equal. " if objective.unit_outputs else ""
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


def _check_finite(terms: Labelled, names: Shaped[np.ndarray, " free"]) -> None:
    """Say which quantity is not finite, and at which row."""
    advice, singular = ". Check that row and the starting values.", ~np.isfinite(terms.jacobian)
    refuse_rows(
        (~np.isfinite(terms.output), "f is not finite at ", advice),
        (
            singular,
            f"The gradient by {listing(names[singular.any(axis=(0, 1))])} is not finite at ",
            f". {GRADIENT_ADVICE}",
        ),
        (~np.isfinite(terms.noise_rows), *ZERO_NOISE),
        (
            ~np.isfinite(terms.loss) | ~np.isfinite(terms.rows).all(axis=(1, 2)),
            "The likelihood is not finite at ",
            advice,
        ),
        table="x",
    )


def _suits_float32(candidates: Candidates, y: PerRow, search: Search) -> bool:
    """Whether every float came as float32, and the fit is well enough conditioned to answer in it.

    The root's condition number on unit-norm columns must be under 1,000, and rounding must move the
    estimates by less than 0.01 standard errors.
    """
    columns, root = (
        [leaf for leaf in candidates.columns.leaves if leaf.strides[0]],
        search.local.root,
    )
    return bool(
        all_single([*columns, np.asarray(y)])
        and np.linalg.cond(root / column_norms(root)) < 1e3
        and np.linalg.norm(root @ (search.free * np.finfo(SINGLE).eps)) < 0.01
    )
