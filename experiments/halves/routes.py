"""Ways to choose a batch for a network. Each takes (ensemble, pool, n, error)."""

from functools import lru_cache

import numpy as np

import fisheral as fal

GREEDY = fal.IOptimal(refine=False)


@lru_cache(maxsize=2)
def linearized(ensemble, last_layer=False):
    return ensemble.linearize(last_layer=last_layer)


def on_gradients(strategy, last_layer=False):
    return lambda ensemble, pool, n, error: fal.select(
        linearized(ensemble, last_layer), pool, n, error=error, strategy=strategy
    )


def as_printed(ensemble, pool, n, error):
    """The paper's Algorithm 2, whose noise variance is 1 in the labels' own units."""
    return fal.select(fal.Factors(1.0), ensemble.factors(pool), n, strategy=GREEDY)


def with_noise(factor):
    """The noise's standard deviation times a factor. A large one shrinks each pick's effect."""
    return lambda ensemble, pool, n, error: fal.select(
        fal.Factors(factor * ensemble.scatter), ensemble.factors(pool), n, strategy=GREEDY
    )


def shrunk(share):
    """The covariance moved toward its diagonal, whose part a label then tells of no other row."""

    def route(ensemble, pool, n, error):
        own = np.sqrt(share) * ensemble.stderr(pool)
        z = np.sqrt(1 - share) * ensemble.factors(pool)
        return fal.select(fal.Factors(ensemble.scatter), z, n, error=own, strategy=GREEDY)

    return route


def _posterior_rows(ensemble, pool):
    source = linearized(ensemble)
    return source.factors(pool)[:, 0, 0] @ np.linalg.inv(source.root[0]).astype(np.float32)


def both(share, strategy=GREEDY):
    """The ensemble's covariance, with a share of it replaced by that of the gradients."""

    def route(ensemble, pool, n, error):
        z, slopes = ensemble.factors(pool)[:, 0, 0], _posterior_rows(ensemble, pool)
        slopes *= np.linalg.norm(z) / np.linalg.norm(slopes)
        rows = np.hstack([(1 - share) ** 0.5 * z, share**0.5 * slopes])
        return fal.select(fal.Factors(ensemble.scatter), rows, n, strategy=strategy)

    return route


def gradients_with_ensemble_sizes(ensemble, pool, n, error):
    """The gradients' correlations, and the ensemble's standard errors."""
    slopes = _posterior_rows(ensemble, pool)
    slopes *= (ensemble.stderr(pool) / np.linalg.norm(slopes, axis=1))[:, None]
    return fal.select(fal.Factors(ensemble.scatter), slopes, n, strategy=GREEDY)


def local_noise(power):
    """Noise that rises with a row's standard error, since noisy regions move the members most."""

    def route(ensemble, pool, n, error):
        stderr = ensemble.stderr(pool)
        noise = ensemble.scatter * (stderr / np.sqrt(np.mean(stderr**2))) ** power
        return fal.select(fal.Factors(0.0), ensemble.factors(pool), n, error=noise, strategy=GREEDY)

    return route


# The spacing rules and BAIT get sketched gradients, on which their authors found them best.
BASELINES = {
    "top variance": fal.MaxVariance(diverse=False),
    "CoreSet": on_gradients(fal.CoreSet()),
    "BAIT": on_gradients(fal.Bait()),
    "LCMD": on_gradients(fal.Lcmd()),
}
CONTENDERS = {
    "ensemble": GREEDY,
    "ensemble, exchange": fal.IOptimal(),
    "ensemble, noise x 0.5": with_noise(0.5),
    "ensemble, noise x 2": with_noise(2),
    "ensemble, shrunk by 0.3": shrunk(0.3),
    "ensemble, local noise": local_noise(0.5),
    "gradients": on_gradients(GREEDY),
    "last layer": on_gradients(GREEDY, last_layer=True),
    "both, 0.3 gradients": both(0.3),
    "both, exchange": both(0.3, fal.IOptimal()),
    "gradients, ensemble's sizes": gradients_with_ensemble_sizes,
}
