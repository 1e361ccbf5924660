"""The campaigns of a study. Each round refits, records the estimates, selects and reveals labels.

One realization is a `scan` over rounds, in which every strategy meets the same candidates and
labels. Realizations run under `vmap`, in groups that fit into memory and that a checkpoint saves.
"""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import asdict, astuple, dataclass
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, Int, Shaped

from fisheral import core
from fisheral.arrays import pad, precision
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
from fisheral.sources.targets import named
from fisheral.strategies.base import Strategy
from fisheral.studies.learner import FitState, Labels, Learner, RecursiveRefit, Refit, Refitted
from fisheral.typing import Array, Mask, PyTree, TargetLike

Shared = TypeVar("Shared")
Varying = TypeVar("Varying")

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
    """

    x: PyTree
    error: Errors
    label: Callable[[Picked, PyTree, Errors], Float[Array, " pick *label"]]

    def reveal(self, indices: Picked) -> Labels:
        """Label the candidates at these positions."""
        error = (
            self.error[indices] if self.error.ndim else jnp.broadcast_to(self.error, indices.shape)
        )
        x = jax.tree.map(lambda leaf: leaf[indices], self.x)
        return Labels(x, error, self.label(indices, x, error))


class Environment(Protocol):
    """Supplies one realization's candidates and labels, which are the same for every strategy."""

    def initial_labels(self, key: jax.Array) -> tuple[Labels, Mask | None]:
        """The initial rows, and a mask of the candidates left, or `None` if each pool is new."""

    def pool(self, key: jax.Array) -> RoundPool:
        """One round's candidates."""

    def at_random(self, mask: Mask | None, count: int) -> Picked:
        """Random picks, for a round in which a strategy has no usable fit."""

    def record(self, indices: Picked, labels: Labels) -> PyTree:
        """What the study's result keeps of these picks."""


