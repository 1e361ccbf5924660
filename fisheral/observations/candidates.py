"""A checked table of candidates, whose measurements are computed in compiled chunks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import precision
from fisheral.errors import InputError, Row
from fisheral.models.binding import DOUBLE, bind
from fisheral.models.codes import check_complete
from fisheral.models.model import Model
from fisheral.models.parameters import Layout
from fisheral.observations.response import Errors, Measurement, Response
from fisheral.pools.pool import Places, Pool, read_ahead, slices
from fisheral.runtime.devices import Devices
from fisheral.runtime.tuning import tuning
from fisheral.tables.columns import Columns, blocks, first_row, numbers, rows_of
from fisheral.tables.spool import spooled
from fisheral.typing import Array, Bool, Float, PerRow, Positions, PyTree, Real, TableLike

Part: TypeAlias = Literal["rows", "factors", "gradient", "mean", "noise"]

PartOfChunk: TypeAlias = Callable[[Measurement], Float[Array, "candidate ..."]]
"""A function that computes one array from the measurements of a chunk of candidates."""

Tree = TypeVar("Tree")

_CHUNK_NUMBERS = 2**18


@dataclass(frozen=True)
class Candidates:
    """The rows of a table, with their errors and the response that measures them.

    Attributes:
        response: the function from one row to its `Measurement`.
        columns: the rows that this process holds.
        dtype: the precision in which the response runs.
        error_shape: the shape of one row's errors, or `None` if the likelihood takes none.
        plain: whether the information factors equal the gradient of the mean.
        error: the known standard deviations, as one number or with one entry per row.
        devices: the devices among which the rows are divided.
        place: if other processes hold some rows, the position of this process's first row and the
            number of rows in all.
    """

    response: Response
    columns: Columns
    dtype: np.dtype
    error_shape: tuple[int, ...] | None
    plain: bool
    error: Float[np.ndarray, "..."] = field(default_factory=lambda: np.zeros(()))
    devices: Devices = field(default_factory=Devices)
    place: tuple[int, int] | None = None

    @property
    def size(self) -> int:
        """The number of candidates in all processes together."""
        return self.columns.size if self.place is None else self.place[1]

    @property
    def own(self) -> range:
        """The positions, in the whole table, of the rows that this process holds."""
        start = 0 if self.place is None else self.place[0]
        return range(start, start + self.columns.size)

    def with_error(self, error: PerRow, x: TableLike) -> "Candidates":
        """Attach `error`: a number, an array, a column's name or a function of one row of x."""
        if error is None:
            return self
        table = replace(Columns.of(x, self.columns.name), levels=self.columns.levels)
        return replace(self, error=checked_errors(error, table, self.error_shape))

    def subset(self, positions: Positions) -> "Candidates":
        """Return the candidates at these positions, with a copy of them in every process."""
        arrays = [*self.columns.leaves, *[self.error] * bool(self.error.ndim)]
        rows = self.devices.fetch(
            positions, self.own, lambda held: [array[held - self.own.start] for array in arrays]
        )
        error = rows.pop() if self.error.ndim else self.error
        columns = replace(self.columns, leaves=tuple(rows))
        return replace(self, columns=columns, error=error, devices=Devices(), place=None)

    def whole(self) -> "Candidates":
        """Gather the rows of all processes, for a strategy that needs them all at once."""
        return self if self.place is None else self.subset(np.arange(self.size))

    def example(self) -> PyTree:
        """One row of x."""
        return self.columns.example(0)

    @cached_property
    def shapes(self) -> Measurement:
        """The shapes and types of one candidate's measurement, with a leading axis of length 1."""
        with precision(self.dtype):
            return _measure_all.eval_shape(self._response, *self.inputs(slice(0, 1), 1))

    def pool(self, part: Part, cache: bool = False) -> Pool:
        """Return one part of the measurements as a `Pool`, which computes it chunk by chunk.

        The pool's rows have the axes (candidate, block, row, dimension).
        """
        array = getattr(self.shapes, "factors" if part == "rows" else part)
        _, blocks, height, width = array.shape
        shape = blocks, min(height, width) if part == "rows" else height, width
        launch = partial(self._launch, Reader(part))
        return Pool(launch, self.size, shape, self.dtype, self.own, self.devices, cache)

    def collect(self, reader: Part | PartOfChunk) -> Float[np.ndarray, "candidate ..."]:
        """Compute a part of every candidate's measurement, as one array on the host.

        Args:
            reader: the part's name, or a function of a chunk's `Measurement`. A function must
                itself be a pytree, since it is passed through `jit`.
        """
        launch = partial(self._launch, Reader(reader) if isinstance(reader, str) else reader)
        numbers_read = sum(leaf[:1].size for leaf in self.columns.leaves if leaf.strides[0])
        width, count = max(numbers_read, math.prod(self.shapes.gradient.shape)), self.devices.count
        size = count * chunk_size(len(self.own) // count, width)

        def collect_local() -> Float[np.ndarray, "candidate ..."]:
            result, start = np.empty(0), 0
            for chunk in read_ahead(launch, slices(self.own, size), size, self.devices):
                part = np.asarray(chunk.rows)[: chunk.used]
                if not start:
                    result = np.empty((len(self.own), *part.shape[1:]), part.dtype)
                result[start : (start := start + chunk.used)] = part
            return result

        return self.devices.joined(collect_local)

    def each_row(
        self,
        function: Callable[..., Tree],
        response: Response,
        columns: tuple[object, ...],
        size: int,
    ) -> Tree:
        """Evaluate `function(response, x, error, *entries)` for each row, as float64 on the host.

        Args:
            function: a pure function of one row, which returns a pytree.
            response: its first argument, which is the same for all rows.
            columns: pytrees of arrays with an entry for each row.
            size: how many rows to evaluate at once. The last chunk is padded to that size, so that
                more rows need no new compilation.
        """
        response = cast(response, self.dtype)

        def chunk(which: Places) -> Tree:
            entries = jax.tree.map(lambda a: rows_of(a, which, size).astype(self.dtype), columns)
            return map_rows(function, response, *self.inputs(which, size), *entries)

        with precision(self.dtype):
            chunks = map(chunk, slices(range(self.size), size))
            return jax.tree.map(
                lambda *parts: np.concatenate(parts, dtype=np.float64)[: self.size], *chunks
            )

    def inputs(self, which: Places, size: int) -> tuple[PyTree, Float[np.ndarray, "..."]]:
        """Return x and the errors for some rows of `columns`, padded to `size` rows."""
        return self.columns.take(which, size), rows_of(self.error, which, size).astype(
            self.dtype, copy=False
        )

    @cached_property
    def _response(self) -> Response:
        with precision(self.dtype):
            return jax.device_put(cast(self.response, self.dtype))

    @cached_property
    def _copies(self) -> Response:
        with precision(self.dtype):
            return self.devices.copy(self._response)

    def _local(self, which: Places) -> Places:
        """Convert positions in the whole table to positions in `columns`."""
        start = self.own.start
        if isinstance(which, slice):
            return slice(which.start - start, which.stop - start)
        return which - start

    def _launch(
        self, reader: PartOfChunk, which: Places, size: int, devices: Devices
    ) -> Callable[[], Float[Array, "candidate ..."]]:
        """Start to compute a chunk, and return a function that waits for it and checks it."""
        which = self._local(which)
        response = self._copies if devices.mesh else self._response
        with precision(self.dtype):
            result, checksums = _measure(devices, response, reader, *self.inputs(which, size))

        def checked() -> Float[jax.Array, "candidate ..."]:
            if not np.isfinite(checksums).all():
                with precision(self.dtype):
                    self._raise_for_bad_row(result, which, size)
            return result

        return checked

    def _raise_for_bad_row(
        self, result: Float[jax.Array, "candidate ..."], which: Places, size: int
    ) -> None:
        """Raise an error naming the first non-finite row, unless only the checksum overflowed."""
        measurement = jax.tree.map(
            np.asarray, _measure_all(self._response, *self.inputs(which, size))
        )
        positions = range(self.columns.size)[which] if isinstance(which, slice) else which
        overflows = ~np.isfinite(np.asarray(result))
        exact = ~(measurement.noise > 0) & overflows.any()
        refuse_rows(
            (
                ~np.isfinite(measurement.mean),
                "The model's prediction is not finite at ",
                ". Drop that row or change the model.",
            ),
            (
                ~np.isfinite(measurement.gradient),
                "The model's gradient is not finite at ",
                f". {GRADIENT_ADVICE}",
            ),
            (exact, *ZERO_NOISE),
            (overflows, "The information overflows at ", ". Rescale it, or use dtype=float64."),
            table=self.columns.name,
            positions=positions,
        )


GRADIENT_ADVICE = (
    "A root, logarithm or division at zero does this, even in a branch that jnp.where does not "
    "take."
)
ZERO_NOISE = (
    "The error and the scatter are both zero at ",
    ", so its label would hold infinite information. Give it an error, or set a scatter.",
)


def refuse_rows(
    *checks: tuple[Bool[Array, "example ..."], str, str],
    table: str | None,
    positions: range | Positions | None = None,
) -> None:
    """Raise an error that names the first row at fault, for the first check that finds one.

    Args:
        checks: each is a mask of the faults, and the message before and after the row's number.
        table: the table's name.
        positions: where the masks' rows lie in that table.
    """
    for faults, before, after in checks:
        if faults.any():
            row = first_row(faults) if positions is None else int(positions[first_row(faults)])
            raise InputError(before, Row(row, table), after)


def zero_noise_error(exact: Bool[Array, "example ..."], name: str) -> InputError:
    """Build the error for the first row that `exact` marks in the table called `name`."""
    return InputError(ZERO_NOISE[0], Row(first_row(np.asarray(exact)), name), ZERO_NOISE[1])


@jax.tree_util.register_static
@dataclass(frozen=True)
class Reader:
    """Selects one part of a `Measurement`. It is static under `jit`."""

    part: Part

    def __call__(self, measurement: Measurement) -> Float[Array, "candidate ..."]:
        return getattr(measurement, self.part)


@jax.jit(static_argnums=0)
def _measure(
    devices: Devices,
    response: Response,
    reader: PartOfChunk,
    x: PyTree,
    error: Errors,
) -> tuple[Float[Array, "candidate ..."], Float[Array, " device"]]:
    """Apply `reader` to a chunk's measurements, with sums that reveal any non-finite value."""

    def shard(
        response: Response, reader: PartOfChunk, x: PyTree, error: Errors
    ) -> tuple[Float[Array, "candidate ..."], Float[Array, "1"]]:
        measurement = response.over(x, error)
        result = reader(measurement)
        # A row that may be picked needs a prediction too; a score needs only the gradient.
        checksum = result.sum() + (measurement.mean.sum() if reader == Reader("rows") else 0)
        return result, checksum[None]

    axes = None, None, 0, 0 if error.ndim else None
    return devices.split(shard, axes, 0)(response, reader, x, error)


_measure_all = jax.jit(lambda response, x, error: response.over(x, error))


@jax.jit(static_argnums=0)
def map_rows(
    function: Callable[..., Tree], response: Response, x: PyTree, error: Errors, *columns: object
) -> Tree:
    """Evaluate `function(response, x, error, *columns)` for each row, as one compiled program."""
    axes = 0, 0 if error.ndim else None, *(0 for _ in columns)
    return jax.vmap(partial(function, response), axes)(x, error, *columns)


def cast(tree: Tree, dtype: np.dtype) -> Tree:
    """Return the tree with every leaf as a NumPy array, and its floats in `dtype`."""
    arrays = jax.tree.map(np.asarray, tree)
    return jax.tree.map(
        lambda array: array.astype(dtype) if array.dtype.kind == "f" else array, arrays
    )


def chunk_size(rows: int, width: int, small: int = 4096) -> int:
    """Choose how many of a table's `rows` to compute at once, if each has `width` numbers.

    There are only a few possible sizes, so a table that grows or shrinks keeps its compiled code. A
    table that fits into one chunk gets a size of at most `small`.
    """
    large = 2 ** int(np.log2(max(16, _CHUNK_NUMBERS // width)))
    if rows > (largest := tuning().work_per_call * large):
        return largest
    return large if rows > large else min(small, large)


def checked_errors(
    error: PerRow, table: Columns, shape: tuple[int, ...] | None
) -> Float[np.ndarray, "..."]:
    """Resolve and check a user's `error` argument, for a label of this `shape`.

    Returns:
        Standard deviations of the shape (), (example,) or (example, *shape).
    """
    if shape is None:
        raise InputError("This likelihood has no measurement error, so it takes no error argument.")
    values = per_row(error, table, "error")
    if values.ndim and values.shape == shape != (table.size,):
        values = np.broadcast_to(values, (table.size, *shape))
    if values.ndim and len(values) != table.size:
        raise InputError(f"error has {len(values)} rows but {table.name} has {table.size}.")
    if values.shape[1:] == shape[:-1] != () and shape[-1] == 2:  # both parts of complex outputs
        values = np.broadcast_to(values[..., None], (table.size, *shape))
    if math.prod(values.shape[1:]) == 1:
        values = values.reshape(values.shape[:1])
    elif values.shape[1:] != shape:
        raise InputError(f"error has the shape {values.shape}; expected {(table.size, *shape)}.")
    if any(block.min() < 0 for _, block in blocks(np.atleast_1d(values))):
        row = first_row(values < 0)
        raise InputError(
            "error is negative at ",
            Row(row),
            f": {np.atleast_1d(values)[row]}. It is a standard deviation.",
        )
    return values


def per_row(value: PerRow, table: Columns, name: str) -> Float[np.ndarray, "..."]:
    """Resolve a number, an array, a column's name or a function of one row into finite numbers."""
    if isinstance(value, str):
        return numbers(table.column(value), f"{name} column {value!r}")
    if callable(value):
        layout, no_parameters = Layout.of(0.0)
        bound = bind(
            Model.of(lambda _, x: value(x), layout),
            no_parameters,
            table,
            table.levels,
            DOUBLE,
            role=f"The {name} function",
        )
        check_complete(
            bound.model,
            no_parameters.astype(bound.dtype),
            table,
            bound.columns,
            table.levels,
            f"the {name} function",
        )
        size = chunk_size(table.size, sum(leaf[:1].size for leaf in bound.columns.leaves))
        with precision(bound.dtype):
            values = spooled(
                np.asarray(_values(bound.model, bound.columns.take(which, size)))
                for which in slices(range(table.size), size)
            )
        return numbers(values[: table.size], name)
    return numbers(value, name)


@jax.jit(static_argnums=0)
def _values(model: Model, x: PyTree) -> Real[Array, "candidate ..."]:
    return jax.vmap(lambda row: model(jnp.zeros(1), row))(x)
