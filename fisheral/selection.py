"""`select`: check the input, join a source to a strategy, and forecast what the batch buys."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fisheral.design.arrays import PyTree, one_host_thread, precision
from fisheral.design.greedy import Batch
from fisheral.design.information import Inverse, absorb
from fisheral.errors import InputError, UnidentifiedError, checked_count
from fisheral.sources.base import Source
from fisheral.sources.bayes.process import GaussianProcess, Sites
from fisheral.sources.binding import DOUBLE, checked_dtype
from fisheral.sources.columns import Columns
from fisheral.sources.factors import Factors
from fisheral.sources.parameters import Layout, listing
from fisheral.sources.targets import Target
from fisheral.strategies.base import Strategy
from fisheral.strategies.d_optimal import DOptimal
from fisheral.strategies.i_optimal import IOptimal
from fisheral.strategies.on_process import OnProcess, features
from fisheral.strategies.request import Request

_NOTHING = Batch(np.empty(0, np.int64), np.empty(0))


@dataclass(frozen=True)
class _Forecast:
    """Standard errors before and after the batch; infinite where nothing is determined."""

    names: tuple[str, ...]
    layout: Layout
    before: np.ndarray
    after: np.ndarray

    @classmethod
    def of_predictions(cls, before: np.ndarray, after: np.ndarray) -> "_Forecast":
        return cls(("the predictions",), Layout.of(0.0)[0], before, after)


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """A batch and what it is expected to buy.

    Attributes:
        indices: positions in the pool, most useful first.
        gains: what each pick adds to those before it, in the strategy's terms.
        strategy: the rule that chose it.
        efficiency: the proven share of the best possible batch; `None` if not computed.
    """

    indices: np.ndarray
    gains: np.ndarray
    strategy: Strategy
    _forecast: _Forecast | None = field(default=None)
    efficiency: float | None = None

    @property
    def stderr(self) -> PyTree:
        """The targets' forecast standard errors once the batch is labelled, in the target's shape.

        Without a target, the root mean variance of the predictions.

        Raises:
            UnidentifiedError: if this batch is too small to determine them.
        """
        forecast = self._forecast
        if forecast is None:
            raise UnidentifiedError("An empty pool gives no forecast.")
        if (lost := np.isinf(forecast.after)).any():
            raise UnidentifiedError(
                f"The labels and these {len(self)} picks do not yet determine "
                f"{listing(np.array(forecast.names)[lost])}. Select more, or add a prior."
            )
        return forecast.layout.tree(forecast.after.copy())

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        lines = [
            f"Selection of {len(self)} by {self.strategy}",
            f"  indices: {listing(self.indices)}",
        ]
        if self._forecast is not None:
            rows = list(
                zip(self._forecast.names, self._forecast.before, self._forecast.after, strict=True)
            )
            lines += [
                f"  standard error of {name}: {_figure(old)} now, {_figure(new)} forecast"
                for name, old, new in rows[:12]
            ]
            lines += [f"  and {len(rows) - 12} more"] * (len(rows) > 12)
        return "\n".join(lines)


def select(
    source: Source,
    pool: Any,
    n: int,
    target: Any = None,
    error: Any = None,
    strategy: Strategy | None = None,
    *,
    pending: Any = None,
    exclude: Any = None,
    replicates: bool = False,
    seed: int = 0,
    dtype: Any = None,
) -> Selection:
    """Choose the `n` candidates to measure next.

    Args:
        source: what is known, from `fit`, `assume` or `Factors`.
        pool: the candidates: an array, a pytree of arrays, a data frame or a memory map.
        n: how many to pick.
        target: a parameter's name or path, a list of them, or a function of the parameters.
            Everything else is a nuisance and is marginalised.
        error: each candidate's known standard deviation: a number, an array, a column's name or
            a function of one example.
        strategy: the rule. By default `DOptimal()` for a parametric source, else `IOptimal()`.
        pending: positions that are ordered and not yet labelled. They count as information.
        exclude: positions to pass over. Both also take a boolean mask.
        replicates: whether a candidate may be measured more than once.
        seed: for a strategy that draws.
        dtype: float32 or float64, for the candidates' rows. By default it follows the input.

    Raises:
        UnidentifiedError: if neither the labels nor the pool can determine the target.
    """
    check_source(source)
    strategy = checked_strategy(strategy, source)
    n, seed, dtype = checked_count(n, "n"), checked_count(seed, "seed"), checked_dtype(dtype)
    size = Columns.of(pool, "pool").size
    waiting, eligible = checked_positions(pending, size, "pending"), np.ones(size, bool)
    eligible[waiting] = replicates
    eligible[checked_positions(exclude, size, "exclude")] = False
    if (available := int(eligible.sum())) < (min(n, 1) if replicates else n):
        taken = f" that are neither pending nor excluded, of {size}" if available < size else ""
        raise InputError(f"Cannot pick {n} from a pool of {available} candidates{taken}.")
    if not size:
        return Selection(*_NOTHING, strategy)

    ask = _Ask(n, strategy, eligible, waiting, bool(replicates), seed)
    with precision(), one_host_thread():
        goal = None if target is None else source.target(target, DOUBLE)
        if isinstance(source, GaussianProcess):
            batch, forecast = _on_process(source, source.sites(pool, error, "pool"), ask)
        else:
            batch, forecast = _on_rows(source, pool, error, goal, dtype, ask)
    gains = batch.gains * source.block_weight**strategy.sums_blocks
    return Selection(batch.positions.astype(np.int64), gains, strategy, forecast)


class _Ask(NamedTuple):
    n: int
    strategy: Strategy
    eligible: np.ndarray
    pending: np.ndarray
    replicates: bool
    seed: int


def _on_rows(
    source: Source, pool: Any, error: Any, goal: Target | None, dtype: np.dtype | None, ask: _Ask
) -> tuple[Batch, _Forecast]:
    source, candidates = source.candidates(pool, error, "pool", dtype)
    points = getattr(ask.strategy, "points", None)
    points = candidates if points is None else source.read(points, "points", dtype)[1]
    request = Request(source, candidates, points, ask.n, goal, *ask[2:])
    if goal is not None:
        _check_target(request, goal)
    batch = ask.strategy.choose(request) if ask.n else _NOTHING
    return batch, _forecast(request, batch)


def _on_process(source: GaussianProcess, sites: Sites, ask: _Ask) -> tuple[Batch, _Forecast]:
    source, batch = source.given(sites.take(ask.pending)), _NOTHING
    if ask.n and (rule := OnProcess.of(ask.strategy)):
        batch = rule.picks(source, sites, ask.eligible, ask.n, ask.replicates)
        batch = batch._replace(
            gains=batch.gains * source.block_weight ** (not ask.strategy.sums_blocks)
        )
    elif ask.n:
        source.moments(sites.x, "pool")  # so that a bad row is named
        errors = source.known.error[source.known.mask], sites.error
        noise = [np.sqrt(source.noise(error)).T[..., None] for error in errors]
        known, rows = features(source, sites.x)
        linear = Factors(0.0).condition(known, noise[0]) if len(known) else Factors(0.0)
        batch = _on_rows(linear, rows, noise[1], None, None, ask._replace(pending=batch.positions))[
            0
        ]
    points = getattr(ask.strategy, "points", None)
    x, name = (
        (sites.x, "pool") if points is None else (source.kernel.read(points, "points"), "points")
    )
    ends = source, source.given(sites.take(batch.positions))
    return batch, _Forecast.of_predictions(
        *(np.sqrt([end.moments(x, name)[1].mean()]) for end in ends)
    )


def check_source(source: Any) -> None:
    if not isinstance(source, Source):
        raise InputError(
            f"The source must come from fit, half_sample, Factors() or the like; got {source!r}."
        )


def checked_strategy(strategy: Any, source: Source) -> Strategy:
    if strategy is None:
        return DOptimal() if source.parametric else IOptimal()
    if not isinstance(strategy, Strategy):
        raise InputError(
            f"strategy must be an instance such as DOptimal() or Random(); got {strategy!r}."
        )
    return strategy


def checked_positions(given: Any, size: int, name: str) -> np.ndarray:
    given = sorted(given) if isinstance(given, set | frozenset) else given
    try:
        array = np.empty(0, np.int64) if given is None else np.atleast_1d(np.asarray(given))
    except ValueError as error:
        raise InputError(
            f"{name} must be flat; join several batches with np.concatenate."
        ) from error
    if array.dtype == bool and array.shape == (size,):
        return np.flatnonzero(array)
    if array.size and (array.dtype.kind not in "iu" or array.ndim != 1):
        raise InputError(
            f"{name} must hold integer positions in the pool, or be a boolean mask of length "
            f"{size}."
        )
    if (outside := (array < 0) | (array >= size)).any():
        raise InputError(
            f"{name} holds {array[outside][0]}, which is not a position in a pool of {size}."
        )
    return array.astype(np.int64)


def _check_target(request: Request, target: Target) -> None:
    if (constant := ~target.jacobian.any(axis=(0, 1))).any():
        raise UnidentifiedError(
            f"{target.describe(constant)} does not change with any free parameter at their "
            "current values."
        )
    request.require_reach(target.jacobian, target.describe)


def _forecast(request: Request, batch: Batch) -> _Forecast:
    target, points = request.target, request.points
    if target is not None:
        jacobian = target.jacobian
    elif points.plain and request.has_prediction_root():
        jacobian = request.prediction_root
    else:
        jacobian = points.pool("gradient").average_root(exact=False).mT

    def variances(root: np.ndarray) -> np.ndarray:
        each = Inverse.of(root, request.tolerance).variances(jacobian, request.tolerance)
        return (
            each * request.source.block_weight
            if target is not None
            else each.sum(keepdims=True) / np.prod(points.shapes.gradient.shape[:3])
        )

    roots = request.root, absorb(request.root, request.pool.take(batch.positions))
    before, after = (np.sqrt(variances(root)).astype(request.candidates.dtype) for root in roots)
    if target is None:
        return _Forecast.of_predictions(before, after)
    return _Forecast(target.names, target.layout, before, after)


def _figure(value: float) -> str:
    return f"{value:.3g}" if np.isfinite(value) else "undetermined"
