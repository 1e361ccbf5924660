"""A network with its weights, units and labelled rows, from which both kinds of source are made."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, pytree
from fisheral.models.inputs import Leaves
from fisheral.observations.candidates import zero_noise_error
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.likelihoods.bernoulli import Bernoulli
from fisheral.observations.likelihoods.categorical import Categorical
from fisheral.runtime.checkpoints import Checkpoint
from fisheral.runtime.tuning import tuning
from fisheral.sources.networks.examples import Examples, is_location_scale
from fisheral.sources.networks.modules import Weights, unflatten_like
from fisheral.sources.networks.network import HostLeaves, Network, PerOutput, Predictions, Scaling
from fisheral.sources.networks.optimizers import Loss, Optimizer, adam
from fisheral.sources.networks.training import Trainer, TrainingData, TrainingRun
from fisheral.typing import Array, Bool, Float, Int, Positions, PyTree

SMALL_TABLE = 60
"""Up to this many labels, a fifth of them is too few to validate a pilot on."""

_CHECKPOINTED = (
    "weights",
    "scaling",
    "scatter",
    "decay_epochs",
    "uninformed",
    "came_trained",
    "pilot",
)
"""The fields that a checkpoint of the warm start holds, in order. `basis` follows if it is set."""


@dataclass(frozen=True)
class Recipe:
    """How to train: the checked arguments of `half_sample`, with `None` for their defaults.

    The likelihood is held without its scatter. `scatter` is that for each output, if it is known.
    """

    likelihood: Likelihood
    scatter: tuple[float, ...] | None
    loss: Loss | None
    optimizer: Optimizer | None
    epochs: int
    warm_epochs: int | None
    batch_size: int | None
    anneal: bool
    seed: int


class Pilot(NamedTuple):
    """Some labelled rows' positions, and their predictions by a network that never saw them."""

    rows: Positions
    predictions: Predictions


NO_PILOT = Pilot(np.empty(0, int), np.empty((0, 0)))


