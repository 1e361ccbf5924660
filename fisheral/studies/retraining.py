"""`relative_efficiency`: choose from a labelled table, retrain, and compare with random batches."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from fisheral.arrays import parts
from fisheral.errors import ConvergenceError, InputError, checked_count
from fisheral.messages import listing
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.runtime.checkpoints import Checkpoint
from fisheral.runtime.devices import Devices, using
from fisheral.runtime.progress import progress_bar
from fisheral.selection.call import select
from fisheral.sources.networks.ensemble import Ensemble, train_ensemble
from fisheral.sources.networks.examples import Examples
from fisheral.sources.networks.shards import deal_shards
from fisheral.sources.networks.trained import Trained
from fisheral.sources.networks.warm_start import DIVERGENCE_ADVICE, prepare, warm_start
from fisheral.strategies.base import Strategy
from fisheral.studies.efficiency import Efficiency
from fisheral.tables.columns import Columns, checked_positions
from fisheral.typing import Float, Int, ModelFn, PerRow, Positions, PyTree, TableLike

Route = Strategy | Callable[[Ensemble, TableLike, int, np.ndarray | None], object]
"""A way to choose a batch: a strategy, or a function of (ensemble, pool, n, error)."""

_TRAINING = "optimizer", "loss", "epochs", "warm_epochs", "batch_size", "anneal"


def relative_efficiency(
    module: ModelFn,
    x: TableLike,
    y: PerRow,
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
    error: PerRow = None,
    shards: int = 64,
    standardize: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: jax.sharding.Mesh | None = None,
    **training: PyTree,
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

    Returns:
        The test errors, from which `Efficiency.efficiency` computes each route's worth.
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

    train = partial(warm_start, module=module, params=params, standardize=standardize)
    results = []
    with using(Devices.of(mesh)), progress_bar("studying", realizations, "realization") as progress:
        for realization in range(realizations):
            rng = np.random.default_rng([seed, realization])
            order = rng.permutation(size) if shuffle else np.arange(size)
            labelled, pool = order[:initial], order[initial:][:pool_size]
            training_seed = int(rng.integers(2**31))
            start = replace(
                whole,
                weights=whole.network.start(training_seed),
                examples=whole.examples.take(labelled),
                recipe=replace(whole.recipe, seed=training_seed),
            )
            dealt, count = deal_shards(shards, None, Columns.of(labelled, "x"), rng)
            saved = start.checkpoint(checkpoint, dealt, standardize, warm, whole.examples, test)
            saved = saved.within(f"realization-{realization}")
            ensemble = train_ensemble(start.resumed(saved, train), dealt, count, saved)

            table = _rows(x, pool)
            errors = None if error is None else ensemble.in_label_shape(whole.examples.error[pool])
            chosen = [pool[_choose(r, ensemble, table, batch, errors)] for r in routes.values()]
            sequences = [rng.permutation(pool) for _ in range(draws)]
            batches = [(rows, i) for rows in [pool[:0], *chosen] for i in range(repeats)]
            batches += [(rows[:n], i) for i, rows in enumerate(sequences) for n in added]

            # Every batch is trained with the settings that suited the initial rows.
            trained = ensemble.trained
            base = replace(
                trained,
                weights=trained.weights if warm or trained.basis is not None else start.weights,
                recipe=replace(trained.recipe, batch_size=trained.trainer.batch_size),
            )
            epochs = trained.recipe.epochs if warm else trained.warm_epochs
            retrain = partial(_retrain, base, epochs, whole.examples, order[-test:])
            together = 8 * len(base.trainer.groups(512)[0])
            results.append((_test_errors(retrain, batches, together, saved), *chosen))
            progress.update()

    test_errors, *chosen = map(np.array, zip(*results, strict=True))
    routed, random = np.split(test_errors, [repeats * (1 + len(routes))], axis=1)
    before, *after = routed.reshape(realizations, -1, repeats).swapaxes(0, 1)
    return Efficiency(
        initial,
        added,
        before,
        random.reshape(realizations, draws, -1),
        dict(zip(routes, after, strict=True)),
        dict(zip(routes, chosen, strict=True)),
    )


def _test_errors(
    retrain: Callable[[np.ndarray, np.ndarray], list[np.ndarray]],
    batches: list[tuple[Positions, int]],
    together: int,
    saved: Checkpoint,
) -> Float[np.ndarray, " batch"]:
    """Return the test error for each pair (rows, seed), from the checkpoint where it is there.

    Batches of one size are passed to `retrain` at once, up to `together` of them.
    """
    sizes = np.array([len(rows) for rows, _ in batches])
    errors = np.empty(len(batches))
    for size in np.unique(sizes):
        for part in parts(np.flatnonzero(sizes == size), together):
            rows, seeds = map(np.array, zip(*(batches[i] for i in part), strict=True))
            name = hashlib.blake2b(rows.tobytes() + seeds.tobytes(), digest_size=8).hexdigest()
            (errors[part],) = saved.kept(f"errors-{name}", partial(retrain, rows, seeds))
    return errors


def _retrain(
    base: Trained,
    epochs: float,
    table: Examples,
    test_rows: Positions,
    batches: Int[np.ndarray, "batch pick"],
    seeds: Int[np.ndarray, " batch"],
) -> list[Float[np.ndarray, " batch"]]:
    """Train a copy of the network on the initial rows plus each batch, and test it.

    Args:
        base: the network that the copies start from, with the initial rows.
        epochs: how often a copy reads its rows.
        table: the whole labelled table.
        test_rows: the positions of the test set in that table.
        batches: the positions of each batch in it.
        seeds: for each copy's order of rows and its dropout.

    Returns:
        The copies' mean squared test errors, as the only item of a list, for a checkpoint.
    """
    # The copies share one table, which holds the initial rows and then those of all batches.
    needed, initial = np.unique(batches), base.examples.size
    size = initial + batches.shape[1]
    shared = replace(base, examples=base.examples.joined(table.take(needed)), table_size=size)
    rows = [np.append(np.arange(initial), initial + needed.searchsorted(b)) for b in batches]
    decay_epochs = float(base.decay_epochs) * size / shared.examples.size
    runs = [
        shared.run_on(positions.copy, 0, int(seed), decay_epochs=decay_epochs)
        for positions, seed in zip(rows, seeds, strict=True)
    ]
    groups, test = shared.trainer.groups(len(runs)), table.take(test_rows)
    copies = shared.train_each(runs, shared.steps(size, epochs), "retraining", groups)
    errors = np.array([np.mean((copy.predict(test.x) - test.observed) ** 2) for copy in copies])
    if not np.isfinite(errors).all():
        raise ConvergenceError(f"A retrained network diverged. {DIVERGENCE_ADVICE}")
    return [errors]


def _choose(
    route: Route, ensemble: Ensemble, pool: TableLike, n: int, error: np.ndarray | None
) -> Positions:
    """Return the positions in the pool that a route picks."""
    if isinstance(route, Strategy):
        seed = ensemble.trained.recipe.seed
        return select(ensemble, pool, n, error=error, strategy=route, seed=seed).indices
    picks = route(ensemble, pool, n, error)
    size = Columns.of(pool, "pool").size
    positions = checked_positions(getattr(picks, "indices", picks), size, "A route's result")
    if not len(positions):
        raise InputError("A route returned no positions.")
    return positions


def _rows(x: TableLike, positions: Positions) -> TableLike:
    """Return some rows of the user's table. A data frame stays a data frame."""
    if hasattr(x, "iloc"):
        return x.iloc[positions]
    table = Columns.of(x, "x")
    return table.structure.unflatten([np.asarray(leaf)[positions] for leaf in table.leaves])
