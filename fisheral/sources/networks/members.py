"""Train an ensemble's members, and measure by how much they agree too well.

Members start from the warm start, which has read every label. They agree too well if they remember
the half that they never read, or if they hardly move. A small shortfall is made up by stretching.
For a large one they are trained again from weights that know no label, and so have neither fault.
"""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from fisheral.errors import ConvergenceError, InputError
from fisheral.messages import listing
from fisheral.runtime.checkpoints import Checkpoint
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.shards import Shards, orthogonal_array
from fisheral.sources.networks.trained import SMALL_TABLE, Trained
from fisheral.sources.networks.training import Lane
from fisheral.sources.networks.warm_start import DIVERGENCE_ADVICE

_FEWEST_STEPS = 96
"""With fewer, the members of a small table could neither forget nor reach their own optimum."""


def from_warm_start(trained: Trained, shards: Shards, count: int, saved: Checkpoint) -> Weights:
    """The 2(M − 1) members, for M = `count`."""
    return _trained(trained, shards, count, _steps(trained), saved, "members")


def from_origin(trained: Trained, shards: Shards, count: int, saved: Checkpoint) -> Weights:
    """Members that each go the whole way on their own half, as the warm start did on all rows."""
    if trained.came_trained and trained.recipe.optimizer is not None:
        _check_nothing_is_frozen(trained, _lanes(trained, shards, count)[:2])
    blank = trained.afresh
    steps = blank.steps(blank.examples.size / 2, blank.warm_epochs) + _steps(blank)
    return _trained(blank, shards, count, steps, saved, "restarted")


def can_be_checked(trained: Trained) -> bool:
    """Whether a pilot was judged on enough rows to show what members remember."""
    return trained.examples.size > SMALL_TABLE and len(trained.pilot.rows) > 0


def most_stretch(trained: Trained) -> float:
    """The largest shortfall for which the contrasts keep their shape.

    A link function bends them sooner. How a given network was trained is unknown, so a pilot may
    show only part of its shortfall.
    """
    if trained.came_trained:
        return 1.25
    return 3.0 if trained.recipe.likelihood.is_plain else 2.0


def sluggishness(
    trained: Trained, shards: Shards, count: int, members: Weights, saved: Checkpoint
) -> float:
    """The factor by which contrasts fall short because members stay near the warm start.

    With the default optimizer, that is for the share of the warm start that the decay leaves. It
    counts up to the ninth that the shortest memory leaves, since steps erase what a longer one
    keeps. With another, the first pair is compared with one that the default optimizer trains,
    from which it may rightly differ by a fifth.
    """
    if trained.decays:
        decay = _lanes(trained, shards, count)[0].decay
        left = np.exp(-decay * _steps(trained) * trained.trainer.mean_pace)
        return float(1 / (1 - min(left, 1 / 9)))
    default = replace(trained, recipe=replace(trained.recipe, optimizer=None, anneal=True))
    own = [jax.tree.map(lambda leaf, i=i: leaf[i], members) for i in range(2)]

    def contrast(pair: list[Trained]) -> np.ndarray:
        first, second = (one.predict(trained.examples.x) for one in pair)
        return np.sqrt(np.mean(((first - second) / trained.examples.spread) ** 2))

    def reference() -> list[np.ndarray]:
        lanes = _lanes(default, shards, count)[:2]
        return [contrast(default.each(lanes, _steps(default), "pilot"))]

    found = contrast([replace(trained, weights=weights) for weights in own])
    return float(np.fmax(1, saved.kept("contrast", reference)[0] / (1.2 * found + 1e-30)))


def check_members(own: np.ndarray, warm: np.ndarray, constant: np.ndarray) -> None:
    """On its own half, a member must not end both far behind the warm start and near the mean.

    The arguments are the squared errors on each half: its member's, the warm start's, and that of
    the labels' mean.
    """
    constant = np.maximum(constant, constant.mean())  # a few labels may lie near the mean by chance
    limit = np.minimum(np.maximum(10 * warm, constant / 2), 1.5 * np.maximum(warm, constant))
    if (lost := np.flatnonzero(~(own <= limit))).size:
        raise ConvergenceError(
            f"{len(lost)} of {len(own)} members diverged (numbers {listing(lost)}). The first has "
            f"{own[lost[0]] / constant[lost[0]]:.3g} times the squared error of the labels' mean "
            f"on its own half. {DIVERGENCE_ADVICE}"
        )


def _check_nothing_is_frozen(trained: Trained, lanes: list[Lane]) -> None:
    """Layers that a user holds fixed are meant to be kept, and starting afresh would lose them."""
    moved = trained.each(lanes, 8, "pilot")[0].weights.params
    if any(jax.tree.leaves(jax.tree.map(np.array_equal, moved, trained.weights.params))):
        raise InputError(
            "The network may have memorised these labels, and members cannot forget them while "
            "the optimizer freezes layers. Pass weights that never saw these labels, with "
            "pretrained=True, or let every layer train."
        )


def _steps(trained: Trained) -> int:
    epochs = trained.recipe.epochs
    return max(trained.steps(trained.examples.size / 2, epochs), min(_FEWEST_STEPS, 4 * epochs))


def _lanes(start: Trained, shards: Shards, count: int) -> list[Lane]:
    array, size = orthogonal_array(count), start.examples.size
    return [
        start.lane(partial(shards.half, array, member), 1 + member, size)
        for member in range(2 * (count - 1))
    ]


def _trained(
    start: Trained, shards: Shards, count: int, steps: int, saved: Checkpoint, name: str
) -> Weights:
    lanes = _lanes(start, shards, count)
    groups = start.trainer.groups(len(lanes), saved.parts)
    train = partial(start.copies, lanes, steps, "members", width=len(groups[0]))
    return start.like(saved.stacked(name, groups, train))
