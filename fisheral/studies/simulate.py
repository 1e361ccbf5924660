"""Simulated campaigns as in the Fisher paper, with a new pool each round and a known truth."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from fisheral.arrays import precision
from fisheral.errors import FisheralError, InputError
from fisheral.models.binding import DOUBLE, checked_dtype
from fisheral.observations.candidates import Candidates, cast
from fisheral.observations.likelihoods.base import Likelihood, check_spread
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.observation_model import ObservationModel
from fisheral.observations.response import Error, Errors
from fisheral.runtime.devices import Devices
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.fitting import assume, unfitted
from fisheral.strategies.base import Strategy
from fisheral.studies.asymptotics import variance_shares
from fisheral.studies.campaign import Campaign, RoundPool, Sizes
from fisheral.studies.learner import Learner, Refit, checked_learner
from fisheral.studies.population import population_fit
from fisheral.studies.study import Study
from fisheral.typing import Array, Float, Int, ModelFn, PyTree, TargetLike

Draw: TypeAlias = Callable[[jax.Array, int], PyTree]
"""A user's function `draw(key, m)`, which returns m candidates."""

PoolError: TypeAlias = float | Callable[[jax.Array, PyTree], Errors] | None
"""The candidates' known errors: a number, or a function `error(key, x)` of a whole pool."""


