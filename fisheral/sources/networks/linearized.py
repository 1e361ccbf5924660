"""A trained network as a source, by its gradients: the linearized Laplace approximation.

The network is taken to be linear in its weights, which have a normal prior. With J the Jacobian in
units of that prior, the information is I + Σ J'WJ over the labelled rows, where W is a label's
Fisher weight (MacKay, 1992).
"""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, precision, pytree
from fisheral.errors import ConvergenceError, checked_count
from fisheral.linalg.factorization import invert, qr_update
from fisheral.models.inputs import Leaves
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.likelihoods.categorical import Categorical
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.response import Error, Measurement
from fisheral.sources.dense import check_dimensions
from fisheral.sources.networks.features import Features, NetworkResponse, NetworkSource
from fisheral.sources.networks.network import PerOutput
from fisheral.sources.networks.pilots import DECAY_EPOCHS, cross_validate
from fisheral.sources.networks.sketch import (
    Sketch,
    draw_sketch,
    last_layer_leaves,
    sketched_jacobian,
)
from fisheral.sources.networks.trained import Trained
from fisheral.sources.networks.warm_start import as_given, magnitude, prepare, warm_start
from fisheral.typing import Array, Float, ModelFn, PerRow, PyTree, TableLike


@pytree
@dataclass(frozen=True)
class Gradients(NetworkResponse):
    """The outputs and their sketched Jacobian, in units in which the prior is standard normal.

    For counts, `noise` is the square root of the estimated dispersion less 1.

    Attributes:
        sketch: the projection of the Jacobian.
        varied: the leaves of the parameters by which it is taken.
        draws: for a classifier, 64 draws from the posterior, as deviations from the weights.
    """

    sketch: Sketch
    varied: tuple[int, ...] = field(metadata=STATIC)
    draws: Float[Array, "dimension draw"] | None = None

    @property
    def chunk_size(self) -> int:
        return self.network.chunk_size(self.network.outputs * self.sketch.entries.size)

    @jax.jit
    def features(self, x: Leaves) -> Features:
        output, rows = sketched_jacobian(self.network, self.weights, self.varied, self.sketch, x)
        return Features(output, rows * self.scaling.unit[None, :, None])

    def measure(self, features: Features, error: Error) -> Measurement:
        """For a classifier, the gradient is that of the probability's mean over the posterior.

        Near 0 or 1 a probability has no slope, however uncertain its logit is. By MacKay's (1992)
        approximation, its mean is the probability at the logit divided by √(1 + πv / 8), where v is
        the logit's variance.
        """
        output = features.values * self.scaling.unit + self.scaling.offset
        output = output.reshape(self.network.result_shape)
        variance = self.noise**2 + jnp.ravel(error) ** 2
        measurement = Measurement.of(self.likelihood, output, features.rows, variance)
        if self.draws is None:
            return measurement
        logits = jnp.matmul(features.rows, self.draws.astype(output.dtype), precision="highest")
        if isinstance(self.likelihood, Categorical):  # Only differences between logits count.
            logit_variance = jnp.full(len(logits), 2 * logits.var(axis=0, ddof=1).mean())
        else:
            logit_variance = (logits**2).mean(axis=1)
        shrink = (1 + jnp.pi * logit_variance / 8) ** -0.5
        moderated = Measurement.of(
            self.likelihood, shrink * output.ravel(), shrink[:, None] * features.rows, variance
        )
        return measurement._replace(gradient=moderated.gradient)

    def for_features(self) -> Self:
        return replace(super().for_features(), sketch=jax.tree.map(lambda _: None, self.sketch))


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Linearized(NetworkSource):
    """A network taken as linear in its weights, from `linearize`."""

    gradients: Gradients

    @property
    def scatter(self) -> Float[np.ndarray, "*output"] | None:
        """The noise's standard deviation, one per output; `None` if the likelihood has none."""
        if not isinstance(self.gradients.likelihood, Scattered):
            return None
        return self.in_label_shape(np.array([self.gradients.noise]))[0]

    def predict(self, x: TableLike) -> Float[np.ndarray, " example *output"]:
        """The network's expected labels, or for a classifier its probabilities."""
        return self.in_label_shape(self.trained.predict(self.trained.network.read(x, "x")))

    @property
    def response(self) -> Gradients:
        return self.gradients

    @property
    def factors_are_gradients(self) -> bool:
        return self.gradients.likelihood.is_plain

    def __repr__(self) -> str:
        return (
            f"Linearized network of {self.trained.network.size:,} parameters in "
            f"{self.gradients.sketch.entries.shape[1]} dimensions, from "
            f"{self.trained.examples.size:,} labels"
        )


