"""What a batch tells of a Gaussian process, whose hyperparameters may be uncertain."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import entr, logsumexp

from fisheral.arrays import parts
from fisheral.information.kernel import CandidateInputs
from fisheral.linalg import lapack
from fisheral.problems.outcomes import resolvable
from fisheral.sources.bayes.hyperparameters import label_moments
from fisheral.sources.bayes.kernel import Kernel, Values
from fisheral.sources.bayes.posterior import thinned
from fisheral.sources.bayes.process import BLOCKS, GaussianProcess, Known
from fisheral.typing import Float, Square

Means = Float[np.ndarray, "draw pick"]
Whitenings = Float[np.ndarray, "draw pick pick"]
"""For each draw, the W that turns the batch's centred labels into independent standard normals."""

_DRAWS, _LABELS_A_DRAW = 256, 16


def process_gain(
    source: GaussianProcess, batch: CandidateInputs, rng: np.random.Generator
) -> tuple[float, float, float]:
    """Compute a batch's expected information in nats.

    Given the hyperparameters it is ½ log det(I + N⁻¹K), for the batch's noise N and covariance K.
    About the hyperparameters it is the mutual information between their draws and the labels.

    Returns:
        The gain about the hyperparameters, the gain given them, and the Monte Carlo error of the
        first.
    """
    values, scatters = thinned(source.values, _DRAWS), thinned(source.scatters, _DRAWS)
    means, whitens, conditional = [], [], []
    for some in zip(parts(values, BLOCKS), parts(scatters, BLOCKS), strict=True):
        process = (
            source
            if len(values) == 1
            else GaussianProcess.conditioned(source.kernel, source.known, *some)
        )
        process.require_noise(batch, "batch")
        means += list(process.moments(batch.x, "batch")[0])
        covariance = process.covariance(batch.x, batch.x)
        scale = process.noise(batch.error)[:, None] ** -0.5
        eigenvalues, directions = np.linalg.eigh(covariance * scale * scale.mT)
        eigenvalues = np.maximum(eigenvalues, 0)
        conditional += list(np.log1p(eigenvalues).sum(axis=1) / 2)
        whitens += list(directions.mT * scale / np.sqrt(1 + eigenvalues)[..., None])
    if len(values) == 1:
        return 0.0, conditional[0], 0.0
    normals = np.array(means), np.array(whitens)
    parameter, stderr = (
        _by_quadrature(*normals) if len(batch.error) == 1 else _by_sampling(*normals, rng)
    )
    if parameter > resolvable(len(values)):
        parameter, stderr = max(parameter, _by_curvature(source, batch)), np.nan
    return parameter, float(np.mean(conditional)), stderr


def _by_quadrature(means: Means, whitens: Whitenings) -> tuple[float, float]:
    """For one label, integrate the mixture's entropy less the mean entropy of its components."""
    means, spreads = means[:, 0], 1 / abs(whitens[:, 0, 0])
    nodes = np.sort(means + spreads * np.linspace(-8, 8, 41)[:, None], axis=None)
    densities = np.exp(-np.square((nodes[:, None] - means) / spreads) / 2) / spreads
    integrand = entr(densities.mean(axis=1)) - entr(densities).mean(axis=1)
    return np.trapezoid(integrand, nodes) / np.sqrt(2 * np.pi), 0.0


def _by_sampling(
    means: Means, whitens: Whitenings, rng: np.random.Generator
) -> tuple[float, float]:
    """Estimate the same for a batch, as how far sampled labels move the weights of the draws."""
    count, size = means.shape
    noise = np.linalg.solve(whitens, rng.normal(size=(count, size, _LABELS_A_DRAW)))
    labels = (means[:, None] + noise.mT).reshape(-1, size)
    logs = [
        -np.square((labels - m) @ w.T).sum(axis=1) / 2 for m, w in zip(means, whitens, strict=True)
    ]
    logs = np.array(logs) + np.linalg.slogdet(whitens)[1][:, None]
    gains = np.log(count) - entr(np.exp(logs - logsumexp(logs, axis=0))).sum(axis=0)
    return gains.mean(), gains.std() / np.sqrt(len(gains))


def _by_curvature(source: GaussianProcess, batch: CandidateInputs) -> float:
    """Approximate it by ½ log det(I + ΣF), with Σ from the draws and F from the batch."""
    draws = np.column_stack([source.values, source.scatters])
    total = 0.0
    for known, sign in ((source.given(batch).known, 1), (source.known, -1)):
        total = total + sign * np.array(
            [_fisher(source.kernel, known, v) for v in thinned(draws, BLOCKS)]
        )
    return np.linalg.slogdet(np.eye(draws.shape[1]) + np.cov(draws.T) @ total)[1].mean() / 2


@jax.jit(static_argnums=0)
def _fisher(kernel: Kernel, known: Known, values: Values) -> Square:
    """Compute the Fisher information of these labels about the hyperparameters and the scatter."""
    whiten = lapack.whitening(label_moments(kernel, known, None, values)[0])
    covariance, mean = jax.jacfwd(lambda trial: label_moments(kernel, known, None, trial))(values)
    covariance, mean = whiten @ jnp.moveaxis(covariance, -1, 0) @ whiten.T, whiten @ mean
    flat = covariance.reshape(len(values), -1)
    return flat @ flat.T / 2 + mean.T @ mean
