"""Single passes that score a whole pool, chunk by chunk, at one information matrix.

A pass returns either every score or only the best candidates, in which case its memory does not
grow with the pool. Most passes run in the pool's own precision, and `exact_scores` then decides
between close candidates in float64.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fisheral.arrays import parts
from fisheral.information.criteria import Criterion, QuadraticForms, WhiteningBasis, total
from fisheral.information.state import TIE
from fisheral.linalg.factorization import conditioning
from fisheral.pools.pool import Chunk, Pool
from fisheral.pools.positions import Eligible
from fisheral.runtime.devices import Devices, sharded, thread_map
from fisheral.search.ranking import Scored, TopK, top_k
from fisheral.typing import Array, Float, InformationRoot, PerCandidate, Positions, Rows, Scalar


class RoundedBasis(NamedTuple):
    """A whitening basis on the devices, in the precision in which a pass will run.

    Attributes:
        whitening: the basis.
        amplification: an estimate, on the high side, of how much whitening magnifies rounding.
    """

    whitening: WhiteningBasis
    amplification: float

    @classmethod
    def of(
        cls,
        whitening: WhiteningBasis,
        root: InformationRoot,
        devices: Devices,
        dtype: np.dtype | type,
    ) -> "RoundedBasis":
        """Round the basis to `dtype` if `root` is conditioned well enough, and else to float64."""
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
        """The rounding error to allow for in a quadratic form, relative to the leverage."""
        return self.amplification * float(np.finfo(self.dtype).eps)


class Scores(NamedTuple):
    """The result of scoring one chunk.

    Attributes:
        forms: the candidates' quadratic forms.
        scores: their scores.
        numerators: the sensitivity function tr(GNG'), raised by a margin for rounding.
        summary: the three fields of a `cached_scores.Summary`.
    """

    forms: QuadraticForms
    scores: PerCandidate
    numerators: PerCandidate
    summary: Float[Array, "3 candidate"]


def scorer(criterion: Criterion, rounded: RoundedBasis, pool: Pool) -> Callable[[Chunk], Scores]:
    """Return a function that scores a chunk of `pool` in the basis `rounded`."""
    on_devices = pool.devices.copy(
        (criterion, rounded.whitening, rounded.dtype.type(rounded.rounding))
    )
    return lambda chunk: _score(pool.devices, *on_devices, chunk.rows)


def _field_scorer(
    criterion: Criterion, root: InformationRoot, pool: Pool, field: str
) -> Callable[[Chunk], PerCandidate]:
    rounded = RoundedBasis.of(criterion.whitening(root), root, pool.devices, pool.dtype)
    score = scorer(criterion, rounded, pool)
    return lambda chunk: getattr(score(chunk), field)


def score_all(
    criterion: Criterion, root: InformationRoot, pool: Pool, field: str = "scores"
) -> Float[np.ndarray, " candidate"]:
    """Score every candidate at the information root `root`.

    Returns:
        The `field` of `Scores`, which is "scores" or "numerators". It is computed in the pool's
        precision where that is safe, and returned in float64 with infinity for NaN.
    """
    score = _field_scorer(criterion, root, pool, field)
    return np.fmin(pool.each(score), np.inf, dtype=np.float64)


def top_scorers(
    criterion: Criterion,
    root: InformationRoot,
    pool: Pool,
    eligible: Eligible,
    count: int,
    field: str = "scores",
) -> Scored:
    """Find the `count` eligible candidates that `score_all` ranks highest, in bounded memory.

    Returns:
        Their positions in ascending order, and their scores under the normalised criterion.
    """
    score = _field_scorer(criterion.normalised(root)[0], root, pool, field)

    def local_best() -> Scored:
        best = TopK(count, eligible)
        for chunk, scores in pool.scan(score):
            best.offer(chunk, scores)
        return best.result()

    return top_k(pool.devices.joined(local_best), count)


def exact_scores(
    criterion: Criterion, root: InformationRoot, pool: Pool, positions: Positions
) -> Float[np.ndarray, " _"]:
    """Score the candidates at `positions` on the host, in float64 and as sums of squares."""
    whitening = criterion.whitening(root)
    pieces = parts(positions, pool.shortlist_size)
    return np.concatenate([_exact(criterion, whitening, pool.take(part)) for part in pieces])


def tie_set(
    criterion: Criterion, root: InformationRoot, pool: Pool, eligible: Eligible
) -> Positions:
    """Find a few positions that include the best eligible candidate, in one float64 pass.

    The lowest position wins a tie, so the winner must score higher than every candidate before it.
    Only such records are kept, and only those close to the best score, so the set stays small
    however many candidates tie.
    """
    whitening, devices = criterion.whitening(root), pool.devices
    in_numpy = devices.is_host and pool.terms == 1  # which is twice as fast on a CPU
    on_devices = devices.copy((criterion, whitening))

    def score(chunk: Chunk) -> tuple[Chunk, PerCandidate]:
        chunk_scores = (
            _exact(criterion, whitening, np.asarray(chunk.rows))
            if in_numpy
            else _sharded_exact(devices, *on_devices, chunk.rows)
        )
        return chunk._replace(rows=np.empty((0, *pool.shape))), chunk_scores

    def local_records() -> Positions:
        positions, records = np.empty(0, np.int64), np.empty(0)
        for chunk, scores in thread_map(score, pool.chunks(), x64=True):
            if scores.max() <= records.max(initial=-1):
                continue
            scores = np.where(eligible[chunk.where], scores[: chunk.used], -1)
            running_max = np.maximum.accumulate(np.append(records.max(initial=-1), scores))
            new = np.flatnonzero(scores > running_max[:-1])
            positions = np.append(positions, chunk.positions(new))
            records = np.append(records, scores[new])
            close = records >= criterion.tie_edge(running_max[-1].clip(0), pool.terms, -2 * TIE)
            positions, records = positions[close], records[close]
        return positions

    return pool.devices.joined(local_records)


def _exact(criterion: Criterion, whitening: WhiteningBasis, rows: Rows) -> PerCandidate:
    return criterion.exact_score(whitening, whitening.rotate(rows))


_sharded_exact = sharded((None, None, 0), 0)(_exact)


def forms_of(whitening: WhiteningBasis, rows: Rows) -> QuadraticForms:
    """Compute the quadratic forms of `rows`, in the precision of the basis."""
    return whitening.forms(whitening.rotate(rows))


@sharded((None, None, None, 0), Scores._make([3, 0, 0, 1]))
def _score(criterion: Criterion, whitening: WhiteningBasis, rounding: Scalar, rows: Rows) -> Scores:
    forms = forms_of(whitening, rows)
    numerator, leverage = total(forms[0]), criterion.leverage(forms)
    denominator = jnp.maximum(total(forms[-1]) - rounding * leverage, 0)
    return Scores(
        forms,
        criterion.score(forms),
        numerator + rounding * whitening.weights[0].max() * leverage,
        jnp.stack([numerator, denominator, leverage]),
    )
