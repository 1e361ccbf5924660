"""The protocol of a strategy, and the loop that runs one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, Array, PyTree, bucket, keep_rows, pad, precision, pytree
from fisheral.errors import FisheralError, InputError, Status
from fisheral.information.woodbury import first_best
from fisheral.observations.candidates import cast
from fisheral.observations.response import Measurement
from fisheral.pools.batch import Batch
from fisheral.sources.base import Source
from fisheral.sources.targets import Target
from fisheral.strategies.request import Request


@pytree
@dataclass(frozen=True)
class Problem:
    """One selection, as a strategy's `init` receives it. `mask` marks who may be picked."""

    source: Source
    pool: PyTree
    error: Array | None
    target: Target | None
    mask: Array
    key: Array
    n: int = field(metadata=STATIC)
    replicates: bool = field(metadata=STATIC)

    def measure(self) -> Measurement:
        """Every candidate's measurement. Masked padding that is not finite counts as nothing."""
        measurement = self.source.response.over(self.pool, self.error)
        usable = self.mask | jnp.isfinite(measurement.weighted).all(axis=(1, 2, 3))
        blank = Measurement._make((0, 1, 0, 0))  # no factors, and unit noise
        return jax.tree.map(lambda part, fill: keep_rows(usable, part, fill), measurement, blank)


class Picks(NamedTuple):
    """The core's result. It is void unless `status` is `Status.OK`."""

    indices: Array
    gains: Array
    status: Array


class Strategy(ABC):
    """A rule for choosing. Subclass it as a frozen dataclass.

    `init`, `score` and `update` are pure and keep their shapes, so they run inside `jit`, `vmap`
    and `scan`. The caller applies the mask and takes the highest score.
    """

    sums_blocks: ClassVar[bool] = True
    """Whether its gains add the blocks, so that a posterior's are yet to be averaged."""

    streams: ClassVar[bool] = False
    """Whether `choose` keeps nothing for each candidate, so that a pool may be of any size."""

    @abstractmethod
    def init(self, problem: Problem) -> tuple[PyTree, Array]:
        """The state before the first pick, and a `Status`."""

    @abstractmethod
    def score(self, state: PyTree) -> Array:
        """Each candidate's gain if it is picked next."""

    def update(self, state: PyTree, index: Array) -> PyTree:
        """The state once `index` is picked. By default scores stay as they are."""
        return state

    def pick(self, state: PyTree, mask: Array) -> tuple[Array, Array, Array]:
        """The winner among `mask`, its gain, and whether the scores were finite."""
        if jnp.shape(scores := self.score(state)) != mask.shape:
            raise InputError(
                f"{type(self).__name__}.score must return one number for each of the "
                f"{len(mask)} padded candidates; it has the shape {jnp.shape(scores)}."
            )
        scores = jnp.where(mask, scores, -jnp.inf)
        index = first_best(scores)
        return index, scores[index], jnp.isfinite(scores.max())

    def choose(self, request: Request) -> Batch:
        """What `select` calls. This holds the whole pool at once; override it to work in chunks."""
        request.pool.check()
        candidates = request.candidates.whole()
        size = bucket(candidates.size, 1024)
        x, error = candidates.inputs(slice(None), size)
        mask = pad(request.eligible.mask, size) & (np.arange(size) < candidates.size)
        with precision(candidates.dtype):
            source, target = cast((_padded(request.conditioned), request.target), candidates.dtype)
            problem = Problem(
                source,
                x,
                error,
                target,
                mask,
                jax.random.key(request.seed),
                request.n,
                request.replicates,
            )
            try:
                indices, gains, status = map(np.asarray, _compiled_run(self, problem))
            except FisheralError:
                raise
            except Exception as cause:
                raise InputError(
                    f"{type(self).__name__} failed. Its methods are traced, so write them with "
                    f"jax.numpy; init returns a state and a status. {type(cause).__name__}: {cause}"
                ) from cause
        if status != Status.OK:
            raise InputError(
                f"{type(self).__name__} could not select: its status is {Status(int(status)).name}."
            )
        return Batch(indices.astype(np.int64), gains)


def run(strategy: Strategy, problem: Problem) -> Picks:
    """Pick `problem.n` times. Gains within 1e-9 tie, and the lowest index wins."""
    state, status = strategy.init(problem)

    def turn(
        carry: tuple[PyTree, Array], _: None
    ) -> tuple[tuple[PyTree, Array], tuple[Array, Array, Array]]:
        state, mask = carry
        index, gain, finite = strategy.pick(state, mask)
        if problem.n > 1:
            carry = strategy.update(state, index), mask.at[index].set(problem.replicates)
        return carry, (index, gain, finite)

    indices, gains, finite = jax.lax.scan(
        turn, (state, problem.mask), length=problem.n, unroll=problem.n == 1
    )[1]
    status = jnp.where((status == Status.OK) & ~finite.all(), Status.NOT_FINITE, status)
    needed = min(problem.n, 1) if problem.replicates else problem.n
    status = jnp.where(problem.mask.sum() < needed, Status.TOO_FEW_CANDIDATES, status)
    return Picks(indices, gains, status.astype(jnp.int32))


def _padded(source: Source) -> Source:
    """With its records of rows, those that have a mask, padded so that they can grow."""

    def grow(record: PyTree) -> PyTree:
        if not hasattr(record, "mask"):
            return record
        missing = bucket(len(record.mask), 1024) - len(record.mask)
        return jax.tree.map(
            lambda part: np.pad(part, [(0, missing)] + [(0, 0)] * (part.ndim - 1)), record
        )

    return jax.tree.map(grow, source, is_leaf=lambda node: hasattr(node, "mask"))


_compiled_run = jax.jit(run, static_argnums=0)
