"""Pilots: copies trained without some rows, which show what the error on unseen rows really is."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fisheral.observations.likelihoods.student_t import StudentT
from fisheral.sources.networks.trained import SMALL_TABLE, Pilot, Trained

MEMORIES = 4.0, 10.0, 30.0, 100.0
_FEWEST_ROWS = 20
_MOST_JUDGES = 4096
_ENOUGH_JUDGES = 100


def piloted(start: Trained) -> Trained:
    """With the memory and the scatter that suit a fifth of the rows, after training on the rest."""
    start, recipe = _piloted(start), start.recipe
    # The first pilots have only a guess of a scatter that weighs the rows.
    again = recipe.scatter is None and not start.examples.weigh_equally(recipe.likelihood)
    start = _piloted(start) if again else start
    # Where members may remember much, a few judges could miss it by chance.
    forgets = start.decays and start.memory == MEMORIES[0]
    if forgets or start.examples.size <= SMALL_TABLE or not len(start.pilot.rows):
        return start
    return replace(start, pilot=cross_validated(start, start.memory, start.pilot))


def cross_validated(trained: Trained, memory: float, first: Pilot | None = None) -> Pilot:
    """Predictions by five-fold cross-validation, with fewer folds where fewer judge enough rows.

    `first` is the first fold, if it is done already.
    """
    folds = _folds(trained)
    folds = folds[: -(-_ENOUGH_JUDGES // len(folds[0]))]
    found = [] if first is None else [first.predictions]
    if jobs := [(fold, memory) for fold in folds[len(found) :]]:
        found += _predictions(trained, jobs)
    return Pilot(np.concatenate(folds), np.concatenate(found))


def optimism(trained: Trained, pilot: Pilot, predictions: np.ndarray) -> np.ndarray:
    """For each output, the factor by which a pilot errs more than `predictions` of all rows do.

    Both are judged on the same rows, so most of the luck in those cancels. The factor is lowered
    by one standard error, and is at least 1.
    """
    likelihood, judges = trained.recipe.likelihood, trained.examples.take(pilot.rows)
    if not judges.size:
        return np.ones(trained.network.outputs)
    guesses = np.stack([pilot.predictions, predictions[pilot.rows]])
    squares = (judges.observed - guesses) ** 2
    if likelihood.is_plain:
        squares /= trained.scatter**2 + judges.error**2
    else:  # a rare class has too few rows to be judged alone
        squares = np.broadcast_to(squares.sum(axis=2, keepdims=True), squares.shape)
    if isinstance(likelihood, StudentT):
        squares = np.minimum(squares, 9)
    means = squares.mean(axis=1, keepdims=True) + 1e-30
    doubt = np.subtract(*squares / means).std(axis=0) / np.sqrt(judges.size)
    return np.fmax(1, np.sqrt(means[0, 0] / means[1, 0] * np.exp(-doubt)))


def _piloted(start: Trained) -> Trained:
    examples = start.examples
    if start.recipe.scatter is not None:
        start = replace(start, scatter=np.array(start.recipe.scatter))
    if examples.size < _FEWEST_ROWS:
        return start
    unseen = _folds(start)[0]
    judges, memories = examples.take(unseen), MEMORIES if start.afresh.decays else MEMORIES[:1]
    predictions = np.stack(_predictions(start, [(unseen, memory) for memory in memories]))
    squares = np.nan_to_num(start.squares(judges, predictions), nan=np.inf, posinf=np.inf)
    if not np.isfinite(squares).all(axis=1).any():
        return start  # the warm start will tell why
    noise = ((judges.error / examples.spread) ** 2).sum(axis=1) + np.median(squares, axis=1).min()
    best = _shortest(squares / (noise + 1e-30))
    start = replace(start, memory=np.array(memories[best]), pilot=Pilot(unseen, predictions[best]))
    if start.recipe.scatter is not None:
        return start
    return replace(start, scatter=judges.scatter(start.recipe.likelihood, predictions[best]))


def _shortest(losses: np.ndarray) -> int:
    """The first pilot within 15% or a standard error of the best, for losses as (pilot, row)."""
    best = losses[losses.mean(axis=1).argmin()]
    with np.errstate(invalid="ignore"):
        doubt = (losses - best).std(axis=1, ddof=1) / np.sqrt(len(best))
        return int(np.argmax((losses - best).mean(axis=1) <= np.maximum(0.15 * best.mean(), doubt)))


def _folds(trained: Trained) -> list[np.ndarray]:
    """Five random sets of rows. A group's rows are neighbours, so that few groups are split."""
    size, rng = trained.examples.size, np.random.default_rng(trained.recipe.seed)
    order = rng.permutation(size)
    if trained.groups is not None and (trained.groups >= 0).all():
        names, codes = np.unique(trained.groups, return_inverse=True)
        order = order[np.argsort(rng.permutation(len(names))[codes[order]], kind="stable")]
    return [fold[:_MOST_JUDGES] for fold in np.array_split(order, min(5, size))]


def _predictions(trained: Trained, jobs: Sequence[tuple[np.ndarray, float]]) -> list[np.ndarray]:
    """For each (rows, memory), those rows' predictions by a pilot trained on all the others."""
    blank, examples = trained.afresh, trained.examples
    seen = [np.delete(np.arange(examples.size), rows) for rows, _ in jobs]
    lanes = [blank.lane(own.copy, 0, memory=job[1]) for own, job in zip(seen, jobs, strict=True)]
    # As long as the warm start and a member train together, where that is much longer.
    epochs = max(blank.warm_epochs, blank.recipe.epochs / 2 + min(blank.warm_epochs, 32))
    pilots = blank.each(lanes, blank.steps(len(seen[0]), epochs), "pilot")
    return [one.predict(examples.take(job[0]).x) for one, job in zip(pilots, jobs, strict=True)]
