"""Information rows of fixed length for a Gaussian process, by the Nyström approximation.

For some anchor inputs a with the covariance K, the features of x are W·k(a, x), where W'W is a
generalised inverse of K (Williams and Seeger, 2001). The process is then a linear model with a unit
prior on its weights, which is exact wherever x is an anchor.
"""

import numpy as np

from fisheral.arrays import keep_rows, namespace
from fisheral.information.kernel import CandidateInputs
from fisheral.linalg.factorization import qr_update
from fisheral.linalg.semidefinite import generalised_whitening
from fisheral.observations.response import Measurement
from fisheral.runtime.devices import check_memory
from fisheral.sources.bayes.process import GaussianProcess
from fisheral.sources.dense import Seen
from fisheral.sources.factors import Factors

_ANCHORS = 512


def nystrom(process: GaussianProcess, pool: CandidateInputs) -> tuple[Factors, Measurement]:
    """Approximate a process with up to 512 anchors, drawn from its known rows and the pool.

    Returns:
        The linear model given the known rows, and the pool's measurement under it.
    """
    xp, known, size = namespace(process, pool), process.known, len(pool.error)
    x = tuple(map(xp.concatenate, zip(pool.x, known.x, strict=True)))
    is_padding = xp.concatenate([xp.zeros(size, bool), ~known.mask])
    order = xp.asarray(np.random.default_rng(0).permutation(len(is_padding)))
    chosen = order[xp.argsort(is_padding[order], stable=True)][:_ANCHORS]
    anchors = tuple(leaf[chosen] for leaf in x)
    whiten = generalised_whitening(xp.asarray(process.gram(anchors, anchors)))
    if xp is np:
        check_memory(16 * whiten[..., 0].size * len(is_padding), "Select from fewer rows.")
        pieces = [
            (whiten @ np.asarray(process.gram(anchors, part)))[..., : which.stop - which.start]
            for which, part in process.chunks(x, len(chosen))
        ]
        features, mean = (
            xp.concatenate(pieces, axis=2),
            xp.asarray(process.moments(pool.x, "pool")[0]),
        )
    else:
        features, mean = (
            whiten @ process.gram(anchors, x),
            process.mean(pool.x, process.with_known(pool.x)),
        )
    factors = features.transpose(2, 0, 1)[:, :, None]
    noise = xp.sqrt(process.noise(xp.concatenate([pool.error, known.error]))).T[..., None]
    seen = Seen(factors[size:], keep_rows(known.mask, noise[size:], 1), known.mask)
    rows = keep_rows(known.mask, seen.factors / seen.noise[..., None])
    prior = xp.asarray(Factors().information(factors.shape[1:]), factors.dtype)
    measurement = Measurement(factors[:size], noise[:size], mean.mean(axis=0), factors[:size])
    return Factors(0.0, root=qr_update(prior, rows), seen=seen), measurement
