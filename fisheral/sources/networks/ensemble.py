"""A half-sample ensemble as a source.

Each column j of an orthogonal array splits the labelled rows into two halves, and a member is
trained on each. The contrast Δⱼ(x) is half the difference of their predictions, and ΔΔ' / (M − 1)
estimates the covariance of the predictions. This is balanced half-sampling (McCarthy, 1969), as
used in "On Ensembles, I-Optimality, and Active Learning" (J. Stat. Theory Pract. 15:66, 2021).
"""

import os
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import pytree
from fisheral.compat import is_traced
from fisheral.errors import InputError
from fisheral.messages import listing
from fisheral.models.inputs import Leaves
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.response import Error, Measurement
from fisheral.runtime.checkpoints import Checkpoint
from fisheral.runtime.devices import Devices, using
from fisheral.sources.dense import Seen
from fisheral.sources.networks import storage
from fisheral.sources.networks.examples import Examples
from fisheral.sources.networks.features import Features, NetworkResponse, NetworkSource
from fisheral.sources.networks.linearized import Linearized, linearize_trained
from fisheral.sources.networks.members import MemberTraining, most_stretch
from fisheral.sources.networks.modules import Weights, unflatten_like
from fisheral.sources.networks.network import PerOutput, Predictions
from fisheral.sources.networks.optimizers import Loss, Optimizer
from fisheral.sources.networks.pilots import optimism
from fisheral.sources.networks.shards import Shards, group_codes, orthogonal_array
from fisheral.sources.networks.trained import SMALL_TABLE, Trained, expected_labels
from fisheral.sources.networks.warm_start import continued
from fisheral.tables.columns import Columns
from fisheral.typing import Float, Int, ModelFn, PerRow, PyTree, TableLike


