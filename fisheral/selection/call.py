"""`select` itself, which checks its arguments."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike

from fisheral.arrays import precision
from fisheral.errors import InfeasibleError, InputError, checked_count
from fisheral.models.binding import DOUBLE, checked_dtype
from fisheral.pools.positions import Batch, Eligible
from fisheral.problems.request import request_class
from fisheral.runtime.agreement import check_same_arguments
from fisheral.runtime.blas import one_host_thread
from fisheral.runtime.devices import Devices, check_memory, using
from fisheral.search.constraints import Constraints
from fisheral.search.planning.plan import Plan
from fisheral.selection.constraints import Constraint, resolved
from fisheral.selection.outlook import Outlook
from fisheral.selection.reaching import MOST_PICKS, cheapest
from fisheral.selection.result import Selection
from fisheral.sources.base import Source
from fisheral.sources.dense import DenseSource
from fisheral.sources.factors import Factors
from fisheral.sources.parts import Parts
from fisheral.strategies.base import Strategy
from fisheral.strategies.i_optimal import IOptimal
from fisheral.strategies.robust import Robust
from fisheral.tables.columns import Columns, checked_positions
from fisheral.typing import PerRow, PyTree, TableLike, TargetLike

_BYTES_A_CANDIDATE = 40

_WIDE = 512
"""From this many dimensions on, the host's own products are a large part of the work."""


