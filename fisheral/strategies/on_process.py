"""The strategies on a Gaussian process, which has columns on demand in place of factor rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, bucket, pad
from fisheral.errors import Status
from fisheral.information.kernel import KernelCovariance, assembled, pivoted_whitening
from fisheral.information.woodbury import first_best
from fisheral.models.inputs import Leaves
from fisheral.pools.batch import Batch
from fisheral.runtime.devices import check_memory
from fisheral.runtime.progress import progress_bar
from fisheral.sources.bayes.process import CandidateInputs, GaussianProcess, check_variances
from fisheral.strategies.bald import Bald
from fisheral.strategies.base import Problem, Strategy
from fisheral.strategies.d_optimal import DOptimal
from fisheral.strategies.i_optimal import IOptimal
from fisheral.strategies.max_variance import MaxVariance

_ANCHORS = 512


class State(NamedTuple):
    source: GaussianProcess
    x: Leaves
    field: KernelCovariance


@dataclass(frozen=True, eq=False)
class OnProcess(Strategy):
    """Exact greedy on a process. `rule` gives the gains, and `factor` scales them."""

    rule: Callable[[KernelCovariance], Array]
    factor: float = 1.0
    diverse: bool = True
    points: Any = None

    @classmethod
    def of(cls, strategy: Strategy) -> "OnProcess | None":
        """`None` for a strategy that needs factor rows."""
        if isinstance(strategy, IOptimal):
            return cls(KernelCovariance.integrated, points=strategy.points)
        if isinstance(strategy, MaxVariance):
            return cls(KernelCovariance.uncertainty, diverse=strategy.diverse)
        if isinstance(strategy, DOptimal | Bald):
            return cls(KernelCovariance.information, 0.5 if isinstance(strategy, Bald) else 1.0)
        return None

    def init(self, problem: Problem) -> tuple[State, Array]:
        source = problem.source
        assert isinstance(source, GaussianProcess)
        x = source.kernel.inputs.pick(problem.pool)
        error = jnp.broadcast_to(
            0.0 if problem.error is None else problem.error, problem.mask.shape
        )
        points = self.where(x, lambda points: source.kernel.inputs.pick(points))
        return State(source, x, field_of(source, x, error, points, problem.n)), jnp.int32(Status.OK)

    def score(self, state: State) -> Array:
        return self.factor * self.rule(state.field)

    def update(self, state: State, index: Array) -> State:
        if not self.diverse:
            return state
        column = state.source.gram(_row(state.x, index), state.x)
        return state._replace(field=state.field.after(*state.field.step(index, column)))

    def picks(
        self,
        source: GaussianProcess,
        sites: CandidateInputs,
        points: Leaves | None,
        eligible: np.ndarray,
        n: int,
        replicates: bool,
    ) -> Batch:
        """What `select` calls."""
        count = len(eligible)
        step = max(512, bucket(count, 8) // 8)
        x, error = jax.tree.map(lambda leaf: pad(leaf, step * -(-count // step)), sites)
        size, room = len(error), 32 * -(-n // 32) * self.diverse
        rows = len(source.known.y) + room + (0 if points is None else len(points[0]))
        build = partial(field_of, source, points=points, room=room)
        field = assembled(build, x, error, len(source.whiten), rows)
        variance, prior = (np.asarray(part)[:, :count] for part in (field.variance, field.prior))
        check_variances(variance, prior, "pool")
        mask, found = np.pad(eligible, (0, size - count)), []
        x = jax.device_put(x) if source.kernel.traceable else x
        with progress_bar("selecting", n, "pick") as progress:
            for done in range(1, n + 1):  # with a kernel in JAX, nothing here waits for the device
                index, gain, mask = _best(self.rule, field, mask, replicates)
                found.append((index, gain))
                if self.diverse and done < n:
                    row = _device_row(x, index) if source.kernel.traceable else _row(x, int(index))
                    field = after(field, index, source.gram(row, x), 1.0)
                progress.update()
        positions, gains = np.transpose(jax.device_get(found))
        return Batch(positions.astype(np.int64), self.factor * gains)

    def where(self, pool: Leaves, read: Callable[[Any], Leaves]) -> Leaves | None:
        """Where the variance is integrated: by default a bounded random part of the pool."""
        if self.rule is not KernelCovariance.integrated:
            return None
        if self.points is not None:
            return read(self.points)
        size = len(pool[0])
        chosen = np.random.default_rng(0).permutation(size)[: 1024 if size <= 2**15 else 512]
        return tuple(leaf[chosen] for leaf in pool)


def features(source: GaussianProcess, pool: Leaves) -> tuple[np.ndarray, np.ndarray]:
    """Nyström rows for the known rows and the pool, as (example, block, 1, dimension).

    They are exact up to 512 examples in all, and serve the rules that need rows of fixed length.
    """
    known = tuple(leaf[source.known.mask] for leaf in source.known.x)
    x = tuple(map(np.concatenate, zip(known, pool, strict=True)))
    chosen = np.random.default_rng(0).permutation(len(x[0]))[:_ANCHORS]
    anchors = tuple(leaf[chosen] for leaf in x)
    whiten = np.array(
        [pivoted_whitening(gram) for gram in np.asarray(source.gram(anchors, anchors))]
    )
    whiten = whiten[:, whiten.any(axis=(0, 2))]
    check_memory(8 * whiten[..., 0].size * len(x[0]), "Select from fewer rows.")
    rows = np.empty((len(x[0]), len(whiten), 1, whiten.shape[1]))
    for which, part in source.chunks(x, len(chosen)):
        found = (whiten @ np.asarray(source.gram(anchors, part))).transpose(2, 0, 1)
        rows[which, :, 0] = found[: which.stop - which.start]
    return rows[: len(known[0])], rows[len(known[0]) :]


def field_of(
    source: GaussianProcess, x: Leaves, error: Array, points: Leaves | None, room: int
) -> KernelCovariance:
    known = source.known.x
    stack, variance = _stack(
        source.whiten, source.gram(known, x), prior := source.diagonal(x), room
    )
    cross = None
    if points is not None:
        cross = _cross(source.gram(x, points), source.whiten, source.gram(known, points), stack)
    return KernelCovariance(
        prior,
        variance,
        jnp.asarray(source.noise(error)),
        stack,
        jnp.ones(stack.shape[1], stack.dtype),
        jnp.int32(len(known[0])),
        cross,
    )


@partial(jax.jit, static_argnums=3)
def _stack(whiten: Array, cross: Array, prior: Array, room: int) -> tuple[Array, Array]:
    stack = whiten @ cross
    return jnp.pad(stack, ((0, 0), (0, room), (0, 0))), prior - jnp.square(stack).sum(axis=1)


@partial(jax.jit, donate_argnums=0)
def _cross(prior: Array, whiten: Array, known: Array, stack: Array) -> Array:
    return prior - stack[:, : whiten.shape[1]].mT @ (whiten @ known)


@partial(jax.jit, static_argnums=0)
def _best(
    rule: Callable[[KernelCovariance], Array],
    field: KernelCovariance,
    mask: Array,
    replicates: Array,
) -> tuple[Array, ...]:
    found = jnp.where(mask, scores(rule, field), -jnp.inf)
    return (index := first_best(found)), found[index], mask.at[index].set(replicates)


def _row(x: Leaves, index: Array) -> Leaves:
    return tuple(leaf[index][None] for leaf in x)


@partial(jax.jit, static_argnums=0)
def scores(rule: Callable[[KernelCovariance], Array], field: KernelCovariance) -> Array:
    return rule(field._replace(variance=jnp.maximum(field.variance, 0)))


def after(field: KernelCovariance, index: Array, column: Array, sign: float) -> KernelCovariance:
    """It uses up `field`."""
    return _after(field, *_step(field, index, column, sign), sign)


_device_row = jax.jit(_row)
_step, _after = jax.jit(KernelCovariance.step), jax.jit(KernelCovariance.after, donate_argnums=0)
