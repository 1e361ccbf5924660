"""The L-, D- and Ds-criteria, and the gain in each from labelling a candidate.

Let Σ be the parameters' covariance, L the targets' gradients and W = LL'. By the Woodbury identity,
a candidate with one row g has the score g'Ng / (1 + g'Dg), which determines its gain:

| criterion     | minimises    | N      | D  | gain           |
| `LCriterion`  | tr(L'ΣL)     | ΣWΣ    | Σ  | score          |
| `DCriterion`  | log det Σ    | Σ      | -  | log(1 + score) |
| `DsCriterion` | log det L'ΣL | Σ - Σₙ | Σₙ | log(1 + score) |

Here Σₙ = Σ - ΣL(L'ΣL)⁻¹L'Σ is the covariance that would remain if the targets were known, a Schur
complement. A pick changes N and D by matrices of low rank, which is what makes searches fast.

For candidates with rows G, `QuadraticForms` holds GNG' and, if there is a D, GDG'. Their axes are
(block, row, row, candidate). `UpdateVectors` holds the vectors of a pick's low-rank change, one
array for each form. Multiplied by G they have the axes (block, the pick's row, row, candidate).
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
    """Coordinates in which Σ is the identity and N and D are diagonal.

    Attributes:
        whiten: H with HH' = Σ, as (block, dimension, dimension). A row g becomes H'g.
        weights: the diagonals of N and D, as (form, block, dimension).
    """

    whiten: Array
    weights: Array

    def rotate(self, rows: Array) -> Array:
        """Express a pool's rows in this basis, as (block, dimension, row, candidate)."""
        return project(self.whiten.mT, rows)

    def forms(self, rotated: Array) -> QuadraticForms:
        """Compute each candidate's quadratic forms from `rotate`'s result, as sums of squares."""
        blocks, width, height, count = rotated.shape
        products = rotated[:, :, :, None] * rotated[:, :, None]
        # A criterion with only one form has unit weights.
        if height == len(self.weights) == 1 and not unrolled.suits(rotated, width):
            return (products.sum(axis=1),)
        sums = matmul(self.weights.swapaxes(0, 1), products.reshape(blocks, width, -1))
        return tuple(
            sums[:, i].reshape(blocks, height, height, count) for i in range(len(self.weights))
        )

    def matrices(self) -> QuadraticForms:
        """Return N and D in this basis, as the forms of a candidate whose rows are the identity."""
        identity = namespace(self).eye(self.weights.shape[-1], dtype=self.weights.dtype)
        return tuple((w[:, None] * identity[None])[..., None] for w in self.weights)