@pytree
@dataclass(frozen=True, eq=False)
class Trained:
    """A network at some stage of its training. Once trained on all rows, it is the warm start.

    Attributes:
        weights: its present weights.
        scaling: the units that it works in.
        examples: the labelled rows.
        scatter: the standard deviation that, with their known errors, weighs the rows in training.
        basis: for a model that `fit` has solved, the matrix that whitens its parameters.
        magnitudes: how large each leaf of the parameters was at the start.
        decay_epochs: the timescale of the weight decay. Without decay, a member would remember from
            the warm start the half that it never reads, and understate the noise and its own error.
        uninformed: weights that know none of the labels, from which pilots start.
        came_trained: whether the user may have fitted the network to these rows, by unknown means.
        network: its code.
        recipe: how to train it.
        pilot: the predictions by which its error on unseen rows is known.
        groups: a code for each row's group. Without groups the codes are −1, or this is `None`.
        table_size: if `examples` pools the tables of several copies, the size of each. Otherwise 0.
    """

    weights: Weights
    scaling: Scaling
    examples: Examples
    scatter: PerOutput
    basis: Float[np.ndarray, "parameter parameter"] | None
    magnitudes: PyTree
    decay_epochs: Float[np.ndarray, ""]
    uninformed: Weights
    came_trained: Bool[np.ndarray, ""]
    network: Network = field(metadata=STATIC)
    recipe: Recipe = field(metadata=STATIC)
    pilot: Pilot = NO_PILOT
    groups: Int[np.ndarray, " example"] | None = None
    table_size: int = 0

    def with_default_optimizer(self) -> "Trained":
        """Return the same network, to be trained as if the user had passed no optimizer."""
        return replace(self, recipe=replace(self.recipe, optimizer=None, anneal=True))

    def restarted(self) -> "Trained":
        """Return the network at its `uninformed` weights.

        An optimizer that was meant for a trained network may not get far from there, so it is
        replaced by the default.
        """
        start = self.with_default_optimizer() if self.came_trained else self
        return replace(start, weights=self.uninformed)

    @property
    def classifies(self) -> bool:
        """Whether the outputs are logits."""
        return isinstance(self.recipe.likelihood, Bernoulli | Categorical)

    @property
    def is_standardized(self) -> bool:
        """Whether the network works in other units than the user's."""
        identity = Scaling.identity(self.network)
        return not jax.tree.all(jax.tree.map(np.array_equal, self.scaling, identity))

    @property
    def decays(self) -> bool:
        """Whether the weights decay, as they do under the default optimizer."""
        return self.recipe.optimizer is None and self.basis is None

    @property
    def trainer(self) -> Trainer:
        """The recipe's settings for one step, with the defaults filled in."""
        recipe = self.recipe
        return Trainer(
            self.network,
            recipe.likelihood,
            recipe.loss,
            adam() if recipe.optimizer is None or self.basis is not None else recipe.optimizer,
            recipe.batch_size or 2 ** int(np.clip(np.log2(self.examples.size / 16), 3, 8)),
            recipe.anneal,
        )

    @property
    def warm_epochs(self) -> float:
        """The warm start's epochs: by default as many as make 2,000 steps, from 64 to 256."""
        default = np.clip(2000 * self.trainer.batch_size / self.examples.size, 64, 256)
        return self.recipe.warm_epochs or float(default)

    @property
    def prior_widths(self) -> PyTree:
        """The standard deviation of each leaf's normal prior, or `None` if there is no prior.

        Only a small table of classes or counts gets one. A network fits such a table perfectly, and
        Adam would then drive its logits ever further out. It is 2.5 times as wide as a leaf starts.
        """
        is_small = (self.table_size or self.examples.size) <= SMALL_TABLE
        has_link = not self.recipe.likelihood.is_plain and self.recipe.loss is None
        if self.decays and is_small and has_link:
            return jax.tree.map(lambda size: 2.5 * size, self.magnitudes)
        return None

    def steps(self, rows: float, epochs: float) -> int:
        """Count the steps in so many epochs of so many rows."""
        return int(np.ceil(rows * epochs / self.trainer.batch_size))

    def run_on(
        self, rows: Callable[[], Positions], *seed: int, decay_epochs: float | None = None
    ) -> TrainingRun:
        """Describe the training of a copy on some rows. `seed` is appended to the recipe's."""
        decay_steps = self.steps(self.examples.size, decay_epochs or float(self.decay_epochs))
        decay = 1 / max(32, decay_steps) if self.decays else 0.0
        return TrainingRun(rows, (self.recipe.seed, *seed), decay)

    def loss_units(self) -> tuple[PerOutput, PerOutput]:
        """Return the offset and the unit of the labels that the loss sees.

        They are the network's own if that changes no estimate, and otherwise the user's.
        """
        if self.recipe.loss is None and is_location_scale(self.recipe.likelihood):
            return self.scaling.offset, self.scaling.unit
        return np.zeros_like(self.scaling.offset), np.ones_like(self.scaling.unit)

    def training_data(self) -> TrainingData:
        """Convert the labelled rows to the units of training, in float32.

        The rows are weighted so that the loss is about half a mean squared error in the network's
        units. An optimizer's learning rate then means the same for any scatter.
        """
        examples, scaling, likelihood = self.examples, self.scaling, self.recipe.likelihood
        offset, unit = self.loss_units()
        if examples.weigh_equally(likelihood):
            variance = np.broadcast_to((scaling.unit / unit) ** 2, examples.error.shape)
        else:
            variance = (self.scatter**2 + examples.error**2) / unit**2
            if not variance.all() and is_location_scale(likelihood):
                raise zero_noise_error(variance == 0, "x")
        curvature = (scaling.unit / unit) ** 2 / np.where(variance > 0, variance, np.inf)
        weight = np.full(examples.size, 1 / (curvature.mean() or 1))
        if self.recipe.loss is not None:
            weight *= curvature.mean(axis=1) / np.mean(scaling.unit**2)
        # An optimizer has its own learning rate, but in whitened parameters `adam()` is used.
        rate = 1.0 if self.basis is None else 0.05
        labels = self.table_size or examples.size
        data = TrainingData(
            x=(),
            y=(examples.y - offset) / unit if likelihood.is_plain else examples.y,
            variance=variance * isinstance(likelihood, Scattered),
            weight=weight,
            offset=(scaling.offset - offset) / unit,
            unit=scaling.unit / unit,
            basis=self.basis,
            rates=jax.tree.map(lambda size: size if self.decays else rate, self.magnitudes),
            penalty=jax.tree.map(lambda width: 1 / (labels * width**2), self.prior_widths),
        )
        x = scaling.inputs(examples.x, self.network.inputs)  # Its codes must stay integers.
        return jax.tree.map(np.float32, data)._replace(x=x)

    def train_each(
        self, runs: Sequence[TrainingRun], steps: int, title: str, together: Sequence[range] = ()
    ) -> list["Trained"]:
        """Train one copy of the network for each run, starting from the present weights.

        Args:
            runs: each copy's rows, seed and settings.
            steps: how many steps of the optimizer each copy takes.
            title: the heading of the progress bar.
            together: the runs that share one vectorised program. By default each trains alone.

        Returns:
            The trained copies, in the order of `runs`.
        """
        groups = together or [range(i, i + 1) for i in range(len(runs))]
        data, width = self.training_data(), len(groups[0])
        results = self.trainer.train(self.weights, data, runs, steps, title, width, groups)
        return [
            self.member(stacked, i)
            for group, stacked in zip(groups, results, strict=True)
            for i in range(len(group))
        ]

    def member(self, stacked: Weights, i: int) -> "Trained":
        """Return the network with the weights of copy `i`."""
        return replace(self, weights=jax.tree.map(lambda leaf: leaf[i], stacked))

    def checkpoint(self, folder: str | os.PathLike[str] | None, *more: object) -> Checkpoint:
        """Open the checkpoint of the call that starts from this network and `more` arguments."""

        def code() -> tuple[bytes, bytes, str, Trained]:
            settings = repr(replace(self.recipe, loss=None, optimizer=None))
            step = self.trainer.digest(self.training_data())
            return self.network.identity.digest, step, settings, self

        return Checkpoint.of(folder, (self.examples, self.recipe.seed, more), code)

    def resumed(self, saved: Checkpoint, train: Callable[["Trained"], "Trained"]) -> "Trained":
        """Return `train(self)`, from the checkpoint if it is there, and alike in every process."""

        def compute() -> list[np.ndarray]:
            result = train(self)
            return jax.tree.leaves([getattr(result, name) for name in (*_CHECKPOINTED, "basis")])

        leaves = saved.kept("warm-start", compute)
        template = [getattr(self, name) for name in _CHECKPOINTED]
        basis = leaves.pop() if len(leaves) > len(jax.tree.leaves(template)) else None
        stored = dict(zip(_CHECKPOINTED, unflatten_like(template, leaves), strict=True))
        for name in ("weights", "uninformed"):
            stored[name] = restored(self.weights, jax.tree.leaves(stored[name]))
        return replace(self, basis=basis, **stored)

    @property
    def mean_offset(self) -> PerOutput:
        """The offset that `expected_labels` leaves out, to be added in float64."""
        return self.scaling.offset * self.recipe.likelihood.is_plain

    def predict_members(
        self, members: Weights, x: HostLeaves
    ) -> Iterator[tuple[slice, Float[np.ndarray, "member example output"]]]:
        """Yield the place of each chunk of x, and its expected labels under stacked weights."""
        network, scaling = self.network, self.scaling
        with jax.enable_x64(False):
            on_device = jax.device_put((members, scaling.offset, scaling.unit))

        def compute(rows: Leaves) -> Float[np.ndarray, "example member output"]:
            values = expected_labels(network, self.recipe.likelihood, *on_device, rows)
            return np.asarray(values).swapaxes(0, 1)

        for place, values in network.over_chunks(compute, x, scaling, network.chunk_size()):
            yield place, values.swapaxes(0, 1) + self.mean_offset

    def predict(self, x: HostLeaves) -> Predictions:
        """Compute the expected labels, in the user's units."""
        chunks = self.predict_members(jax.tree.map(lambda leaf: leaf[None], self.weights), x)
        return np.concatenate([values[0] for _, values in chunks])

    def squared_errors(
        self, examples: Examples, predictions: Float[np.ndarray, "*copy example output"]
    ) -> Float[np.ndarray, "*copy example"]:
        """Sum the squared residuals over the outputs, once those are on a common scale."""
        unit = self.examples.spread if self.recipe.likelihood.is_plain else 1
        with np.errstate(all="ignore"):
            return (((examples.observed - predictions) / unit) ** 2).sum(axis=-1)

    def training_errors(self) -> list[Float[np.ndarray, " example"]]:
        """Return the labelled rows' `squared_errors` under this network and under their mean."""
        predictions = self.predict(self.examples.x), self.examples.observed.mean(axis=0)
        return [self.squared_errors(self.examples, prediction) for prediction in predictions]


