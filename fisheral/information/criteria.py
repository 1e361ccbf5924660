"""The A, I and D criteria, each as a ratio of two quadratic forms.

A candidate with one row g scores g'Ng / (1 + g'Dg), and a pick changes N and D by low rank:

| criterion     | N      | D  | gain           |
| `LCriterion`  | ΣWΣ    | Σ  | score          |
| `DCriterion`  | Σ      | -  | log(1 + score) |
| `DsCriterion` | Σ - Σₙ | Σₙ | log(1 + score) |

Σₙ is the covariance of the nuisances if the targets were known. `QuadraticForms` holds N and D
as seen by each candidate's rows, with the axes (block, row, row, candidate). `UpdateVectors` holds
the vectors by which a pick changes them, with the axes (block, the pick's row, row, candidate).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import numpy as np

from fisheral.arrays import Array, identity_like, namespace, pytree
from fisheral.linalg import lapack, unrolled
from fisheral.linalg.elimination import diagonal, eliminate_form, eliminate_rows
from fisheral.linalg.factorization import invert, spanning, triangular
from fisheral.linalg.unrolled import matmul

QuadraticForms: TypeAlias = tuple[Array, ...]
UpdateVectors: TypeAlias = tuple[Array, ...]


class WhiteningBasis(NamedTuple):
    """Coordinates in which Σ is the identity and N and D are diagonal."""

    whiten: Array  # (block, dimension, dimension)
    weights: Array  # (form, block, dimension): the diagonals

    def rotate(self, rows: Array) -> Array:
        """Rows in this frame, as (block, dimension, row, candidate)."""
        return project(self.whiten.mT, rows)

    def forms(self, rotated: Array) -> QuadraticForms:
        """Each candidate's forms, as sums of squares."""
        blocks, width, height, count = rotated.shape
        products = rotated[:, :, :, None] * rotated[:, :, None]
        if height == len(self.weights) == 1 and not unrolled.suits(
            rotated, width
        ):  # a lone form has unit weights
            return (products.sum(axis=1),)
        sums = matmul(self.weights.swapaxes(0, 1), products.reshape(blocks, width, -1))
        return tuple(
            sums[:, i].reshape(blocks, height, height, count) for i in range(len(self.weights))
        )

    def matrices(self) -> QuadraticForms:
        """N and D themselves: the forms of a candidate whose rows are the identity."""
        unit = namespace(self).eye(self.weights.shape[-1], dtype=self.weights.dtype)
        return tuple((w[:, None] * unit[None])[..., None] for w in self.weights)


