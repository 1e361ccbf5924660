"""A backtest: campaigns on a labelled table whose labels are hidden until they are picked."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from fisheral.errors import Argument, InputError
from fisheral.models.binding import DOUBLE, checked_dtype
from fisheral.models.parameters import Layout
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.response import Errors
from fisheral.runtime.devices import Devices
from fisheral.selection.call import select
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.fitting import checked_labels, fit
from fisheral.strategies.base import Strategy
from fisheral.strategies.robust import Robust
from fisheral.studies.asymptotics import variance_shares
from fisheral.studies.campaign import Campaign, RoundPool, Sizes
from fisheral.studies.learner import Learner, Refit, checked_learner
from fisheral.studies.study import Study
from fisheral.studies.table_size import leaves_too_little, row_information
from fisheral.typing import Array, Float, ModelFn, PerRow, PyTree, TableLike, TargetLike

Rule = TypeVar("Rule", bound=Strategy)


def replay(
    f: ModelFn,
    init: PyTree,
    x: TableLike,
    y: PerRow,
    strategies: Mapping[str, Strategy],
    target: TargetLike | None = None,
    error: PerRow = None,
    learner: Learner | None = None,
    *,
    likelihood: Likelihood = Gaussian(),
    initial: int = 20,
    rounds: int = 4,
    batch: int = 15,
    realizations: int = 100,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    mesh: jax.sharding.Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Study:
    """Show what each strategy would have gained on a table that is already labelled.

    Each realization starts from `initial` random rows, and each round picks from the rest. Errors
    are measured from the fit to the whole table. Realizations differ only in their random rows, so
    intervals describe this table with these labels, and not the next one.

    A round has no gain if a campaign leaves under 50 rows unlabelled, or under a tenth of the
    table's information about the targets. `Study.too_small` marks it, and its gain is NaN.

    Args:
        f, init, x, y, error, likelihood: as for `fit`; `init` holds the starting values.
        strategies, target, learner, initial, rounds, batch, realizations, seed, dtype, mesh,
            checkpoint: as for `simulate`. A learner's own f, params and likelihood take the place
            of `f`, `init` and `likelihood`, in the fit to the whole table too.
    """
    learner = checked_learner(learner)
    f = f if learner.f is None else learner.f
    learner = replace(learner, params=init) if learner.params is None else learner
    likelihood, dtype = learner.likelihood or likelihood, checked_dtype(dtype)
    full_fit = fit(
        f,
        learner.params,
        x,
        y,
        error,
        likelihood,
        learner.prior,
        bounds=learner.bounds,
        frozen=learner.frozen,
        dtype=DOUBLE if dtype is None else dtype,
    )
    full_fit, table = full_fit.at_estimate().candidates(x, error, "x")
    sizes = Sizes(initial, rounds, batch, realizations, seed, table.size)
    needed, dtype = int(sizes.labels[-1]), table.dtype
    if needed >= table.size:
        raise InputError(
            "With these ",
            Argument("initial", "initial"),
            ", ",
            Argument("rounds", "rounds"),
            " and ",
            Argument("batch", "batch"),
            f", the campaign needs {needed} labels, so the table must have more than that; it has "
            f"{table.size}.",
        )
    shape, point = table.shapes.mean.shape[1:], full_fit.linearization
    labels = checked_labels(y, x, likelihood, shape).astype(dtype)
    if isinstance(strategies, Mapping):
        strategies = {name: _with_read_points(rule, full_fit) for name, rule in strategies.items()}
    campaign = Campaign(
        Refit.of(f, learner, likelihood, shape, point.model.traits.linear, full_fit.needs_errors),
        strategies,
        target,
        sizes,
        dtype,
        Devices.of(mesh),
    )
    if target is None:
        reference_stderr = np.sqrt(np.diag(full_fit.covariance))[point.model.layout.free]
    else:
        reference_stderr = Layout.of(select(full_fit, x, 0, target, error).stderr)[1]

    orders = [
        np.random.default_rng([seed, i]).choice(table.size, needed, replace=False)
        for i in range(realizations)
    ]
    shared = *table.inputs(slice(None), table.size), labels
    tracks = campaign.run(_whole_table, shared, np.array(orders, np.int32), checkpoint)
    chosen = {name: track.chosen.astype(np.int64) for name, track in tracks.items()}

    def shares(name: str) -> Float[np.ndarray, " realization"]:
        return variance_shares(full_fit, target, table.subset(chosen[name].ravel()), realizations)

    information, first = row_information(full_fit, target, table), np.array(orders)[:, :initial]
    too_small = {
        name: leaves_too_little(information, np.hstack([first, picks]), sizes.labels)
        for name, picks in chosen.items()
    }
    return Study.of(campaign, tracks, point.values, chosen, shares, reference_stderr, too_small)


def _with_read_points(strategy: Rule, source: Fit) -> Rule:
    """Convert a strategy's `points`, which may be a data frame with text, to the core's arrays."""
    if (points := getattr(strategy, "points", None)) is None:
        return strategy
    if isinstance(strategy, Robust):
        return replace(strategy, criterion=_with_read_points(strategy.criterion, source))
    rows = source.read(points, "points")[1]
    # Strategies are dataclasses, which the type checker cannot know.
    return replace(strategy, points=rows.inputs(slice(None), rows.size)[0])  # type: ignore[type-var]


def _whole_table(
    table: tuple[PyTree, Errors, Float[Array, " example *label"]], key: jax.Array, size: int
) -> RoundPool:
    """Offer the same rows, with their errors and labels, in every round."""
    x, error, y = table
    return RoundPool(x, error, lambda indices, *_: y[indices], lambda indices, _: indices)
