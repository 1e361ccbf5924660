"""Pure functions for use inside your own `jit`, `vmap` and `scan`.

They take arrays of fixed shapes, with masks for what is padding, and return a `Status` in place of
raising. They run in the precision that JAX is set to, so enable 64 bits for float64.
"""

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.errors import InputError, Status
from fisheral.inference.nuts import Nuts
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.problems.problem import Problem, problem_class
from fisheral.sources.base import Source
from fisheral.sources.bayes.posterior import BLOCKS, Posterior
from fisheral.sources.bayes.sampling import sample_pure
from fisheral.sources.fits import estimation
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.labelled import LabelledRows
from fisheral.strategies.base import Picks, Strategy, run
from fisheral.strategies.optimal import Minimising
from fisheral.strategies.robust import Robust
from fisheral.typing import (
    Array,
    Float,
    Mask,
    ModelFn,
    Name,
    PerCandidate,
    PRNGKeyArray,
    PyTree,
    TargetLike,
)

__all__ = ["Picks", "Problem", "Status", "criterion", "fit", "greedy", "sample_posterior"]


def greedy(
    source: Source,
    pool: PyTree,
    n: int,
    strategy: Strategy,
    target: TargetLike | None = None,
    error: Array | None = None,
    mask: Mask | None = None,
    key: PRNGKeyArray | None = None,
    *,
    replicates: bool = False,
) -> Picks:
    """The plain greedy sequence of `n` picks: their indices, their gains and a status.

    Args:
        source: what is known.
        pool: the candidates, as a pytree of arrays.
        n: how many to pick; static.
        strategy: the rule; static. Its `refine` is not used.
        target: as for `select`; static.
        error: a number, or one entry per candidate.
        mask: true for the candidates that may be picked.
        key: a JAX random key, for a strategy that draws.
        replicates: whether a candidate may be picked again; static.
    """
    with jax.default_matmul_precision("highest"):
        problem = _problem(source, pool, error, target, mask, key, n, replicates)
        indices, gains, status = run(strategy, problem)
        too_few = problem.mask.sum() < (min(n, 1) if replicates else n)
        status = jnp.where(too_few, Status.TOO_FEW_CANDIDATES, status).astype(jnp.int32)
        return Picks(indices, gains * source.block_weight**strategy.sums_blocks, status)


def criterion(
    source: Source,
    x: PyTree,
    strategy: Minimising,
    target: TargetLike | None = None,
    error: Array | None = None,
    weights: PerCandidate | None = None,
) -> Float[jax.Array, ""]:
    """Evaluate a strategy's criterion once the design `x` has been measured. Lower is better.

    The result is differentiable with respect to `x`, `error` and `weights`. It is the summed
    variance for `AOptimal`, the mean variance for `IOptimal` and the log determinant of the
    covariance for `DOptimal`, averaged over a posterior's draws. For a Gaussian process, `DOptimal`
    gives the change in that log determinant. It is infinite if the design leaves a target unknown.

    `Robust` takes all of `x` as the pool whose fit is wanted, so pass the pool as `x` and the
    design as `weights`. Its criterion is differentiable with respect to those weights.

    Args:
        source: what is known.
        x: the design's points, as a pytree of arrays.
        strategy: one that has a criterion; static. `IOptimal` without `points` averages over `x`.
        target: as for `select`; static.
        error: a number, or one entry per point.
        weights: how often each point is measured, which may be a fraction or 0. By default once.
    """
    if not isinstance(strategy, Minimising):
        raise InputError(
            f"{type(strategy).__name__} has no criterion. Use DOptimal(), AOptimal() or IOptimal()."
        )
    size = _row_count(x, "x")
    weights = jnp.ones(size) if weights is None else jnp.asarray(weights, float)
    if weights.shape != (size,):
        raise InputError(f"weights has the shape {weights.shape}, but x has {size} rows.")
    with jax.default_matmul_precision("highest"):
        problem = _problem(
            source, x, error, target, (weights != 0) | isinstance(strategy, Robust), None, 0, False
        )
        state = strategy.state(problem)[0]
        return jnp.asarray(state.value(weights) * source.block_weight)


def _problem(
    source: Source,
    pool: PyTree,
    error: Array | None,
    target: TargetLike | None,
    mask: Mask | None,
    key: PRNGKeyArray | None,
    n: int,
    replicates: bool,
) -> Problem:
    """Join a source to a pool, with the defaults of `greedy` for what is `None`."""
    # JAX remembers the precision in which a NumPy array was traced, so it is given copies.
    source = jax.tree.map(
        lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, source
    )
    size = _row_count(pool, "pool")
    source, pool = jax.tree.map(jnp.asarray, (source, pool))
    return problem_class(source)(
        source,
        pool,
        error,
        None if target is None else source.target(target),
        jnp.ones(size, bool) if mask is None else jnp.asarray(mask, bool),
        jax.random.key(0) if key is None else key,
        n,
        replicates,
    )


def _row_count(table: PyTree, name: str) -> int:
    """Return the length that all arrays of `table` share, and refuse any other kind of table."""
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(table)}
    if hasattr(table, "columns") or len(lengths) != 1 or () in lengths:
        raise InputError(
            f"In the core, {name} must be an array or a pytree of equally long arrays. Convert a "
            "list of numbers to an array, and a data frame to a dict of its columns."
        )
    return lengths.pop()[0]


def sample_posterior(
    f: ModelFn,
    prior: PyTree,
    x: PyTree,
    y: Array,
    key: PRNGKeyArray,
    likelihood: Likelihood = Gaussian(),
    *,
    error: Array | None = None,
    mask: Array | None = None,
    scatter_prior: PyTree = None,
    sampler: Nuts = Nuts(),
    blocks: int = BLOCKS,
) -> tuple[Posterior, Array]:
    """`fisheral.sample_posterior` as a pure function: the posterior and a status.

    `mask` is true for the rows that are labelled. The status is `NOT_CONVERGED` if R-hat passes
    1.2 or more than 5% of the steps diverged.
    """
    mask = jnp.ones(len(y), bool) if mask is None else mask
    rows = jax.tree.map(jnp.asarray, LabelledRows(x, y, 0.0 if error is None else error, mask))
    with jax.default_matmul_precision("highest"):
        return sample_pure(f, prior, rows, likelihood, key, scatter_prior, sampler, blocks)


def fit(
    f: ModelFn,
    params: PyTree,
    x: PyTree,
    y: Array,
    error: Array | None = None,
    likelihood: Likelihood = Gaussian(),
    prior: PyTree = None,
    *,
    bounds: dict[Name, tuple[PyTree, PyTree]] | None = None,
    frozen: Name | list[Name] | None = None,
    mask: Array | None = None,
    initial_scatter: Array | None = None,
) -> tuple[Fit, Array]:
    """`fisheral.fit` as a pure function: the fit and a status.

    `mask` is true for the rows that are labelled, so arrays of one size serve a growing data set.
    This runs one search from `params`, where `fisheral.fit` tries again if that fails.
    `initial_scatter` starts the estimate of the scatter, say from the previous round.
    """
    with jax.default_matmul_precision("highest"):
        return estimation.fit(
            f,
            params,
            x,
            y,
            error,
            likelihood,
            prior,
            bounds=bounds,
            frozen=frozen,
            mask=mask,
            initial_scatter=initial_scatter,
        )
