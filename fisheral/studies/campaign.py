"""The campaigns of a study. Each round refits, records the estimates, selects and reveals labels.

One realization is a `scan` over rounds, in which every strategy meets the same candidates and
labels. Realizations run under `vmap`, in groups that fit into memory and that a checkpoint saves.
"""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fisheral import core
from fisheral.arrays import pad, precision, set_at
from fisheral.compat.jaxprs import decomposes_stacks
from fisheral.errors import Argument, InputError, Status, checked_count
from fisheral.linalg.factorization import Inverse, rank_tolerance
from fisheral.models.programs import Program
from fisheral.observations.likelihoods.base import stating
from fisheral.observations.observation_model import Parameters
from fisheral.observations.response import Errors
from fisheral.runtime.blas import one_host_thread
from fisheral.runtime.checkpoints import Checkpoint
from fisheral.runtime.devices import (
    WIDE_VECTORS,
    Devices,
    active,
    check_memory,
    device_memory,
    thread_count,
    thread_map,
    using,
)
from fisheral.runtime.footprint import within_memory
from fisheral.runtime.progress import progress_bar
from fisheral.runtime.tuning import default_device, tuning
from fisheral.sources.base import Source
from fisheral.sources.bayes.posterior import BLOCKS, Posterior
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.labelled import LabelledRows
from fisheral.sources.targets import named
from fisheral.strategies.base import Strategy
from fisheral.studies.learner import Arm, Learner, RecursiveRefit, Refit, Refitted
from fisheral.typing import Array, Bool, Float, Int, PyTree, Shaped, TargetLike

Picked = Int[Array, " pick"]
"""The positions in a round's pool of the candidates that are picked."""

_CPU_NUMBERS, _BYTES_A_NUMBER = 2**19, 512
"""A group's information rows may fill a CPU's cache, or an accelerator's memory at this rate."""

_PROGRAMS: OrderedDict[Hashable, jax.stages.Compiled] = OrderedDict()


class RoundPool(NamedTuple):
    """One round's candidates.

    Attributes:
        x: their inputs.
        error: their known errors.
        label: gives the labels of some of them, from their positions, inputs and errors.
        record: gives what the study's result keeps of some picks, from their positions and rows.
    """

    x: PyTree
    error: Errors
    label: Callable[[Picked, PyTree, Errors], Float[Array, " pick *label"]]
    record: Callable[[Picked, LabelledRows], PyTree]

    def reveal(self, indices: Picked) -> LabelledRows:
        """Label the candidates at these positions."""
        error = (
            self.error[indices] if self.error.ndim else jnp.broadcast_to(self.error, indices.shape)
        )
        x = jax.tree.map(lambda leaf: leaf[indices], self.x)
        return LabelledRows(x, self.label(indices, x, error), error, jnp.ones(len(indices), bool))


class Track(NamedTuple):
    """One strategy's history. Inside a realization or a round, the leading axes are absent.

    Attributes:
        estimates: the estimates of the targets.
        stderr: their reported standard errors.
        failed: whether the fit or the selection failed.
        chosen: what `RoundPool.record` kept, with the axes (realization, pick, ...).
    """

    estimates: Float[Array, "realization round target"]
    stderr: Float[Array, "realization round target"]
    failed: Bool[Array, "realization round"]
    chosen: PyTree


@dataclass(frozen=True)
class Sizes:
    """The sizes and the seed of a study, as in the arguments of `simulate`."""

    initial: int
    rounds: int
    batch: int
    realizations: int
    seed: int
    pool_size: int

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            checked_count(value, name, 0 if name in ("rounds", "seed") else 1)

    @property
    def labels(self) -> Int[np.ndarray, " round"]:
        """The number of labels in each round."""
        return self.initial + self.batch * np.arange(self.rounds + 1)