class Criterion(ABC):
    """What a batch should minimise. Blocks add."""

    form_count: ClassVar[int] = 2

    @abstractmethod
    def whitening(self, root: Array) -> WhiteningBasis:
        """The frame at this information."""

    @abstractmethod
    def value(self, root: Array) -> Array:
        """The criterion at this information. A pick lowers it by its gain."""

    @abstractmethod
    def steps(
        self, images: tuple[Array, ...], sizes: tuple[Array, ...], sign: Array
    ) -> UpdateVectors:
        """The vectors of a pick (sign 1) or a removal (-1), from Ng, Dg and g'Ng, g'Dg."""

    @abstractmethod
    def pair(self, steps: UpdateVectors) -> tuple[Array, Array]:
        """(p, q) such that a pick lowers N by pq' + qp'."""

    @abstractmethod
    def toward(self, whiten: Array) -> Array:
        """T with N = H T T'H', where Σ = HH'. The criterion's slope by a row's weight is −g'Ng."""

    def leverage(self, forms: QuadraticForms) -> Array:
        """The trace of GΣG' for each candidate."""
        return sum(total(form) for form in forms)

    def gain(self, score: Array, terms: int) -> Array:
        """The fall in the criterion that a score stands for; `terms` is blocks times rows."""
        return terms * namespace(score).log1p(score)

    def score_of(self, gain: Array, terms: int) -> Array:
        """The inverse of `gain`."""
        return namespace(gain).expm1(gain / terms)

    def advance(
        self, forms: QuadraticForms, steps: UpdateVectors, sign: Array = 1
    ) -> QuadraticForms:
        """The forms after a pick."""
        p, q = self.pair(steps)
        changes = (_outer(p, q) + _outer(q, p), *(_outer(a, a) for a in steps[1:]))
        return tuple(form - sign * change for form, change in zip(forms, changes, strict=True))

    def score(self, forms: QuadraticForms) -> Array:
        """A score that rises with the gain, needs no logarithm for one row, and is at most
        tr N / terms."""
        ratio = eliminate_form(forms[1], forms[0])[1] if forms[1:] else forms[0]
        return self._combine(self._form_terms(ratio))

    def exact_score(self, whitening: WhiteningBasis, rotated: Array) -> Array:
        """`score` from the rows themselves, for when forms would lose digits."""
        if rotated.shape[2] == 1:
            return self.score(whitening.forms(rotated))
        xp = namespace(rotated)
        top, *bottom = (
            rotated.swapaxes(1, 2) * xp.sqrt(w)[:, None, :, None] for w in whitening.weights
        )
        return self._combine(self._row_terms(eliminate_rows(bottom[0], top)[1] if bottom else top))

    def _form_terms(self, ratio: Array) -> Array:
        return eliminate_form(ratio, ratio)[0]

    def _row_terms(self, ratio: Array) -> Array:
        return eliminate_rows(ratio, ratio)[0]

    def _combine(self, terms: Array) -> Array:
        if terms.shape[:2] == (1, 1):
            return terms[0, 0]
        return self.score_of(self.gain(terms, 1).mean(axis=(0, 1)), 1)


@pytree
@dataclass(frozen=True)
class LCriterion(Criterion):
    """tr(L'ΣL): A-optimality, and I-optimality when LL' is the mean of zz' over some points."""

    targets: Array

    @classmethod
    def of(cls, targets: Array) -> "LCriterion":
        """With no more columns than dimensions, since only LL' matters."""
        return cls(triangular(targets.mT).mT if targets.shape[2] > targets.shape[1] else targets)

    def whitening(self, root: Array) -> WhiteningBasis:
        xp = namespace(root)
        whiten = invert(root)
        seen = matmul(whiten.mT, self.targets)
        if seen.shape[-1] == 1:
            basis, values = spanning(seen), xp.linalg.norm(seen, axis=-2)
        else:
            basis, values = lapack.left_singular(seen)
        weights = xp.pad(values**2, ((0, 0), (0, root.shape[-1] - values.shape[-1])))
        return WhiteningBasis(matmul(whiten, basis), xp.stack([weights, xp.ones_like(weights)]))

    def toward(self, whiten: Array) -> Array:
        return whiten.mT @ self.targets

    def value(self, root: Array) -> Array:
        return ((invert(root).mT @ self.targets) ** 2).sum()

    def steps(
        self, images: tuple[Array, ...], sizes: tuple[Array, ...], sign: Array
    ) -> UpdateVectors:
        scale = 1 / namespace(sizes).sqrt(1 + sign * sizes[1])
        shrink = images[1] * scale
        return images[0] * scale - shrink * (sign / 2 * sizes[0] * scale**2), shrink

    def pair(self, steps: UpdateVectors) -> tuple[Array, Array]:
        return steps[0], steps[1]

    def leverage(self, forms: QuadraticForms) -> Array:
        return total(forms[1])

    def gain(self, score: Array, terms: int) -> Array:
        return terms * score

    def score_of(self, gain: Array, terms: int) -> Array:
        return gain / terms

    def _form_terms(self, ratio: Array) -> Array:
        return namespace(ratio).maximum(diagonal(ratio), 0)

    def _row_terms(self, ratio: Array) -> Array:
        return (ratio**2).sum(axis=2)


