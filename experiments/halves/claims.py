"""The paper's smaller results, each beside a simulation of it."""

import numpy as np

import fisheral as fal
from experiments.run import script

ROWS, FOLDS, BATCHES = 640, 10, 20


def correlation(a, b):
    return np.corrcoef(a, b)[0, 1]


def ensemble_weights(rng, count):
    """Section 2.1."""
    rho, size = 0.5, 10
    members = rho**0.5 * rng.normal(size=(count, 1)) + (1 - rho) ** 0.5 * rng.normal(
        size=(count, size)
    )
    yield (
        "Eq. 6: variance of 10 members at ρ = 0.5",
        rho + (1 - rho) / size,
        members.mean(axis=1).var(),
    )
    spreads = np.array([1.0, 2.0, 3.0])
    covariance = np.outer(spreads, spreads) * (0.3 + 0.7 * np.eye(3))
    members = rng.multivariate_normal(np.zeros(3), covariance, count)
    weights = np.linalg.solve(covariance, np.ones(3))
    # The best weights, found without the formula: regress one member on its gaps to the others.
    found = np.linalg.lstsq(members[:, :1] - members[:, 1:], members[:, 0])[0]
    yield (
        "best weight of the first of 3 unequal members",
        weights[0] / weights.sum(),
        1 - found.sum(),
    )
    yield (
        "their least variance, 1 / 1'U⁻¹1",
        1 / weights.sum(),
        (members @ weights / weights.sum()).var(),
    )


def resampling(rng, count):
    """Sections 2.2 and 3.3, for the mean of skewed labels."""
    y = rng.exponential(size=(count, ROWS))
    folds = y.reshape(count, FOLDS, -1).mean(axis=2)
    without = (folds.sum(axis=1, keepdims=True) - folds) / (FOLDS - 1)
    yield (
        "correlation of two of 10 folds' models",
        (FOLDS - 2) / (FOLDS - 1),
        correlation(*without.T[:2]),
    )
    for rate in (1, 2):
        means = (np.average(y, 1, rng.poisson(rate, y.shape)) for _ in range(2))
        yield (
            f"Eq. 7: correlation of two {rate}x bootstraps",
            rate / (1 + rate),
            correlation(*means),
        )
    for part in (ROWS // 2, ROWS * 9 // 10):
        gap = np.mean((y[:, :part].mean(axis=1) - y.mean(axis=1)) ** 2)
        yield f"jackknife factor for {part / ROWS:.0%} of the rows", ROWS / part - 1, gap * ROWS


def half_samples(rng, count):
    """Section 3.4 and Appendix A."""
    for shards, bits in ((32, 2), (64, 2.5), (128, 3), (512, 4)):
        y = rng.normal(size=(count, shards))
        contrasts = y @ fal.orthogonal_array(shards) / shards**0.5
        estimates = (contrasts**2).mean(axis=1)
        if shards == 64:
            yield "correlation of two contrasts", 0, correlation(*contrasts.T[:2])
            yield "Eq. 19: estimated over true variance", 1, estimates.mean()
            halves = rng.permuted(fal.orthogonal_array(shards), axis=0)
            random = ((y @ halves) ** 2).mean(axis=1) / shards
            yield (
                "efficiency of OA(64) over 63 random halves, for that",
                2,
                random.var() / estimates.var(),
            )
        low, high = np.sqrt(np.quantile(estimates, [0.025, 0.975]))
        yield f"bits of precision from OA({shards})", bits, -np.log2((high - low) / 2)


def results(count):
    """Each claim's name, its value in theory, and ours with its standard error."""
    rng = np.random.default_rng(0)
    for section in (ensemble_weights, resampling, half_samples):
        for batches in zip(*(section(rng, count // BATCHES) for _ in range(BATCHES)), strict=True):
            values = np.array([value for _, _, value in batches])
            yield *batches[0][:2], values.mean(), values.std(ddof=1) / BATCHES**0.5


def main(run):
    print("| claim | theory | simulated |\n| --- | --- | --- |")
    for name, claimed, value, spread in results(run.size(100_000, 4000)):
        print(f"| {name} | {claimed:.3g} | {value:.3f} ± {spread:.3f} |")


if __name__ == "__main__":
    script(main)
