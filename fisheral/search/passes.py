"""One pass over a pool: every candidate's score, or only who has the highest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, parts
from fisheral.information.criteria import Criterion, QuadraticForms, WhiteningBasis, total
from fisheral.information.woodbury import TIE, tie_edge
from fisheral.linalg.factorization import conditioning
from fisheral.pools.eligible import Eligible
from fisheral.pools.pool import Chunk, Pool
from fisheral.runtime.devices import Devices, sharded, thread_map
from fisheral.search.ranking import Scored, TopK, top_k


class RoundedBasis(NamedTuple):
    """A frame in the precision of a pass, and how much that amplifies rounding."""

    whitening: WhiteningBasis
    amplification: float

    @classmethod
    def of(
        cls, whitening: WhiteningBasis, root: Array, devices: Devices, dtype: Any
    ) -> "RoundedBasis":
        """In `dtype` if the rows can be whitened in it, else in float64."""
        amplification = 16 * (1 + float(conditioning(root, whitening.whiten)))
        dtype = dtype if amplification * np.finfo(dtype).eps < 3e-3 else np.float64
        return cls(
            devices.copy(WhiteningBasis(*(part.astype(dtype) for part in whitening))), amplification
        )

    @property
    def dtype(self) -> np.dtype:
        return self.whitening.whiten.dtype

    @property
    def rounding(self) -> float:
        """The error of a form, relative to the candidate's leverage."""
        return self.amplification * float(np.finfo(self.dtype).eps)


class Scores(NamedTuple):
    """A chunk's forms, scores, numerators from above, and the three rows of a `Summary`."""

    forms: QuadraticForms
    scores: Array
    numerators: Array
    summary: Array


def scorer(criterion: Criterion, rounded: RoundedBasis, pool: Pool) -> Callable[[Chunk], Scores]:
    fixed = pool.devices.copy((criterion, rounded.whitening, rounded.dtype.type(rounded.rounding)))
    return lambda chunk: _score(pool.devices, *fixed, chunk.rows)


def _field_scorer(
    criterion: Criterion, root: np.ndarray, pool: Pool, field: str
) -> Callable[[Chunk], Array]:
    rounded = RoundedBasis.of(criterion.whitening(root), root, pool.devices, pool.dtype)
    score = scorer(criterion, rounded, pool)
    return lambda chunk: getattr(score(chunk), field)


def score_all(
    criterion: Criterion, root: np.ndarray, pool: Pool, field: str = "scores"
) -> np.ndarray:
    """Every candidate's `scores` or `numerators`, in float64."""
    score = _field_scorer(criterion, root, pool, field)
    return np.fmin(pool.each(score), np.inf, dtype=np.float64)


def top_scorers(
    criterion: Criterion,
    root: np.ndarray,
    pool: Pool,
    eligible: Eligible,
    count: int,
    field: str = "scores",
) -> Scored:
    """The highest `count` of a `score_all`, without holding the rest."""
    score = _field_scorer(criterion, root, pool, field)

    def own() -> Scored:
        best = TopK(count, eligible)
        for chunk, found in pool.scan(score):
            best.offer(chunk, found)
        return best.own()

    return top_k(pool.devices.joined(own), count)


def exact_scores(
    criterion: Criterion, root: np.ndarray, pool: Pool, positions: np.ndarray
) -> np.ndarray:
    """Some candidates' scores in float64, on the host."""
    whitening = criterion.whitening(root)
    return np.concatenate(
        [
            criterion.exact_score(whitening, whitening.rotate(pool.take(part)))
            for part in parts(positions, pool.shortlist_size)
        ]
    )


def tie_set(criterion: Criterion, root: np.ndarray, pool: Pool, eligible: Eligible) -> np.ndarray:
    """A few candidates among whom is the winner in float64, however many tie.

    The lowest position wins a tie, so only one who beats all before them can.
    """
    whitening, devices = criterion.whitening(root), pool.devices
    by_host = devices.is_host and pool.terms == 1  # which spares a copy of the rows
    fixed = devices.copy((criterion, whitening))

    def score(chunk: Chunk) -> tuple[Chunk, Array]:
        found = (
            criterion.exact_score(whitening, whitening.rotate(np.asarray(chunk.rows, np.float64)))
            if by_host
            else _exact(devices, *fixed, chunk.rows)
        )
        return chunk._replace(rows=None), found

    def own() -> np.ndarray:
        positions, records = np.empty(0, np.int64), np.empty(0)
        for chunk, scores in thread_map(score, pool.chunks(), x64=True):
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
def _exact(criterion: Criterion, whitening: WhiteningBasis, rows: Array) -> Array:
    return criterion.exact_score(whitening, whitening.rotate(rows.astype(whitening.whiten.dtype)))


def forms_of(whitening: WhiteningBasis, rows: Array) -> QuadraticForms:
    return whitening.forms(whitening.rotate(rows.astype(whitening.whiten.dtype)))


@sharded((None, None, None, 0), Scores._make([3, 0, 0, 1]))
def _score(criterion: Criterion, whitening: WhiteningBasis, rounding: Array, rows: Array) -> Scores:
    forms = forms_of(whitening, rows)
    numerator, leverage = total(forms[0]), criterion.leverage(forms)
    denominator = jnp.maximum(total(forms[-1]) - rounding * leverage, 0)
    return Scores(
        forms,
        criterion.score(forms),
        numerator + rounding * whitening.weights[0].max() * leverage,
        jnp.stack([numerator, denominator, leverage]),
    )
