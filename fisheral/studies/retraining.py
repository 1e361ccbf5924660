"""`relative_efficiency`: choose from a labelled table, retrain, and compare with random batches."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from fisheral.arrays import PyTree, parts
from fisheral.errors import ConvergenceError, InputError, checked_count
from fisheral.messages import listing
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.runtime.checkpoints import Checkpoint
from fisheral.runtime.devices import Devices, using
from fisheral.runtime.progress import progress_bar
from fisheral.selection.call import select
from fisheral.sources.networks.ensemble import Ensemble
from fisheral.sources.networks.examples import Examples
from fisheral.sources.networks.shards import Shards
from fisheral.sources.networks.trained import Trained
from fisheral.sources.networks.warm_start import DIVERGENCE_ADVICE, prepare, warm_start
from fisheral.strategies.base import Strategy
from fisheral.studies.efficiency import Efficiency
from fisheral.tables.columns import Columns, checked_positions

Route = Strategy | Callable[..., Any]

_TRAINING = "optimizer", "loss", "epochs", "warm_epochs", "batch_size", "anneal"


def relative_efficiency(
    module: Any,
    x: Any,
    y: Any,
    routes: Mapping[str, Route],
    *,
    initial: int = 512,
    batch: int = 128,
    test: int | None = None,
    pool_size: int | None = None,
    multiples: Sequence[int] = (1, 2, 3, 4, 6, 8, 12),
    realizations: int = 10,
    draws: int = 4,
    repeats: int = 2,
    shuffle: bool = True,
    warm: bool = False,
    seed: int = 0,
    params: PyTree = None,
    likelihood: Likelihood = Gaussian(),
    error: Any = None,
    shards: int = 64,
    standardize: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: Any = None,
    **training: Any,
) -> Efficiency:
    """How many random labels each route's batch is worth, on a table whose labels you have.

    Each realization splits the table into initial rows, a pool and a test set, and trains an
    ensemble. The network is then retrained with each route's batch and with nested random batches.

    Args:
        routes: by name, a strategy for the ensemble, or a function
            `(ensemble, pool, n, error)` that returns a `Selection` or positions in the pool.
        initial: the number of labels at the start.
        batch: how many labels a route adds.
        test: the number of test rows; by default a quarter of the table, and at most 10,000.
        pool_size: by default all the other rows.
        multiples: the random batches' sizes, in batches. Those beyond the pool are left out.
        realizations: how many splits.
        draws: random sequences for each split.
        repeats: how often the network is retrained for each route and split.
        shuffle: `False` keeps the table's order: initial rows, then the pool, and last the test.
        warm: retrain for `epochs` from the warm start, as the paper does, and not from the start.
        checkpoint: a folder to keep progress in. The same call resumes from it.
        training: `optimizer`, `loss`, `epochs`, `warm_epochs`, `batch_size` or `anneal`. They and
            the remaining arguments are as for `half_sample`.
    """
    if unknown := set(training) - set(_TRAINING):
        raise InputError(
            f"relative_efficiency takes no {min(unknown)}. For training it takes "
            f"{listing(_TRAINING)}."
        )
    whole = prepare(module, params, x, y, error, likelihood, seed=seed, **training)
    size = whole.examples.size
    counts = {"initial": initial, "batch": batch, "realizations": realizations, "draws": draws}
    for name, count in {**counts, "repeats": repeats}.items():
        checked_count(count, name, 1)
    test = min(size // 4, 10_000) if test is None else checked_count(test, "test", 1)
    spare = size - initial - test
    pool_size = spare if pool_size is None else min(spare, checked_count(pool_size, "pool_size", 1))
    added = batch * np.unique([checked_count(m, "multiples", 1) for m in multiples])
    if not (added := added[added <= pool_size]).size:
        raise InputError(
            f"{size} rows, less {initial} initial and {test} test rows, leave a pool of "
            f"{max(0, pool_size)}, which is too few for batches of {batch}."
        )
    for name, route in routes.items():
        if isinstance(route, type) or not (isinstance(route, Strategy) or callable(route)):
            raise InputError(f"The route {name!r} must be a strategy or a function; got {route!r}.")

    found = []
    with using(Devices.of(mesh)), progress_bar("studying", realizations, "realization") as progress:
        for realization in range(realizations):
            rng = np.random.default_rng([seed, realization])
            order = rng.permutation(size) if shuffle else np.arange(size)
            known, pool, own = (
                order[:initial],
                order[initial:][:pool_size],
                int(rng.integers(2**31)),
            )
            start = replace(
                whole,
                weights=whole.network.start(own),
                examples=whole.examples.take(known),
                recipe=replace(whole.recipe, seed=own),
            )
            dealt, count = Shards.of(shards, None, Columns.of(known, "x"), rng)
            judges = whole.examples.take(order[-test:])
            saved = start.checkpoint(checkpoint, dealt, standardize, warm, whole.examples, test)
            saved = saved.within(f"realization-{realization}")
            train = partial(warm_start, module=module, params=params, standardize=standardize)
            ensemble = Ensemble.train(start.warmed(saved, train), dealt, count, saved)

            errors = None if error is None else whole.examples.error[pool]
            errors = None if errors is None else ensemble.shaped(errors)
            table = _rows(x, pool)
            chosen = [pool[_choose(r, ensemble, table, batch, errors)] for r in routes.values()]
            sequences = [rng.permutation(pool) for _ in range(draws)]
            batches = [(rows, i) for rows in [pool[:0], *chosen] for i in range(repeats)]
            batches += [(rows[:n], i) for i, rows in enumerate(sequences) for n in added]
            retrain = _Retraining(ensemble, start, warm, whole.examples, judges, saved)
            found.append((retrain.errors(batches), *chosen))
            progress.update()

    errors, *chosen = map(np.array, zip(*found, strict=True))
    routed, random = np.split(errors, [repeats * (1 + len(routes))], axis=1)
    before, *after = routed.reshape(realizations, -1, repeats).swapaxes(0, 1)
    return Efficiency(
        initial,
        added,
        before,
        random.reshape(realizations, draws, -1),
        dict(zip(routes, after, strict=True)),
        dict(zip(routes, chosen, strict=True)),
    )


class _Retraining:
    """Trains the network on the initial rows and a batch, and tests it."""

    def __init__(
        self,
        ensemble: Ensemble,
        start: Trained,
        warm: bool,
        table: Examples,
        judges: Examples,
        saved: Checkpoint,
    ) -> None:
        trained = ensemble.trained
        self.epochs = trained.recipe.epochs if warm else trained.warm_epochs
        self.base = replace(
            trained,
            weights=trained.weights if warm or trained.basis is not None else start.weights,
            recipe=replace(trained.recipe, batch_size=trained.trainer.batch_size),
        )
        self.table, self.judges, self.saved = table, judges, saved

    def errors(self, batches: list[tuple[np.ndarray, int]]) -> np.ndarray:
        """For each (rows, seed). Batches of one size train together."""
        sizes, found = np.array([len(rows) for rows, _ in batches]), np.empty(len(batches))
        together = 8 * len(self.base.trainer.groups(512)[0])
        for size in np.unique(sizes):
            for part in parts(np.flatnonzero(sizes == size), together):
                rows, seeds = map(np.array, zip(*(batches[i] for i in part), strict=True))
                name = hashlib.blake2b(rows.tobytes() + seeds.tobytes(), digest_size=8).hexdigest()
                (found[part],) = self.saved.kept(f"errors-{name}", partial(self._test, rows, seeds))
        return found

    def _test(self, batches: np.ndarray, seeds: np.ndarray) -> list[np.ndarray]:
        needed, known = np.unique(batches), self.base.examples.size
        examples = self.base.examples.joined(self.table.take(needed))
        trained = replace(self.base, examples=examples, stands_for=known + batches.shape[1])
        rows = [np.append(np.arange(known), known + needed.searchsorted(own)) for own in batches]
        memory = trained.memory * len(rows[0]) / trained.examples.size
        lanes = [
            trained.lane(own.copy, 0, int(seed), memory=memory)
            for own, seed in zip(rows, seeds, strict=True)
        ]
        steps, errors = trained.steps(len(rows[0]), self.epochs), []
        for weights in trained.copies(
            lanes, steps, "retraining", trained.trainer.groups(len(lanes))
        ):
            squares = [
                ((values + trained.shift - self.judges.observed[which]) ** 2)
                .mean(axis=2)
                .sum(axis=1)
                for which, values in trained.values(weights, self.judges.x)
            ]
            errors.append(np.sum(squares, axis=0) / self.judges.size)
        if not np.isfinite(found := np.concatenate(errors)).all():
            raise ConvergenceError(f"A retrained network diverged. {DIVERGENCE_ADVICE}")
        return [found]


def _choose(route: Route, ensemble: Ensemble, pool: Any, n: int, error: Any) -> np.ndarray:
    if isinstance(route, Strategy):
        seed = ensemble.trained.recipe.seed
        return select(ensemble, pool, n, error=error, strategy=route, seed=seed).indices
    picks = route(ensemble, pool, n, error)
    size = Columns.of(pool, "pool").size
    if not len(
        found := checked_positions(getattr(picks, "indices", picks), size, "A route's result")
    ):
        raise InputError("A route returned no positions.")
    return found


def _rows(x: Any, positions: np.ndarray) -> Any:
    if hasattr(x, "iloc"):
        return x.iloc[positions]
    table = Columns.of(x, "x")
    return jax.tree.unflatten(
        table.structure, [np.asarray(leaf)[positions] for leaf in table.leaves]
    )
