"""Whether a network that came trained owes its small residuals to other rows, or to these."""

from functools import partial

import jax
import numpy as np

from fisheral.design.arrays import Array
from fisheral.sources.inputs import Leaves
from fisheral.sources.networks import sketch
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.network import Network
from fisheral.sources.networks.pilots import optimism
from fisheral.sources.networks.trained import Pilot, Trained

_MOST_ROWS = 1024


def knows_more(trained: Trained, pilot: Pilot) -> bool:
    """Whether it far outdoes a pilot, with residuals that show no trace of a fit to these rows.

    A doubtful case counts as fitted, since trusting memorised labels is the worse mistake.
    """
    examples = trained.examples
    if not 8 <= examples.size <= _MOST_ROWS:
        return False
    predictions = trained.predict(examples.x)
    if len(pilot.rows) and optimism(trained, pilot, predictions).mean() < 1.6:
        return False
    residuals = examples.observed - predictions
    size = np.sqrt((residuals**2).mean(axis=0))
    if (size < 1e-4 * examples.spread).any():  # nothing is left but rounding
        return False
    # A classifier that has read the labels errs less often than its probabilities say.
    if trained.classifies and (residuals**2).sum() < 0.7 * (predictions * (1 - predictions)).sum():
        return False
    return _is_white(trained, residuals, np.hypot(size, examples.error))


def _is_white(trained: Trained, residuals: np.ndarray, noise: np.ndarray) -> bool:
    """Whether the residuals are about as large along all principal components of the gradients.

    Training removes them along the leading components first, and its jitter lies in the very first.
    """
    network, size = trained.network, trained.examples.size
    leaves, widths = map(jax.tree.leaves, (trained.weights.params, trained.magnitudes))
    scales = np.repeat(widths, [leaf.size for leaf in leaves])
    folding = sketch.Sketch.of(scales, 2 * size, np.random.default_rng(trained.recipe.seed))
    chunk = min(64, network.chunk_size(network.outputs * folding.entries.size))
    with jax.enable_x64(False):
        slopes = [
            _slopes(network, trained.weights, folding, rows)
            for _, rows in network.chunks(trained.examples.x, trained.scaling, chunk)
        ]
    weighted = (np.concatenate(slopes)[:size] / noise[..., None]).reshape(size, -1)
    components = np.linalg.eigh(weighted @ weighted.T)[1][:, ::-1]
    parts = np.array_split(components.T @ (residuals / noise), 4)
    quarters = np.sqrt([np.mean(part**2) for part in parts])
    return bool(quarters[:2].min() > 0.6 * quarters[2:].mean() > 0.15 * quarters[0])


@partial(jax.jit, static_argnums=0)
def _slopes(network: Network, weights: Weights, folding: sketch.Sketch, x: Leaves) -> Array:
    moving = tuple(range(len(jax.tree.leaves(weights.params))))
    return sketch.sketched(network, weights, moving, folding, x)[1]
