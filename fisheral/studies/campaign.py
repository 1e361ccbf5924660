"""One campaign as a scan over rounds, and many as a vmap of it, a chunk at a time."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fisheral import core
from fisheral.arrays import Array, PyTree, pad, precision
from fisheral.errors import Argument, InputError, Status, checked_count
from fisheral.linalg.factorization import Inverse, rank_tolerance
from fisheral.models.programs import Program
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
from fisheral.studies.learner import Belief, Labels, Refit, RunningRefit

_CPU_NUMBERS, _BYTES_A_NUMBER = 2**19, 512
"""How many factor entries a chunk of realizations may hold: a cache's worth, or memory's."""

_PROGRAMS: OrderedDict[Any, Any] = OrderedDict()


class Offer(NamedTuple):
    """One round's candidates. `label(indices, x, error)` reveals some."""

    pool: PyTree
    error: Array
    label: Callable[[Array, PyTree, Array], Array]

    def labels(self, indices: Array) -> Labels:
        error = (
            self.error[indices] if self.error.ndim else jnp.broadcast_to(self.error, indices.shape)
        )
        x = jax.tree.map(lambda leaf: leaf[indices], self.pool)
        return Labels(x, error, self.label(indices, x, error))


class World(Protocol):
    """Where one realization's candidates and labels come from, for every strategy alike."""

    def begin(self, key: Array) -> tuple[Labels, Array | None]:
        """The initial rows, and who is left to pick: `None` if each pool is new."""

    def offer(self, key: Array) -> Offer:
        """A round's candidates."""

    def at_random(self, mask: Array | None, count: int) -> Array:
        """Picks for a round in which a strategy has no fit to go by."""

    def record(self, indices: Array, labels: Labels) -> PyTree:
        """What to keep of the picks."""


class Track(NamedTuple):
    """One strategy's history, with the axes (realization, round, ...)."""

    estimates: Array
    stderr: Array
    failed: Array
    chosen: PyTree


@dataclass(frozen=True)
class Sizes:
    """A study's shape."""

    initial: int
    rounds: int
    batch: int
    realizations: int
    seed: int

    def __post_init__(self) -> None:
        for name, least in (
            ("initial", 1),
            ("rounds", 0),
            ("batch", 1),
            ("realizations", 1),
            ("seed", 0),
        ):
            checked_count(getattr(self, name), name, least)

    @property
    def labels(self) -> np.ndarray:
        return self.initial + self.batch * np.arange(self.rounds + 1)


class _Lab(NamedTuple):
    belief: Belief
    labels: Labels
    mask: Array | None


