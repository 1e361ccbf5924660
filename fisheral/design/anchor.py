"""One scoring of the whole pool, and the bound that lets later picks reuse it.

If N ⪯ κ(N₀ + εΣ₀) and D ⪰ μD₀ at some later pick, a candidate's score there is at most
κ(n₀ + εh₀) / (1 + μd₀), where n₀, d₀ and h₀ are its stored forms and leverage. The term in ε
covers a numerator of low rank, as with a single target, and the rounding of the stored values.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array
from fisheral.design.criteria import Criterion, Forms, Frame, Steps, total
from fisheral.design.information import conditioning
from fisheral.design.pool import Pool

_SAMPLE = 8192


class Screen(NamedTuple):
    """A frame in the precision of a pass, and how much that amplifies rounding."""

    frame: Frame
    amplification: float

    @classmethod
    def of(cls, frame: Frame, root: Array, dtype: Any) -> "Screen":
        """In `dtype` if the rows can be whitened in it, else in float64."""
        amplification = 16 * (1 + float(conditioning(root, frame.whiten)))
        dtype = dtype if amplification * np.finfo(dtype).eps < 3e-3 else np.float64
        return cls(jax.device_put(Frame(*(part.astype(dtype) for part in frame))), amplification)

    @property
    def rounding(self) -> float:
        """The error of a form, relative to the candidate's leverage."""
        return self.amplification * float(np.finfo(self.frame.whiten.dtype).eps)

    def forms(self, rows: Array) -> Forms:
        return _forms(self.frame, rows)


class Limit(NamedTuple):
    """A candidate can matter only if n₀ + εh₀ ≥ bar·(1 + μd₀)."""

    epsilon: float
    mu: float
    bar: float


class Summary(NamedTuple):
    """Per candidate: n₀, a lower bound on d₀, and h₀."""

    numerator: Array
    denominator: Array
    leverage: Array

    def passes(self, limit: Limit) -> np.ndarray:
        reach = self.numerator + limit.epsilon * self.leverage
        return ~(reach < limit.bar + (limit.bar * limit.mu) * self.denominator)


@dataclass(frozen=True)
class Anchor:
    """The whole pool's forms and scores at one root."""

    root: np.ndarray
    frame: Frame
    screen: Screen
    forms: list[Forms]  # per chunk
    scores: np.ndarray
    summary: Summary

    @classmethod
    def of(cls, criterion: Criterion, root: np.ndarray, pool: Pool) -> "Anchor":
        frame = criterion.frame(root)
        screen = Screen.of(frame, root, pool.dtype)
        rounding = jax.device_put(screen.frame.whiten.dtype.type(screen.rounding))
        on_device = jax.device_put(criterion)
        forms, tables = zip(
            *(_score(on_device, screen.frame, rows, rounding) for _, rows in pool.chunks()),
            strict=True,
        )
        scores, *summary = np.concatenate(tables, axis=1)[:, : pool.size]
        return cls(root, frame, screen, list(forms), scores, Summary(*summary))

    def numerators(self) -> np.ndarray:
        """Each candidate's n₀, from above."""
        margin = self.screen.rounding * float(self.frame.weights[0].max())
        return self.summary.numerator + margin * self.summary.leverage.astype(np.float64)

    def limits(
        self, criterion: Criterion, frame: Frame, steps: Steps, bars: np.ndarray, ends: np.ndarray
    ) -> list[tuple[Limit, float]]:
        """For the picks before each of `ends`: a limit, and about what share of the pool passes it.

        The picks start at `frame`, have these `steps`, and are beaten by a score of `bars`.
        """
        to_anchor = (self.root @ self.frame.whiten).mT @ self.root
        basis = to_anchor @ frame.whiten
        matrices = [(basis * weights[:, None]) @ basis.mT for weights in frame.weights]
        height = steps[0].shape[2]
        steps = tuple(
            s.swapaxes(0, 1).reshape(len(basis), -1, basis.shape[-1]) @ to_anchor.mT for s in steps
        )
        p, q = criterion.pair(steps)
        terms = len(basis) * height

        mu = 0.0
        if terms == 1 and steps[1:]:
            last = matrices[1] - steps[1].mT @ steps[1] + np.diag(1 - self.frame.weights[1, 0])
            mu = max(0.0, float(np.linalg.eigvalsh(last).min()) - 10 * self.screen.rounding)

        starts = np.concatenate([[0], ends[:-1]])
        numerators, spans = (
            [matrices[0]],
            [slice(a * height, b * height) for a, b in zip(starts, ends, strict=True)],
        )
        for span in spans[:-1]:
            change = p[:, span].mT @ q[:, span]
            numerators.append(numerators[-1] - change - change.mT)
        noise = 1e-14 * self.screen.amplification * np.abs(matrices[0]).max()

        def limit(segment: int, epsilon: float) -> Limit:
            span = spans[segment]
            reference = self.frame.weights[0] + epsilon
            kappa = (
                _largest_ratio(numerators[segment], p[:, span], q[:, span], reference)
                + noise / reference.min()
            )
            bar = (
                terms
                * bars[starts[segment] : ends[segment]].min()
                / (kappa * (1 + 10 * self.screen.rounding))
            )
            return Limit(epsilon + self.screen.rounding * peak, mu, float(bar))

        peak = float(self.frame.weights[0].max())
        stride = max(1, len(self.scores) // _SAMPLE)
        sample = Summary(*(column[::stride].copy() for column in self.summary))
        middle = len(ends) // 2
        shares = (0.0 if self.frame.weights[0].min() > 0.01 * peak else 0.003, 0.1, 3.0)
        epsilon = peak * min(shares, key=lambda s: sample.passes(limit(middle, s * peak)).sum())

        found, bar = [], np.inf
        for segment in range(len(ends)):
            own = limit(segment, epsilon)
            bar = min(bar, own.bar)
            so_far = own._replace(bar=bar)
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


@jax.jit
def _forms(frame: Frame, rows: Array) -> Forms:
    return frame.forms(frame.rotate(rows.astype(frame.whiten.dtype)))


@jax.jit
def _score(criterion: Criterion, frame: Frame, rows: Array, rounding: Array) -> tuple[Forms, Array]:
    forms = _forms(frame, rows)
    leverage = criterion.leverage(forms)
    denominator = jnp.maximum(total(forms[-1]) - rounding * leverage, 0)
    return forms, jnp.stack([criterion.score(forms), total(forms[0]), denominator, leverage])
