"""`information_gain`: what a batch is expected to tell, in the three terms of one identity."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import entr, logsumexp

from fisheral.design import lapack
from fisheral.design.arrays import Array, one_host_thread, parts, precision
from fisheral.design.eligible import Eligible
from fisheral.design.mixtures import resolvable
from fisheral.errors import InputError, checked_count
from fisheral.selection.call import check_source
from fisheral.sources.base import Source
from fisheral.sources.bayes.hyperparameters import label_moments
from fisheral.sources.bayes.kernel import Kernel
from fisheral.sources.bayes.posterior import thinned
from fisheral.sources.bayes.process import BLOCKS, GaussianProcess, Known, Sites
from fisheral.sources.binding import DOUBLE
from fisheral.strategies.bald import joint_gain
from fisheral.strategies.request import Request

_DRAWS, _LABELS_A_DRAW = 256, 16


class InformationGain(float):
    """The predictive gain in nats, as a number that also holds its parts.

    Attributes:
        predictive: what the labels tell of the function.
        parameter: what they tell of the target, or of a Gaussian process's hyperparameters.
        conditional: what they tell of the function once those are known. It is the difference.
        stderr: the Monte Carlo error of the first two given the draws, where labels were sampled.
    """

    predictive: float
    parameter: float
    conditional: float
    stderr: float

    def __new__(cls, parameter: float, conditional: float = 0.0, stderr: float = 0.0) -> Self:
        self = super().__new__(cls, parameter + conditional)
        self.predictive, self.stderr = float(self), float(stderr)
        self.parameter, self.conditional = float(parameter), float(conditional)
        return self

    def __repr__(self) -> str:
        return (
            f"{self.predictive:.4g} nats: {self.parameter:.4g} about the parameters, "
            f"{self.conditional:.4g} given them"
        )


def information_gain(
    source: Source,
    batch: Any,
    error: Any = None,
    *,
    target: Any = None,
    x_error: Any = None,
    seed: int = 0,
) -> InformationGain:
    """The joint expected information gain from labelling all of `batch`.

    Args:
        source: any source. Without draws, the gain is half the rise in the log determinant.
        batch: one candidate or many, in the pool's format.
        error, x_error: as for `select`.
        target: as for `select`. Without one, a parametric source's whole gain is about parameters.
        seed: for the Monte Carlo estimate with sampled hyperparameters.
    """
    check_source(source)
    with precision(), one_host_thread():
        goal = None if target is None else source.target(target, DOUBLE)
        if isinstance(source, GaussianProcess):
            rng = np.random.default_rng(checked_count(seed, "seed"))
            return _of_process(source, source.sites(batch, error, "batch", x_error), rng)
        source, rows = source.candidates(batch, error, "batch", None, x_error)
        request = Request(
            source, rows, rows, 0, None, Eligible(rows.size), np.empty(0, int), False, 0
        )
        if request.start is not None:
            raise InputError(
                "The source leaves some parameters undetermined, so any label on them gains "
                "without bound. Give it a prior."
            )
        whole = joint_gain(request)
        part = whole if goal is None else min(whole, joint_gain(replace(request, target=goal)))
        return InformationGain(part, whole - part)


def _of_process(source: GaussianProcess, sites: Sites, rng: np.random.Generator) -> InformationGain:
    values, scatters = thinned(source.values, _DRAWS), thinned(source.scatters, _DRAWS)
    means, whitens, conditional = [], [], []
    for own in zip(parts(values, BLOCKS), parts(scatters, BLOCKS), strict=True):
        process = (
            source if len(values) == 1 else GaussianProcess.of(source.kernel, source.known, *own)
        )
        process.require_noise(sites, "batch")
        means += list(process.moments(sites.x, "batch")[0])
        covariance, scale = (
            process.covariance(sites.x, sites.x),
            process.noise(sites.error)[:, None] ** -0.5,
        )
        sizes, directions = np.linalg.eigh(covariance * scale * scale.mT)
        sizes = np.maximum(sizes, 0)
        conditional += list(np.log1p(sizes).sum(axis=1) / 2)
        whitens += list(directions.mT * scale / np.sqrt(1 + sizes)[..., None])
    if len(values) == 1:
        return InformationGain(0.0, conditional[0])
    normals = np.array(means), np.array(whitens)
    parameter, stderr = (
        _by_quadrature(*normals) if len(sites.error) == 1 else _by_sampling(*normals, rng)
    )
    if parameter > resolvable(len(values)):
        parameter, stderr = max(parameter, _by_curvature(source, sites)), np.nan
    return InformationGain(parameter, np.mean(conditional), stderr)


def _by_quadrature(means: np.ndarray, whitens: np.ndarray) -> tuple[float, float]:
    """A mixture's entropy less its components' mean entropy, on nodes that suit each of them."""
    means, spreads = means[:, 0], 1 / abs(whitens[:, 0, 0])
    nodes = np.sort(means + spreads * np.linspace(-8, 8, 41)[:, None], axis=None)
    densities = np.exp(-np.square((nodes[:, None] - means) / spreads) / 2) / spreads
    integrand = entr(densities.mean(axis=1)) - entr(densities).mean(axis=1)
    return np.trapezoid(integrand, nodes) / np.sqrt(2 * np.pi), 0.0


def _by_sampling(
    means: np.ndarray, whitens: np.ndarray, rng: np.random.Generator
) -> tuple[float, float]:
    """The same, as how far sampled labels move the weights of the draws."""
    count, size = means.shape
    noise = np.linalg.solve(whitens, rng.normal(size=(count, size, _LABELS_A_DRAW)))
    labels = (means[:, None] + noise.mT).reshape(-1, size)
    logs = [
        -np.square((labels - m) @ w.T).sum(axis=1) / 2 for m, w in zip(means, whitens, strict=True)
    ]
    logs = np.array(logs) + np.linalg.slogdet(whitens)[1][:, None]
    gains = np.log(count) - entr(np.exp(logs - logsumexp(logs, axis=0))).sum(axis=0)
    return gains.mean(), gains.std() / np.sqrt(len(gains))


def _by_curvature(source: GaussianProcess, sites: Sites) -> float:
    """½ log det(I + ΣF), with Σ the draws' covariance and F the batch's Fisher information."""
    draws = np.column_stack([source.values, source.scatters])
    total = 0.0
    for known, sign in ((source.given(sites).known, 1), (source.known, -1)):
        total = total + sign * np.array(
            [_fisher(source.kernel, known, v) for v in thinned(draws, BLOCKS)]
        )
    return np.linalg.slogdet(np.eye(draws.shape[1]) + np.cov(draws.T) @ total)[1].mean() / 2


@jax.jit(static_argnums=0)
def _fisher(kernel: Kernel, known: Known, values: Array) -> Array:
    """The information of these rows' labels about the hyperparameters and the scatter."""
    whiten = lapack.whitening(label_moments(kernel, known, None, values)[0])
    covariance, mean = jax.jacfwd(lambda own: label_moments(kernel, known, None, own))(values)
    covariance, mean = whiten @ jnp.moveaxis(covariance, -1, 0) @ whiten.T, whiten @ mean
    flat = covariance.reshape(len(values), -1)
    return flat @ flat.T / 2 + mean.T @ mean