@dataclass(frozen=True)
class Campaign:
    """Refit, record, select, reveal."""

    refit: Refit
    strategies: Mapping[str, Strategy]
    target: Any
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
        with using(self.devices):
            self._check_results_fit()
        free = len(self.refit.start.model.layout.free)
        labels = self.sizes.initial * self.refit.start.variance.size
        if self.estimates_scatter and labels <= free and self.refit.learner.prior is None:
            raise InputError(
                f"{self.sizes.initial} initial rows leave nothing from which to estimate the "
                f"scatter once {free} parameters are fitted. Raise ",
                Argument("initial", "initial"),
                ", or state it, as in ",
                Argument("scatter", "Learner(likelihood=Gaussian(scatter=...))"),
                ".",
            )

    @property
    def estimates_scatter(self) -> bool:
        return self.refit.likelihood.split()[1] is None

    def goal(self, values: Array) -> Array:
        """The targets at these parameter values, as a vector."""
        layout = self.refit.start.model.layout
        if callable(self.target):
            return ravel_pytree(self.target(layout.tree(values)))[0]
        columns = (
            slice(None) if self.target is None else np.array(named(layout, self.target).columns)
        )
        return values[layout.free[columns]]

    def reference(self, values: np.ndarray) -> np.ndarray:
        """`goal`, on the host."""
        with precision(self.dtype):
            return np.asarray(self.goal(values.astype(self.dtype)))

    def stderr(self, fit: Fit) -> Array:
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
        world: Callable[[PyTree, PyTree], World],
        shared: PyTree,
        each: PyTree,
        pool_size: int,
        checkpoint: Any,
    ) -> dict[str, Track]:
        """Every realization. `world(shared, own)` builds one from its row of `each`."""
        count = self.sizes.realizations
        each = np.arange(count, dtype=np.int32), each

        def chunk(shared: PyTree, root_key: Array, numbers: Array, each: PyTree) -> list[Track]:
            return jax.vmap(
                lambda number, own: self._realization(
                    world(shared, own), jax.random.fold_in(root_key, number)
                )
            )(numbers, each)

        def rows(group: range, size: int) -> tuple[Array, PyTree]:
            return jax.tree.map(lambda column: pad(column[group.start : group.stop], size), each)

        def users_functions(shared: PyTree, key: Array, _: Array, each: PyTree) -> PyTree:
            offer = world(shared, jax.tree.map(lambda leaf: leaf[0], each)).offer(key)
            values = jnp.asarray(self.refit.start.values, self.dtype)
            outputs = jax.vmap(self.refit.start.model, (None, 0))(values, offer.pool)
            label = offer.labels(jnp.zeros(1, jnp.int32)).y
            return outputs, offer.error, label, self.goal(values)

        def code() -> PyTree:
            parts = [self.refit.likelihood, *self.strategies.values()]
            # The methods of a user's own class can be traced only as part of a realization.
            built_in = all(type(part).__module__.startswith("fisheral.") for part in parts)
            traced = jax.jit(users_functions if built_in else chunk).trace(
                shared, key, *rows(range(1), 1)
            )
            learner, points = self.refit.learner, [getattr(p, "points", None) for p in parts]
            settings = repr((parts, learner.bounds, learner.frozen, learner.sampler))
            digest = Program.of(traced).digest
            return digest, settings, points, learner.prior, self.refit.start.values

        with using(self.devices) as devices, precision(self.dtype), one_host_thread():
            key = jax.random.key(self.sizes.seed)
            data = shared, each, astuple(self.sizes), pool_size, self.dtype.name
            saved = Checkpoint.of(checkpoint, data, code)
            groups = self._groups(pool_size, saved.parts)
            fixed, size = devices.copy((shared, key)), devices.padded(len(groups[0]))
            split = devices.split(chunk, (None, None, 0, 0), 0)
            traced = jax.jit(split).trace(*fixed, *devices.shard(rows(groups[0], size)))
            lowered = traced.lower()
            # The user's own LAPACK calls could deadlock side by side; see linalg/lapack.py.
            most = 1 if re.search(r'num_batch_dims = "[1-9]', lowered.as_text()) else count

            def compute(missing: list[range]) -> Iterator[list[Track]]:
                program = _compiled(Program.of(traced), lowered, devices)
                program = within_memory(program, split, devices, fixed)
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

    def _check_results_fit(self) -> None:
        sizes, free = self.sizes, len(self.refit.start.model.layout.free)
        each_round = 2 * (free if self.target is None else 1) + sizes.batch
        check_memory(
            8 * len(self.strategies) * sizes.realizations * (sizes.rounds + 1) * each_round,
            "A study keeps every round of every realization. Run fewer, and vary the seed.",
            on_device=False,
        )

    def _groups(self, pool_size: int, parts: int) -> list[range]:
        width = len(self.refit.start.model.layout.free) * self.refit.start.variance.size
        check_memory(32 * width * (pool_size + int(self.sizes.labels[-1])), "Use a smaller pool.")
        room = (
            _CPU_NUMBERS if tuning().is_host else device_memory() // _BYTES_A_NUMBER // self._copies
        )
        most = room // (width * (pool_size + int(self.sizes.labels[-1])))
        if not isinstance(self.refit, RunningRefit):
            most = min(most, tuning().iterating_realizations or most)
        return active().groups(
            self.sizes.realizations, most, thread_count() if tuning().is_host else parts
        )

    @property
    def _copies(self) -> int:
        """How many times a round holds the pool's rows."""
        return len(self.strategies) * (1 if self.refit.learner.sampler is None else BLOCKS)

    def _realization(self, world: World, key: Array) -> list[Track]:
        sizes = self.sizes
        first, mask = world.begin(jax.random.fold_in(key, 0))
        room = sizes.batch * (sizes.rounds + 1)
        labels = jax.tree.map(
            lambda rows: jnp.concatenate([rows, jnp.repeat(rows[:1], room, axis=0)]), first
        )
        start = _Lab(self.refit.note(self.refit.begin(self.dtype), first), labels, mask)

        def one_round(labs: list[_Lab], number: Array) -> tuple[list[_Lab], list[Track]]:
            pool_key, strategy_key = jax.random.split(jax.random.fold_in(key, number + 1))
            offer, count = world.offer(pool_key), sizes.initial + number * sizes.batch
            labelled = jnp.arange(len(labels.y), dtype=jnp.int32) < count
            fits = self.refit.fit_each(
                [lab.belief for lab in labs],
                [lab.labels for lab in labs],
                labelled,
                jax.random.fold_in(strategy_key, 1),
            )
            turns = [
                self._turn(strategy, lab, fit, world, offer, count, strategy_key)
                for strategy, lab, fit in zip(self.strategies.values(), labs, fits, strict=True)
            ]
            return [lab for lab, _ in turns], [track for _, track in turns]

        # The last pass is for its fit. Its picks are dropped, which spares compiling a second fit.
        rounds = jnp.arange(sizes.rounds + 1, dtype=jnp.int32)
        tracks = jax.lax.scan(one_round, [start] * len(self.strategies), rounds)[1]
        return [
            t._replace(
                chosen=jax.tree.map(
                    lambda c: c[:-1].reshape(sizes.rounds * sizes.batch, *c.shape[2:]), t.chosen
                )
            )
            for t in tracks
        ]

    def _turn(
        self,
        strategy: Strategy,
        lab: _Lab,
        refitted: tuple[Belief, Source, Array],
        world: World,
        offer: Offer,
        count: Array,
        key: Array,
    ) -> tuple[_Lab, Track]:
        batch = self.sizes.batch
        belief, fit, fitted = refitted
        estimate = self.goal(belief.values)
        if isinstance(fit, Posterior):
            draws = jax.vmap(self.goal)(fit.values)
            estimate, stderr = jnp.where(fitted, draws.mean(axis=0), estimate), draws.std(axis=0)
        else:
            assert isinstance(fit, Fit)
            stderr = self.stderr(fit)
        stderr = jnp.where(fitted, stderr, jnp.inf)
        picks = core.greedy(
            fit, offer.pool, batch, strategy, self.target, offer.error, lab.mask, key
        )
        picked = fitted & (picks.status == Status.OK)
        indices = jnp.where(picked, picks.indices, world.at_random(lab.mask, batch))

        new = offer.labels(indices)
        labels = jax.tree.map(
            lambda old, rows: jax.lax.dynamic_update_slice_in_dim(old, rows, count, 0),
            lab.labels,
            new,
        )
        mask = None if lab.mask is None else lab.mask.at[indices].set(False)
        last = count == self.sizes.labels[-1]
        failed = ~(jnp.isfinite(stderr).all() & (picked | last))
        track = Track(estimate, stderr, failed, world.record(indices, new))
        return _Lab(self.refit.note(belief, new), labels, mask), track


def _compiled(program: Program, lowered: Any, devices: Devices) -> Any:
    """Compile once per program text, since users' functions are often written anew each call."""
    key = (
        program,
        lowered.in_tree,
        lowered.out_tree,
        str(lowered.in_avals),
        devices.mesh or default_device(),
    )
    _PROGRAMS[key] = _PROGRAMS.pop(key, None) or lowered.compile(WIDE_VECTORS)
    if len(_PROGRAMS) > 8:
        _PROGRAMS.popitem(last=False)
    return _PROGRAMS[key]