@pytree
@dataclass(frozen=True)
class Members(NetworkResponse):
    """The 2(M − 1) networks. Each output is a block, whose factor row is Δ / √(M − 1).

    Attributes:
        balance: for each pair, the factor on its contrast that corrects for unequal halves.
        stretch: for each output, the factor that corrects for members that agree too well.
    """

    balance: Float[np.ndarray, " pair"]
    stretch: PerOutput

    @jax.jit
    def features(self, x: Leaves) -> Features:
        offset, unit = self.scaling.offset, self.scaling.unit
        values = expected_labels(self.network, self.likelihood, self.weights, offset, unit, x)
        weight = self.balance / (2 * len(self.balance) ** 0.5)
        rows = (values[0::2] - values[1::2]) * weight[:, None, None].astype(values.dtype)
        rows = rows * self.stretch[None, None].astype(values.dtype)
        return Features(values.mean(axis=0), rows.transpose(1, 2, 0))

    def measure(self, features: Features, error: Error) -> Measurement:
        mean = features.values + self.scaling.offset * self.likelihood.is_plain
        noise = jnp.hypot(self.noise, jnp.ravel(error))
        if isinstance(self.likelihood, Scattered):
            noise = jnp.asarray(self.likelihood.noise(mean, noise**2))
        rows = features.rows[:, None]
        return Measurement(rows, noise[:, None], mean.reshape(self.network.result_shape), rows)


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Ensemble(NetworkSource):
    """Networks trained on the complementary halves of the labelled rows, from `half_sample`.

    Attributes:
        members: the networks.
        sharding: each labelled row's shard and group.
        held_out: each labelled row's mean prediction by the members that never saw it.
    """

    members: Members
    sharding: Shards
    held_out: Predictions

    @property
    def scatter(self) -> Float[np.ndarray, "*output"]:
        """The noise's standard deviation, one per output, from members that never saw each row."""
        return self.in_label_shape(np.array([self.members.noise]))[0]

    @property
    def residuals(self) -> Float[np.ndarray, " example *output"]:
        """Each label less its prediction by the members that never saw its row."""
        return self.in_label_shape(self.trained.examples.observed - self.held_out)

    @property
    def shards(self) -> Int[np.ndarray, " example"]:
        """Each labelled row's shard, which is its row of the orthogonal array."""
        return self.sharding.numbers.copy()

    def predict(self, x: TableLike) -> Float[np.ndarray, " example *output"]:
        """The members' mean: an expected label, or for a classifier the probabilities."""
        values = self.evaluate(self.trained.network.read(x, "x"), "x").values
        return self.in_label_shape(values + self.trained.mean_offset)

    def contrasts(self, x: TableLike) -> Float[np.ndarray, "example *output pair"]:
        """Δ, half the difference within each of the M − 1 pairs of members."""
        rows = self.evaluate(self.trained.network.read(x, "x"), "x").rows
        rows *= rows.shape[-1] ** 0.5
        return self.in_label_shape(rows)

    def update(
        self,
        x: TableLike,
        y: PerRow,
        error: PerRow = None,
        groups: PerRow = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        mesh: jax.sharding.Mesh | None = None,
    ) -> "Ensemble":
        """Return the ensemble retrained with these labels too, from its warm start.

        Old rows keep their shards. Rows that `condition` added are forgotten. The arguments are
        those of `half_sample`; if that had each row's own shard, pass the new rows' as `groups`.
        """
        old = self.trained
        self.require_errors(error, "x")
        if groups is None and (self.sharding.groups >= 0).any():
            raise InputError("The labelled rows had groups, so x needs them too. Pass groups=.")
        storage.require_code(old.recipe)
        old.network.check_unchanged()
        examples = old.examples.joined(
            Examples.read(old.network, old.recipe.likelihood, x, y, error)
        )
        count = len(self.members.balance) + 1
        codes = group_codes(groups, Columns.of(x, "x"), "groups")
        shards = self.sharding.extended(codes, count, np.random.default_rng(old.recipe.seed))
        start = replace(old, examples=examples, scatter=self.members.noise, groups=shards.groups)
        with using(Devices.of(mesh)):
            saved = start.checkpoint(checkpoint, shards, count)
            return train_ensemble(start.resumed(saved, continued), shards, count, saved)

    def linearize(self, rank: int = 512, *, last_layer: bool = False) -> Linearized:
        """The warm start as a source by its gradients, as from `linearize`, with this noise."""
        return linearize_trained(self.trained, rank, last_layer, self.members.noise)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the labelled rows to a folder, which `Ensemble.load` reads.

        Raises:
            InputError: if the save cannot be written, or could not be loaded again. An earlier
                save in that folder is then left as it was.
        """
        storage.save(
            path,
            self.trained,
            shards=self.sharding,
            members=self.members.weights,
            stretch=self.members.stretch,
            noise=self.members.noise,
            root=self.root,
            ordered=jax.tree.map(lambda part: part[len(self.held_out) :], self.seen),
        )

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        module: ModelFn,
        params: PyTree = None,
        *,
        likelihood: Likelihood | None = None,
        optimizer: Optimizer | None = None,
        loss: Loss | None = None,
    ) -> "Ensemble":
        """Read what `save` wrote. Code is never stored, so pass the same module or function.

        Args:
            params: needed only if a function's parameters are of a type of your own, such as an
                Equinox module. They give the form, and the values come from the save.
            likelihood: needed only if it was a class of your own.
            optimizer: with `loss`, needed only by `update`, and only if they were your own.
        """
        trained, parts = storage.load(path, module, params, likelihood, optimizer, loss)
        weights = unflatten_like(trained.weights, parts["members"])
        ensemble, features = _uncalibrated(trained, Shards(*parts["shards"]), weights)
        if "least_scatter" in parts:  # Format 1 holds only this lower limit of the noise.
            estimate, least = ensemble._held_out_noise(), parts["least_scatter"][0]
            parts["stretch"] = [np.maximum(1, least / np.where(estimate, estimate, 1))]
            parts["noise"] = [np.maximum(estimate, least)]
        ensemble = ensemble._calibrated(features, parts["stretch"][0], parts["noise"][0])
        root = parts["root"][0] if "root" in parts else None
        return replace(ensemble, root=root, seen=Seen(*parts["ordered"]).joined(ensemble.seen))

    @property
    def response(self) -> Members:
        return self.members

    def __repr__(self) -> str:
        if is_traced(self):
            return "Ensemble"
        pairs, trained = len(self.members.balance), self.trained
        return (
            f"Ensemble of {2 * pairs} members by OA({pairs + 1}), from {trained.examples.size:,} "
            f"labels\n  {trained.network.size:,} parameters each, "
            f"{type(trained.recipe.likelihood).__name__}\n"
            f"  scatter {listing(f'{s:.4g}' for s in self.members.noise)}"
        )

    def _held_out_noise(self, factor: PerOutput | float = 1.0) -> PerOutput:
        """The known scatter, or else its estimate from the held-out residuals times `factor`."""
        examples, recipe = self.trained.examples, self.trained.recipe
        predictions = self.held_out + (factor - 1) * (self.held_out - examples.observed)
        return np.array(recipe.scatter or examples.scatter(recipe.likelihood, predictions))

    def _calibrated(self, features: Features, stretch: PerOutput, noise: PerOutput) -> "Ensemble":
        """Finish the results of `_uncalibrated`, of which `features` is stretched in place."""
        ensemble = replace(self, members=replace(self.members, stretch=stretch, noise=noise))
        np.asarray(features.rows)[...] *= stretch[:, None]
        return replace(ensemble, seen=Seen.of(ensemble.labelled(features)))


def train_ensemble(trained: Trained, shards: Shards, count: int, saved: Checkpoint) -> Ensemble:
    """Train members from the warm start, and again from scratch if those agree far too well.

    Args:
        trained: the warm start.
        shards: each labelled row's shard.
        count: M, the number of rows of the orthogonal array.
        saved: where finished members are kept.
    """
    job = MemberTraining(trained, shards, count, saved)
    # The members of a solved model reach their own optimum, and so remember nothing.
    is_solved = trained.basis is not None
    if not is_solved and trained.examples.size > SMALL_TABLE and len(trained.pilot.rows):
        ensemble, features = _uncalibrated(trained, shards, job.train(from_scratch=False))
        # What members remember of the warm start shrinks their contrasts and residuals alike.
        remembered = optimism(trained, ensemble.held_out)
        stretch = np.maximum(remembered, job.underdispersion(ensemble.members.weights))
        if stretch.max() <= most_stretch(trained):
            return ensemble._calibrated(features, stretch, ensemble._held_out_noise(remembered))
    ensemble, features = _uncalibrated(trained, shards, job.train(from_scratch=not is_solved))
    return ensemble._calibrated(features, ensemble.members.stretch, ensemble._held_out_noise())


def _uncalibrated(trained: Trained, shards: Shards, weights: Weights) -> tuple[Ensemble, Features]:
    """Return an ensemble that still lacks its noise and stretch, and the labelled rows' features.

    If a row has the sign sⱼ in column j, the member of that pair which never read it predicts the
    pair's mean less sⱼΔⱼ. So its held-out prediction is the members' mean less the mean of sⱼΔⱼ.
    """
    pairs, outputs = len(jax.tree.leaves(weights)[0]) // 2, trained.network.outputs
    array = orthogonal_array(pairs + 1)
    members = Members(
        weights,
        trained.scaling,
        np.zeros(outputs),
        trained.network,
        trained.recipe.likelihood,
        shards.balance(array),
        stretch=np.ones(outputs),
    )
    ensemble = Ensemble(trained, members, shards, held_out=trained.examples.observed)
    features = ensemble.evaluate(trained.examples.x, "x")
    factors = 1 / (members.balance * pairs**0.5)
    pull = np.einsum("nop,np,p->no", features.rows, array[shards.numbers], factors)
    return replace(ensemble, held_out=features.values - pull + trained.mean_offset), features
