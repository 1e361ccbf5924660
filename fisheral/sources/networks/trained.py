"""A network with its weights, units and labelled rows: what a source of either kind starts from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, Array, PyTree, pytree
from fisheral.models.inputs import Leaves
from fisheral.observations.candidates import zero_noise_error
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.likelihoods.bernoulli import Bernoulli
from fisheral.observations.likelihoods.categorical import Categorical
from fisheral.runtime.checkpoints import Checkpoint
from fisheral.runtime.devices import thread_map
from fisheral.runtime.progress import progress_bar
from fisheral.runtime.tuning import tuning
from fisheral.sources.networks import archive
from fisheral.sources.networks.examples import Examples, has_no_units
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.network import Network, Scaling
from fisheral.sources.networks.optimizers import adam
from fisheral.sources.networks.training import Batches, Lane, Trainer

SMALL_TABLE = 60
"""Up to this many labels, a fifth of them is too few to judge a pilot by."""

_PRIOR_WIDTH = 2.5
_WHITENED_RATE = 0.05
_WARMED = "weights", "scaling", "scatter", "memory", "origin", "came_trained", "pilot"


@dataclass(frozen=True)
class Recipe:
    """How to train. `None` leaves a choice to the size of the network and of the data."""

    likelihood: Likelihood  # without its scatter
    scatter: tuple[float, ...] | None
    loss: Any
    optimizer: Any
    epochs: int
    warm_epochs: int | None
    batch_size: int | None
    anneal: bool
    seed: int


class Pilot(NamedTuple):
    """Some labelled rows' positions, and their predictions by a network that never saw them."""

    rows: Array
    predictions: Array


NO_PILOT = Pilot(np.empty(0, int), np.empty((0, 0)))