class Criterion(ABC):
    """A function of the information matrix that a batch should minimise, summed over blocks.

    The methods that are not abstract suit a log determinant, and `LCriterion` overrides some.
    """

    form_count: ClassVar[int] = 2

    @abstractmethod
    def whitening(self, root: Array) -> WhiteningBasis:
        """Return the basis that diagonalises N and D at the information factor `root`."""

    @abstractmethod
    def value(self, root: Array) -> Array:
        """Evaluate the criterion at the information factor `root`. A pick lowers it by its gain."""

    @abstractmethod
    def steps(
        self, products: tuple[Array, ...], row_forms: tuple[Array, ...], sign: Array
    ) -> UpdateVectors:
        """Compute the vectors of the Woodbury update for one row g.

        Args:
            products: Ng and Dg, each as (block, dimension).
            row_forms: g'Ng and g'Dg, each as (block, 1).
            sign: 1 to add the row, or -1 to remove it.

        Returns:
            A vector for each form. `pair` turns them into the change of N, and the second vector v
            lowers D by sign·vv'.
        """

    @abstractmethod
    def pair(self, steps: UpdateVectors) -> tuple[Array, Array]:
        """Return vectors p and q such that the pick lowers N by pq' + qp'."""

    @abstractmethod
    def toward(self, whiten: Array) -> Array:
        """Return T such that N = HTT'H', given the whitening matrix H with Σ = HH'.

        The sensitivity function g'Ng, which is minus the criterion's derivative by the design
        weight of the row g, is then the squared norm of T'H'g.
        """

    def leverage(self, forms: QuadraticForms) -> Array:
        """Return each candidate's tr(GΣG'), its prediction variance in units of its noise."""
        return sum(total(form) for form in forms)

    def gain(self, score: Array, terms: int) -> Array:
        """Convert a score to the fall in the criterion. `terms` is blocks times rows."""
        return terms * namespace(score).log1p(score)

    def score_of(self, gain: Array, terms: int) -> Array:
        """Convert a fall in the criterion to a score, which inverts `gain`."""
        return namespace(gain).expm1(gain / terms)

    def advance(
        self, forms: QuadraticForms, steps: UpdateVectors, sign: Array = 1
    ) -> QuadraticForms:
        """Return the quadratic forms after a pick (`sign` 1) or a removal (-1)."""
        p, q = self.pair(steps)
        changes = (_outer(p, q) + _outer(q, p), *(_outer(a, a) for a in steps[1:]))
        return tuple(form - sign * change for form, change in zip(forms, changes, strict=True))

    def score(self, forms: QuadraticForms) -> Array:
        """Compute each candidate's score, an increasing function of its gain, from its forms.

        For one row it needs no logarithm. It never exceeds tr(GNG') / terms, on which the screening
        bound relies.
        """
        ratio = eliminate_form(forms[1], forms[0])[1] if forms[1:] else forms[0]
        return self._combine(self._form_terms(ratio))

    def exact_score(self, whitening: WhiteningBasis, rotated: Array) -> Array:
        """Compute `score` from the rotated rows, which keeps digits that forms would lose."""
        if rotated.shape[2] == 1:
            return self.score(whitening.forms(rotated))
        xp = namespace(rotated)
        numerator_rows, *denominator_rows = (
            rotated.swapaxes(1, 2) * xp.sqrt(w)[:, None, :, None] for w in whitening.weights
        )
        return self._combine(
            self._row_terms(
                eliminate_rows(denominator_rows[0], numerator_rows)[1]
                if denominator_rows
                else numerator_rows
            )
        )

    def _form_terms(self, ratio: Array) -> Array:
        """Split the score into a term per block and row, given C⁻¹GNG'C⁻ᵀ with CC' = I + GDG'."""
        return eliminate_form(ratio, ratio)[0]

    def _row_terms(self, ratio: Array) -> Array:
        """Compute the same terms as `_form_terms` from a square root of its argument."""
        return eliminate_rows(ratio, ratio)[0]

    def _combine(self, terms: Array) -> Array:
        """Return the score whose gain is the sum of the terms' gains."""
        if terms.shape[:2] == (1, 1):
            return terms[0, 0]
        return self.score_of(self.gain(terms, 1).mean(axis=(0, 1)), 1)


@pytree
@dataclass(frozen=True)
class LCriterion(Criterion):
    """The linear criterion tr(L'ΣL), the sum of the targets' variances.

    It gives A-optimality if the targets are the parameters, and I-optimality if LL' is the mean of
    zz' over the gradients z of some predictions. `targets` is L, as (block, dimension, target).
    """

    targets: Array

    @classmethod
    def of(cls, targets: Array) -> "LCriterion":
        """Build the criterion with at most as many columns as dimensions, as only LL' matters."""
        return cls(triangular(targets.mT).mT if targets.shape[2] > targets.shape[1] else targets)

    def whitening(self, root: Array) -> WhiteningBasis:
        xp = namespace(root)
        whiten = invert(root)
        whitened_targets = matmul(whiten.mT, self.targets)
        if whitened_targets.shape[-1] == 1:
            basis, values = spanning(whitened_targets), xp.linalg.norm(whitened_targets, axis=-2)
        else:
            basis, values = lapack.left_singular(whitened_targets)
        weights = xp.pad(values**2, ((0, 0), (0, root.shape[-1] - values.shape[-1])))
        return WhiteningBasis(matmul(whiten, basis), xp.stack([weights, xp.ones_like(weights)]))

    def toward(self, whiten: Array) -> Array:
        return whiten.mT @ self.targets

    def value(self, root: Array) -> Array:
        return ((invert(root).mT @ self.targets) ** 2).sum()

    def steps(
        self, products: tuple[Array, ...], row_forms: tuple[Array, ...], sign: Array
    ) -> UpdateVectors:
        scale = 1 / namespace(row_forms).sqrt(1 + sign * row_forms[1])
        covariance_step = products[1] * scale
        return products[0] * scale - covariance_step * (
            sign / 2 * row_forms[0] * scale**2
        ), covariance_step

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
    """The D-criterion log det Σ, for all parameters. A row g gains log(1 + g'Σg)."""

    form_count = 1

    def whitening(self, root: Array) -> WhiteningBasis:
        return WhiteningBasis(invert(root), namespace(root).ones((1, *root.shape[:2]), root.dtype))

    def toward(self, whiten: Array) -> Array:
        return identity_like(whiten)

    def value(self, root: Array) -> Array:
        return -_log_det(root)

    def steps(
        self, products: tuple[Array, ...], row_forms: tuple[Array, ...], sign: Array
    ) -> UpdateVectors:
        return (products[0] / namespace(row_forms).sqrt(1 + sign * row_forms[0]),)

    def pair(self, steps: UpdateVectors) -> tuple[Array, Array]:
        return steps[0], steps[0] / 2


