"""A half-sample ensemble as a source."""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import STATIC, Array, pytree
from fisheral.design.checkpoints import Checkpoint
from fisheral.design.devices import Devices, using
from fisheral.errors import ConvergenceError, InputError
from fisheral.messages import listing
from fisheral.sources.base import Seen
from fisheral.sources.inputs import Leaves
from fisheral.sources.likelihoods.base import Likelihood, Scattered
from fisheral.sources.networks import storage
from fisheral.sources.networks.examples import Examples
from fisheral.sources.networks.features import Features, NetworkSource, Staged
from fisheral.sources.networks.linearized import Linearized
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.network import Network, Scaling
from fisheral.sources.networks.shards import Shards, group_codes, orthogonal_array
from fisheral.sources.networks.trained import Trained, expected
from fisheral.sources.networks.warm_start import DIVERGENCE_ADVICE, continued
from fisheral.sources.response import Measurement
from fisheral.tables.columns import Columns


@pytree
@dataclass(frozen=True)
class Members(Staged):
    """The 2(M − 1) networks. Each output is a block, and z is its contrasts over √(M − 1)."""

    weights: Weights | None
    scaling: Scaling
    balance: Array
    stretch: Array  # for each output
    noise: Array
    network: Network = field(metadata=STATIC)
    likelihood: Likelihood = field(metadata=STATIC)

    @jax.jit
    def features(self, x: Leaves) -> Features:
        scaling = self.scaling
        return self.paired(
            expected(self.network, self.likelihood, self.weights, scaling.offset, scaling.unit, x)
        )

    def paired(self, values: Array) -> Features:
        """From each member's (example, output) values."""
        weight = self.balance / (2 * len(self.balance) ** 0.5)
        rows = (values[0::2] - values[1::2]) * weight[:, None, None].astype(values.dtype)
        rows = rows * self.stretch[None, None].astype(values.dtype)
        return Features(values.mean(axis=0), rows.transpose(1, 2, 0))

    def measure(self, features: Features, error: Array) -> Measurement:
        mean = features.values + self.scaling.offset * self.likelihood.is_plain
        noise = jnp.hypot(self.noise, jnp.ravel(error))
        if isinstance(self.likelihood, Scattered):
            noise = self.likelihood.noise(mean, noise**2)
        rows = features.rows[:, None]
        return Measurement(rows, noise[:, None], mean.reshape(self.network.result_shape), rows)

    def light(self) -> "Members":
        return replace(self, weights=None)


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Ensemble(NetworkSource):
    """Networks trained on the complementary halves of the labelled rows, from `half_sample`."""

    members: Members
    sharding: Shards
    held_out: Array  # each labelled row's prediction by the members that never saw it

    @classmethod
    def train(cls, trained: Trained, shards: Shards, count: int, saved: Checkpoint) -> "Ensemble":
        array, size = orthogonal_array(count), trained.examples.size
        lanes = [
            trained.lane(partial(shards.half, array, member), 1 + member, size)
            for member in range(2 * (count - 1))
        ]
        steps = trained.steps(size / 2, trained.recipe.epochs)
        groups = trained.trainer.groups(len(lanes), saved.parts)
        train = partial(trained.copies, lanes, steps, "members", width=len(groups[0]))
        weights = trained.like(saved.stacked("members", groups, train))
        return cls.of(trained, shards, weights)

    @classmethod
    def of(cls, trained: Trained, shards: Shards, weights: Weights) -> "Ensemble":
        """From trained members: judge each on its own half, and predict the other half."""
        examples, recipe = trained.examples, trained.recipe
        count = len(jax.tree.leaves(weights)[0])
        array = orthogonal_array(count // 2 + 1)
        members = Members(
            weights,
            trained.scaling,
            shards.balance(array),
            np.ones(trained.network.outputs),
            None,
            trained.network,
            recipe.likelihood,
        )
        halves = np.stack([array.T > 0, array.T < 0], axis=1).reshape(count, -1)
        squares, held_out, chunks = np.zeros(count), np.empty_like(examples.observed), []
        for which, values in trained.values(weights, examples.x):
            own, means = halves[:, shards.numbers[which]], values + trained.shift
            with np.errstate(all="ignore"):
                squares += np.where(own, trained.squares(examples.take(which), means), 0).sum(
                    axis=1
                )
                held_out[which] = np.where(own[..., None], 0, means).sum(axis=0) / (count // 2)
                chunks.append((which, members.paired(values)))
        _check_members(
            squares,
            *(halves @ np.bincount(shards.numbers, e, len(array)) for e in trained.errors()),
        )
        noise = recipe.scatter or examples.scatter(recipe.likelihood, held_out)
        # What members remember of the warm start shrinks their contrasts and residuals alike.
        stretch = np.maximum(1, trained.least_scatter / np.where(noise, noise, 1))
        members = replace(members, stretch=stretch, noise=stretch * noise)
        ensemble, features = (
            cls(trained, members, shards, held_out),
            Features.gathered(chunks, examples.size, "x"),
        )
        features.rows[...] *= stretch[:, None]
        labelled = ensemble.labelled(features)
        return replace(ensemble, seen=Seen.of(labelled))

    @property
    def scatter(self) -> Any:
        """The noise's standard deviation, one per output, from members that never saw each row."""
        return self.shaped(np.array(self.members.noise)[None])[0]

    @property
    def residuals(self) -> np.ndarray:
        """Each label less its prediction by the members that never saw its row."""
        return self.shaped(self.trained.examples.observed - self.held_out)

    @property
    def shards(self) -> np.ndarray:
        """Each labelled row's shard, which is its row of the orthogonal array."""
        return self.sharding.numbers.copy()

    def predict(self, x: Any) -> np.ndarray:
        """The members' mean: an expected label, or for a classifier the probabilities."""
        return self.shaped(self._features(x).values + self.trained.shift)

    def contrasts(self, x: Any) -> np.ndarray:
        """Δ, half the difference within each pair of members, as (example, [output,] M − 1)."""
        rows = self._features(x).rows
        rows *= rows.shape[-1] ** 0.5
        return self.shaped(rows, rows.shape[-1])

    def update(
        self,
        x: Any,
        y: Any,
        error: Any = None,
        groups: Any = None,
        *,
        checkpoint: Any = None,
        mesh: Any = None,
    ) -> "Ensemble":
        """The ensemble retrained with these labels too, from its warm start.

        Old rows keep their shards. Rows that `condition` added are forgotten. The arguments are
        those of `half_sample`; if that had each row's own shard, pass the new rows' as `groups`.
        """
        old = self.trained
        self.require_errors(error, "x")
        if groups is None and (self.sharding.groups >= 0).any():
            raise InputError("The labelled rows had groups, so x needs them too. Pass groups=.")
        storage.require_code(old.recipe)
        old.network.check_unchanged()
        added = Examples.of(old.network, old.recipe.likelihood, x, y, error)
        start = replace(old, examples=old.examples.joined(added), scatter=self.members.noise)
        count, rng = len(self.members.balance) + 1, np.random.default_rng(old.recipe.seed)
        shards = self.sharding.extended(
            group_codes(groups, Columns.of(x, "x"), "groups"), count, rng
        )
        with using(Devices.of(mesh)):
            saved = start.checkpoint(checkpoint, shards, count)
            return Ensemble.train(start.warmed(saved, continued), shards, count, saved)

    def linearize(self, rank: int = 512, *, last_layer: bool = False) -> Linearized:
        """The warm start as a source by its gradients, as from `linearize`, with this noise."""
        return Linearized.of(self.trained, rank, last_layer, self.members.noise)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the labelled rows to a folder, which `Ensemble.load` reads."""
        assert self.members.weights is not None
        ordered = self.seen and Seen(*(part[len(self.held_out) :] for part in self.seen))
        storage.save(path, self.trained, self.sharding, self.members.weights, self.root, ordered)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        module: Any,
        *,
        likelihood: Likelihood | None = None,
        optimizer: Any = None,
        loss: Any = None,
    ) -> "Ensemble":
        """Read what `save` wrote. Code is never stored, so pass the same module or function.

        Args:
            likelihood: needed only if it was a class of your own.
            optimizer: with `loss`, needed only by `update`, and only if they were your own.
        """
        trained, shards, weights, root, ordered = storage.load(
            path, module, likelihood, optimizer, loss
        )
        ensemble = cls.of(trained, shards, weights)
        return replace(ensemble, root=root, seen=ordered.joined(ensemble.seen))

    @property
    def response(self) -> Members:
        return self.members

    def __repr__(self) -> str:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
            return "Ensemble"
        count, trained = len(self.members.balance), self.trained
        return (
            f"Ensemble of {2 * count} members by OA({count + 1}), from {trained.examples.size:,} "
            f"labels\n  {trained.network.size:,} parameters each, "
            f"{type(trained.recipe.likelihood).__name__}\n"
            f"  scatter {listing(f'{s:.4g}' for s in self.members.noise)}"
        )

    def _features(self, x: Any) -> Features:
        return self.evaluate(self.trained.network.read(x, "x"), "x")


def _check_members(own: np.ndarray, warm: np.ndarray, constant: np.ndarray) -> None:
    """On its own half, a member must not end both far behind the warm start and near the mean."""
    limit = np.minimum(np.maximum(10 * warm, constant / 2), 1.5 * np.maximum(warm, constant))
    if (lost := np.flatnonzero(~(own <= limit + 1e-6 * constant.max()))).size:
        raise ConvergenceError(
            f"{len(lost)} of {len(own)} members diverged (numbers {listing(lost)}). The first has "
            f"{own[lost[0]] / warm[lost[0]]:.3g} times the warm start's squared error on its own "
            f"half. {DIVERGENCE_ADVICE}"
        )