def restored(template: Weights, leaves: list[np.ndarray]) -> Weights:
    """Give leaves from a checkpoint the structure and the types of the `template`."""
    stored = unflatten_like(template, leaves)
    return jax.tree.map(lambda leaf, model: np.asarray(leaf, model.dtype), stored, template)


def shuffled(weights: Weights, outputs: int, seed: int) -> Weights:
    """Permute the entries of each leaf, which gives weights of the same sizes that know nothing.

    A short vector cannot hold labels, and may hold each output's offset, so it stays as it is.
    """
    rng = np.random.default_rng(seed)

    def permuted(leaf: np.ndarray) -> np.ndarray:
        return rng.permuted(leaf) if leaf.ndim > 1 or leaf.size > max(16, outputs) else leaf

    return Weights(jax.tree.map(permuted, weights.params), weights.state)


@partial(jax.jit, static_argnums=(0, 1))
def expected_labels(
    network: Network,
    likelihood: Likelihood,
    members: Weights,
    offset: Float[Array, " output"],
    unit: Float[Array, " output"],
    x: Leaves,
) -> Float[jax.Array, "member example output"]:
    """Compute each member's expected labels for scaled inputs.

    If the network returns the mean itself, the offset is left out, because adding it in float32
    would blur the small differences between members.
    """

    def of_member(weights: Weights) -> Float[jax.Array, "example output"]:
        output = network.predict(weights, x) * unit[None].astype(jnp.float32)
        if likelihood.is_plain:
            return output
        return jnp.asarray(jax.vmap(likelihood.mean)(output + offset[None].astype(jnp.float32)))

    together = None if tuning().is_host else max(1, 2**28 // (network.footprint * len(x[0])))
    return jax.lax.map(network.with_fast_convolutions(of_member), members, batch_size=together)
