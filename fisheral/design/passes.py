"""One pass over a pool: every candidate's score, or only who has the highest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array, parts
from fisheral.design.criteria import Criterion, Forms, Frame, total
from fisheral.design.devices import Devices, sharded, side_by_side
from fisheral.design.eligible import Eligible
from fisheral.design.information import conditioning
from fisheral.design.pool import Chunk, Pool
from fisheral.design.recurrence import TIE, tie_edge
from fisheral.design.shortlisting import Leaders, Scored, leading


class Screen(NamedTuple):
    """A frame in the precision of a pass, and how much that amplifies rounding."""

    frame: Frame
    amplification: float

    @classmethod
    def of(cls, frame: Frame, root: Array, devices: Devices, dtype: Any) -> "Screen":
        """In `dtype` if the rows can be whitened in it, else in float64."""
        amplification = 16 * (1 + float(conditioning(root, frame.whiten)))
        dtype = dtype if amplification * np.finfo(dtype).eps < 3e-3 else np.float64
        return cls(devices.copy(Frame(*(part.astype(dtype) for part in frame))), amplification)

    @property
    def dtype(self) -> np.dtype:
        return self.frame.whiten.dtype

    @property
    def rounding(self) -> float:
        """The error of a form, relative to the candidate's leverage."""
        return self.amplification * float(np.finfo(self.dtype).eps)


class Scores(NamedTuple):
    """A chunk's forms, scores, numerators from above, and the three rows of a `Summary`."""

    forms: Forms
    scores: Array
    numerators: Array
    summary: Array


def scorer(criterion: Criterion, screen: Screen, pool: Pool) -> Callable[[Chunk], Scores]:
    fixed = pool.devices.copy((criterion, screen.frame, screen.dtype.type(screen.rounding)))
    return lambda chunk: _score(pool.devices, *fixed, chunk.rows)


def _field_scorer(
    criterion: Criterion, root: np.ndarray, pool: Pool, field: str
) -> Callable[[Chunk], Array]:
    screen = Screen.of(criterion.frame(root), root, pool.devices, pool.dtype)
    score = scorer(criterion, screen, pool)
    return lambda chunk: getattr(score(chunk), field)


def survey(criterion: Criterion, root: np.ndarray, pool: Pool, field: str = "scores") -> np.ndarray:
    """Every candidate's `scores` or `numerators`, in float64."""
    score = _field_scorer(criterion, root, pool, field)
    return np.fmin(pool.each(score), np.inf, dtype=np.float64)


def leaders(
    criterion: Criterion,
    root: np.ndarray,
    pool: Pool,
    eligible: Eligible,
    count: int,
    field: str = "scores",
) -> Scored:
    """The highest `count` of a `survey`, without holding the rest."""
    score = _field_scorer(criterion, root, pool, field)

    def own() -> Scored:
        best = Leaders(count, eligible)
        for chunk, found in pool.scan(score):
            best.offer(chunk, found)
        return best.own()

    return leading(pool.devices.joined(own), count)


def exact_scores(
    criterion: Criterion, root: np.ndarray, pool: Pool, positions: np.ndarray
) -> np.ndarray:
    """Some candidates' scores in float64, on the host."""
    frame = criterion.frame(root)
    return np.concatenate(
        [
            criterion.exact_score(frame, frame.rotate(pool.take(part)))
            for part in parts(positions, pool.shortlist_size)
        ]
    )


def contenders(
    criterion: Criterion, root: np.ndarray, pool: Pool, eligible: Eligible
) -> np.ndarray:
    """A few candidates among whom is the winner in float64, however many tie.

    The lowest position wins a tie, so only one who beats all before them can.
    """
    frame, devices = criterion.frame(root), pool.devices
    by_host = devices.is_host and pool.terms == 1  # which spares a copy of the rows
    fixed = devices.copy((criterion, frame))

    def score(chunk: Chunk) -> tuple[Chunk, Array]:
        found = (
            criterion.exact_score(frame, frame.rotate(np.asarray(chunk.rows, np.float64)))
            if by_host
            else _exact(devices, *fixed, chunk.rows)
        )
        return chunk._replace(rows=None), found

    def own() -> np.ndarray:
        positions, records = np.empty(0, np.int64), np.empty(0)
        for chunk, scores in side_by_side(score, pool.chunks(), x64=True):
            if scores.max() <= records.max(initial=-1):
                continue
            scores = np.where(eligible[chunk.where], scores[: chunk.used], -1)
            so_far = np.maximum.accumulate(np.append(records.max(initial=-1), scores))
            new = np.flatnonzero(scores > so_far[:-1])
            positions = np.append(positions, chunk.positions(new))
            records = np.append(records, scores[new])
            close = records >= tie_edge(criterion, max(0, so_far[-1]), pool.terms, -2 * TIE)
            positions, records = positions[close], records[close]
        return positions

    return pool.devices.joined(own)


@sharded((None, None, 0), 0)
def _exact(criterion: Criterion, frame: Frame, rows: Array) -> Array:
    return criterion.exact_score(frame, frame.rotate(rows.astype(frame.whiten.dtype)))


def forms_of(frame: Frame, rows: Array) -> Forms:
    return frame.forms(frame.rotate(rows.astype(frame.whiten.dtype)))


@sharded((None, None, None, 0), Scores._make([3, 0, 0, 1]))
def _score(criterion: Criterion, frame: Frame, rounding: Array, rows: Array) -> Scores:
    forms = forms_of(frame, rows)
    numerator, leverage = total(forms[0]), criterion.leverage(forms)
    denominator = jnp.maximum(total(forms[-1]) - rounding * leverage, 0)
    return Scores(
        forms,
        criterion.score(forms),
        numerator + rounding * frame.weights[0].max() * leverage,
        jnp.stack([numerator, denominator, leverage]),
    )
