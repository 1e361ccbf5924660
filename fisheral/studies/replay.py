"""A backtest: campaigns on a labelled table whose labels are hidden until they are picked."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree
from fisheral.errors import Argument, InputError
from fisheral.models.binding import DOUBLE, checked_dtype
from fisheral.models.parameters import Layout
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.runtime.devices import Devices
from fisheral.selection.call import select
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.fitting import checked_labels, fit
from fisheral.strategies.base import Strategy
from fisheral.studies.asymptotics import variance_shares
from fisheral.studies.campaign import Campaign, Offer, Sizes
from fisheral.studies.learner import Labels, Learner, Refit, checked_learner
from fisheral.studies.study import Study


def replay(
    f: Any,
    init: PyTree,
    x: Any,
    y: Any,
    strategies: Mapping[str, Strategy],
    target: Any = None,
    error: Any = None,
    learner: Learner | None = None,
    *,
    likelihood: Likelihood = Gaussian(),
    initial: int = 20,
    rounds: int = 4,
    batch: int = 15,
    realizations: int = 100,
    seed: int = 0,
    dtype: Any = None,
    mesh: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Study:
    """Show what each strategy would have gained on a table that is already labelled.

    Each realization starts from `initial` random rows, and each round picks from the rest. Errors
    are measured from the fit to the whole table. Realizations differ only in their random rows, so
    intervals describe this table with these labels, and not the next one.

    Args:
        f, init, x, y, error, likelihood: as for `fit`; `init` holds the starting values.
        strategies, target, learner, dtype, mesh, checkpoint: as for `simulate`.
    """
    sizes, learner = Sizes(initial, rounds, batch, realizations, seed), checked_learner(learner)
    learner = replace(learner, params=init) if learner.params is None else learner
    likelihood, dtype = learner.likelihood or likelihood, checked_dtype(dtype)
    whole = fit(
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
    whole, table = whole.at_estimate().candidates(x, error, "x")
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
    shape, point = table.shapes.mean.shape[1:], whole.linearization
    rows, errors = table.inputs(slice(None), table.size)
    labels = Labels(rows, errors, checked_labels(y, x, likelihood, shape).astype(dtype))
    if isinstance(strategies, Mapping):
        strategies = {name: _with_read_points(rule, whole) for name, rule in strategies.items()}
    campaign = Campaign(
        Refit.of(f, learner, likelihood, shape, point.model.traits.linear, whole.needs_errors),
        strategies,
        target,
        sizes,
        dtype,
        Devices.of(mesh),
    )
    if target is None:
        reference_stderr = np.sqrt(np.diag(whole.covariance))[point.model.layout.free]
    else:
        reference_stderr = Layout.of(select(whole, x, 0, target, error).stderr)[1]

    orders = [
        np.random.default_rng([seed, i]).choice(table.size, needed, replace=False)
        for i in range(realizations)
    ]
    tracks = campaign.run(
        lambda labels, order: _Table(labels, order, initial),
        labels,
        np.array(orders, np.int32),
        table.size,
        checkpoint,
    )
    chosen = {name: track.chosen.astype(np.int64) for name, track in tracks.items()}

    def shares(name: str) -> np.ndarray:
        return variance_shares(whole, target, table.subset(chosen[name].ravel()), realizations)

    return Study.of(
        campaign, tracks, campaign.reference(point.values), chosen, shares, reference_stderr
    )


def _with_read_points(strategy: Any, source: Fit) -> Any:
    """The core takes arrays, where points may be a data frame with text."""
    if getattr(strategy, "points", None) is None:
        return strategy
    points = source.read(strategy.points, "points")[1]
    return replace(strategy, points=points.inputs(slice(None), points.size)[0])


@dataclass(frozen=True)
class _Table:
    labels: Labels
    order: Array  # random rows: the initial ones, then spares
    initial: int

    def begin(self, key: Array) -> tuple[Labels, Array]:
        first = self.order[: self.initial]
        return self.offer(key).labels(first), jnp.ones(len(self.labels.y), bool).at[first].set(
            False
        )

    def offer(self, key: Array) -> Offer:
        return Offer(self.labels.x, self.labels.error, lambda indices, *_: self.labels.y[indices])

    def at_random(self, mask: Array, count: int) -> Array:
        return self.order[jnp.flatnonzero(mask[self.order], size=count)]

    def record(self, indices: Array, labels: Labels) -> PyTree:
        return indices
