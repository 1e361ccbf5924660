"""Pure functions for use inside your own `jit`, `vmap` and `scan`.

They take arrays of fixed shapes, with masks for what is padding, and return a `Status` in place of
raising. They run in the precision that JAX is set to, so enable 64 bits for float64.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fisheral.arrays import Array, PyTree
from fisheral.errors import Status
from fisheral.inference.nuts import Nuts
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.sources.base import Source
from fisheral.sources.bayes.posterior import BLOCKS, Posterior
from fisheral.sources.bayes.process import GaussianProcess
from fisheral.sources.bayes.sampling import LabelledRows, sample_pure
from fisheral.sources.fits import estimation
from fisheral.sources.fits.fit import Fit
from fisheral.strategies.base import Picks, Problem, Strategy, run
from fisheral.strategies.on_process import OnProcess

__all__ = ["Picks", "Problem", "Status", "fit", "greedy", "sample_posterior"]


def greedy(
    source: Source,
    pool: PyTree,
    n: int,
    strategy: Strategy,
    target: Any = None,
    error: Array | None = None,
    mask: Array | None = None,
    key: Array | None = None,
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
        source, pool = jax.tree.map(jnp.asarray, (source, pool))
        goal = None if target is None else source.target(target)
        mask = (
            jnp.ones(len(jax.tree.leaves(pool)[0]), bool)
            if mask is None
            else jnp.asarray(mask, bool)
        )
        if isinstance(source, GaussianProcess):
            strategy = OnProcess.of(strategy) or strategy
        elif goal is not None:
            dtype = jax.eval_shape(source.response.over, pool, error).factors.dtype
            goal = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), goal)
        key = jax.random.key(0) if key is None else key
        picks = run(strategy, Problem(source, pool, error, goal, mask, key, n, replicates))
        return picks._replace(gains=picks.gains * source.block_weight**strategy.sums_blocks)


def sample_posterior(
    f: Any,
    prior: PyTree,
    x: PyTree,
    y: Array,
    key: Array,
    likelihood: Likelihood = Gaussian(),
    *,
    error: Array | None = None,
    mask: Array | None = None,
    scatter_prior: Any = None,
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
    f: Any,
    params: PyTree,
    x: PyTree,
    y: Array,
    error: Array | None = None,
    likelihood: Likelihood = Gaussian(),
    prior: PyTree = None,
    *,
    bounds: dict[Any, Any] | None = None,
    frozen: Any = None,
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
