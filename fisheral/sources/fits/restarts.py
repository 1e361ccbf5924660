"""Other starting values for a nonlinear fit that explains little, and may be at a wrong optimum.

A scan tries each parameter from a fifth to five times its starting value, and then all of them at
random. It scores a start by the sum of squares that one Gauss-Newton step from there would leave,
which lets amplitudes and phases be anything. Only the most promising starts are searched from.
"""

import jax
import numpy as np

from fisheral.arrays import Array, PyTree, precision
from fisheral.errors import ConvergenceError, Status
from fisheral.linalg.factorization import column_norms
from fisheral.messages import listing
from fisheral.models.model import Model
from fisheral.observations.candidates import Candidates
from fisheral.sources.fits.estimation import Estimation
from fisheral.sources.fits.fisher_scoring import Search
from fisheral.sources.fits.objective import Terms

_MOST_PARAMETERS, _STARTS_A_SCAN, _RANGE, _SCANNED_NUMBERS, _SEARCHES = 16, 128, 5.0, 64, 4

_DECISIVE = 20.0
"""Twice a gain in log likelihood that the best of a thousand starts seldom finds in noise."""

_AS_GOOD = -4.0


def best_optimum(estimation: Estimation, search: Search, rows: Candidates) -> Search:
    """`search`, or one from another start that ends decisively better.

    Raises:
        ConvergenceError: if the fit is no better than a constant, and a distant one is as good.
    """
    model = estimation.start.model
    if model.traits.linear or len(search.free) > _MOST_PARAMETERS:
        return search
    terms = estimation.terms(estimation.at(search.free, search.variance))
    weight = np.where(terms.weight > 0, terms.weight, np.inf)
    working = terms.output - terms.slope / weight**2  # the labels, on the scale of the outputs
    level = np.sum(terms.weight**2 * working, axis=0) / np.sum(terms.weight**2, axis=0)
    left, total = (np.sum((terms.weight * (working - m)) ** 2) for m in (terms.output, level))
    freedom = np.count_nonzero(terms.weight) - search.local.leverage.sum()
    if not (left > total / 2 or left > 2 * freedom + _DECISIVE):
        return search

    def evidence(fall: Array) -> Array:
        """Twice the log likelihood ratio of a fall in χ², measured at the better fit's noise."""
        known = estimation.settings.least_variance is None or freedom < 1
        return fall if known else freedom * np.log(np.maximum(1 + fall / freedom, 1e-9))

    explains_nothing = evidence(total - left) < _DECISIVE
    starts, shares = _scan(estimation, rows, terms, working)
    best, most, rival = search, _DECISIVE, None
    for start, share in zip(starts, shares, strict=True):
        if not explains_nothing and evidence(freedom * (1 / share - 1)) < _DECISIVE:
            break
        other, status = estimation.solve(start, initial_radius=1.0)
        if status != Status.OK:
            continue
        gain = evidence(
            2 * (estimation.evaluate(search.free, other.variance).loss - other.local.loss)
        )
        if gain > most + 1e-3:
            best, most = other, gain
        elif gain > _AS_GOOD and _is_another_curve(estimation, search, other, terms):
            rival = other
    if best is search and explains_nothing and rival is not None:
        names = np.array(model.layout.names)[model.layout.free]
        one, another = (
            listing(f"{name} = {value:.4g}" for name, value in zip(names, own.free, strict=True))
            for own in (search, rival)
        )
        raise ConvergenceError(
            f"The fit explains no more than a constant does, and has several optima: at {one}, "
            f"and about as good at {another}. Start nearer the truth, add bounds or a prior, label "
            "more rows, or use sample_posterior."
        )
    return best


def _is_another_curve(estimation: Estimation, search: Search, other: Search, terms: Terms) -> bool:
    """Whether each lies far outside the other's error bars, and not by a mere symmetry of f."""
    apart = min(
        np.linalg.norm(own.local.root @ (other.free - search.free)) for own in (search, other)
    )
    outputs = estimation.terms(estimation.at(other.free, search.variance)).output
    return bool(apart > 5 and np.linalg.norm(terms.weight * (outputs - terms.output)) > 1)


def _scan(
    estimation: Estimation, rows: Candidates, terms: Terms, working: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The best few starts, each with the share of the sum of squares that it promises to leave."""
    model, settings, values = estimation.start.model, estimation.settings, estimation.start.values
    rng, count, first = np.random.default_rng(0), len(model.layout.free), values[model.layout.free]
    alone = np.eye(count)[:, None] * np.linspace(-1, 1, _STARTS_A_SCAN)[:, None]
    exponents = np.concatenate([alone, rng.uniform(-1, 1, (1, _STARTS_A_SCAN, count))])
    unbounded = np.where(first == 0, _RANGE * exponents, first * _RANGE**exponents)
    starts = np.clip(unbounded, settings.lower, settings.upper)  # (scan, start, parameter)

    size = max(4, _SCANNED_NUMBERS // working.shape[1])
    some = np.sort(rng.permutation(len(working))[:size])
    x, weight = rows.inputs(some, size)[0], terms.weight[some].ravel()

    def promised(scan: np.ndarray) -> np.ndarray:
        points = np.tile(values, (len(scan), 1))
        points[:, model.layout.free] = scan
        with precision(rows.dtype):
            outputs, slopes = (
                np.asarray(part)[:, : len(some)].reshape(len(scan), len(weight), -1)
                for part in _at_each(model, points.astype(rows.dtype), x)
            )
        columns = np.concatenate([slopes, working[some].reshape(-1, 1) - outputs], axis=2)
        return _least_squares(weight[:, None] * columns)

    left = np.array([promised(scan) for scan in starts])
    # Only the bottom of each valley along a scan, so that the searches end in different places.
    beside = np.pad(left[:-1], ((0, 0), (1, 1)), constant_values=np.inf)
    left[:-1][left[:-1] >= np.minimum(beside[:, :-2], beside[:, 2:]) * (1 - 1e-9)] = np.inf
    order = np.argsort(left, axis=None)[:_SEARCHES]
    order = order[np.isfinite(left.flat[order])]
    now = np.sum((weight * (working - terms.output)[some].ravel()) ** 2)
    return starts.reshape(-1, count)[order], left.flat[order] / now


def _least_squares(columns: np.ndarray) -> np.ndarray:
    """For each matrix, roughly what its other columns leave unexplained of the last."""
    scale = column_norms(columns)
    unit = np.nan_to_num(columns / scale[:, None])
    gram = unit.mT @ unit
    ridge = 1e-10 * np.eye(gram.shape[1] - 1)
    explained = gram[:, -1:, :-1] @ np.linalg.solve(gram[:, :-1, :-1] + ridge, gram[:, :-1, -1:])
    left = np.maximum(1 - explained[:, 0, 0], 1e-12) * scale[:, -1] ** 2
    return np.where(np.isfinite(columns).all(axis=(1, 2)), left, np.inf)


@jax.jit(static_argnums=0)
def _at_each(model: Model, points: Array, rows: PyTree) -> tuple[Array, Array]:
    return jax.lax.map(lambda point: jax.vmap(model.linearize, (None, 0))(point, rows), points)
