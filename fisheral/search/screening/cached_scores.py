"""One scoring of the whole pool, and the bound that lets later picks reuse it for screening.

A candidate's score is g'Ng / (1 + g'Dg); see `information.criteria`. Let N₀, D₀ and Σ₀ be the
matrices when the pool was scored, and n₀, d₀ and h₀ the candidate's quadratic forms in them.
If N ⪯ κ(N₀ + εΣ₀) and D ⪰ μD₀ at a later pick, then its score there is at most

    κ(n₀ + εh₀) / (1 + μd₀).

The constants κ and μ come from small eigenvalue problems, so the bound needs no rows of the pool.
The term in ε covers an N₀ of low rank, as with a single target, and the rounding of stored values.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import bucket
from fisheral.information.criteria import Criterion, QuadraticForms, UpdateVectors, WhiteningBasis
from fisheral.pools.pool import Chunk, Pool
from fisheral.pools.positions import Eligible
from fisheral.runtime.resources import cache_room
from fisheral.search.passes import RoundedBasis, scorer
from fisheral.search.ranking import TopK, top_k
from fisheral.typing import Array, Float, InformationRoot, Int, Mask, PerCandidate, Positions

SUMMARY_BYTES = 2**28
"""The memory for a process's summaries. Beyond it, neighbours share one worst-case entry."""

_SAMPLE = 8192


class Cutoff(NamedTuple):
    """A screening rule: a candidate can beat a pick only if n₀ + εh₀ ≥ threshold·(1 + μd₀)."""

    epsilon: float
    mu: float
    threshold: float


class Summary(NamedTuple):
    """The three numbers that are kept for each candidate: n₀, a lower bound on d₀, and h₀."""

    numerator: PerCandidate
    denominator: PerCandidate
    leverage: PerCandidate

    def passes(self, cutoff: Cutoff) -> Mask:
        """Return a mask of the candidates that `cutoff` cannot rule out, including any with NaN."""
        numerator_bound = self.numerator + cutoff.epsilon * self.leverage
        return ~(
            numerator_bound < cutoff.threshold + (cutoff.threshold * cutoff.mu) * self.denominator
        )


