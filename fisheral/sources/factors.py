"""The source for a pool that is already an array of information factors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import jax.numpy as jnp
import numpy as np

from fisheral.arrays import pytree
from fisheral.errors import InputError
from fisheral.models.binding import DOUBLE, SINGLE, is_single
from fisheral.observations.candidates import Candidates, Part
from fisheral.observations.likelihoods.base import check_spread
from fisheral.observations.response import Error, Measurement, Response
from fisheral.pools.pool import Places, Pool
from fisheral.runtime.devices import Devices
from fisheral.sources.dense import DenseSource, check_dimensions, check_rows_fit
from fisheral.tables.columns import Columns, is_text, numbers
from fisheral.typing import Array, InformationRoot, Scalar, TableLike


@pytree
@dataclass(frozen=True, eq=False)
class Factors(DenseSource):
    """The pool is itself Z, and the covariance of its predictions is ZZ'.

    Z is (candidate, dimension), (candidate, row, dimension) for a label of several outputs, or
    (candidate, block, row, dimension) for independent blocks.

    Args:
        scatter: the standard deviation of a label's noise, on top of its `error`.
    """

    scatter: Scalar = 1.0
    root: InformationRoot | None = field(default=None, kw_only=True, repr=False)

    @property
    def response(self) -> Response:
        return _Given(1.0 * self.scatter)

    def read(
        self, x: TableLike, name: str, dtype: np.dtype | None = None
    ) -> tuple[Self, Candidates]:
        check_spread(self.scatter, "scatter")
        if np.ndim(self.scatter):
            raise InputError(
                "Factors takes one scatter; give noise that differs between rows as error."
            )
        columns = Columns.of(x if not hasattr(x, "columns") else np.asarray(x), name)
        columns.require_rows()
        shape = columns.first_rows()[0].shape
        if (
            columns.keys != ("",)
            or not 2 <= len(shape) <= 4
            or 0 in shape
            or is_text(columns.first_rows()[0])
        ):
            raise InputError(
                f"For Factors, {name} must be one array of numbers: (candidate, [block,] [row,] "
                "dimension)."
            )
        check_dimensions(shape[-1], f"columns in {name}")
        check_rows_fit((1, 1, *shape[1:])[-3:], 1024)
        array = numbers(columns.leaves[0], name)
        if dtype is None:
            dtype = SINGLE if is_single(array) else DOUBLE
        columns = Columns(name, columns.structure, columns.keys, (array,), (dtype,))
        return self, _GivenCandidates(self.response, columns, dtype, array.shape[1:-1], plain=True)


class _GivenCandidates(Candidates):
    """Candidates whose rows are computed on the host if they all have the same noise.

    Such rows need at most one division, and nothing is compiled or sent to the device and back.
    That makes 768 picks of 10⁶ × 63 from 1.2 to 1.6 times as fast on a CPU, which the lead of 100
    times over bmdal_reg needs, and takes a small pool's first call from tenths of a second to
    milliseconds.
    """

    def pool(self, part: Part, cache: bool = False) -> Pool:
        return replace(super().pool(part, cache), compiles=self._noise is None)

    @cached_property
    def _noise(self) -> np.floating | None:
        """The noise that all rows share, or `None` if the rows must be computed on the device."""
        noise = np.hypot(self.response.scatter, self.error) if not self.error.ndim else 0  # type: ignore[attr-defined]
        height, width = self.shapes.factors.shape[2:]
        return self.dtype.type(noise) if 1e-12 < noise < 1e12 and height <= width else None

    def _launch(
        self, reader: Callable[[Measurement], Array], which: Places, size: int, devices: Devices
    ) -> Callable[[], Array]:
        part = getattr(reader, "part", "")
        if self._noise is None or part not in ("rows", "factors", "gradient"):
            return super()._launch(reader, which, size, devices)
        factors = self.columns.take(self._local(which), size)
        factors = factors.reshape(size, *self.shapes.factors.shape[1:])
        rows = factors / self._noise if part == "rows" and self._noise != 1 else factors
        return lambda: rows


@pytree
@dataclass(frozen=True)
class _Given(Response):
    """The response that takes a candidate as its own factors, and predicts 0."""

    scatter: Scalar

    def __call__(self, x: Array, error: Error) -> Measurement:
        factors = x.reshape((1,) * (3 - x.ndim) + x.shape)
        noise = jnp.broadcast_to(jnp.hypot(self.scatter, error), factors.shape[:2])
        return Measurement(factors, noise, mean=jnp.zeros_like(noise), gradient=factors)