def linearize(
    module: ModelFn,
    params: PyTree,
    x: TableLike,
    y: PerRow,
    rank: int = 512,
    *,
    last_layer: bool = False,
    likelihood: Likelihood = Gaussian(),
    error: PerRow = None,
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
    untrained = start.network.code.draws_weights
    trained = warm_start(start, module, None, None) if untrained else as_given(start)
    return linearize_trained(trained, rank, last_layer, None)


def linearize_trained(
    trained: Trained, rank: int, last_layer: bool, noise: PerOutput | None
) -> Linearized:
    """Sketch the gradients at every labelled row, and sum their information.

    Args:
        trained: the network and its labelled rows.
        rank, last_layer: as for `linearize`.
        noise: its root mean squared error on unseen rows, or `None` to estimate that if needed.
    """
    network, recipe, likelihood = trained.network, trained.recipe, trained.recipe.likelihood
    leaves = jax.tree.leaves(trained.weights.params)
    varied = last_layer_leaves(network) if last_layer else tuple(range(len(leaves)))
    training_prior = None if trained.came_trained else trained.prior_widths
    widths = jax.tree.leaves(training_prior) or [magnitude(leaf) for leaf in leaves]
    scales = np.concatenate([np.full(leaves[i].size, widths[i]) for i in varied])
    check_dimensions(min(checked_count(rank, "rank", 1), len(scales)), "dimensions in rank")
    sketch = draw_sketch(scales, rank, np.random.default_rng(recipe.seed))
    gradients = Gradients(
        trained.weights,
        trained.scaling,
        np.zeros(network.outputs),
        network,
        likelihood,
        sketch,
        varied,
    )
    features = Linearized(trained, gradients).evaluate(trained.examples.x, "x")

    if recipe.scatter is not None:
        gradients = replace(gradients, noise=np.array(recipe.scatter))
    elif isinstance(likelihood, Scattered) or likelihood.estimates_dispersion:
        noise = _unseen_error(trained, np.asarray(features.rows)) if noise is None else noise
        if not isinstance(likelihood, Scattered):
            dispersion = noise**2 / np.maximum(trained.examples.observed.mean(axis=0), 1e-30)
            noise = np.sqrt(np.maximum(dispersion - 1, 0))
        gradients = replace(gradients, noise=noise)

    prior = Linearized(trained, gradients)
    with precision():
        source = prior.with_pending(prior.labelled(features))
    if not trained.classifies:
        return source
    whiten = invert(np.asarray(source.root, np.float64))[0]
    draws = whiten @ np.random.default_rng(recipe.seed).normal(size=(len(whiten), 64))
    return replace(source, gradients=replace(gradients, draws=draws))


def _unseen_error(
    trained: Trained, rows: Float[np.ndarray, "example output dimension"]
) -> PerOutput:
    """Estimate the scatter on unseen rows, given the labelled rows' sketched gradients.

    The network's own residuals are only a lower limit, since it may have memorised the labels.
    """
    examples, likelihood = trained.examples, trained.recipe.likelihood
    in_sample = examples.scatter(likelihood, trained.predict(examples.x))
    if (
        isinstance(likelihood, Scattered)
        and ((left_out := _leave_one_out_scatter(trained, rows)) <= 1.25 * in_sample).all()
    ):
        return np.maximum(left_out, in_sample)
    # The gradients have learnt from every label too, so now only training again can tell.
    decay_epochs = DECAY_EPOCHS[-1] if trained.came_trained else float(trained.decay_epochs)
    pilot = cross_validate(trained, decay_epochs)
    if not np.isfinite(pilot.predictions).all():
        raise ConvergenceError(
            "The network may have memorised its labels, and the copies that would show its error "
            "on unseen rows diverged. Give the likelihood a scatter or a dispersion."
        )
    return np.maximum(examples.take(pilot.rows).scatter(likelihood, pilot.predictions), in_sample)


def _leave_one_out_scatter(
    trained: Trained, rows: Float[np.ndarray, "example output dimension"]
) -> PerOutput:
    """Estimate the scatter by a ridge regression of the labels on the gradients.

    A row's leave-one-out residual is its residual over 1 − h, where h is its leverage. The scatter
    also weighs the rows, so the regression is done three times. A large table is subsampled to
    8,192 labels.
    """
    size = max(64, 8192 // rows.shape[1])
    sample = np.random.default_rng(0).permutation(len(rows))[:size]
    examples, rows = trained.examples.take(sample), rows[sample].astype(np.float64)
    y = examples.observed - trained.scaling.offset
    scatter = examples.spread / 4
    for _ in range(3):
        noise = np.hypot(scatter, examples.error)
        weighted = rows / noise[..., None]
        whitened = weighted @ invert(qr_update(np.eye(rows.shape[2])[None], weighted[:, None]))[0]
        residuals = y - noise * (whitened @ np.tensordot(y / noise, whitened, 2))
        residuals /= np.maximum(1 - (whitened**2).sum(axis=2), 1e-9)
        scatter = examples.scatter(trained.recipe.likelihood, examples.observed - residuals)
    return scatter