@pytree
@dataclass(frozen=True, eq=False)
class Trained:
    """The warm start.

    Attributes:
        scatter: what weighs the rows in training, beside their errors.
        basis: for a model that `fit` has solved, the steps that whiten its parameters.
        magnitudes: how large each leaf of the parameters was at the start.
        memory: over how many epochs weights decay. Without decay, a member would remember from the
            warm start the half that it never reads, and understate the noise and its own error.
        origin: weights that know none of the labels, from which pilots start.
        came_trained: whether the user may have fitted the network to these rows, by unknown means.
        groups: a code for each row's group, or -1 or `None` without groups.
        stands_for: the size of the table that each copy stands for, if that is not `examples`.
    """

    weights: Weights
    scaling: Scaling
    examples: Examples
    scatter: Array
    basis: Array | None
    magnitudes: PyTree
    memory: Array
    origin: Weights
    came_trained: Array
    network: Network = field(metadata=STATIC)
    recipe: Recipe = field(metadata=STATIC)
    pilot: Pilot = NO_PILOT
    groups: Array | None = None
    stands_for: int = 0

    @property
    def afresh(self) -> "Trained":
        """At its origin. An optimizer that is meant for a trained network may not get far there."""
        default = replace(self.recipe, optimizer=None, anneal=True)
        return replace(
            self, weights=self.origin, recipe=default if self.came_trained else self.recipe
        )

    @property
    def labels(self) -> int:
        return self.stands_for or self.examples.size

    @property
    def classifies(self) -> bool:
        return isinstance(self.recipe.likelihood, Bernoulli | Categorical)

    @property
    def trainer(self) -> Trainer:
        recipe = self.recipe
        return Trainer(
            self.network,
            recipe.likelihood,
            recipe.loss,
            adam() if recipe.optimizer is None or self.basis is not None else recipe.optimizer,
            recipe.batch_size or 2 ** int(np.clip(np.log2(self.examples.size / 16), 3, 8)),
            recipe.anneal,
        )

    def steps(self, rows: float, epochs: float) -> int:
        return int(np.ceil(rows * epochs / self.trainer.batch_size))

    @property
    def warm_epochs(self) -> float:
        """The paper's 64, and for a small table as many as make 2,000 steps."""
        if self.recipe.warm_epochs is not None:
            return self.recipe.warm_epochs
        return float(np.clip(2000 * self.trainer.batch_size / self.examples.size, 64, 256))

    @property
    def is_standardized(self) -> bool:
        plain = self.examples.as_written(self.network)
        return not jax.tree.all(jax.tree.map(np.array_equal, self.scaling, plain))

    @property
    def decays(self) -> bool:
        """Whether weights decay, as they do under the default optimizer."""
        return self.recipe.optimizer is None and self.basis is None

    def lane(self, rows: Callable[[], np.ndarray], *seed: int, memory: float | None = None) -> Lane:
        steps = self.steps(self.examples.size, self.memory if memory is None else memory)
        return Lane(rows, (self.recipe.seed, *seed), self.decays / max(32, steps))

    def loss_units(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset and unit in which the loss sees labels: the network's own where it may."""
        if self.recipe.loss is None and has_no_units(self.recipe.likelihood):
            return self.scaling.offset, self.scaling.unit
        return np.zeros_like(self.scaling.offset), np.ones_like(self.scaling.unit)

    def batches(self) -> Batches:
        examples, scaling, likelihood = self.examples, self.scaling, self.recipe.likelihood
        offset, unit = self.loss_units()
        y = (examples.y - offset) / unit if likelihood.is_plain else examples.y
        if examples.weigh_equally(likelihood):
            variance = np.broadcast_to((scaling.unit / unit) ** 2, examples.error.shape)
        else:
            variance = (self.scatter**2 + examples.error**2) / unit**2
            if not variance.all() and has_no_units(likelihood):
                raise zero_noise_error(variance == 0, "x")
        # Scaled to be like half a mean squared error in the network's units, for any optimizer.
        relative = (scaling.unit / unit) ** 2 / np.where(variance > 0, variance, np.inf)
        weight = np.full(examples.size, 1 / (relative.mean() or 1))
        if self.recipe.loss is not None:
            weight *= relative.mean(axis=1) / np.mean(scaling.unit**2)
        plain = 1.0 if self.basis is None else _WHITENED_RATE
        rates = jax.tree.map(lambda size: size if self.decays else plain, self.magnitudes)
        rest = (
            y,
            variance * isinstance(likelihood, Scattered),
            weight,
            (scaling.offset - offset) / unit,
            scaling.unit / unit,
            self.basis,
            rates,
            jax.tree.map(lambda width: 1 / (self.labels * width**2), self.prior_widths),
        )
        return Batches(
            scaling.inputs(examples.x, self.network.inputs), *jax.tree.map(np.float32, rest)
        )

    @property
    def prior_widths(self) -> PyTree:
        """For a small table of classes or counts, each leaf's normal prior. Otherwise `None`.

        A network fits a few of those perfectly, and Adam then drives its logits ever further out.
        """
        recipe, size = self.recipe, self.labels
        if (
            not self.decays
            or recipe.likelihood.is_plain
            or recipe.loss is not None
            or size > SMALL_TABLE
        ):
            return None
        return jax.tree.map(lambda own: _PRIOR_WIDTH * own, self.magnitudes)

    def checkpoint(self, folder: Any, *more: Any) -> Checkpoint:
        """For the run that this start and `more` determine, optimizer and loss included."""

        def code() -> PyTree:
            recipe = repr(replace(self.recipe, loss=None, optimizer=None))
            return self.network.identity.digest, self.trainer.program(self.batches()), recipe, self

        return Checkpoint.of(folder, (self.examples, self.recipe.seed, more), code)

    def like(self, leaves: list[Any]) -> Weights:
        """Leaves from a checkpoint, with the form and types of these weights."""
        found = archive.like(self.weights, leaves)
        return jax.tree.map(lambda leaf, own: np.asarray(leaf, own.dtype), found, self.weights)

    def warmed(self, saved: Checkpoint, train: Callable[["Trained"], "Trained"]) -> "Trained":
        """`train(self)`, from the checkpoint if it is there, and the same in every process."""

        def compute() -> list[Any]:
            done = train(self)
            return jax.tree.leaves(([getattr(done, name) for name in _WARMED], done.basis))

        leaves, form = saved.kept("warm-start", compute), [getattr(self, name) for name in _WARMED]
        basis = leaves.pop() if len(leaves) > len(jax.tree.leaves(form)) else None
        found = dict(zip(_WARMED, archive.like(form, leaves), strict=True))
        found |= {name: self.like(jax.tree.leaves(found[name])) for name in ("weights", "origin")}
        return replace(self, basis=basis, **found)

    def copies(
        self, lanes: Sequence[Lane], steps: int, title: str, groups: Sequence[range], width: int = 0
    ) -> Iterator[Weights]:
        """Train a copy from these weights for each lane of the groups, and yield each group's."""
        with progress_bar(title, sum(map(len, groups)) * steps, "step") as progress:
            yield from self.trainer.run(
                self.weights,
                self.batches(),
                lanes,
                steps,
                groups,
                width or len(groups[0]),
                progress.update,
            )

    def each(self, lanes: Sequence[Lane], steps: int, title: str) -> list["Trained"]:
        """`copies`, for a few lanes."""
        alone = [range(i, i + 1) for i in range(len(lanes))]
        return [
            replace(self, weights=jax.tree.map(lambda leaf: leaf[0], weights))
            for weights in self.copies(lanes, steps, title, alone)
        ]

    def further(self, epochs: float) -> "Trained":
        """After more training on all rows."""
        size = self.examples.size
        lane = self.lane(partial(np.arange, size), 0, size)
        return self.each([lane], self.steps(size, epochs), "warm start")[0]

    @property
    def shift(self) -> np.ndarray:
        """What `expected` leaves out, to be added in float64."""
        return self.scaling.offset * self.recipe.likelihood.is_plain

    def values(self, members: Weights, x: Leaves) -> Iterator[tuple[slice, np.ndarray]]:
        """Each chunk's place, and its `expected` values as (member, example, output)."""
        size = self.network.chunk_size()
        with jax.enable_x64(False):
            fixed = jax.device_put((members, self.scaling.offset, self.scaling.unit))

        def job(chunk: tuple[slice, Leaves]) -> tuple[slice, np.ndarray]:
            which, rows = chunk
            found = expected(self.network, self.recipe.likelihood, *fixed, rows)
            return which, np.asarray(found)[:, : which.stop - which.start]

        return thread_map(job, self.network.chunks(x, self.scaling, size))

    def predict(self, x: Leaves) -> np.ndarray:
        """The expected labels, as (example, output)."""
        alone = jax.tree.map(lambda leaf: leaf[None], self.weights)
        return np.concatenate([part[0] for _, part in self.values(alone, x)]) + self.shift

    def squares(self, examples: Examples, predictions: np.ndarray) -> np.ndarray:
        """Squared residuals, summed over the outputs once those are on one scale."""
        unit = self.examples.spread if self.recipe.likelihood.is_plain else 1
        with np.errstate(all="ignore"):
            return (((examples.observed - predictions) / unit) ** 2).sum(axis=-1)

    def errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Each labelled row's `squares` under this network, and under the labels' mean."""
        examples = self.examples
        guesses = self.predict(examples.x), examples.observed.mean(axis=0)
        return self.squares(examples, guesses[0]), self.squares(examples, guesses[1])


def shuffled(weights: Weights, outputs: int, seed: int) -> Weights:
    """Weights of the same magnitudes that know nothing.

    A short vector cannot hold labels, and may hold each output's offset, so it stays as it is.
    """
    rng = np.random.default_rng(seed)

    def mixed(leaf: np.ndarray) -> np.ndarray:
        return rng.permuted(leaf) if leaf.ndim > 1 or leaf.size > max(16, outputs) else leaf

    return Weights(jax.tree.map(mixed, weights.params), weights.state)


@partial(jax.jit, static_argnums=(0, 1))
def expected(
    network: Network,
    likelihood: Likelihood,
    members: Weights,
    offset: Array,
    unit: Array,
    x: Leaves,
) -> Array:
    """Each member's expected labels. A plain mean lacks its offset, which float32 would blur."""

    def one(weights: Weights) -> Array:
        output = network.predict(weights, x) * unit[None].astype(jnp.float32)
        if likelihood.is_plain:
            return output
        return jax.vmap(likelihood.mean)(output + offset[None].astype(jnp.float32))

    together = 2**28 // (network.footprint * len(x[0]))
    return jax.lax.map(
        network.at_speed(one), members, batch_size=None if tuning().is_host else max(1, together)
    )
