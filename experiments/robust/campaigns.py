"""Campaigns on fresh subsets of a real table, with the user's plain fit as the estimate.

Each repetition takes 80% of the table, or 5,000 rows if that is fewer, as its pool. It labels 20
random rows and then 4 rounds of 15. Errors are measured from the fit to that whole pool.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree

import fisheral as fal

MOST_ROWS, BATCH = 5000, 15
RULES = {"default": fal.Robust(), "classical": fal.DOptimal()}


class Pool(NamedTuple):
    """A table's rows, padded to `MOST_ROWS` so that tables share compiled code."""

    x: object
    y: np.ndarray
    error: np.ndarray | None
    size: int

    @classmethod
    def sample(cls, table, rng):
        x, error = table.x, table.error
        if isinstance(x, pd.DataFrame):  # the Cepheids, whose hosts become codes
            x, error = {"Host": pd.factorize(x["Host"])[0], "period": x["period"]}, x[error]
        size = min(MOST_ROWS, int(0.8 * len(table.y)))
        rows = np.resize(rng.permutation(len(table.y))[:size], MOST_ROWS)
        return cls(*jax.tree.map(lambda part: np.asarray(part)[rows], (x, table.y, error)), size)

    def take(self, rows):
        return jax.tree.map(lambda part: part[rows], (self.x, self.y, self.error))


def direction(table, target):
    """The vector whose product with the flattened parameters is the target."""
    marked = jax.tree.map(np.zeros_like, table.start)
    name, *index = target if isinstance(target, tuple) else (target,)
    marked[name][tuple(index)] = 1
    return np.asarray(ravel_pytree(marked)[0])


@partial(jax.jit, static_argnums=(0, 1))
def _fit(f, likelihood, start, x, y, error, mask):
    fit, status = fal.core.fit(f, start, x, y, error, likelihood, mask=mask)
    errors = ravel_pytree(fit.stderr)[0]
    return fit, ravel_pytree(fit.params)[0], errors, status == fal.core.Status.OK


@partial(jax.jit, static_argnums=0)
def _pick(rule, fit, x, error, mask, direction):
    def target(params):
        return direction @ ravel_pytree(params)[0]

    return fal.core.greedy(fit, x, BATCH, rule, target, error, mask)


def fitted(table, pool, rows, room):
    """Fit these rows. Return the fit, its estimates and errors, and whether it succeeded."""
    padded, mask = pool.take(np.resize(rows, room)), np.arange(room) < len(rows)
    fit, *rest = _fit(table.f, table.likelihood, table.start, *padded, mask)
    return fit, *map(np.asarray, rest)


def campaign(table, pool, aim, rule, first, rounds):
    """Return the estimates and their standard errors after each round, and the rows labelled.

    `aim` is the target's `direction`. `rule=None` picks at random, as does a round whose fit fails.
    """
    rows = first[: table.initial]
    room, results = table.initial + rounds * BATCH, []
    fit, *_, is_fitted = fitted(table, pool, rows, room)
    for _ in range(rounds):
        new = first[~np.isin(first, rows)][:BATCH]
        if rule is not None and is_fitted:
            is_open = (np.arange(MOST_ROWS) < pool.size) & ~np.isin(np.arange(MOST_ROWS), rows)
            picks = _pick(rule, fit, pool.x, pool.error, is_open, aim)
            new = np.asarray(picks.indices) if picks.status == fal.core.Status.OK else new
        rows = np.append(rows, new)
        fit, values, errors, is_fitted = fitted(table, pool, rows, room)
        results.append((values, errors))
    return np.array(results), rows


def forecast(table, pool, target, rows):
    """The `rmse` that `select` gives for the last round, or NaN if the fit before it is refused."""
    x, y, error = pool.take(rows[:-BATCH])
    candidates, _, errors = pool.take(slice(pool.size))
    try:
        fit = fal.fit(table.f, table.start, x, y, error, table.likelihood)
        return fal.select(fit, candidates, BATCH, target, errors, exclude=rows[:-BATCH]).rmse
    except fal.FisheralError:
        return np.nan


def on_real_labels(table, repetitions, forecasts, random_draws=10):
    """Yield one record for each repetition, target, rule and round."""
    for repetition in range(repetitions):
        rng = np.random.default_rng([2027, repetition])
        pool = Pool.sample(table, rng)
        x, y, error = pool.take(slice(pool.size))
        whole = fal.fit(table.f, table.start, x, y, error, table.likelihood)
        truth = np.asarray(ravel_pytree(whole.params)[0])
        orders = [rng.permutation(pool.size) for _ in range(random_draws)]
        at_random = [("random", *campaign(table, pool, None, None, one, 4)) for one in orders]
        for target in table.target:
            aim = direction(table, target)
            runs = [
                (key, *campaign(table, pool, aim, rule, orders[0], 4))
                for key, rule in RULES.items()
            ]
            for name, results, rows in runs + at_random:
                wanted = name == "default" and repetition < forecasts
                rmse = forecast(table, pool, target, rows) if wanted else np.nan
                for number, (estimate, stderr) in enumerate(results[..., aim.argmax()], 1):
                    error = estimate - truth[aim.argmax()]
                    yield str(target), name, repetition, number, error, stderr, rmse


def on_true_labels(table, repetitions, rounds):
    """Yield the share of the classical gain that the default keeps, for labels from the model.

    The table must be linear. An estimate's variance then follows from the rows, with no noise.
    """
    for repetition in range(repetitions):
        rng = np.random.default_rng([2028, repetition])
        pool = Pool.sample(table, rng)
        pool, order = pool._replace(y=rng.normal(size=MOST_ROWS)), rng.permutation(pool.size)
        for target in table.target:
            variances = {}
            for name, rule in RULES.items():
                rows = campaign(table, pool, direction(table, target), rule, order, rounds)[1]
                centred = pool.x[rows] - pool.x[rows].mean(axis=0)
                variances[name] = np.linalg.inv(centred.T @ centred)[target[1], target[1]]
            yield variances["classical"] / variances["default"]