@pytree
@dataclass(frozen=True)
class DCriterion(Criterion):
    """log det Σ: D-optimality for all parameters."""

    form_count = 1

    def whitening(self, root: Array) -> WhiteningBasis:
        return WhiteningBasis(invert(root), namespace(root).ones((1, *root.shape[:2]), root.dtype))

    def toward(self, whiten: Array) -> Array:
        return identity_like(whiten)

    def value(self, root: Array) -> Array:
        return -_log_det(root)

    def steps(
        self, images: tuple[Array, ...], sizes: tuple[Array, ...], sign: Array
    ) -> UpdateVectors:
        return (images[0] / namespace(sizes).sqrt(1 + sign * sizes[0]),)

    def pair(self, steps: UpdateVectors) -> tuple[Array, Array]:
        return steps[0], steps[0] / 2


@pytree
@dataclass(frozen=True)
class DsCriterion(Criterion):
    """log det L'ΣL: D-optimality for independent targets, with the nuisances marginalised.

    `whitening` passes over zero columns at the end of L.
    """

    targets: Array

    def whitening(self, root: Array) -> WhiteningBasis:
        xp = namespace(root)
        whiten = invert(root)
        basis = spanning(matmul(whiten.mT, self.targets))
        count = self.targets.any(axis=(0, 1)).sum()
        chosen = (xp.arange(root.shape[-1]) < count).astype(root.dtype)
        chosen = xp.broadcast_to(chosen, root.shape[:2])
        return WhiteningBasis(matmul(whiten, basis), xp.stack([chosen, 1 - chosen]))

    def toward(self, whiten: Array) -> Array:
        return lapack.qr(whiten.mT @ self.targets, "reduced")[0]

    def value(self, root: Array) -> Array:
        return _log_det(triangular(invert(root).mT @ self.targets))

    def steps(
        self, images: tuple[Array, ...], sizes: tuple[Array, ...], sign: Array
    ) -> UpdateVectors:
        xp = namespace(sizes)
        whole, nuisance = xp.sqrt(1 + sign * (sizes[0] + sizes[1])), xp.sqrt(1 + sign * sizes[1])
        shrink = images[1] / nuisance
        # Σ's step less Σₙ's, written so that nothing cancels when the two are close.
        return (images[0] - shrink * (sign * sizes[0] / (whole + nuisance))) / whole, shrink

    def pair(self, steps: UpdateVectors) -> tuple[Array, Array]:
        return steps[0], steps[1] + steps[0] / 2


def project(vectors: Array, rows: Array) -> Array:
    """Each vector (block, vector, dimension) on each row, as (block, vector, row, candidate).

    `einsum` would put the candidates first and then transpose, which costs more than the product.
    """
    count, blocks, height, width = rows.shape
    flat = rows.transpose(1, 2, 0, 3).reshape(blocks, height * count, width)
    if namespace(vectors, rows) is np:
        return (vectors @ flat.mT).reshape(blocks, -1, height, count)
    if unrolled.suits(rows, width):
        return matmul(vectors, flat.mT).reshape(blocks, -1, height, count)
    products = jax.lax.dot_general(vectors, flat, (((2,), (2,)), ((0,), (0,))))
    return products.reshape(blocks, -1, height, count)


def total(form: Array) -> Array:
    """A form's trace over rows and blocks, for each candidate."""
    return form[0, 0, 0] if form.shape[:2] == (1, 1) else diagonal(form).sum(axis=(0, 1))


def _outer(left: Array, right: Array) -> Array:
    """Summed over the pick's rows by unrolling: XLA fuses that, where it would not a reduction."""
    return reduce(add, (left[:, q, :, None] * right[:, q, None] for q in range(left.shape[1])))


def _log_det(root: Array) -> Array:
    xp = namespace(root)
    return 2 * xp.log(xp.abs(xp.diagonal(root, axis1=-2, axis2=-1))).sum()
