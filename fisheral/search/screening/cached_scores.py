"""One scoring of the whole pool, and the bound that lets later picks reuse it.

If N ⪯ κ(N₀ + εΣ₀) and D ⪰ μD₀ at some later pick, a candidate's score there is at most
κ(n₀ + εh₀) / (1 + μd₀), where n₀, d₀ and h₀ are its stored forms and leverage. The term in ε
covers a numerator of low rank, as with a single target, and the rounding of the stored values.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, bucket
from fisheral.information.criteria import Criterion, QuadraticForms, UpdateVectors, WhiteningBasis
from fisheral.pools.eligible import Eligible
from fisheral.pools.pool import Chunk, Pool
from fisheral.runtime.resources import cache_room
from fisheral.search.passes import RoundedBasis, scorer
from fisheral.search.ranking import TopK, top_k

SUMMARY_BYTES = 2**28
"""What a process may keep of its candidates. Past that, neighbours share their worst case."""

_SAMPLE = 8192


class Cutoff(NamedTuple):
    """A candidate can matter only if n₀ + εh₀ ≥ bar·(1 + μd₀)."""

    epsilon: float
    mu: float
    bar: float


class Summary(NamedTuple):
    """Per candidate: n₀, a lower bound on d₀, and h₀."""

    numerator: Array
    denominator: Array
    leverage: Array

    def passes(self, limit: Cutoff) -> np.ndarray:
        reach = self.numerator + limit.epsilon * self.leverage
        return ~(reach < limit.bar + (limit.bar * limit.mu) * self.denominator)


@dataclass(frozen=True)
class CachedScores:
    """The pool as it scores at one root.

    Attributes:
        best: the eligible candidates with the highest scores.
        forms: those of this process's chunks by their first position, if there is room.
        summaries: for each such chunk, with one entry for every `grain` candidates.
        sample: entries from all over the pool.
    """

    root: np.ndarray
    whitening: WhiteningBasis
    rounded: RoundedBasis
    best: np.ndarray
    forms: dict[int, QuadraticForms]
    summaries: list[tuple[range, Summary]]
    grain: int
    sample: Summary

    @classmethod
    def of(
        cls, criterion: Criterion, root: np.ndarray, pool: Pool, eligible: Eligible, count: int
    ) -> "CachedScores":
        whitening = criterion.whitening(root)
        rounded = RoundedBasis.of(whitening, root, pool.devices, pool.dtype)
        score, forms, summaries = scorer(criterion, rounded, pool), {}, []
        column = pool.size // pool.devices.hosts * rounded.dtype.itemsize
        room = cache_room(SUMMARY_BYTES)
        keeps_forms = column * criterion.form_count * pool.terms * pool.shape[1] <= room
        grain = min(bucket(-(-3 * column // room), 1), pool.shortlist_size)

        def work(chunk: Chunk) -> tuple[Array, Array]:
            found = score(chunk)
            if keeps_forms:
                forms[chunk.span.start] = found.forms
            return found.scores, found.summary if grain == 1 else _worst(found.summary, grain)

        def scanned() -> tuple[np.ndarray, ...]:
            best, sample = TopK(count, eligible), [np.empty((0, 3), rounded.dtype)]
            stride, seen = max(1, pool.size // grain // _SAMPLE), 0
            for chunk, (scores, table) in pool.scan(work):
                best.offer(chunk, scores)
                table = table[:, : -(-chunk.used // grain)]
                summaries.append((chunk.span, Summary(*table)))
                sample.append(table.T[-seen % stride :: stride])
                seen += table.shape[1]
            return *best.own(), np.concatenate(sample)

        positions, scores, sample = pool.devices.joined(scanned)
        best = top_k((positions, scores), count)[0]
        return cls(
            root, whitening, rounded, best, forms, summaries, grain, Summary(*sample.T.copy())
        )

    def unscreened(self, limit: Cutoff) -> Iterator[np.ndarray]:
        """This process's candidates whom the limit does not clear, a chunk at a time."""
        for span, summary in self.summaries:
            members = np.flatnonzero(summary.passes(limit))
            if self.grain > 1:
                members = (self.grain * members[:, None] + np.arange(self.grain)).ravel()
            yield span.start + members[members < len(span)]

    def limits(
        self,
        criterion: Criterion,
        whitening: WhiteningBasis,
        steps: UpdateVectors,
        bars: np.ndarray,
        ends: np.ndarray,
    ) -> list[tuple[Cutoff, float]]:
        """For the picks before each of `ends`: a limit, and about what share of the pool passes it.

        The picks start at `whitening`, have these `steps`, and are beaten by a score of `bars`.
        """
        to_cached = (self.root @ self.whitening.whiten).mT @ self.root
        basis = to_cached @ whitening.whiten
        matrices = [(basis * weights[:, None]) @ basis.mT for weights in whitening.weights]
        height = steps[0].shape[2]
        steps = tuple(
            s.swapaxes(0, 1).reshape(len(basis), -1, basis.shape[-1]) @ to_cached.mT for s in steps
        )
        p, q = criterion.pair(steps)
        terms = len(basis) * height

        mu = 0.0
        if terms == 1 and steps[1:]:
            last = matrices[1] - steps[1].mT @ steps[1] + np.diag(1 - self.whitening.weights[1, 0])
            mu = max(0.0, float(np.linalg.eigvalsh(last).min()) - 10 * self.rounded.rounding)

        starts = np.concatenate([[0], ends[:-1]])
        numerators, spans = (
            [matrices[0]],
            [slice(a * height, b * height) for a, b in zip(starts, ends, strict=True)],
        )
        for span in spans[:-1]:
            change = p[:, span].mT @ q[:, span]
            numerators.append(numerators[-1] - change - change.mT)
        noise = 1e-14 * self.rounded.amplification * np.abs(matrices[0]).max()

        def limit(segment: int, epsilon: float) -> Cutoff:
            span = spans[segment]
            reference = self.whitening.weights[0] + epsilon
            kappa = (
                _largest_ratio(numerators[segment], p[:, span], q[:, span], reference)
                + noise / reference.min()
            )
            bar = (
                terms
                * bars[starts[segment] : ends[segment]].min()
                / (kappa * (1 + 10 * self.rounded.rounding))
            )
            return Cutoff(epsilon + self.rounded.rounding * peak, mu, float(bar))

        peak, sample = float(self.whitening.weights[0].max()), self.sample
        middle = len(ends) // 2
        shares = (0.0 if self.whitening.weights[0].min() > 0.01 * peak else 0.003, 0.1, 3.0)
        epsilon = peak * min(shares, key=lambda s: sample.passes(limit(middle, s * peak)).sum())

        found, bar = [], np.inf
        for segment in range(len(ends)):
            latest = limit(segment, epsilon)
            bar = min(bar, latest.bar)
            so_far = latest._replace(bar=bar)
            found.append((so_far, float(sample.passes(so_far).mean())))
        return found


def _largest_ratio(start: Array, p: Array, q: Array, reference: Array) -> float:
    """κ with N ⪯ κ·diag(reference) at every pick of a run that lowers `start` by each pq' + qp'.

    Each change has one positive eigenvalue. Adding those alone bounds all the run's matrices, so a
    run costs one eigenvalue problem and not one per pick.
    """
    scale = reference[:, None] ** -0.5
    p, q = p * scale, q * scale
    p_norm, q_norm = (np.linalg.norm(v, axis=-1, keepdims=True) for v in (p, q))
    rise = (q_norm * p - p_norm * q) / np.sqrt(
        np.maximum(2 * p_norm * q_norm, np.finfo(float).tiny)
    )
    return float(np.linalg.eigvalsh(start * scale * scale.mT + rise.mT @ rise).max())


@jax.jit(static_argnums=1)
def _worst(summary: Array, grain: int) -> Array:
    """The entry that passes any limit that one of `grain` neighbours would."""
    sign = jnp.array([[1], [-1], [1]], summary.dtype)
    return sign * (sign * summary).reshape(3, -1, grain).max(axis=2)
