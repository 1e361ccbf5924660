"""A half-sample ensemble as a source."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, Array, PyTree, pytree
from fisheral.compat import is_traced
from fisheral.errors import InputError
from fisheral.messages import listing
from fisheral.models.inputs import Leaves
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.response import Measurement
from fisheral.runtime.checkpoints import Checkpoint
from fisheral.runtime.devices import Devices, using
from fisheral.sources.base import Seen
from fisheral.sources.networks import storage
from fisheral.sources.networks.examples import Examples
from fisheral.sources.networks.features import Features, NetworkSource, Staged
from fisheral.sources.networks.linearized import Linearized
from fisheral.sources.networks.members import (
    can_be_checked,
    check_members,
    from_origin,
    from_warm_start,
    most_stretch,
    sluggishness,
)
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.network import Network, Scaling
from fisheral.sources.networks.pilots import optimism
from fisheral.sources.networks.shards import Shards, group_codes, orthogonal_array
from fisheral.sources.networks.trained import Trained, expected
from fisheral.sources.networks.warm_start import continued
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
            noise = jnp.asarray(self.likelihood.noise(mean, noise**2))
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
        """Train members from the warm start, and from the origin if those agree far too well."""
        arguments = trained, shards, count
        solved = trained.basis is not None  # its members reach their own optimum
        if solved or can_be_checked(trained):
            weights = from_warm_start(*arguments, saved)
            ensemble, features = cls._raw(trained, shards, weights, from_warm=True)
            if solved:
                return ensemble._stretched(features)
            # What members remember of the warm start shrinks their contrasts and residuals alike.
            memory = optimism(trained, trained.pilot, ensemble.held_out)
            stretch = np.maximum(memory, sluggishness(*arguments, weights, saved))
            if stretch.max() <= most_stretch(trained):
                return ensemble._stretched(features, stretch, ensemble._noise_for(memory))
        ensemble, features = cls._raw(trained, shards, from_origin(*arguments, saved))
        return ensemble._stretched(features)

    @classmethod
    def _raw(
        cls, trained: Trained, shards: Shards, weights: Weights, from_warm: bool = False
    ) -> tuple["Ensemble", Features]:
        """Judge each member on its own half, and predict the other. `_stretched` finishes it."""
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
        warm, constant = (
            halves @ np.bincount(shards.numbers, errors, len(array)) for errors in trained.errors()
        )
        # Residuals that the warm start may have memorised are no standard for a member.
        trusted = from_warm and not trained.came_trained
        check_members(squares, warm if trusted else np.maximum(warm, constant), constant)
        features = Features.gathered(chunks, examples.size, "x")
        return cls(trained, members, shards, held_out), features

    def _noise_for(self, stretch: Array = 1.0) -> np.ndarray:
        """The scatter, if the residuals were this much larger."""
        examples, recipe = self.trained.examples, self.trained.recipe
        predictions = self.held_out + (stretch - 1) * (self.held_out - examples.observed)
        return np.array(recipe.scatter or examples.scatter(recipe.likelihood, predictions))

    def _stretched(
        self, features: Features, stretch: Array = None, noise: Array = None
    ) -> "Ensemble":
        """A `_raw` ensemble with its noise, and with its contrasts stretched for each output."""
        stretch = self.members.stretch if stretch is None else stretch
        noise = self._noise_for() if noise is None else noise
        ensemble = replace(self, members=replace(self.members, stretch=stretch, noise=noise))
        features.rows[...] *= stretch[:, None]
        return replace(ensemble, seen=Seen.of(ensemble.labelled(features)))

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
        start = replace(start, groups=shards.groups)
        with using(Devices.of(mesh)):
            saved = start.checkpoint(checkpoint, shards, count)
            return Ensemble.train(start.warmed(saved, continued), shards, count, saved)

    def linearize(self, rank: int = 512, *, last_layer: bool = False) -> Linearized:
        """The warm start as a source by its gradients, as from `linearize`, with this noise."""
        return Linearized.of(self.trained, rank, last_layer, self.members.noise)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the labelled rows to a folder, which `Ensemble.load` reads.

        Raises:
            InputError: if the save cannot be written, or could not be loaded again. An earlier
                save in that folder is then left as it was.
        """
        ordered = self.seen and Seen(*(part[len(self.held_out) :] for part in self.seen))
        members = self.members
        stored = storage.Stored(
            self.trained,
            self.sharding,
            members.weights,
            members.stretch,
            members.noise,
            self.root,
            ordered,
        )
        storage.save(path, stored)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        module: Any,
        params: PyTree = None,
        *,
        likelihood: Likelihood | None = None,
        optimizer: Any = None,
        loss: Any = None,
    ) -> "Ensemble":
        """Read what `save` wrote. Code is never stored, so pass the same module or function.

        Args:
            params: needed only if a function's parameters are of a type of your own, such as an
                Equinox module. They give the form, and the values come from the save.
            likelihood: needed only if it was a class of your own.
            optimizer: with `loss`, needed only by `update`, and only if they were your own.
        """
        stored = storage.load(path, module, params, likelihood, optimizer, loss)
        ensemble, features = cls._raw(stored.trained, stored.shards, stored.members)
        stretch, noise = stored.stretch, stored.noise
        if stretch is None:  # format 1 holds only a lower limit of the noise
            own = ensemble._noise_for()
            stretch, noise = np.maximum(1, noise / np.where(own, own, 1)), np.maximum(own, noise)
        ensemble = ensemble._stretched(features, stretch, noise)
        return replace(ensemble, root=stored.root, seen=stored.ordered.joined(ensemble.seen))

    @property
    def response(self) -> Members:
        return self.members

    def __repr__(self) -> str:
        if is_traced(self):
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
