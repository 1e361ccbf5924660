"""The L-, D- and Ds-criteria, and the gain in each from labelling a candidate.

Let Σ be the parameters' covariance, L the targets' gradients and W = LL'. By the Woodbury identity,
a candidate with one row g has the score g'Ng / (1 + g'Dg), which determines its gain:

| criterion     | minimises    | N      | D  | gain           |
| `LCriterion`  | tr(L'ΣL)     | ΣWΣ    | Σ  | score          |
| `DCriterion`  | log det Σ    | Σ      | -  | log(1 + score) |
| `DsCriterion` | log det L'ΣL | Σ - Σₙ | Σₙ | log(1 + score) |

Here Σₙ = Σ - ΣL(L'ΣL)⁻¹L'Σ is the covariance that would remain if the targets were known, a Schur
complement. A pick changes N and D by matrices of low rank, which is what makes searches fast.

For candidates with rows G, `QuadraticForms` holds GNG' and, if there is a D, GDG'.
`UpdateVectors` holds the vectors of a pick's low-rank change, one array for each form. Multiplied
by G they have the axes (block, the pick's row, row, candidate).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import ClassVar, NamedTuple, Self, TypeAlias

import jax
import numpy as np

from fisheral.arrays import STATIC, identity_like, namespace, pytree
from fisheral.information.state import TIE, first_at_least
from fisheral.linalg import lapack, unrolled
from fisheral.linalg.elimination import (
    Form,
    Pivots,
    RowsLast,
    diagonal,
    eliminate_form,
    eliminate_rows,
)
from fisheral.linalg.factorization import compact, invert, join, spanning
from fisheral.linalg.unrolled import matmul
from fisheral.typing import (
    Array,
    Float,
    Index,
    InformationRoot,
    PerCandidate,
    Rows,
    Scalar,
    TableLike,
    TargetJacobian,
)

QuadraticForms: TypeAlias = tuple[Form, ...]
UpdateVectors: TypeAlias = tuple[Array, ...]
Rotated: TypeAlias = Float[Array, "block dimension row candidate"]
Whitening: TypeAlias = Float[Array, "block dimension dimension"]
Products: TypeAlias = tuple[Float[Array, "block dimension"], ...]
RowForms: TypeAlias = tuple[Float[Array, "block 1"], ...]


class WhiteningBasis(NamedTuple):
    """Coordinates in which Σ is the identity and N and D are diagonal.

    Attributes:
        whiten: H with HH' = Σ. A row g becomes H'g.
        weights: the diagonals of N and D.
    """

    whiten: Whitening
    weights: Float[Array, "form block dimension"]

    def rotate(self, rows: Rows) -> Rotated:
        """Express a pool's rows in this basis, and in its precision."""
        return project(self.whiten.mT, rows.astype(self.whiten.dtype, copy=False))

    def forms(self, rotated: Rotated) -> QuadraticForms:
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

    Attributes:
        form_count: the number of quadratic forms. With one, no pick can raise another's score.
        targets: the gradients L of what must be estimable, or `None` for all parameters.
        jointly: whether the columns of L matter only through their sum LL'.
    """

    form_count: ClassVar[int] = 2
    targets: TargetJacobian | None
    jointly: bool = False

    @abstractmethod
    def whitening(self, root: InformationRoot) -> WhiteningBasis:
        """Return the basis that diagonalises N and D at the information root `root`."""

    @abstractmethod
    def value(self, root: InformationRoot) -> Scalar:
        """Evaluate the criterion at the information root `root`. A pick lowers it by its gain."""

    @abstractmethod
    def update_vectors(
        self, products: Products, row_forms: RowForms, sign: Scalar
    ) -> UpdateVectors:
        """Compute the vectors of the Woodbury update for one row g.

        Args:
            products: Ng and Dg.
            row_forms: g'Ng and g'Dg.
            sign: 1 to add the row, or -1 to remove it.

        Returns:
            A vector for each form. `pair` turns them into the change of N, and the second vector v
            lowers D by sign·vv'.
        """

    @abstractmethod
    def pair(self, steps: UpdateVectors) -> tuple[Array, Array]:
        """Return vectors p and q such that the pick lowers N by pq' + qp'."""

    @abstractmethod
    def sensitivity_factor(self, whiten: Whitening) -> Float[Array, "block dimension _"]:
        """Return T such that N = HTT'H', given the whitening matrix H with Σ = HH'.

        The sensitivity function g'Ng, which is minus the criterion's derivative by the design
        weight of the row g, is then the squared norm of T'H'g.
        """

    def compact(self) -> Self:
        """Return the criterion in its smallest form, which serves only to score candidates."""
        return self

    def normalised(self, root: InformationRoot) -> tuple[Self, float]:
        """Rescale the criterion so that scores near `root` stay in the range of float32.

        Returns:
            The criterion, and the factor that converts its gains back to the original units.
        """
        return self, 1.0

    def precision(self, value: float, reference: float, rank: int) -> float:
        """Convert a value to the scale on which a ratio is an efficiency; higher is better.

        For a log determinant over `rank` dimensions, that is exp((reference - value) / rank). The
        `reference` cancels from a ratio, and only keeps the result in range.
        """
        return np.exp((reference - value) / rank)

    def value_at(self, precision: float, reference: float, rank: int) -> float:
        """Invert `precision`."""
        return reference - rank * np.log(precision)

    def relative_gain(self, value: float, rank: int) -> float:
        """Return the rise in the log precision for each unit by which the value falls."""
        return 1 / rank

    def hessian(self, covariance: Array, numerator: Array) -> Array:
        """Return the second derivative by the weights of rows g and h, given g'Σh and g'Nh."""
        return numerator * (2 * covariance - numerator)

    def least_value(self, root: InformationRoot, rows: int) -> float:
        """Bound the value after adding any `rows` rows from below, or return 0 if unknown."""
        return 0.0

    def tie_edge(self, score: Array, terms: int, width: float = -TIE) -> Array:
        """Return the score whose gain is 1 + `width` times the gain of `score`.

        By default that is the lowest score that still ties with `score`.
        """
        return self.score_of(self.gain(score, terms) * (1 + width), terms)

    def winner(self, scores: PerCandidate, terms: int) -> Index:
        """Return the lowest index among the candidates whose gains are within `TIE` of the best."""
        return first_at_least(scores, self.tie_edge(scores.max(), terms))

    def leverage(self, forms: QuadraticForms) -> PerCandidate:
        """Return each candidate's tr(GΣG'), its prediction variance in units of its noise."""
        return reduce(add, map(total, forms))

    def gain(self, score: Array, terms: int) -> Array:
        """Convert a score to the fall in the criterion. `terms` is blocks times rows."""
        return terms * namespace(score).log1p(score)

    def score_of(self, gain: Array, terms: int) -> Array:
        """Convert a fall in the criterion to a score, which inverts `gain`."""
        return namespace(gain).expm1(gain / terms)

    def advance(
        self, forms: QuadraticForms, steps: UpdateVectors, sign: Scalar = 1
    ) -> QuadraticForms:
        """Return the quadratic forms after a pick (`sign` 1) or a removal (-1)."""
        p, q = self.pair(steps)
        changes = (_outer(p, q) + _outer(q, p), *(_outer(a, a) for a in steps[1:]))
        return tuple(form - sign * change for form, change in zip(forms, changes, strict=True))

    def score(self, forms: QuadraticForms) -> PerCandidate:
        """Compute each candidate's score, an increasing function of its gain, from its forms.

        For one row it needs no logarithm. It never exceeds tr(GNG') / terms, on which the screening
        bound relies.
        """
        ratio = eliminate_form(forms[1], forms[0])[1] if forms[1:] else forms[0]
        return self._combine(self._form_terms(ratio))

    def exact_score(self, whitening: WhiteningBasis, rotated: Rotated) -> PerCandidate:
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

    def _form_terms(self, ratio: Form) -> Pivots:
        """Split the score into a term per block and row, given C⁻¹GNG'C⁻ᵀ with CC' = I + GDG'."""
        return eliminate_form(ratio, ratio)[0]

    def _row_terms(self, ratio: RowsLast) -> Pivots:
        """Compute the same terms as `_form_terms` from a square root of its argument."""
        return eliminate_rows(ratio, ratio)[0]

    def _combine(self, terms: Pivots) -> PerCandidate:
        """Return the score whose gain is the sum of the terms' gains."""
        if terms.shape[:2] == (1, 1):
            return terms[0, 0]
        return self.score_of(self.gain(terms, 1).mean(axis=(0, 1)), 1)


@pytree
@dataclass(frozen=True)
class LCriterion(Criterion):
    """The linear criterion tr(L'ΣL), the sum of the targets' variances.

    It gives A-optimality if the targets are the parameters, and I-optimality if LL' is the mean of
    zz' over the gradients z of some predictions.
    """

    targets: TargetJacobian
    jointly: bool = field(default=False, metadata=STATIC)

    def compact(self) -> Self:
        return type(self)(compact(self.targets.mT).mT)

    def normalised(self, root: InformationRoot) -> tuple[Self, float]:
        unit = float(self.value(root)) or 1.0
        return type(self)(self.targets / np.sqrt(unit)), unit

    def precision(self, value: float, reference: float, rank: int) -> float:
        return 1 / max(value, np.finfo(float).tiny)

    def value_at(self, precision: float, reference: float, rank: int) -> float:
        return 1 / precision

    def relative_gain(self, value: float, rank: int) -> float:
        return 1 / (value or 1.0)

    def hessian(self, covariance: Array, numerator: Array) -> Array:
        return 2 * numerator * covariance

    def least_value(self, root: InformationRoot, rows: int) -> float:
        """k rows can remove at most the k largest eigenvalues of the targets' covariance."""
        singular_values = np.linalg.svd(invert(root).mT @ self.targets, compute_uv=False)
        return float(np.square(singular_values[:, rows:]).sum())

    def whitening(self, root: InformationRoot) -> WhiteningBasis:
        xp = namespace(root)
        whiten = invert(root)
        whitened_targets = matmul(whiten.mT, self.targets)
        if whitened_targets.shape[-1] == 1:
            basis, values = spanning(whitened_targets), xp.linalg.norm(whitened_targets, axis=-2)
        else:
            basis, values, _ = lapack.svd(whitened_targets)
        weights = xp.pad(values**2, ((0, 0), (0, root.shape[-1] - values.shape[-1])))
        return WhiteningBasis(matmul(whiten, basis), xp.stack([weights, xp.ones_like(weights)]))

    def sensitivity_factor(self, whiten: Whitening) -> Float[Array, "block dimension _"]:
        return whiten.mT @ self.targets

    def value(self, root: InformationRoot) -> Scalar:
        return ((invert(root).mT @ self.targets) ** 2).sum()

    def update_vectors(
        self, products: Products, row_forms: RowForms, sign: Scalar
    ) -> UpdateVectors:
        scale = 1 / namespace(row_forms).sqrt(1 + sign * row_forms[1])
        covariance_step = products[1] * scale
        correction = covariance_step * (sign / 2 * row_forms[0] * scale**2)
        return products[0] * scale - correction, covariance_step

    def pair(self, steps: UpdateVectors) -> tuple[Array, Array]:
        return steps[0], steps[1]

    def leverage(self, forms: QuadraticForms) -> PerCandidate:
        return total(forms[1])

    def gain(self, score: Array, terms: int) -> Array:
        return terms * score

    def score_of(self, gain: Array, terms: int) -> Array:
        return gain / terms

    def _form_terms(self, ratio: Form) -> Pivots:
        return namespace(ratio).maximum(diagonal(ratio), 0)

    def _row_terms(self, ratio: RowsLast) -> Pivots:
        return (ratio**2).sum(axis=2)


@pytree
@dataclass(frozen=True)
class DCriterion(Criterion):
    """The D-criterion log det Σ, for all parameters. A row g gains log(1 + g'Σg)."""

    form_count = 1
    targets = None

    def whitening(self, root: InformationRoot) -> WhiteningBasis:
        return WhiteningBasis(invert(root), namespace(root).ones((1, *root.shape[:2]), root.dtype))

    def sensitivity_factor(self, whiten: Whitening) -> Float[Array, "block dimension _"]:
        return identity_like(whiten)

    def value(self, root: InformationRoot) -> Scalar:
        return -_log_det(root)

    def update_vectors(
        self, products: Products, row_forms: RowForms, sign: Scalar
    ) -> UpdateVectors:
        return (products[0] / namespace(row_forms).sqrt(1 + sign * row_forms[0]),)

    def pair(self, steps: UpdateVectors) -> tuple[Array, Array]:
        return steps[0], steps[0] / 2


@pytree
@dataclass(frozen=True)
class DsCriterion(Criterion):
    """The Ds-criterion log det L'ΣL: D-optimality for the targets, with the rest as nuisances.

    A row g gains log(1 + g'Σg) - log(1 + g'Σₙg). The columns of L must be linearly independent,
    except for zero columns at the end, which are ignored.
    """

    targets: TargetJacobian

    def whitening(self, root: InformationRoot) -> WhiteningBasis:
        xp = namespace(root)
        whiten = invert(root)
        basis = spanning(matmul(whiten.mT, self.targets))
        count = self.targets.any(axis=(0, 1)).sum()
        is_target = (xp.arange(root.shape[-1]) < count).astype(root.dtype)
        is_target = xp.broadcast_to(is_target, root.shape[:2])
        return WhiteningBasis(matmul(whiten, basis), xp.stack([is_target, 1 - is_target]))

    def sensitivity_factor(self, whiten: Whitening) -> Float[Array, "block dimension _"]:
        return lapack.qr_basis(whiten.mT @ self.targets, "reduced")

    def value(self, root: InformationRoot) -> Scalar:
        factor, unused = invert(root).mT @ self.targets, ~self.targets.any(axis=1, keepdims=True)
        filler = namespace(factor).eye(factor.shape[2], dtype=factor.dtype)[None] * unused
        return _log_det(join(factor, filler))

    def update_vectors(
        self, products: Products, row_forms: RowForms, sign: Scalar
    ) -> UpdateVectors:
        xp = namespace(row_forms)
        whole = xp.sqrt(1 + sign * (row_forms[0] + row_forms[1]))
        nuisance = xp.sqrt(1 + sign * row_forms[1])
        nuisance_step = products[1] / nuisance
        # The update vector of Σ minus that of Σₙ, arranged to avoid cancellation if they are close.
        correction = nuisance_step * (sign * row_forms[0] / (whole + nuisance))
        return (products[0] - correction) / whole, nuisance_step

    def pair(self, steps: UpdateVectors) -> tuple[Array, Array]:
        return steps[0], steps[1] + steps[0] / 2


class ICriterion(NamedTuple):
    """The mean variance of the predictions at `points`, or with `None` over the pool.

    It only names the criterion. How it is computed depends on the source: from information rows it
    becomes an `LCriterion`, and a Gaussian process uses its covariance with the points.
    """

    points: TableLike = None


def project(
    vectors: Float[Array, "block vector dimension"], rows: Rows
) -> Float[Array, "block vector row candidate"]:
    """Compute the inner product of each vector with each row of each candidate.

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


def total(form: Form) -> PerCandidate:
    """Return the trace of a quadratic form over rows and blocks, for each candidate."""
    return form[0, 0, 0] if form.shape[:2] == (1, 1) else diagonal(form).sum(axis=(0, 1))


def deletion_losses(forms: QuadraticForms) -> PerCandidate:
    """Compute tr((I - GΣG')⁻¹ GΣWΣG'), the rise in tr(WΣ) without each member of a design.

    This is the Woodbury downdate. `forms` holds GΣWΣG' and GΣG', where Σ includes the member. One
    that alone determines a direction has leverage 1, and gets a huge finite loss.
    """
    xp = namespace(forms)
    numerator, denominator = (xp.moveaxis(form, -1, 0) for form in forms)
    if denominator.shape[-1] == 1:
        numerators, leverages = numerator[..., 0], denominator[..., 0]
    else:
        leverages, directions = lapack.eigh(denominator)
        numerators = (directions * (numerator @ directions)).sum(axis=-2)
    return (numerators / xp.maximum(1 - leverages, xp.finfo(numerators.dtype).eps)).sum(axis=(1, 2))


def _outer(left: Array, right: Array) -> Form:
    """Sum outer products over the pick's rows, unrolled because XLA would not fuse a reduction."""
    return reduce(add, (left[:, q, :, None] * right[:, q, None] for q in range(left.shape[1])))


def _log_det(root: InformationRoot) -> Scalar:
    """Return log det R'R for a triangular R, summed over blocks."""
    xp = namespace(root)
    return 2 * xp.log(xp.abs(xp.diagonal(root, axis1=-2, axis2=-1))).sum()
