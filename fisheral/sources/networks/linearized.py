"""A trained network as a source, by its gradients."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, Array, PyTree, precision, pytree
from fisheral.errors import ConvergenceError, checked_count
from fisheral.linalg.factorization import invert, qr_update
from fisheral.models.inputs import Leaves
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.likelihoods.categorical import Categorical
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.response import Measurement
from fisheral.sources.base import check_dimensions
from fisheral.sources.networks import sketch
from fisheral.sources.networks.features import Features, NetworkSource, Staged
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.network import Network, Scaling
from fisheral.sources.networks.pilots import MEMORIES, cross_validated
from fisheral.sources.networks.trained import Trained
from fisheral.sources.networks.warm_start import as_given, magnitude, prepare, warm_start

_ROWS_FOR_SCATTER = 8192
_DRAWS = 64


@pytree
@dataclass(frozen=True)
class Slopes(Staged):
    """The output and its sketched Jacobian, in units in which the prior is the identity.

    Attributes:
        noise: the scatter, or for counts the root of the estimated dispersion less 1.
        draws: for a classifier, draws from the posterior about the weights, as (dimension, draw).
    """

    weights: Weights | None
    sketch: sketch.Sketch | None
    scaling: Scaling
    noise: Array
    moving: tuple[int, ...] = field(metadata=STATIC)
    network: Network = field(metadata=STATIC)
    likelihood: Likelihood = field(metadata=STATIC)
    draws: Array | None = None

    @property
    def chunk_size(self) -> int:
        assert self.sketch is not None
        return self.network.chunk_size(self.network.outputs * self.sketch.entries.size)

    @jax.jit
    def features(self, x: Leaves) -> Features:
        assert self.weights is not None
        assert self.sketch is not None
        output, rows = sketch.sketched(self.network, self.weights, self.moving, self.sketch, x)
        return Features(output, rows * self.scaling.unit[None, :, None])

    def measure(self, features: Features, error: Array) -> Measurement:
        output = features.values * self.scaling.unit + self.scaling.offset
        variance = self.noise**2 + jnp.ravel(error) ** 2
        output = output.reshape(self.network.result_shape)
        found = Measurement.of(self.likelihood, output, features.rows, variance)
        if self.draws is None:
            return found
        # Near 0 or 1 a probability has no slope, however doubtful its logit. So take the slope of
        # its mean over the posterior, which by MacKay's approximation has a shrunken logit.
        logits = jnp.matmul(features.rows, self.draws.astype(output.dtype), precision="highest")
        if isinstance(self.likelihood, Categorical):  # only differences between logits count
            doubt = jnp.full(len(logits), 2 * logits.var(axis=0, ddof=1).mean())
        else:
            doubt = (logits**2).mean(axis=1)
        shrink = (1 + jnp.pi * doubt / 8) ** -0.5
        moderated = shrink * output.ravel(), shrink[:, None] * features.rows
        return found._replace(
            gradient=Measurement.of(self.likelihood, *moderated, variance).gradient
        )

    def light(self) -> "Slopes":
        return replace(self, weights=None, sketch=None)


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Linearized(NetworkSource):
    """A network taken as linear in its weights, from `linearize`."""

    slopes: Slopes

    @classmethod
    def of(cls, trained: Trained, rank: int, last_layer: bool, noise: Array | None) -> "Linearized":
        network, recipe = trained.network, trained.recipe
        leaves = jax.tree.leaves(trained.weights.params)
        moving = sketch.last_layer(network) if last_layer else tuple(range(len(leaves)))
        prior = None if trained.came_trained else trained.prior_widths
        widths = jax.tree.leaves(prior) or [magnitude(leaf) for leaf in leaves]
        scales = np.concatenate([np.full(leaves[i].size, widths[i]) for i in moving])
        check_dimensions(min(checked_count(rank, "rank", 1), len(scales)), "dimensions in rank")
        slopes = Slopes(
            trained.weights,
            sketch.Sketch.of(scales, rank, np.random.default_rng(recipe.seed)),
            trained.scaling,
            np.zeros(network.outputs),
            moving,
            network,
            recipe.likelihood,
        )
        features = cls(trained, slopes).evaluate(trained.examples.x, "x")
        if isinstance(recipe.likelihood, Scattered):
            noise = recipe.scatter or (_scatter(trained, features.rows) if noise is None else noise)
            slopes = replace(slopes, noise=np.array(noise))
        elif recipe.likelihood.estimates_dispersion:
            noise = _scatter(trained, features.rows) if noise is None else noise
            dispersion = noise**2 / np.maximum(trained.examples.observed.mean(axis=0), 1e-30)
            slopes = replace(slopes, noise=np.sqrt(np.maximum(dispersion - 1, 0)))
        blank = cls(trained, slopes)
        with precision():
            source = blank.ordered(blank.labelled(features))
        if not trained.classifies:
            return source
        whiten = invert(np.asarray(source.root, np.float64))[0]
        draws = whiten @ np.random.default_rng(recipe.seed).normal(size=(len(whiten), _DRAWS))
        return replace(source, slopes=replace(slopes, draws=draws))

    @property
    def scatter(self) -> Any:
        """The noise's standard deviation, one per output; `None` if the likelihood has none."""
        if not isinstance(self.slopes.likelihood, Scattered):
            return None
        return self.shaped(np.array(self.slopes.noise)[None])[0]

    def predict(self, x: Any) -> np.ndarray:
        """The network's expected labels, or for a classifier its probabilities."""
        return self.shaped(self.trained.predict(self.trained.network.read(x, "x")))

    @property
    def response(self) -> Slopes:
        return self.slopes

    @property
    def plain(self) -> bool:
        return self.slopes.likelihood.is_plain

    def __repr__(self) -> str:
        return (
            f"Linearized network of {self.trained.network.size:,} parameters in "
            f"{np.shape(self.root)[-1]} dimensions, from {self.trained.examples.size:,} labels"
        )


