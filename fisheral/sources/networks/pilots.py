"""Pilots: copies of a network that are trained without some rows, and validated on those.

They choose the weight decay, and show what the error on unseen rows really is.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fisheral.observations.likelihoods.student_t import StudentT
from fisheral.sources.networks.network import PerOutput, Predictions
from fisheral.sources.networks.trained import SMALL_TABLE, Pilot, Trained
from fisheral.typing import Float, Positions

DECAY_EPOCHS = 4.0, 10.0, 30.0, 100.0
"""The timescales of weight decay that are tried, from the fastest decay to the slowest."""


def tuned(start: Trained) -> Trained:
    """Return the network with the decay and the scatter that pilots choose, and with their `pilot`.

    The pilots train on four fifths of the rows. The network's own weights do not change.
    """
    start = _tuned_on_one_fold(start)
    if start.recipe.scatter is None and not start.examples.weigh_equally(start.recipe.likelihood):
        # The scatter weighs the rows, and the first pilots had only a guess of it.
        start = _tuned_on_one_fold(start)
    forgets_fast = start.decays and start.decay_epochs == DECAY_EPOCHS[0]
    if forgets_fast or start.examples.size <= SMALL_TABLE or not len(start.pilot.rows):
        return start
    # Members may remember much, which a few validation rows could miss by chance.
    return replace(start, pilot=cross_validate(start, float(start.decay_epochs), start.pilot))


def cross_validate(trained: Trained, decay_epochs: float, first: Pilot | None = None) -> Pilot:
    """Predict rows by five-fold cross-validation, with only as many folds as give 100 rows.

    Args:
        trained: the network, which each fold trains from its uninformed weights.
        decay_epochs: the timescale of the weight decay.
        first: the result for the first fold, if that is known already.
    """
    folds = _folds(trained)
    folds = folds[: -(-100 // len(folds[0]))]
    predictions = [] if first is None else [first.predictions]
    if remaining := [(fold, decay_epochs) for fold in folds[len(predictions) :]]:
        predictions += _held_out_predictions(trained, remaining)
    return Pilot(np.concatenate(folds), np.concatenate(predictions))


def optimism(trained: Trained, predictions: Predictions) -> PerOutput:
    """Estimate the factor by which `predictions` of the labelled rows understate the true error.

    It is the ratio of the pilot's root mean squared error to theirs. Both are taken over the same
    rows, so that most of the luck in those cancels. The ratio is lowered by one standard error of
    its logarithm, and is at least 1.
    """
    likelihood, pilot = trained.recipe.likelihood, trained.pilot
    validation = trained.examples.take(pilot.rows)
    squares = (validation.observed - np.stack([pilot.predictions, predictions[pilot.rows]])) ** 2
    if likelihood.is_plain:
        squares /= trained.scatter**2 + validation.error**2
    else:  # A rare class has too few rows to be judged alone.
        squares = np.broadcast_to(squares.sum(axis=2, keepdims=True), squares.shape)
    if isinstance(likelihood, StudentT):
        squares = np.minimum(squares, 9)
    means = squares.mean(axis=1, keepdims=True) + 1e-30
    log_stderr = np.subtract(*squares / means).std(axis=0) / np.sqrt(validation.size)
    return np.fmax(1, np.sqrt(means[0, 0] / means[1, 0] * np.exp(-log_stderr)))


def _tuned_on_one_fold(start: Trained) -> Trained:
    """Train a pilot for each decay, and keep the chosen one's decay, predictions and scatter."""
    examples, recipe = start.examples, start.recipe
    if recipe.scatter is not None:
        start = replace(start, scatter=np.array(recipe.scatter))
    if examples.size < 20:  # A fold would be too small to choose by.
        return start
    fold = _folds(start)[0]
    validation = examples.take(fold)
    choices = DECAY_EPOCHS if start.restarted().decays else DECAY_EPOCHS[:1]
    predictions = np.stack(_held_out_predictions(start, [(fold, epochs) for epochs in choices]))
    squares = start.squared_errors(validation, predictions)
    squares = np.where(np.isfinite(squares), squares, np.inf)
    if not np.isfinite(squares).all(axis=1).any():
        return start  # Every pilot diverged. The warm start will too, and will report it.
    known_variance = ((validation.error / examples.spread) ** 2).sum(axis=1)
    variance = known_variance + np.median(squares, axis=1).min()
    best = _first_good_enough(squares / (variance + 1e-30))
    pilot = Pilot(fold, predictions[best])
    scatter = recipe.scatter or validation.scatter(recipe.likelihood, pilot.predictions)
    return replace(
        start, decay_epochs=np.array(choices[best]), pilot=pilot, scatter=np.array(scatter)
    )


def _first_good_enough(losses: Float[np.ndarray, "pilot example"]) -> int:
    """Return the first pilot whose mean loss is within 15%, or one standard error, of the least.

    This is a lenient form of the one-standard-error rule of cross-validation.
    """
    best = losses[losses.mean(axis=1).argmin()]
    with np.errstate(invalid="ignore"):
        stderr = (losses - best).std(axis=1, ddof=1) / np.sqrt(len(best))
        tolerance = np.maximum(0.15 * best.mean(), stderr)
        return int(np.argmax((losses - best).mean(axis=1) <= tolerance))


def _folds(trained: Trained) -> list[Positions]:
    """Deal the rows into five random folds, and cut each to 4,096 rows.

    A group's rows are adjacent, so few groups are split.
    """
    size, rng = trained.examples.size, np.random.default_rng(trained.recipe.seed)
    order = rng.permutation(size)
    if trained.groups is not None and (trained.groups >= 0).all():
        names, codes = np.unique(trained.groups, return_inverse=True)
        order = order[np.argsort(rng.permutation(len(names))[codes[order]], kind="stable")]
    return [fold[:4096] for fold in np.array_split(order, min(5, size))]


def _held_out_predictions(
    trained: Trained, pilots: Sequence[tuple[Positions, float]]
) -> list[Predictions]:
    """For each pair (fold, decay epochs), train a pilot on all other rows and predict the fold."""
    start, examples = trained.restarted(), trained.examples
    runs = [
        start.run_on(np.delete(np.arange(examples.size), fold).copy, 0, decay_epochs=epochs)
        for fold, epochs in pilots
    ]
    # A pilot trains as long as the warm start, and longer if the members train much longer.
    epochs = max(start.warm_epochs, start.recipe.epochs / 2 + min(start.warm_epochs, 32))
    networks = start.train_each(runs, start.steps(len(runs[0].rows()), epochs), "pilot")
    return [
        network.predict(examples.take(fold).x)
        for network, (fold, _) in zip(networks, pilots, strict=True)
    ]
