"""The ways in which a model may be wrong, and how much of each its residuals show.

In units of its noise, a label is taken to be the model, plus a smooth departure √ρ·r'w, plus an
error of the variance 1 − h + h·(its leverage over the pool's mean leverage). The coefficients w are
standard normal, and the features r have a mean square of 1 over the pool. The model cannot imitate
any feature there, so the departure is exactly what a fit to the whole pool would leave unexplained.

The constants were chosen on the tuning half of the tables in `experiments/robust`.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fisheral.arrays import identity_like, namespace
from fisheral.linalg import lapack
from fisheral.typing import Array, Float, Scalar, Square

_SIZES = np.array([0, 0.03, 0.1, 0.3, 1, 3])
_SIZE_PRIOR = np.array([0.4, 0.1, 0.15, 0.15, 0.12, 0.08])
_SHARES, _SHARE_PRIOR = np.array([0, 0.3, 0.7]), np.array([0.4, 0.4, 0.2])
"""The values that ρ and h may take, and their prior probabilities."""

_PRIOR_FREEDOM = 2
"""How many residuals' worth of belief there is that the labels vary as much as the model says."""

_FREQUENCIES, _BANDWIDTH = 32, 1.0
"""The number of random frequencies, and their root mean square in inverse standard deviations."""

_MOST_PRODUCTS = 48
_LEAST_SHARE = 1e-6
"""A feature fades out once the model leaves less than this share of its mean square unexplained."""

Inputs = Float[Array, "example input"]
Weights = Float[Array, " example"]
ByRow = Float[Array, "example row _"]


class Allowance(NamedTuple):
    """The estimates of ρ and h, and of the factor by which all variances exceed the model's."""

    size: Scalar
    share: Scalar
    scale: Scalar


def features(inputs: Inputs, errors: Weights, rows: ByRow, weights: Weights) -> ByRow:
    """Build the features of a smooth departure, none of which depends on any units.

    One set holds the standardised inputs with their squares and products, which grow where the pool
    thins out. The other holds random Fourier features (Rahimi and Recht, 2007) of the inputs'
    ranks, which bend where it is dense. Each set has a mean square of ½.

    Args:
        inputs: the columns that the model reads.
        errors: each example's quoted error, whose rank counts as one more input.
        rows: the model's information rows, in coordinates that make them about orthonormal.
        weights: each example's share of the pool. They sum to 1.

    Returns:
        The features of each information row. The rows of one label depart independently.
    """
    xp, dtype = namespace(inputs, rows), rows.dtype
    columns = xp.concatenate([errors[:, None], inputs], axis=1)
    ranks = xp.stack([_mid_ranks(column, weights) for column in columns.T], axis=1)
    ranks = _standardised(ranks, weights).astype(dtype)
    scores = xp.concatenate([ranks[:, :1], _standardised(inputs, weights).astype(dtype)], axis=1)
    left, right = _pairs(scores.shape[1])
    with_ones = xp.concatenate([xp.ones_like(scores[:, :1]), scores], axis=1)

    # A constant input, such as an intercept's column, must not shift the others' frequencies.
    varies = xp.any(ranks, axis=0)
    places = xp.pad(xp.cumsum(varies[1:]), (1, 0))
    frequencies = xp.asarray(_latin_hypercube(len(varies)), dtype)[places] * varies[:, None]
    size = xp.maximum((frequencies**2).sum(axis=0).mean(), xp.finfo(dtype).tiny) ** 0.5
    phases = ranks @ frequencies * (_BANDWIDTH / size)
    waves = xp.concatenate([xp.cos(phases), xp.sin(phases)], axis=1) * ranks.any()
    sets = with_ones[:, left] * with_ones[:, right], waves
    return xp.concatenate([_unexplained(one, rows, weights) for one in sets], axis=2) * 0.5**0.5


def pool_coefficients(
    rows: Float[Array, "*block example row dimension"], values: ByRow, weights: Weights
) -> Float[Array, "*block dimension _"]:
    """Regress `values` on about orthonormal information rows, by weighted least squares."""
    flat_shape = *rows.shape[:-3], -1, rows.shape[-1]
    weighted = (rows * weights.reshape(*(1,) * (rows.ndim - 3), -1, 1, 1)).reshape(flat_shape).mT
    whiten = lapack.inverse_cholesky(steadied(weighted @ rows.reshape(flat_shape)))
    values = values.reshape(*(1,) * (rows.ndim - 3), -1, values.shape[-1])
    return whiten.mT @ (whiten @ (weighted @ values))


def relative_leverages(rows: ByRow, weights: Weights) -> Weights:
    """Return each example's leverage in the pool, over the pool's mean leverage."""
    xp, flat = namespace(rows), rows.reshape(-1, rows.shape[-1])
    information = (rows * weights[:, None, None]).reshape(flat.shape).T @ flat
    whitened = flat @ lapack.inverse_cholesky(steadied(information)).T
    leverages = (whitened**2).reshape(len(rows), -1).sum(axis=1)
    return leverages / xp.maximum(leverages @ weights, xp.finfo(rows.dtype).tiny)