def linearize(
    module: Any,
    params: PyTree,
    x: Any,
    y: Any,
    rank: int = 512,
    *,
    last_layer: bool = False,
    likelihood: Likelihood = Gaussian(),
    error: Any = None,
    seed: int = 0,
) -> Linearized:
    """A trained network as a source, by its gradients. The network itself is not changed.

    Each array of weights gets a normal prior as wide as its own root mean square. If the network
    may have memorised its labels, up to five copies are trained to cross-validate the scatter,
    unless the likelihood gives it. The same goes for the dispersion of counts.

    Args:
        module: a Linen module, an NNX module, or a function `f(params, x)` of one example.
        params: its trained parameters. With `None`, an NNX module's own are used, and a Linen
            module is first trained as `half_sample` trains its warm start.
        x: the examples that it was trained on.
        y: their labels.
        rank: the dimensions that the gradients are sketched to, if there are more parameters.
        last_layer: use only the gradients by the last layer, which are far cheaper.
        likelihood: the labels' distribution.
        error: each row's known standard deviation, as for `fit`.
        seed: for the sketch.
    """
    checked_count(rank, "rank", 1)
    start = prepare(module, params, x, y, error, likelihood, seed=seed)
    untrained = params is None and hasattr(module, "apply")
    trained = warm_start(start, module, None, None) if untrained else as_given(start)
    return Linearized.of(trained, rank, last_layer, None)


def _scatter(trained: Trained, rows: np.ndarray) -> np.ndarray:
    """The error on unseen rows. The network's own residuals may be those of memorised labels."""
    examples, likelihood = trained.examples, trained.recipe.likelihood
    own = examples.scatter(likelihood, trained.predict(examples.x))
    if (
        isinstance(likelihood, Scattered)
        and ((left_out := _left_out(trained, rows)) <= 1.25 * own).all()
    ):
        return np.maximum(left_out, own)
    # The gradients have learnt from every label too, so now only training again can tell.
    pilot = cross_validated(trained, MEMORIES[-1] if trained.came_trained else trained.memory)
    if not np.isfinite(pilot.predictions).all():
        raise ConvergenceError(
            "The network may have memorised its labels, and the copies that would show its error "
            "on unseen rows diverged. Give the likelihood a scatter or a dispersion."
        )
    return np.maximum(examples.take(pilot.rows).scatter(likelihood, pilot.predictions), own)


def _left_out(trained: Trained, rows: np.ndarray) -> np.ndarray:
    """The scatter by leaving each row out of a regression of the labels on the gradients."""
    which = np.random.default_rng(0).permutation(len(rows))[
        : max(64, _ROWS_FOR_SCATTER // rows.shape[1])
    ]
    examples, rows = trained.examples.take(which), rows[which].astype(np.float64)
    y, scatter = examples.observed - trained.scaling.offset, examples.spread / 4
    for _ in range(3):
        noise = np.hypot(scatter, examples.error)
        weighted = rows / noise[..., None]
        whitened = weighted @ invert(qr_update(np.eye(rows.shape[2])[None], weighted[:, None]))[0]
        residuals = y - noise * (whitened @ np.tensordot(y / noise, whitened, 2))
        residuals /= np.maximum(1 - (whitened**2).sum(axis=2), 1e-9)
        scatter = examples.scatter(trained.recipe.likelihood, examples.observed - residuals)
    return scatter
