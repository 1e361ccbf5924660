"""Sources whose candidates have information rows of a fixed length: all but a Gaussian process."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from fisheral.arrays import parts, precision
from fisheral.errors import Argument, InputError
from fisheral.information.criteria import deletion_losses, project
from fisheral.linalg.factorization import Inverse, qr_update, rank_tolerance
from fisheral.observations.candidates import Candidates
from fisheral.observations.observation_model import ObservationModel
from fisheral.observations.response import Response
from fisheral.observations.x_errors import effective, x_slopes, x_variances
from fisheral.pools.averaging import average_root
from fisheral.pools.pool import Pool
from fisheral.runtime.devices import check_memory
from fisheral.sources.base import Source
from fisheral.sources.targets import Target
from fisheral.typing import (
    Array,
    Bool,
    Float,
    InformationRoot,
    PerRow,
    TableLike,
)

MOST_DIMENSIONS = 8192


def check_dimensions(count: int, what: str) -> None:
    """Refuse a covariance that would take hours to factor. `what` names its dimensions."""
    if count > MOST_DIMENSIONS:
        raise InputError(
            f"There are {count:,} {what}, and the limit is {MOST_DIMENSIONS:,}: one covariance "
            f"would take {8 * count**2 / 1e9:.1f} GB. Freeze some, or project to fewer."
        )


def check_rows_fit(shape: tuple[int, ...], count: int) -> None:
    """Refuse if `count` examples' rows and their covariances would not fit into the host's memory.

    `shape` is that of one example's rows, (block, row, dimension).
    """
    blocks, height, width = shape
    check_memory(
        8 * blocks * width * (6 * width + 2 * height * count),
        f"It holds {count:,} rows of {blocks * height * width:,} numbers, and {blocks} "
        f"covariance(s) of {width:,} dimensions. Use fewer rows, outputs or parameters.",
        on_device=False,
    )


class Seen(NamedTuple):
    """The examples that are labelled or ordered, for strategies that keep away from them.

    Attributes:
        factors: their information factors.
        noise: the standard deviation that divides each row.
        mask: false for the examples that are padding.
    """

    factors: Float[Array, "example block row dimension"]
    noise: Float[Array, "example block row"]
    mask: Bool[Array, " example"]

    @classmethod
    def of(cls, candidates: Candidates) -> "Seen":
        factors, noise = candidates.collect("factors"), candidates.collect("noise")
        return cls(factors, noise, np.ones(candidates.size, bool))

    def joined(self, earlier: "Seen | None") -> "Seen":
        """Append these examples to the `earlier` ones, if there are any."""
        return (
            self if earlier is None else Seen(*map(np.concatenate, zip(earlier, self, strict=True)))
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class DenseSource(Source):
    """A source of finite dimension. A subclass defines `response` and `read`.

    Attributes:
        root: the factor of the information so far. `None` stands for the identity.
        seen: the rows behind that information.
    """

    root: InformationRoot | None = None
    seen: Seen | None = field(default=None, repr=False)

    @property
    @abstractmethod
    def response(self) -> Response:
        """The pure function from one candidate to its prediction and information factors."""

    @abstractmethod
    def read(
        self, x: TableLike, name: str, dtype: np.dtype | None = None
    ) -> tuple[Self, Candidates]:
        """Check a user's table, and prepare its rows for measurement.

        Args:
            x: the table.
            name: what error messages call it.
            dtype: the precision to compute in. By default the source chooses it.

        Returns:
            The source, which now knows the codes of the table's text values, and the rows as
            candidates whose measurement errors are not yet attached.
        """

    @property
    def needs_x_errors(self) -> bool:
        """Whether the labelled rows had errors on x, so that candidates must have them too."""
        return False

    def point_estimate(self) -> ObservationModel:
        """The model at one set of parameters, whose derivatives propagate errors on x."""
        raise InputError(f"x_error needs a fit or a posterior; got {type(self).__name__}.")

    def calibrated(
        self, target: Target, variances: Float[np.ndarray, "... target"]
    ) -> Float[np.ndarray, "... target"]:
        """Adjust the targets' variances that the information predicts. By default they are kept."""
        return variances

    def check_slopes(self, candidates: Candidates) -> None:
        """Refuse a model whose gradients at these rows miss some of its parameters' effects."""

    def describe(self, dimensions: Bool[Array, " dimension"]) -> str:
        """Name the dimensions that a mask marks, for a message."""
        return f"columns {np.flatnonzero(dimensions).tolist()}"

    def rank_tolerance(self, dtype: np.dtype) -> float:
        """The relative singular value under which a direction is not estimable.

        `dtype` is the precision in which the rows of the information were computed.
        """
        return rank_tolerance(np.float64)

    def information(self, shape: tuple[int, ...]) -> InformationRoot:
        """Return `root`, or the identity, checked against rows of shape (block, row, dimension)."""
        blocks, _, width = shape
        if self.root is None:
            return np.broadcast_to(np.eye(width), (blocks, width, width))
        if self.root.shape != (blocks, width, width):
            raise InputError(
                f"The candidates have {blocks} block(s) of {width} columns, but the source has "
                f"{self.root.shape[0]} of {self.root.shape[2]}."
            )
        return self.root

    def candidates(
        self,
        x: TableLike,
        error: PerRow,
        name: str,
        dtype: np.dtype | None = None,
        x_error: PerRow = None,
    ) -> tuple[Self, Candidates]:
        """`read` a table, and attach each row's error, including what `x_error` adds to it."""
        self.require_errors(error, name)
        if x_error is None and self.needs_x_errors:
            raise InputError(
                f"The labelled rows had errors on x, so {name} needs them too. Pass ",
                Argument("x_error"),
                ", with 0 if it has none.",
            )
        source, candidates = self.read(x, name, dtype)
        candidates = candidates.with_error(error, x)
        if x_error is not None:
            point, variances = source.point_estimate(), x_variances(x_error, x, candidates)
            candidates = effective(candidates, variances, *x_slopes(point, candidates, variances))
        return source, candidates

    def factors(self, x: TableLike) -> Float[np.ndarray, "example block row dimension"]:
        """Return each example's factor rows z.

        For a fit these are the gradients of f times the root of the likelihood's Fisher weight.
        """
        return self.read(x, "x")[1].collect("factors")

    def influence(self, points: TableLike = None) -> Float[np.ndarray, " example"]:
        """Return the rise in the predictions' mean variance without each labelled row (Eq. 5).

        Rows that `condition` added come last. One that alone fixes a direction gets infinity.

        Args:
            points: where predictions matter. By default, at the labelled rows.
        """
        if self.seen is None:
            return np.empty(0)
        factors, noise = (np.asarray(part)[np.asarray(self.seen.mask)] for part in self.seen[:2])
        with precision():
            where = (
                Pool.of(factors)
                if points is None
                else self.read(points, "points")[1].pool("factors")
            )
            targets = average_root(where).mT
        root = np.asarray(self.information(factors.shape[1:]), np.float64)
        whiten = Inverse.of(root, self.rank_tolerance(factors.dtype)).whiten
        projections, pieces = ((whiten @ whiten.mT @ targets).mT, whiten.mT), []
        for part in parts(factors / noise[..., None], Pool.of(factors).shortlist_size):
            rotated = (project(vectors, part) for vectors in projections)
            forms = tuple(np.einsum("bvrc,bvsc->brsc", each, each) for each in rotated)
            pieces.append(deletion_losses(forms))
        rises, mean_variance = np.concatenate(pieces), ((whiten.mT @ targets) ** 2).sum()
        return self.block_weight * np.where(rises > 1e6 * mean_variance, np.inf, rises)

    def condition(self, x: TableLike, error: PerRow = None, x_error: PerRow = None) -> Self:
        source, candidates = self.candidates(x, error, "x", None, x_error)
        return source.with_pending(candidates)

    def with_pending(self, candidates: Candidates) -> Self:
        """`condition` on candidates that are already checked, by a QR update of the root."""
        pool = candidates.pool("rows")
        root = self.information(pool.shape)
        for chunk in pool.chunks():
            root = qr_update(root, np.asarray(chunk.rows)[: chunk.used])
        return replace(self, root=root, seen=Seen.of(candidates).joined(self.seen))