def simulate(
    f: ModelFn,
    truth: PyTree,
    draw: Draw,
    strategies: Mapping[str, Strategy],
    target: TargetLike | None = None,
    likelihood: Likelihood = Gaussian(scatter=1.0),
    error: PoolError = None,
    learner: Learner | None = None,
    *,
    pool_size: int = 200,
    initial: int = 10,
    rounds: int = 100,
    batch: int = 1,
    realizations: int = 1000,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    mesh: jax.sharding.Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Study:
    """Run many campaigns with each strategy, on the same initial rows, pools and noise.

    Each round refits, draws a new pool, and labels the strategy's plain greedy `batch` from it.
    Errors are measured from the truth. If the learner has a model of its own, they are measured
    from that model's fit to the whole population, which a large sample from `draw` stands for.

    Args:
        f: the model that generates the labels, as for `fit`.
        truth: the parameters that generate the labels.
        draw: `draw(key, m)` returns m candidates, as an array or a pytree of arrays.
        strategies: by name. Gains are measured against `Random()`.
        target: as for `select`. By default, all parameters. It refers to the learner's model.
        likelihood: generates the labels, so its noise parameters must be stated.
        error: the candidates' known errors: a number, or `error(key, x)` for a whole pool.
        learner: how the campaigns refit. By default they fit `f` itself.
        pool_size: the number of candidates in each round.
        initial: the number of random rows that are labelled before the first round.
        rounds: the number of rounds of selection.
        batch: the number of picks in each round.
        realizations: the number of independent campaigns.
        seed: for the pools, the labels and any strategy that draws.
        dtype: float64 unless float32 is asked for or the model holds its state in it.
        mesh: a `jax.sharding.Mesh` whose devices and processes share the realizations.
        checkpoint: a folder to keep progress in. The same call resumes from it.
    """
    sizes, learner = (
        Sizes(initial, rounds, batch, realizations, seed, pool_size),
        checked_learner(learner),
    )
    if pool_size < batch:
        raise InputError(f"Cannot pick {batch} from a pool of {pool_size}.")
    forced = checked_dtype(dtype)
    frozen = learner.frozen if learner.f is None else None
    source = assume(f, truth, likelihood, frozen=frozen, dtype=forced)
    fitted = learner.likelihood or likelihood.split()[0]
    example, example_error = _example(draw, error, DOUBLE if forced is None else forced)
    source, true_rows = source.candidates(example, example_error, "draw's result")
    true = source.linearization.broadcast(true_rows.shapes.mean.shape[1:])
    if learner.f is None:
        rows, learner = true_rows, _with_start(learner, true)
        if true.model.traits.switches:
            with precision(rows.dtype):
                drawn = jax.device_get(draw(jax.random.key(seed), pool_size))
            checked, pool = source.read(drawn, "draw's result")
            checked.check_slopes(pool)
    else:
        source, rows = _own_model(learner, fitted, example, example_error, true_rows.dtype)
        if rows.dtype != true_rows.dtype:  # only the learner's model holds float32 state
            true_rows = assume(f, truth, likelihood, dtype=rows.dtype).read(example, "x")[1]
    dtype, shape = rows.dtype, rows.shapes.mean.shape[1:]
    if target is not None:
        source.target(target, DOUBLE)

    linear = source.linearization.model.traits.linear
    model = f if learner.f is None else learner.f
    refit = Refit.of(model, learner, fitted, shape, linear, error is not None)
    _check_match(refit, true)
    campaign = Campaign(refit, strategies, target, sizes, dtype, Devices.of(mesh))

    true_dtypes, shared = true_rows.columns.dtypes, cast(true, dtype)
    pools = partial(_new_pool, draw, error, rows.columns.dtypes, true_dtypes)
    if learner.f is not None:
        for_truth = partial(_as_types, dtypes=true_dtypes)
        source = population_fit(campaign, pools, shared, for_truth, error is not None)
    tracks = campaign.run(pools, shared, None, checkpoint)

    def shares(name: str) -> Float[np.ndarray, " realization"]:
        x, errors = jax.tree.map(
            lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tracks[name].chosen
        )
        picks = source.candidates(x, errors, "x")[1]
        return variance_shares(source, target, picks, realizations)

    chosen = {name: track.chosen[0] for name, track in tracks.items()}
    return Study.of(campaign, tracks, source.linearization.values, chosen, shares)


def _with_start(learner: Learner, truth: ObservationModel) -> Learner:
    """Give starting values to a learner that fits the truth's model, if it has none."""
    if learner.params is not None:
        return learner
    if learner.frozen is not None:
        raise InputError(
            "A learner with frozen parameters needs their values: Learner(params=..., frozen=...)."
        )
    values = np.full(len(truth.values), float(not truth.model.traits.linear))
    return replace(learner, params=truth.model.layout.tree(values))


def _own_model(
    learner: Learner,
    likelihood: Likelihood,
    example: PyTree,
    error: Errors | float | None,
    dtype: np.dtype,
) -> tuple[Fit, Candidates]:
    """Check the learner's own model on an example of a pool, and return both as they were read."""
    assert learner.f is not None
    if learner.params is None:
        raise InputError(
            "A learner with its own model needs starting values for that model's parameters: "
            "Learner(f=..., params=...)."
        )
    try:
        start, _ = unfitted(
            learner.f, learner.params, likelihood, frozen=learner.frozen, dtype=dtype
        )
        return start.candidates(example, error, "draw's result")
    except InputError as cause:
        raise InputError("In the learner's model: ", *cause.args) from cause


def _check_match(refit: Refit, truth: ObservationModel) -> None:
    """Refuse a learner that cannot be compared with the truth, or cannot take its labels."""
    if refit.learner.f is None:
        if refit.start.model.layout != truth.model.layout:
            raise InputError(
                "The learner's params must have the same names and shapes as truth, unless it has "
                "a model of its own: Learner(f=..., params=...)."
            )
        return
    made, expected = (
        point.likelihood.label_shape(point.components.shape[:-1]) for point in (truth, refit.start)
    )
    if made != expected:
        raise InputError(
            f"The truth makes labels of the shape {made}, but the learner's f and likelihood need "
            f"the shape {expected}."
        )


def _new_pool(
    draw: Draw,
    error: PoolError,
    dtypes: tuple[np.dtype, ...],
    true_dtypes: tuple[np.dtype, ...],
    truth: ObservationModel,
    key: jax.Array,
    size: int,
) -> RoundPool:
    """Draw `size` candidates, whose labels come from `truth`.

    The learner reads x's leaves in `dtypes` and the truth in `true_dtypes`. They differ where only
    one of the models uses a column as an index.
    """
    dtype = truth.values.dtype
    pool_key, error_key, noise_key = jax.random.split(key, 3)
    drawn = jax.tree.map(
        lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf,
        draw(pool_key, size),
    )
    if callable(error):  # a negative error becomes a failure that is counted
        errors = jnp.asarray(error(error_key, drawn), dtype)
        errors = jnp.where(errors >= 0, errors, jnp.nan)
    else:
        errors = jnp.asarray(error or 0.0, dtype)

    def label(index: Int[Array, ""], x: PyTree, error: Error) -> Float[Array, "*label"]:
        # Keyed by position, so a candidate has the same label whichever strategy picks it.
        return truth.sample(jax.random.fold_in(noise_key, index), _as_types(x, true_dtypes), error)

    return RoundPool(
        _as_types(drawn, dtypes),
        errors,
        jax.vmap(label),
        lambda _, rows: (rows.x, None if error is None else rows.error),
    )


def _as_types(x: PyTree, dtypes: tuple[np.dtype, ...]) -> PyTree:
    leaves, structure = jax.tree.flatten(x)
    return jax.tree.unflatten(structure, map(jnp.asarray, leaves, dtypes))


def _example(draw: Draw, error: PoolError, dtype: np.dtype) -> tuple[PyTree, Errors | float | None]:
    """Check `draw` and `error`, and return a pool and its errors in their shapes and types.

    The functions are traced and not run, so every entry of the results is 1.
    """
    size = 7

    def traced(name: str, function: Callable[[jax.Array], PyTree]) -> PyTree:
        try:
            with precision(dtype):
                shapes = jax.eval_shape(function, jax.random.key(0))
        except FisheralError:
            raise
        except Exception as cause:
            raise InputError(
                f"{name} failed. Write it with jax.random and jax.numpy. {type(cause).__name__}: "
                f"{cause}"
            ) from cause
        return jax.tree.map(
            lambda leaf: np.ones(leaf.shape, dtype if leaf.dtype.kind == "f" else leaf.dtype),
            shapes,
        )

    pool = traced("draw(key, m)", lambda key: draw(key, size))
    if (shapes := {leaf.shape[:1] for leaf in jax.tree.leaves(pool)}) != {(size,)}:
        raise InputError(
            f"draw(key, m) must return m rows; for m = {size} their number is {sorted(shapes)}."
        )
    if callable(error):
        errors = traced("error(key, x)", lambda key: error(key, draw(key, size)))
        if errors.shape[:1] not in ((), (size,)):
            raise InputError(
                f"error(key, x) must return one error per row of x; for {size} rows it has the "
                f"shape {errors.shape}."
            )
        return pool, errors
    if error is not None:
        check_spread(error, "error")
        if np.ndim(error):
            raise InputError("In simulate, error is one number or a function error(key, x).")
    return pool, error
