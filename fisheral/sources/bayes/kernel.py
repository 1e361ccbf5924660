"""A user's kernel and mean function, joined to the columns that they read."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree, parts, precision
from fisheral.errors import InputError
from fisheral.models.binding import DOUBLE, bind
from fisheral.models.inputs import Inputs, Leaf, Leaves
from fisheral.models.model import Model
from fisheral.models.parameters import Layout
from fisheral.models.pinning import pinned
from fisheral.models.witness import require_same
from fisheral.search.ranking import evenly_spaced
from fisheral.tables.columns import Columns


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kernel:
    """Kernels of equal `identity` share compiled code. One that is not `traceable` runs in NumPy.

    Attributes:
        layout: that of the hyperparameters, or `None` if the kernel is fixed.
        singular: whether autodiff may give NaN, as for a norm at distance 0.
        witness: some hyperparameters and labelled rows, and what it computed for those at first.
    """

    inputs: Inputs
    layout: Layout | None
    identity: Any
    traceable: bool
    function: Any = field(compare=False)
    mean_function: Any = field(compare=False)
    singular: bool = False
    witness: tuple[np.ndarray, Leaves, np.ndarray] | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        function: Any,
        mean: Any,
        layout: Layout | None,
        values: np.ndarray,
        x: Any,
        aside: tuple[Any, ...],
    ) -> "Kernel":
        """Try the table as it is, then a data frame as a matrix, then the same in NumPy."""
        if not callable(function):
            raise InputError(f"kernel must be a function kernel(x1, x2); got {function!r}.")
        table = Columns.of(x, "x")
        table.require_rows()
        forms: list[Callable[[], Inputs]] = [lambda: _as_given(table)]
        if hasattr(x, "columns"):
            forms.append(lambda: Inputs.as_matrix(x, DOUBLE, aside))
        failure: BaseException | None = None
        for traceable in (True, False) if layout is None else (True,):
            for form in forms:
                try:
                    kernel = cls(
                        form(), layout, object(), traceable, pinned(function), pinned(mean)
                    )
                    kernel = kernel._traced(values, table) if traceable else kernel._tried(x)
                    return kernel._witnessed(values, x)
                except InputError as error:
                    if error.__cause__ is None:
                        raise
                    in_numpy = isinstance(failure, jax.errors.TracerArrayConversionError)
                    failure = error.__cause__ if failure is None or in_numpy else failure
        call = "kernel(x1, x2)" if layout is None else "kernel(params)(x1, x2), in jax.numpy,"
        raise InputError(
            f"{call} must return a Gram matrix for two sets of rows of x, and mean a number for "
            f"one. {type(failure).__name__}: {failure}"
        ) from failure

    def gram(self, values: Array, a: Leaves, b: Leaves) -> Array:
        kernel = self.function if self.layout is None else self.function(self.layout.tree(values))
        found = kernel(self.inputs.tree(a), self.inputs.tree(b))
        if found.shape != (len(a[0]), len(b[0])):
            raise ValueError(f"it has the shape {found.shape} for {len(a[0])} and {len(b[0])} rows")
        return _real(found, "kernel").astype(values.dtype)

    def diagonal(self, values: Array, x: Leaves) -> Array:
        if self.traceable:
            rows = tuple(leaf[:, None] for leaf in x)
            return jax.vmap(lambda row: self.gram(values, row, row)[0, 0])(rows)
        pieces = zip(*(parts(leaf, 64) for leaf in x), strict=True)
        return np.concatenate([np.diag(self.gram(values, piece, piece)) for piece in pieces])

    def mean(self, values: Array, x: Leaves) -> Array:
        if not callable(self.mean_function):
            return np.full(len(x[0]), float(self.mean_function))
        known = () if self.layout is None else (self.layout.tree(values),)
        found = jax.vmap(lambda row: self.mean_function(*known, row))(self.inputs.tree(x))
        return _real(found, "mean").reshape(len(x[0])).astype(values.dtype)

    def read(self, x: Any, name: str) -> Leaves:
        if self.witness is not None:
            values, rows, then = self.witness
            require_same(then, self._moments(values, rows), "The kernel or the mean")
        leaves = self.inputs.read(x, name)
        return tuple(
            np.asarray(a, own.dtype) for a, own in zip(leaves, self.inputs.used, strict=True)
        )

    def _witnessed(self, values: np.ndarray, x: Any) -> "Kernel":
        leaves = self.read(x, "x")
        rows = tuple(leaf[evenly_spaced(len(leaf), 16)] for leaf in leaves)
        return replace(self, witness=(values, rows, self._moments(values, rows)))

    def _moments(self, values: np.ndarray, rows: Leaves) -> np.ndarray:
        """The Gram matrix and the mean, without compiled code that could be stale."""
        with precision():
            values, rows = jax.tree.map(
                jnp.asarray if self.traceable else np.asarray, (values, rows)
            )
            return np.vstack([self.gram(values, rows, rows), self.mean(values, rows)])

    def _traced(self, values: np.ndarray, table: Columns) -> "Kernel":
        """With only the columns that are read, and the digest of its program."""
        inputs = self.inputs
        if inputs.order is not None:
            table = table.only(tuple(own.key for own in inputs.fields))

        def probe(values: Array, row: PyTree) -> Array:
            leaves = tuple(leaf[None] for leaf in jax.tree.leaves(row))
            both = [tuple(leaf.repeat(n, axis=0) for leaf in leaves) for n in (2, 3)]
            return self.gram(values, *both).sum() + self.mean(values, leaves).sum()

        layout, values = Layout.of(values if len(values) else np.zeros(1))
        bound = bind(Model.of(probe, layout), values, table, (), DOUBLE)
        if inputs.order is None:
            inputs = Inputs.bound(table, bound, lambda dtype: dtype.name)
        return replace(
            self, inputs=inputs, identity=bound.model.identity, singular=bound.model.traits.singular
        )

    def _tried(self, x: Any) -> "Kernel":
        leaves = self.read(x, "x")
        few = [tuple(leaf[:1].repeat(n, axis=0) for leaf in leaves) for n in (2, 3)]
        try:
            with precision():
                self.gram(np.empty(0), *few), self.mean(np.empty(0), few[0])
        except Exception as error:
            raise InputError("") from error
        # scikit-learn's white noise shows only when a kernel is called with one argument.
        if hasattr(self.function, "diag") and not np.allclose(
            self.function.diag(self.inputs.tree(few[0])), self.diagonal(np.empty(0), few[0])
        ):
            raise InputError("The kernel has a white noise term. Leave it out, and pass scatter=.")
        return self


def _real(found: Array, name: str) -> Array:
    if np.iscomplexobj(found):
        raise InputError(f"The {name} returns complex numbers, and a process's labels are real.")
    return found


def _as_given(table: Columns) -> Inputs:
    rows = zip(table.keys, table.first_rows(), strict=True)
    fields = tuple(Leaf(key, row.shape[1:], DOUBLE.name, True) for key, row in rows)
    return Inputs(table.structure, fields, ())


def over_draws(method: str, kernel: Kernel, draws: Array, *rows: Leaves) -> Array:
    """A method of the kernel at each draw of the hyperparameters, stacked."""
    if kernel.traceable:
        return _compiled(method, kernel, draws, *rows)
    return np.stack([np.asarray(getattr(kernel, method)(values, *rows)) for values in draws])


@jax.jit(static_argnums=(0, 1))
def _compiled(method: str, kernel: Kernel, draws: Array, *rows: Leaves) -> Array:
    def one(values: Array) -> Array:
        return jnp.asarray(getattr(kernel, method)(values, *rows))

    return one(draws[0])[None] if len(draws) == 1 else jax.vmap(one)(draws)