class CachedScores:
    """What is kept from scoring the whole pool at one information root.

    Attributes:
        root: that factor.
        whitening: the criterion's basis there.
        rounded: the same basis in the precision of the pass.
        best: the positions of the eligible candidates with the highest scores.
        forms: the quadratic forms of this process's chunks, by first position, if memory allows.
        summaries: the positions and the summary of each of those chunks.
        grain: the number of neighbouring candidates that share one entry of a summary.
        sample: entries from all over the pool, to estimate how much a cutoff screens out.
    """

    def __init__(
        self,
        criterion: Criterion,
        root: InformationRoot,
        pool: Pool,
        eligible: Eligible,
        count: int,
    ) -> None:
        """Score the whole pool in one pass, and note its `count` best eligible candidates."""
        self.root, self.whitening = root, criterion.whitening(root)
        self.rounded = rounded = RoundedBasis.of(self.whitening, root, pool.devices, pool.dtype)
        self.forms, self.summaries = dict[int, QuadraticForms](), list[tuple[range, Summary]]()
        score = scorer(criterion, rounded, pool)
        column_bytes = pool.size // pool.devices.hosts * rounded.dtype.itemsize
        room = cache_room(SUMMARY_BYTES)
        keeps_forms = column_bytes * criterion.form_count * pool.terms * pool.shape[1] <= room
        self.grain = grain = min(bucket(-(-3 * column_bytes // room), 1), pool.shortlist_size)

        def work(chunk: Chunk) -> tuple[Array, Array]:
            result = score(chunk)
            if keeps_forms:
                self.forms[chunk.span.start] = result.forms
            return result.scores, result.summary if grain == 1 else _worst_case(
                result.summary, grain
            )

        def local_pass() -> tuple[np.ndarray, ...]:
            best, sample = TopK(count, eligible), [np.empty((0, 3), rounded.dtype)]
            stride, entries_seen = max(1, pool.size // grain // _SAMPLE), 0
            for chunk, (scores, table) in pool.scan(work):
                best.offer(chunk, scores)
                table = table[:, : -(-chunk.used // grain)]
                self.summaries.append((chunk.span, Summary(*table)))
                sample.append(table.T[-entries_seen % stride :: stride])
                entries_seen += table.shape[1]
            return *best.result(), np.concatenate(sample)

        positions, scores, sample = pool.devices.joined(local_pass)
        self.best = top_k((positions, scores), count)[0]
        self.sample = Summary(*sample.T.copy())

    def unscreened(self, cutoff: Cutoff) -> Iterator[Positions]:
        """Yield the positions of this process's candidates that pass `cutoff`, chunk by chunk."""
        for span, summary in self.summaries:
            members = np.flatnonzero(summary.passes(cutoff))
            if self.grain > 1:
                members = (self.grain * members[:, None] + np.arange(self.grain)).ravel()
            yield span.start + members[members < len(span)]

    def cutoffs(
        self,
        criterion: Criterion,
        whitening: WhiteningBasis,
        steps: UpdateVectors,
        thresholds: Float[Array, " pick"],
        ends: Int[np.ndarray, " prefix"],
    ) -> list[tuple[Cutoff, float]]:
        """Compute screening cutoffs for prefixes of a run of speculative picks.

        Args:
            criterion: what the picks minimise.
            whitening: the criterion's basis before the first pick of the run.
            steps: the picks' update vectors, each as (pick, block, row, dimension).
            thresholds: for each pick, the lowest score that could beat it.
            ends: the lengths of the prefixes, ascending.

        Returns:
            For each prefix, a cutoff that holds at all of its picks, and the estimated share of the
            pool that passes it.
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
            final_denominator = (
                matrices[1] - steps[1].mT @ steps[1] + np.diag(1 - self.whitening.weights[1, 0])
            )
            mu = max(
                0.0, float(np.linalg.eigvalsh(final_denominator).min()) - 10 * self.rounded.rounding
            )

        starts = np.concatenate([[0], ends[:-1]])
        spans = [slice(a * height, b * height) for a, b in zip(starts, ends, strict=True)]
        numerators = [matrices[0]]
        for span in spans[:-1]:
            change = p[:, span].mT @ q[:, span]
            numerators.append(numerators[-1] - change - change.mT)
        rounding_error = 1e-14 * self.rounded.amplification * np.abs(matrices[0]).max()

        def segment_cutoff(segment: int, epsilon: float) -> Cutoff:
            span = spans[segment]
            reference = self.whitening.weights[0] + epsilon
            kappa = (
                _largest_ratio(numerators[segment], p[:, span], q[:, span], reference)
                + rounding_error / reference.min()
            )
            threshold = (
                terms
                * thresholds[starts[segment] : ends[segment]].min()
                / (kappa * (1 + 10 * self.rounded.rounding))
            )
            return Cutoff(epsilon + self.rounded.rounding * largest_weight, mu, float(threshold))

        largest_weight, sample = float(self.whitening.weights[0].max()), self.sample
        middle = len(ends) // 2
        epsilon_choices = (
            0.0 if self.whitening.weights[0].min() > 0.01 * largest_weight else 0.003,
            0.1,
            3.0,
        )
        epsilon = largest_weight * min(
            epsilon_choices,
            key=lambda s: sample.passes(segment_cutoff(middle, s * largest_weight)).sum(),
        )

        cutoffs, threshold = [], np.inf
        for segment in range(len(ends)):
            latest = segment_cutoff(segment, epsilon)
            threshold = min(threshold, latest.threshold)
            so_far = latest._replace(threshold=threshold)
            cutoffs.append((so_far, float(sample.passes(so_far).mean())))
        return cutoffs


def _largest_ratio(
    start: Float[Array, "block dimension dimension"],
    p: Float[Array, "block step dimension"],
    q: Float[Array, "block step dimension"],
    reference: Float[Array, "block dimension"],
) -> float:
    """Return a κ such that N ⪯ κ·diag(reference) at every pick of a run.

    N begins as `start`, and each pick lowers it by pq' + qp'. Each such change has at most one
    positive eigenvalue. Adding only those parts to `start` bounds every N of the run, so a run
    takes one eigenvalue problem and not one for each pick.
    """
    scale = reference[:, None] ** -0.5
    p, q = p * scale, q * scale
    p_norm, q_norm = (np.linalg.norm(v, axis=-1, keepdims=True) for v in (p, q))
    rise = (q_norm * p - p_norm * q) / np.sqrt(
        np.maximum(2 * p_norm * q_norm, np.finfo(float).tiny)
    )
    return float(np.linalg.eigvalsh(start * scale * scale.mT + rise.mT @ rise).max())


@jax.jit(static_argnums=1)
def _worst_case(summary: Float[Array, "3 candidate"], grain: int) -> Float[Array, "3 _"]:
    """Merge each `grain` neighbours into one entry that passes a cutoff if any of them would."""
    sign = jnp.array([[1], [-1], [1]], summary.dtype)
    return sign * (sign * summary).reshape(3, -1, grain).max(axis=2)