def learned_allowance(
    rows: ByRow,
    features: ByRow,
    residuals: Float[Array, "example row"],
    leverages: Weights,
    prior: Square,
    size: float | None,
) -> Allowance:
    """Estimate ρ, h and the scale by their posterior means under the restricted likelihood.

    The model's parameters, w and the scale are integrated out in closed form. With the Cholesky
    factor of the penalised cross products of [rows, features, residuals], the last pivot gives the
    residual sum of squares, and the others give the determinant (Bates and others, 2015).

    Args:
        rows, features: those of the labelled examples, which are zero for padding.
        residuals: their residuals, in units of the noise.
        leverages: their `relative_leverages`, which are 1 for padding.
        prior: the information that does not come from those rows.
        size: the value of ρ, or `None` to estimate it.
    """
    xp, dtype = namespace(rows, features), rows.dtype
    sizes, size_prior = (_SIZES, _SIZE_PRIOR) if size is None else (np.array([size]), np.ones(1))
    sizes, shares = sizes.astype(dtype), _SHARES.astype(dtype)
    width, count = rows.shape[-1], features.shape[-1]
    columns = xp.concatenate([rows, features, residuals[..., None]], axis=2)
    variances = 1 + shares[:, None] * (leverages[None] - 1)
    flat = columns.reshape(1, -1, columns.shape[-1])
    products = (flat / xp.repeat(variances, rows.shape[1], axis=1)[..., None]).mT @ flat

    scales = np.ones((len(sizes), columns.shape[-1]), dtype)
    scales[:, width:-1] = sizes[:, None] ** 0.5
    penalty = np.diag(np.repeat([0, 1, 1], [width, count, 1])).astype(dtype)
    penalty = penalty + xp.pad(steadied(prior), (0, count + 1))
    scaled = products[None] * (scales[:, :, None] * scales[:, None])[:, None]
    pivots = xp.diagonal(lapack.cholesky(scaled + penalty[None, None]), axis1=2, axis2=3) ** 2
    # A noise level that was fitted to these labels already includes the departures.
    has_labels = flat.any()
    prior_scale = 1 / (1 + sizes[:, None] * has_labels)
    squares = xp.maximum(pivots[..., -1] - 1, 0) + _PRIOR_FREEDOM * prior_scale

    information = flat[0, :, :width].T @ flat[0, :, :width]
    whiten = lapack.inverse_cholesky(steadied(information + prior))
    freedom = flat[0].any(axis=1).sum().astype(dtype) - xp.trace(whiten @ information @ whiten.T)
    freedom = _PRIOR_FREEDOM + xp.maximum(freedom, 0)
    deviance = xp.log(pivots[..., :-1]).sum(axis=2) + freedom * xp.log(squares)
    deviance -= _PRIOR_FREEDOM * xp.log(prior_scale)
    deviance += rows.shape[1] * xp.log(variances).sum(axis=1)[None]
    posterior = np.outer(size_prior, _SHARE_PRIOR).astype(dtype) * xp.exp(
        (deviance.min() - deviance) / 2
    )
    posterior /= posterior.sum()
    return Allowance(
        posterior.sum(axis=1) @ sizes,
        posterior.sum(axis=0) @ shares,
        (posterior * squares).sum() / freedom,
    )


def steadied(matrices: Square) -> Square:
    """Add to the diagonal what rounding may have taken from matrices of about unit size."""
    xp = namespace(matrices)
    largest = xp.diagonal(matrices, axis1=-2, axis2=-1).max(axis=-1)[..., None, None]
    rounding = xp.finfo(matrices.dtype).eps ** 0.75
    return matrices + rounding * (1 + largest) * identity_like(matrices)


def _mid_ranks(values: Weights, weights: Weights) -> Weights:
    """Return the pool's share below each value, with half of those that equal it."""
    xp = namespace(values, weights)
    order = xp.argsort(values)
    below = xp.pad(xp.cumsum(weights[order]), (1, 0))
    first, last = (xp.searchsorted(values[order], values, side) for side in ("left", "right"))
    return (below[first] + below[last]) / 2


def _standardised(columns: Inputs, weights: Weights) -> Inputs:
    """Give each column a mean of 0 and a variance of 1 over the pool. A constant becomes 0."""
    xp = namespace(columns, weights)
    shifted = columns - columns[xp.argmax(weights)][None]  # so that a constant is exactly 0
    centred = shifted - (weights @ shifted)[None]
    variances = weights @ centred**2
    return centred * ((variances > 0) / xp.sqrt(xp.where(variances > 0, variances, 1)))[None]


def _latin_hypercube(count: int) -> Float[np.ndarray, "input frequency"]:
    """Return standard normal frequencies, of which each input has one from every stratum."""
    quantiles = [NormalDist().inv_cdf((i + 0.5) / _FREQUENCIES) for i in range(_FREQUENCIES)]
    return np.array([np.random.default_rng(i).permutation(quantiles) for i in range(count)])


def _pairs(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose the products of two of (1, inputs): all of them, or the squares and some others."""
    left, right = (side[1:] for side in np.triu_indices(1 + count))
    order = np.random.default_rng(0).permutation(len(left))
    order = order[np.argsort(left[order] != right[order], kind="stable")][:_MOST_PRODUCTS]
    return left[order], right[order]


def _unexplained(values: Inputs, rows: ByRow, weights: Weights) -> ByRow:
    """Give each row of a label its own features, remove the model's part, and scale the rest."""
    xp, (_, height, _), count = namespace(values, rows), rows.shape, values.shape[1]
    # Shifts and random signs make the rows' departures about independent, with no more features.
    shifted = (np.arange(height)[:, None] + np.arange(count)) % count
    signs = np.random.default_rng(0).choice([-1, 1], (1, height, count)).astype(rows.dtype)
    values = values[:, shifted] * signs
    left = values - rows @ pool_coefficients(rows, values, weights)[None]
    before, after = (weights @ (part**2).mean(axis=1) for part in (values, left))
    scale = 1 / xp.where(before > 0, after + _LEAST_SHARE * before, 1)
    return left * xp.sqrt(scale / xp.maximum(scale @ after, 1))[None, None]