class Track(NamedTuple):
    """One strategy's history. Inside a realization or a round, the leading axes are absent.

    Attributes:
        estimates: the estimates of the targets.
        stderr: their reported standard errors.
        failed: whether the fit or the selection failed.
        chosen: what `Environment.record` kept, with the axes (realization, pick, ...).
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

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            checked_count(value, name, 0 if name in ("rounds", "seed") else 1)

    @property
    def labels(self) -> Int[np.ndarray, " round"]:
        """The number of labels in each round."""
        return self.initial + self.batch * np.arange(self.rounds + 1)


class _Arm(NamedTuple):
    """What one strategy carries from round to round, as one arm of a comparative trial.

    Attributes:
        state: the state of its fit.
        labels: its labelled rows, followed by room for those to come.
        mask: the candidates that it has not picked, or `None` if each pool is new.
    """

    state: FitState
    labels: Labels
    mask: Mask | None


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
        if not isinstance(self.strategies, Mapping) or not self.strategies:
            raise InputError(
                f"strategies must be a dict such as {{'ours': DOptimal(), 'random': Random()}}; "
                f"got {self.strategies!r}."
            )
        for name, strategy in self.strategies.items():
            if not isinstance(strategy, Strategy):
                raise InputError(
                    f"The strategy {name!r} must be an instance such as DOptimal(); got "
                    f"{strategy!r}."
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

    @property
    def estimates_scatter(self) -> bool:
        """Whether the noise level is estimated freely, so that intervals are Student's."""
        return any(not parameter.quasi for parameter in self.refit.likelihood.open_parameters)

    def target_values(self, values: Parameters) -> Float[Array, " target"]:
        """The targets at these parameter values."""
        layout = self.refit.start.model.layout
        if callable(self.target):
            return ravel_pytree(self.target(layout.tree(values)))[0]
        columns = (
            slice(None) if self.target is None else np.array(named(layout, self.target).columns)
        )
        return values[layout.free[columns]]

    def reference(self, values: Parameters) -> Float[np.ndarray, " target"]:
        """`target_values` on the host, for the values from which errors are measured."""
        with precision(self.dtype):
            return np.asarray(self.target_values(values.astype(self.dtype)))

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
        environment: Callable[[Shared, Varying], Environment],
        shared: Shared,
        varying: Varying,
        pool_size: int,
        checkpoint: str | os.PathLike[str] | None,
    ) -> dict[str, Track]:
        """Run every realization, or resume them from a checkpoint.

        Args:
            environment: builds one realization's environment from `shared` and its row of
                `varying`.
            shared: the arrays that all realizations have in common.
            varying: arrays with one row for each realization.
            pool_size: the number of candidates in a round.
            checkpoint: the folder in which to keep progress, if any.

        Returns:
            Each strategy's history.
        """
        count = self.sizes.realizations
        numbered = np.arange(count, dtype=np.int32), varying

        def run_group(
            shared: Shared, key: jax.Array, numbers: Int[Array, " realization"], varying: Varying
        ) -> list[Track]:
            return jax.vmap(
                lambda number, row: self._realization(
                    environment(shared, row), jax.random.fold_in(key, number)
                )
            )(numbers, varying)

        def rows(group: range, size: int) -> tuple[Int[Array, " realization"], Varying]:
            return jax.tree.map(lambda part: pad(part[group.start : group.stop], size), numbered)

        def users_functions(
            shared: Shared, key: jax.Array, _: Int[Array, " realization"], varying: Varying
        ) -> tuple[Array, ...]:
            """Call each function that the user passed, so that its trace can identify the call."""
            pool = environment(shared, jax.tree.map(lambda leaf: leaf[0], varying)).pool(key)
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
            data = shared, numbered, astuple(self.sizes), pool_size, self.dtype.name
            saved = Checkpoint.of(checkpoint, data, code)
            groups = self._groups(pool_size, saved.parts)
            fixed, size = devices.copy((shared, key)), devices.padded(len(groups[0]))
            split = devices.split(run_group, (None, None, 0, 0), 0)
            traced = jax.jit(split).trace(*fixed, *devices.shard(rows(groups[0], size)))
            lowered = traced.lower()
            # The user's own LAPACK calls could deadlock side by side; see linalg/lapack.py.
            most = 1 if decomposes_stacks(traced.jaxpr) else count

            def compute(missing: list[range]) -> Iterator[list[Track]]:
                compiled = _compiled(Program.of(traced), lowered, devices)
                program = within_memory(compiled, split, devices, fixed)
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
        return dict(zip(self.strategies, jax.tree.unflatten(lowered.out_tree, leaves), strict=True))

    def _groups(self, pool_size: int, parts: int) -> list[range]:
        """Divide the realizations into groups that run together, and into at least `parts`."""
        width = len(self.refit.start.model.layout.free) * self.outputs
        numbers = width * (pool_size + int(self.sizes.labels[-1]))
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

    def _realization(self, environment: Environment, key: jax.Array) -> list[Track]:
        """Run one campaign with each strategy, and return their histories."""
        sizes, refit = self.sizes, self.refit
        first, mask = environment.initial_labels(jax.random.fold_in(key, 0))
        room = sizes.batch * (sizes.rounds + 1)
        labels = jax.tree.map(
            lambda rows: jnp.concatenate([rows, jnp.repeat(rows[:1], room, axis=0)]), first
        )
        start = _Arm(refit.add_labels(refit.initial_state(self.dtype), first), labels, mask)

        def one_round(arms: list[_Arm], number: Int[Array, ""]) -> tuple[list[_Arm], list[Track]]:
            pool_key, strategy_key = jax.random.split(jax.random.fold_in(key, number + 1))
            pool, count = environment.pool(pool_key), sizes.initial + number * sizes.batch
            fits = refit.fit_each(
                [arm.state for arm in arms],
                [arm.labels for arm in arms],
                jnp.arange(len(labels.y), dtype=jnp.int32) < count,
                jax.random.fold_in(strategy_key, 1),
            )
            results = [
                self._select(strategy, arm, fit, environment, pool, count, strategy_key)
                for strategy, arm, fit in zip(self.strategies.values(), arms, fits, strict=True)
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
        arm: _Arm,
        refitted: Refitted,
        environment: Environment,
        pool: RoundPool,
        count: Int[Array, ""],
        key: jax.Array,
    ) -> tuple[_Arm, Track]:
        """Record one strategy's estimates from its `count` labels, and label its next batch."""
        batch = self.sizes.batch
        state, fit, fitted = refitted
        estimate = self.target_values(state.values)
        if isinstance(fit, Posterior):
            draws = jax.vmap(self.target_values)(fit.values)
            estimate, stderr = jnp.where(fitted, draws.mean(axis=0), estimate), draws.std(axis=0)
        else:
            stderr = self.stderr(fit)
        stderr = jnp.where(fitted, stderr, jnp.inf)
        if not isinstance(source := self.refit.learner.source(fit), Source):
            raise InputError(f"Learner.source must return a Source; got {type(source).__name__}.")
        picks = core.greedy(source, pool.x, batch, strategy, self.target, pool.error, arm.mask, key)
        picked = fitted & (picks.status == Status.OK)
        indices = jnp.where(picked, picks.indices, environment.at_random(arm.mask, batch))

        new = pool.reveal(indices)
        labels = jax.tree.map(
            lambda old, rows: jax.lax.dynamic_update_slice_in_dim(old, rows, count, 0),
            arm.labels,
            new,
        )
        mask = None if arm.mask is None else jnp.asarray(arm.mask).at[indices].set(False)
        last = count == self.sizes.labels[-1]
        failed = ~(jnp.isfinite(stderr).all() & (picked | last))
        track = Track(estimate, stderr, failed, environment.record(indices, new))
        return _Arm(self.refit.add_labels(state, new), labels, mask), track


def _compiled(
    program: Program, lowered: jax.stages.Lowered, devices: Devices
) -> jax.stages.Compiled:
    """Compile a program unless one of the last 8 was the same, even if its lambdas are new."""
    key = (
        program,
        lowered.in_tree,
        lowered.out_tree,
        tuple(jax.tree.leaves(lowered.in_avals)),
        devices.mesh or default_device(),
    )
    _PROGRAMS[key] = _PROGRAMS.pop(key) if key in _PROGRAMS else lowered.compile(WIDE_VECTORS)
    if len(_PROGRAMS) > 8:
        _PROGRAMS.popitem(last=False)
    return _PROGRAMS[key]