@pytree
@dataclass(frozen=True)
class DsCriterion(Criterion):
    """The Ds-criterion log det L'ΣL: D-optimality for the targets, with the rest as nuisances.

    A row g gains log(1 + g'Σg) - log(1 + g'Σₙg). `targets` is L, as (block, dimension, target). Its
    columns must be linearly independent, except that `whitening` ignores zero columns at the end.
    """

    targets: Array

    def whitening(self, root: Array) -> WhiteningBasis:
        xp = namespace(root)
        whiten = invert(root)
        basis = spanning(matmul(whiten.mT, self.targets))
        count = self.targets.any(axis=(0, 1)).sum()
        is_target = (xp.arange(root.shape[-1]) < count).astype(root.dtype)
        is_target = xp.broadcast_to(is_target, root.shape[:2])
        return WhiteningBasis(matmul(whiten, basis), xp.stack([is_target, 1 - is_target]))

    def toward(self, whiten: Array) -> Array:
        return lapack.qr(whiten.mT @ self.targets, "reduced")[0]

    def value(self, root: Array) -> Array:
        return _log_det(triangular(invert(root).mT @ self.targets))

    def steps(
        self, products: tuple[Array, ...], row_forms: tuple[Array, ...], sign: Array
    ) -> UpdateVectors:
        xp = namespace(row_forms)
        whole, nuisance = (
            xp.sqrt(1 + sign * (row_forms[0] + row_forms[1])),
            xp.sqrt(1 + sign * row_forms[1]),
        )
        nuisance_step = products[1] / nuisance
        # The update vector of Σ minus that of Σₙ, arranged to avoid cancellation if they are close.
        return (
            products[0] - nuisance_step * (sign * row_forms[0] / (whole + nuisance))
        ) / whole, nuisance_step

    def pair(self, steps: UpdateVectors) -> tuple[Array, Array]:
        return steps[0], steps[1] + steps[0] / 2


def project(vectors: Array, rows: Array) -> Array:
    """Compute the inner product of each vector with each row of each candidate.

    `einsum` would put the candidates first and then transpose, which costs more than the product.

    Args:
        vectors: as (block, vector, dimension).
        rows: as (candidate, block, row, dimension).

    Returns:
        The products, as (block, vector, row, candidate).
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
    """Return the trace of a quadratic form over rows and blocks, for each candidate."""
    return form[0, 0, 0] if form.shape[:2] == (1, 1) else diagonal(form).sum(axis=(0, 1))


def _outer(left: Array, right: Array) -> Array:
    """Sum outer products over the pick's rows, unrolled because XLA would not fuse a reduction."""
    return reduce(add, (left[:, q, :, None] * right[:, q, None] for q in range(left.shape[1])))


def _log_det(root: Array) -> Array:
    """Return log det R'R for a triangular R, summed over blocks."""
    xp = namespace(root)
    return 2 * xp.log(xp.abs(xp.diagonal(root, axis1=-2, axis2=-1))).sum()
