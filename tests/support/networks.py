"""Small networks and data that several test files share, so that they share compiled code too."""

import numpy as np
from flax import linen as nn

from experiments.halves.networks import Perceptron

SMALL = Perceptron((16,))
BRIEF = {"shards": 8, "batch_size": 16}


def wave(size, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (size, 2))
    return x, np.sin(x[:, 0]) + 0.3 * x[:, 1] ** 2 + noise * rng.normal(size=size)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


class Regularized(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(16)(x))
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


def algorithm_1(contrasts, noise, count, points=None):
    """The paper's, on the C x C covariance of each output. `contrasts` is (C, output, M - 1)."""
    size = len(contrasts)
    everything = contrasts if points is None else np.concatenate([contrasts, points])
    delta = everything.astype(float).swapaxes(0, 1)
    covariance = delta @ delta.mT / (delta.shape[-1])
    noise = np.broadcast_to(np.square(noise), contrasts.shape[:2]).T
    where, picks = slice(None) if points is None else slice(size, None), []
    for _ in range(count):
        total = noise + np.diagonal(covariance, axis1=1, axis2=2)[:, :size]
        gains = ((covariance[:, where, :size] ** 2).sum(axis=1) / total).sum(axis=0)
        gains[picks] = -1
        picks.append(c := gains.argmax())
        column = covariance[:, :, c]
        covariance = covariance - column[:, :, None] * column[:, None] / total[:, c, None, None]
    return picks
