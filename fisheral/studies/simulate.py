"""The streaming pool of the Fisher paper: a new pool each round, labels from a known truth."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree, precision
from fisheral.errors import FisheralError, InputError, checked_count
from fisheral.models.binding import DOUBLE, checked_dtype
from fisheral.observations.candidates import cast
from fisheral.observations.likelihoods.base import Likelihood, check_spread
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.linearization import Linearization
from fisheral.runtime.devices import Devices
from fisheral.sources.fits.fitting import assume
from fisheral.strategies.base import Strategy
from fisheral.studies.asymptotics import variance_shares
from fisheral.studies.campaign import Campaign, Offer, Sizes
from fisheral.studies.learner import Labels, Learner, Refit, checked_learner
from fisheral.studies.study import Study


def simulate(
    f: Any,
    truth: PyTree,
    draw: Callable[[Array, int], PyTree],
    strategies: Mapping[str, Strategy],
    target: Any = None,
    likelihood: Likelihood = Gaussian(scatter=1.0),
    error: Any = None,
    learner: Learner | None = None,
    *,
    pool_size: int = 200,
    initial: int = 10,
    rounds: int = 100,
    batch: int = 1,
    realizations: int = 1000,
    seed: int = 0,
    dtype: Any = None,
    mesh: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Study:
    """Run many campaigns with each strategy, on the same initial rows, pools and noise.

    Each round refits, draws a new pool, and labels the strategy's plain greedy `batch` from it.

    Args:
        f: the model, as for `fit`.
        truth: the parameters that generate the labels.
        draw: `draw(key, m)` returns m candidates, as an array or a pytree of arrays.
        strategies: by name. Gains are measured against `Random()`.
        target: as for `select`. By default, all parameters.
        likelihood: generates the labels, so its scatter must be given.
        error: the candidates' known errors: a number, or `error(key, x)` for a whole pool.
        learner: how the campaigns refit.
        dtype: float64 unless float32 is asked for or the model holds its state in it.
        mesh: a `jax.sharding.Mesh` whose devices and processes share the realizations.
        checkpoint: a folder to keep progress in. The same call resumes from it.
    """
    sizes, learner = Sizes(initial, rounds, batch, realizations, seed), checked_learner(learner)
    if checked_count(pool_size, "pool_size", 1) < batch:
        raise InputError(f"Cannot pick {batch} from a pool of {pool_size}.")
    forced = checked_dtype(dtype)
    source = assume(f, truth, likelihood, dtype=forced)
    example, example_error = _example(draw, error, DOUBLE if forced is None else forced)
    source, candidates = source.candidates(example, example_error, "draw's result")
    dtype, shape = candidates.dtype, candidates.shapes.mean.shape[1:]
    true = replace(
        source.linearization, variance=np.broadcast_to(source.linearization.variance, shape)
    )
    if target is not None:
        source.target(target, DOUBLE)

    if true.model.traits.switches:
        with precision(dtype):
            drawn = jax.device_get(draw(jax.random.key(seed), pool_size))
        known = assume(f, truth, likelihood, frozen=learner.frozen, dtype=forced)
        known, rows = known.read(drawn, "draw's result")
        known.check_slopes(rows)

    linear = true.model.traits.linear
    if learner.params is None:
        if learner.frozen is not None:
            raise InputError(
                "A learner with frozen parameters needs their values: Learner(params=..., "
                "frozen=...)."
            )
        learner = replace(
            learner, params=true.model.layout.tree(np.full(len(true.values), float(not linear)))
        )
    refit = Refit.of(
        f, learner, learner.likelihood or likelihood.split()[0], shape, linear, error is not None
    )
    if replace(refit.start.model.layout, frozen=()) != true.model.layout:
        raise InputError("The learner's params must have the same names and shapes as truth.")
    campaign = Campaign(refit, strategies, target, sizes, dtype, Devices.of(mesh))

    def world(values: tuple[Array, Array], _: None) -> _Stream:
        return _Stream(
            replace(true, values=values[0], variance=values[1]),
            draw,
            error,
            initial,
            pool_size,
            candidates.columns.dtypes,
        )

    tracks = campaign.run(
        world, cast((true.values, true.variance), dtype), None, pool_size, checkpoint
    )

    def shares(name: str) -> np.ndarray:
        x, errors = jax.tree.map(
            lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tracks[name].chosen
        )
        known = assume(f, truth, likelihood, frozen=learner.frozen, dtype=forced)
        return variance_shares(known, target, known.candidates(x, errors, "x")[1], realizations)

    chosen = {name: track.chosen[0] for name, track in tracks.items()}
    return Study.of(campaign, tracks, campaign.reference(true.values), chosen, shares)


@dataclass(frozen=True)
class _Stream:
    truth: Linearization
    draw: Callable[[Array, int], PyTree]
    error: Any
    initial: int
    pool_size: int
    dtypes: tuple[np.dtype, ...]  # of the leaves of x, as the model reads them

    def begin(self, key: Array) -> tuple[Labels, None]:
        return self._offer(key, self.initial).labels(
            jnp.arange(self.initial, dtype=jnp.int32)
        ), None

    def offer(self, key: Array) -> Offer:
        return self._offer(key, self.pool_size)

    def at_random(self, mask: Array | None, count: int) -> Array:
        return jnp.arange(count, dtype=jnp.int32)

    def record(self, indices: Array, labels: Labels) -> PyTree:
        return labels.x, None if self.error is None else labels.error

    def _offer(self, key: Array, size: int) -> Offer:
        truth, dtype = self.truth, self.truth.values.dtype
        pool_key, error_key, noise_key = jax.random.split(key, 3)
        drawn = jax.tree.map(
            lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf,
            self.draw(pool_key, size),
        )
        leaves, structure = jax.tree.flatten(drawn)
        pool = jax.tree.unflatten(structure, map(jnp.asarray, leaves, self.dtypes))
        error = self.error(error_key, drawn) if callable(self.error) else self.error
        error = jnp.asarray(0.0 if error is None else error, dtype)
        if callable(self.error):  # a negative error becomes a failure that is counted
            error = jnp.where(error >= 0, error, jnp.nan)

        def label(index: Array, x: PyTree, error: Array) -> Array:
            output = truth.model(truth.values, x).astype(dtype)
            flat = output.ravel()
            # Keyed by position, so a candidate has the same label whichever strategy picks it.
            y = truth.likelihood.sample(
                jax.random.fold_in(noise_key, index), flat, truth.total_variance(flat, error)
            )
            return y.reshape(truth.likelihood.label_shape(output.shape))

        return Offer(pool, error, jax.vmap(label))


def _example(draw: Any, error: Any, dtype: np.dtype) -> tuple[PyTree, Any]:
    """Stand-ins for a pool and its errors, with their shapes and types."""
    size = 7

    def traced(name: str, function: Callable[[Array], PyTree]) -> PyTree:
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