def select(
    source: Source,
    pool: TableLike,
    n: int | None = None,
    target: TargetLike | None = None,
    error: PerRow = None,
    strategy: Strategy | None = None,
    *,
    pending: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    replicates: bool = False,
    seed: int = 0,
    cost: PerRow = None,
    budget: float | None = None,
    until: PyTree = None,
    constraints: Constraint | Sequence[Constraint] = (),
    value: PerRow = None,
    keep: float | None = None,
    x_error: PerRow = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
) -> Selection:
    """Choose the `n` candidates to measure next.

    Args:
        source: what is known, such as a fit, a posterior or an ensemble.
        pool: the candidates: an array, a pytree of arrays, a data frame, a memory map, the path
            of a Parquet file or folder, or an iterable of chunks of such rows.
        n: how many to pick. With `until` it is the most; with that or a budget it may be left out.
        target: a parameter's name or path, a list of them, or a function of the parameters.
            Everything else is a nuisance and is marginalised.
        error: each candidate's known standard deviation: a number, an array, a column's name or
            a function of one example.
        strategy: the rule. By default `Robust()` for a fit, a guess or a posterior, and otherwise
            `IOptimal()`.
        pending: positions that are ordered and not yet labelled. They count as information.
        exclude: positions to pass over. Both also take a boolean mask.
        replicates: whether a candidate may be measured more than once.
        seed: for a strategy that draws.
        cost: each candidate's cost, in any form that `error` takes. It affects the picks only
            with `budget` or `until`, and is otherwise just added up.
        budget: the most that the batch may cost.
        until: an error to reach with the cheapest batch: a number, or one for each target. It
            refers to the selection's `rmse` under `Robust`, and otherwise to its `stderr`.
        constraints: any of `Include`, `PerGroup`, `SameLevel` and `Spacing`.
        value: each candidate's value, in any form that `error` takes. The batch has the most value
            that keeps the share `keep` of what the most informative batch adds.
        keep: that share, from 0 to 1.
        x_error: the candidates' known errors on x, as for `fit`.
        dtype: float32 or float64, for the candidates' rows. By default it follows the input.
        mesh: a `jax.sharding.Mesh` whose devices and processes share the pool's rows.

    Raises:
        UnidentifiedError: if neither the labels nor the pool can determine the target.
        InfeasibleError: if no batch meets the constraints, or reaches `until`.
    """
    check_source(source)
    strategy, devices = _checked_strategy(strategy, source), Devices.of(mesh)
    if n is None and budget is None and until is None:
        raise InputError("Say how many to pick: pass n, or a budget, or until.")
    n = None if n is None else checked_count(n, "n")
    seed, forced_dtype = checked_count(seed, "seed"), checked_dtype(dtype)
    parts = Parts.of(pool, devices)
    size = (table := Columns.of(parts.whole, "pool")).size
    pending_rows = checked_positions(pending, size, "pending")
    eligible = (
        Eligible(size)
        .after(checked_positions(exclude, size, "exclude"))
        .after(pending_rows, replicates)
    )
    needed = 1 if n is None else min(n, 1) if replicates or until is not None else n
    if (available := eligible.count) < needed:
        taken = f" that are neither pending nor excluded, of {size}" if available < size else ""
        raise InputError(f"Cannot pick {n or 'any'} from a pool of {available} candidates{taken}.")
    if until is not None:
        source.check_until()
    if not size:
        return Selection(*Batch.empty(), strategy)
    if constraints or not all(one is None for one in (cost, value)) or not strategy.streams:
        check_memory(
            _BYTES_A_CANDIDATE * size,
            "Costs, constraints and this strategy keep numbers for every candidate. Select from "
            "fewer, or with Robust, DOptimal, AOptimal or IOptimal alone.",
            on_device=False,
            devices=devices,
        )
    batch_constraints, preferences = resolved(
        Constraints(n, eligible, bool(replicates)),
        replace(table, levels=source.codes),
        constraints,
        cost,
        budget,
        value,
        keep,
    )
    picks = batch_constraints.most_picks if until is None else 0
    if picks > MOST_PICKS:
        raise InputError(
            f"That is up to {picks:,} picks, and a batch has at most {MOST_PICKS:,}. Select "
            "fewer, and repeat that batch or pass it as pending."
        )
    if n == 0 and len(batch_constraints.forced):
        raise InfeasibleError("No batch meets the included rows together with n = 0.")
    if value is not None and (n is None or until is not None):
        raise InputError("value needs a batch of fixed size. Pass n, and no until.")

    wide = isinstance(source, Factors) and table.first_rows()[0].shape[-1] >= _WIDE
    wide |= (
        isinstance(source, DenseSource)
        and source.root is not None
        and source.root.shape[-1] >= _WIDE
    )
    with using(devices), precision(), one_host_thread(not wide):
        linearized_target = None if target is None else source.target(target, DOUBLE)
        check_same_arguments(
            lambda: (source, linearized_target, n, seed, pending_rows, available, budget)
        )
        request = request_class(source)(
            source,
            parts,
            error,
            eligible,
            x_error=x_error,
            dtype=forced_dtype,
            target=linearized_target,
            points=getattr(strategy, "points", None),
            pending=pending_rows,
            replicates=batch_constraints.replicates,
            seed=seed,
            uses_draws=strategy.uses_draws,
            picks=picks,
        )
        if n == 0:
            plan = Plan(Batch.empty(), None)
        elif until is None:
            plan = strategy.plan(request, batch_constraints, preferences)
        else:
            plan = cheapest(request, strategy, batch_constraints, preferences, until)
        positions = plan.batch.positions.astype(np.int64)
        return Selection(
            positions,
            plan.batch.gains * source.block_weight**strategy.sums_blocks,
            strategy,
            Outlook.of(request, strategy, plan),
            plan.efficiency,
            None if cost is None else batch_constraints.costs_of(positions),
            request.source.warnings,
        )


def check_source(source: object) -> None:
    if not isinstance(source, Source):
        raise InputError(
            f"The source must come from fit, half_sample, Factors() or the like; got {source!r}."
        )


def _checked_strategy(strategy: object, source: Source) -> Strategy:
    """Check a user's strategy, or choose the default for this source."""
    if strategy is None:
        return Robust() if source.parametric else IOptimal()
    if not isinstance(strategy, Strategy):
        raise InputError(
            f"strategy must be an instance such as DOptimal() or Random(); got {strategy!r}."
        )
    return strategy
