"""Train an ensemble's members, and measure by how much they agree too well.

Members start from the warm start, which has read every label. They agree too well if they remember
the half that they never read, or if they hardly move. A small shortfall in their contrasts is made
up by stretching those. For a large one they are trained again from weights that know no label, and
so have neither fault.
"""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from fisheral.errors import ConvergenceError, InputError
from fisheral.messages import listing
from fisheral.runtime.checkpoints import Checkpoint
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.shards import Shards, orthogonal_array
from fisheral.sources.networks.trained import Trained, restored
from fisheral.sources.networks.training import TrainingRun
from fisheral.sources.networks.warm_start import DIVERGENCE_ADVICE


@dataclass(frozen=True)
class MemberTraining:
    """The job of training the 2(M − 1) members, each on one half of the shards.

    Attributes:
        start: the warm start.
        shards: each labelled row's shard.
        count: M, the number of rows of the orthogonal array.
        saved: where finished members are kept.
    """

    start: Trained
    shards: Shards
    count: int
    saved: Checkpoint

    @property
    def steps(self) -> int:
        """The number of steps that a member takes from the warm start.

        It takes at least 4 an epoch, up to 96 in all. With fewer, the members of a small table
        could neither forget nor reach their own optimum.
        """
        epochs = self.start.recipe.epochs
        steps = self.start.steps(self.start.examples.size / 2, epochs)
        return max(steps, min(96, 4 * epochs))

    def runs(self, start: Trained) -> list[TrainingRun]:
        """Describe the training of each member from `start`."""
        array, size = orthogonal_array(self.count), self.start.examples.size
        return [
            start.run_on(partial(self.shards.half, array, member), 1 + member, size)
            for member in range(2 * (self.count - 1))
        ]

    def train(self, from_scratch: bool) -> Weights:
        """Train the members that the checkpoint lacks, and return all of them, stacked.

        From scratch they start at uninformed weights, and first train for the warm start's epochs.
        """
        start, steps = self.start, self.steps
        if from_scratch:
            if start.came_trained and start.recipe.optimizer is not None:
                self._check_nothing_is_frozen()
            start = start.restarted()
            steps += start.steps(start.examples.size / 2, start.warm_epochs)
        runs, trainer, data = self.runs(start), start.trainer, start.training_data()
        groups = trainer.groups(len(runs), self.saved.parts)
        train = partial(trainer.train, start.weights, data, runs, steps, "members", len(groups[0]))
        leaves = self.saved.stacked("restarted" if from_scratch else "members", groups, train)
        members = restored(start.weights, leaves)
        # Residuals that the warm start may have memorised are no standard for a member.
        self._check(members, trusts_warm_start=not (from_scratch or start.came_trained))
        return members

    def underdispersion(self, members: Weights) -> float:
        """Estimate the factor by which contrasts fall short as members stay near the warm start.

        With weight decay it is 1 / (1 − s), where s is the share of the warm start that the decay
        leaves. That share counts only up to the ninth that the fastest decay leaves, since the
        steps erase what a slower decay keeps.

        Under the user's optimizer, the contrast of the first pair of `members` is compared with
        that of a pair under the default optimizer. It may rightly be smaller by a fifth.
        """
        start, examples = self.start, self.start.examples
        if start.decays:
            share = np.exp(-self.runs(start)[0].decay * self.steps * start.trainer.mean_schedule)
            return float(1 / (1 - min(share, 1 / 9)))

        def contrast_size(pair: list[Trained]) -> np.ndarray:
            first, second = (member.predict(examples.x) for member in pair)
            return np.sqrt(np.mean(((first - second) / examples.spread) ** 2))

        def under_default_optimizer() -> list[np.ndarray]:
            default = start.with_default_optimizer()
            return [contrast_size(default.train_each(self.runs(default)[:2], self.steps, "pilot"))]

        actual = contrast_size([start.member(members, i) for i in range(2)])
        (reference,) = self.saved.kept("contrast", under_default_optimizer)
        return float(np.fmax(1, reference / (1.2 * actual + 1e-30)))

    def _check(self, members: Weights, trusts_warm_start: bool) -> None:
        """Refuse members whose error is far above the warm start's and near that of a constant.

        Each error is a sum of squares over the half that the member has read.
        """
        start, shards, array = self.start, self.shards.numbers, orthogonal_array(self.count)
        reads_shard = np.stack([array.T > 0, array.T < 0], axis=1).reshape(-1, self.count)
        errors = np.zeros(len(reads_shard))
        for place, predictions in start.predict_members(members, start.examples.x):
            squares = start.squared_errors(start.examples.take(place), predictions)
            errors += squares.sum(axis=1, where=reads_shard[:, shards[place]])
        warm, constant = (
            reads_shard @ np.bincount(shards, squares, self.count)
            for squares in start.training_errors()
        )
        warm = warm if trusts_warm_start else np.maximum(warm, constant)
        # A few labels may lie near the mean by chance.
        constant = np.maximum(constant, constant.mean())
        limit = np.minimum(np.maximum(10 * warm, constant / 2), 1.5 * np.maximum(warm, constant))
        if (lost := np.flatnonzero(~(errors <= limit))).size:
            raise ConvergenceError(
                f"{len(lost)} of {len(errors)} members diverged (numbers {listing(lost)}). The "
                f"first has {errors[lost[0]] / constant[lost[0]]:.3g} times the squared error of "
                f"the labels' mean on its own half. {DIVERGENCE_ADVICE}"
            )

    def _check_nothing_is_frozen(self) -> None:
        """Refuse to restart if the user holds some layers fixed, since those would be lost."""
        moved = self.start.train_each(self.runs(self.start)[:1], 8, "pilot")[0].weights.params
        if any(jax.tree.leaves(jax.tree.map(np.array_equal, moved, self.start.weights.params))):
            raise InputError(
                "The network may have memorised these labels, and members cannot forget them while "
                "the optimizer freezes layers. Pass weights that never saw these labels, with "
                "pretrained=True, or let every layer train."
            )


def most_stretch(trained: Trained) -> float:
    """Return the largest shortfall at which the contrasts still have the right shape.

    A link function distorts them sooner. How a given network was trained is unknown, so a pilot may
    show only part of its shortfall.
    """
    if trained.came_trained:
        return 1.25
    return 3.0 if trained.recipe.likelihood.is_plain else 2.0