@dataclass(frozen=True)
class Campaign:
    """The loop of refitting and selecting, for several strategies.

    Attributes:
        refit: how each round fits the labels.
        strategies: the strategies, by name.
        target: the quantities to estimate. `None` stands for all free parameters.
        sizes: the numbers of labels, rounds and realizations.
        dtype: the precision to compute in.
        devices: the devices that share the realizations.
    """

    refit: Refit
    strategies: Mapping[str, Strategy]
    target: TargetLike | None
    sizes: Sizes
    dtype: np.dtype
    devices: Devices

    def __post_init__(self) -> None:
        rules = self.strategies.values() if isinstance(self.strategies, Mapping) else ()
        if not rules or not all(isinstance(rule, Strategy) for rule in rules):
            raise InputError(
                "strategies must be a dict of instances, such as {'ours': DOptimal(), 'random': "
                f"Random()}}; got {self.strategies!r}."
            )
        sizes, free = self.sizes, len(self.refit.start.model.layout.free)
        each_round = 2 * (free if self.target is None else 1) + sizes.batch
        with using(self.devices):
            check_memory(
                8 * len(self.strategies) * sizes.realizations * (sizes.rounds + 1) * each_round,
                "A study keeps every round of every realization. Run fewer, and vary the seed.",
                on_device=False,
            )
        too_few = sizes.initial * self.outputs <= free and self.refit.learner.prior is None
        for parameter in self.refit.likelihood.open_parameters:
            if too_few and not parameter.quasi:
                raise InputError(
                    f"{sizes.initial} initial rows leave nothing from which to estimate the "
                    f"{parameter.name} once {free} parameters are fitted. Raise ",
                    Argument("initial", "initial"),
                    ", or state it, as in ",
                    stating(self.refit.likelihood, parameter, "Learner(likelihood={})"),
                    ".",
                )

    @property
    def outputs(self) -> int:
        """The number of outputs that f has for one example."""
        return self.refit.start.components[..., 0].size

    def target_values(self, values: Parameters) -> Float[Array, " target"]:
        """The targets at these parameter values."""
        layout = self.refit.start.model.layout
        if callable(self.target):
            return ravel_pytree(self.target(layout.tree(values)))[0]
        columns = (
            slice(None) if self.target is None else np.array(named(layout, self.target).columns)
        )
        return values[layout.free[columns]]

    def stderr(self, fit: Fit) -> Float[Array, " target"]:
        """The targets' standard errors; infinite for one that the fit does not determine."""
        root, tolerance = fit.estimates_root, rank_tolerance(self.dtype)
        jacobian = (
            np.eye(root.shape[-1])[None]
            if self.target is None
            else fit.target(self.target).jacobian
        )
        return jnp.sqrt(
            Inverse.of(root, tolerance).variances(jnp.asarray(jacobian, root.dtype), tolerance)
        )

    def run(
        self,
        pools: Callable[[PyTree, jax.Array, int], RoundPool],
        shared: PyTree,
        orders: Int[np.ndarray, "realization pick"] | None,
        checkpoint: str | os.PathLike[str] | None,
    ) -> dict[str, Track]:
        """Run every realization, or resume them from a checkpoint.

        Args:
            pools: `pools(shared, key, size)` gives a round's candidates, for every strategy alike.
            shared: the arrays that all realizations have in common.
            orders: `None` if each pool is new. If it is always the same table, some of its rows in
                random order. The first start the campaign, and the others are picked in a round
                without a usable fit.
            checkpoint: the folder in which to keep progress, if any.

        Returns:
            Each strategy's history.
        """
        count = self.sizes.realizations
        numbered = np.arange(count, dtype=np.int32), orders

        def run_one(
            shared: PyTree, key: jax.Array, number: Int[Array, ""], order: Picked | None
        ) -> list[Track]:
            return self._realization(partial(pools, shared), order, jax.random.fold_in(key, number))

        run_group = jax.vmap(run_one, (None, None, 0, 0))

        def rows(group: range, size: int) -> PyTree:
            return jax.tree.map(lambda part: pad(part[group.start : group.stop], size), numbered)

        def users_functions(shared: PyTree, key: jax.Array, *_: object) -> tuple[Array, ...]:
            """Call each function that the user passed, so that its trace can identify the call."""
            pool = pools(shared, key, self.sizes.pool_size)
            values = jnp.asarray(self.refit.start.values, self.dtype)
            outputs = jax.vmap(self.refit.start.model, (None, 0))(values, pool.x)
            label = pool.reveal(jnp.zeros(1, jnp.int32)).y
            return outputs, pool.error, label, self.target_values(values)

        def code() -> tuple[object, ...]:
            """The user's code and settings, by which a checkpoint recognises its call."""
            learner, parts = self.refit.learner, [self.refit.likelihood, *self.strategies.values()]
            # The methods of a user's own class can be traced only as part of a realization.
            built_in = type(learner).source is Learner.source and all(
                type(part).__module__.startswith("fisheral.") for part in parts
            )
            traced = jax.jit(users_functions if built_in else run_group).trace(
                shared, key, *rows(range(1), 1)
            )
            points = [getattr(part, "points", None) for part in parts]
            settings = repr((parts, learner.bounds, learner.frozen, learner.sampler))
            digest = Program.of(traced).digest
            return digest, settings, points, learner.prior, self.refit.start.values

        with using(self.devices) as devices, precision(self.dtype), one_host_thread():
            key = jax.random.key(self.sizes.seed)
            data = shared, numbered, astuple(self.sizes), self.dtype.name
            saved = Checkpoint.of(checkpoint, data, code)
            groups = self._groups(saved.parts)
            fixed, size = devices.copy((shared, key)), devices.padded(len(groups[0]))
            split = devices.split(run_group, (None, None, 0, 0), 0)
            traced = jax.jit(split).trace(*fixed, *devices.shard(rows(groups[0], size)))
            # The user's own LAPACK calls could deadlock side by side; see linalg/lapack.py.
            most = 1 if decomposes_stacks(traced.jaxpr) else count

            def compute(missing: list[range]) -> Iterator[list[Track]]:
                program = within_memory(_compiled(traced, devices), split, devices, fixed)
                parts = thread_map(
                    lambda group: program(*fixed, *devices.shard(rows(group, size))),
                    missing,
                    self.dtype == np.float64,
                    most,
                )
                with progress_bar("simulating", sum(map(len, missing)), "realization") as progress:
                    for group, part in zip(missing, parts, strict=True):
                        progress.update(len(group))
                        yield part

            leaves = saved.stacked("realizations", groups, compute)
        return dict(zip(self.strategies, jax.tree.unflatten(traced.out_tree, leaves), strict=True))

    def _groups(self, parts: int) -> list[range]:
        """Divide the realizations into groups that run together, and into at least `parts`."""
        width = len(self.refit.start.model.layout.free) * self.outputs
        numbers = width * (self.sizes.pool_size + int(self.sizes.labels[-1]))
        check_memory(32 * numbers, "Use a smaller pool.")
        # A round holds the pool's rows once for each strategy and each of a posterior's blocks.
        copies = len(self.strategies) * (1 if self.refit.learner.sampler is None else BLOCKS)
        room = _CPU_NUMBERS if tuning().is_host else device_memory() // _BYTES_A_NUMBER // copies
        most = room // numbers
        if not isinstance(self.refit, RecursiveRefit):
            most = min(most, tuning().iterating_realizations or most)
        return active().groups(
            self.sizes.realizations, most, thread_count() if tuning().is_host else parts
        )

    def _realization(
        self, pools: Callable[[jax.Array, int], RoundPool], order: Picked | None, key: jax.Array
    ) -> list[Track]:
        """Run one campaign with each strategy, and return their histories."""
        sizes, refit = self.sizes, self.refit
        indices = (
            jnp.arange(sizes.initial, dtype=jnp.int32) if order is None else order[: sizes.initial]
        )
        first = pools(jax.random.fold_in(key, 0), sizes.initial).reveal(indices)
        length = int(sizes.labels[-1]) + sizes.batch
        room = jax.tree.map(lambda rows: jnp.repeat(rows[:1], length, axis=0), first)
        empty = Arm(
            jnp.asarray(refit.start.values, self.dtype),
            jnp.full(refit.start.variance.shape, jnp.nan, self.dtype),
            room._replace(mask=jnp.zeros(length, bool)),
            None if order is None else set_at(jnp.ones(sizes.pool_size, bool), indices, False),
        )
        start = refit.add_labels(empty, first, 0)

        def one_round(arms: list[Arm], number: Int[Array, ""]) -> tuple[list[Arm], list[Track]]:
            pool_key, strategy_key = jax.random.split(jax.random.fold_in(key, number + 1))
            pool, count = pools(pool_key, sizes.pool_size), sizes.initial + number * sizes.batch
            fits = refit.fit_each(arms, jax.random.fold_in(strategy_key, 1))
            results = [
                self._select(strategy, fit, pool, order, count, strategy_key)
                for strategy, fit in zip(self.strategies.values(), fits, strict=True)
            ]
            return [arm for arm, _ in results], [track for _, track in results]

        def in_one_list(picks: Shaped[Array, "round batch ..."]) -> Shaped[Array, "pick ..."]:
            return picks[:-1].reshape(sizes.rounds * sizes.batch, *picks.shape[2:])

        # The last pass is needed only for its fit. Running it in the same loop and dropping its
        # picks spares the compilation of a second fit.
        rounds = jnp.arange(sizes.rounds + 1, dtype=jnp.int32)
        tracks = jax.lax.scan(one_round, [start] * len(self.strategies), rounds)[1]
        return [track._replace(chosen=jax.tree.map(in_one_list, track.chosen)) for track in tracks]

    def _select(
        self,
        strategy: Strategy,
        refitted: Refitted,
        pool: RoundPool,
        order: Picked | None,
        count: Int[Array, ""],
        key: jax.Array,
    ) -> tuple[Arm, Track]:
        """Record one strategy's estimates from its `count` labels, and label its next batch."""
        batch = self.sizes.batch
        arm, fit, fitted = refitted
        estimate = self.target_values(arm.values)
        if isinstance(fit, Posterior):
            draws = jax.vmap(self.target_values)(fit.values)
            estimate, stderr = jnp.where(fitted, draws.mean(axis=0), estimate), draws.std(axis=0)
        else:
            stderr = self.stderr(fit)
        stderr = jnp.where(fitted, stderr, jnp.inf)
        if order is None and fit.examples is not None:  # a new pool is a fair sample by itself
            fit = replace(fit, examples=fit.examples._replace(weights=0 * fit.examples.weights))
        if not isinstance(source := self.refit.learner.source(fit), Source):
            raise InputError(f"Learner.source must return a Source; got {type(source).__name__}.")
        picks = core.greedy(
            source, pool.x, batch, strategy, self.target, pool.error, arm.unpicked, key
        )
        picked = fitted & (picks.status == Status.OK)
        if order is None or arm.unpicked is None:
            indices = jnp.where(picked, picks.indices, jnp.arange(batch, dtype=jnp.int32))
        else:
            at_random = order[jnp.flatnonzero(arm.unpicked[order], size=batch)]
            indices = jnp.where(picked, picks.indices, at_random)
            arm = arm._replace(unpicked=set_at(arm.unpicked, indices, False))
        new = pool.reveal(indices)
        last = count == self.sizes.labels[-1]
        failed = ~(jnp.isfinite(stderr).all() & (picked | last))
        track = Track(estimate, stderr, failed, pool.record(indices, new))
        return self.refit.add_labels(arm, new, count), track


def _compiled(traced: jax.stages.Traced, devices: Devices) -> jax.stages.Compiled:
    """Compile a program unless one of the last 8 was the same, even if its lambdas are new."""
    key = (
        Program.of(traced),
        traced.in_tree,
        traced.out_tree,
        tuple(jax.tree.leaves(traced.in_avals)),
        devices.mesh or default_device(),
    )
    _PROGRAMS[key] = (
        _PROGRAMS.pop(key) if key in _PROGRAMS else traced.lower().compile(WIDE_VECTORS)
    )
    if len(_PROGRAMS) > 8:
        _PROGRAMS.popitem(last=False)
    return _PROGRAMS[key]
