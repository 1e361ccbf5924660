"""A user's kernel and mean function, joined to the columns that they read."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import parts, precision
from fisheral.errors import InputError
from fisheral.information.kernel import KernelInputs
from fisheral.models.binding import DOUBLE, bind
from fisheral.models.inputs import Inputs, Leaf
from fisheral.models.model import Model
from fisheral.models.parameters import Layout
from fisheral.models.pinning import pinned
from fisheral.models.witness import require_same
from fisheral.search.ranking import evenly_spaced
from fisheral.tables.columns import Columns
from fisheral.typing import Array, Float, ModelFn, PerRow, PyTree, TableLike

Values = Float[Array, " hyperparameter"]
Draws = Float[Array, "draw hyperparameter"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kernel:
    """A kernel and a mean function, as functions of a vector of hyperparameters.

    Attributes:
        inputs: the columns of x that they read.
        layout: the layout of the hyperparameters, or `None` if the kernel is fixed.
        identity: what stands for the functions when kernels are compared. Equal kernels share
            compiled code.
        traceable: whether JAX can trace the kernel. If not, it runs in NumPy.
        function, mean_function: the user's kernel, and their mean as a function or a number.
        singular: whether autodiff may give NaN, as for a norm at distance 0.
        witness: some hyperparameters and labelled rows, and what the kernel first gave for those,
            so that a later change of the user's functions is detected.
    """

    inputs: Inputs
    layout: Layout | None
    identity: Hashable
    traceable: bool
    function: ModelFn = field(compare=False)
    mean_function: ModelFn | float = field(compare=False)
    singular: bool = False
    witness: tuple[Values, KernelInputs, np.ndarray] | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        function: ModelFn,
        mean: ModelFn | float,
        layout: Layout | None,
        values: Values,
        x: TableLike,
        aside: tuple[PerRow, ...],
    ) -> "Kernel":
        """Find the form in which the user's functions take the rows of `x`.

        The table is tried as it is, then a data frame as a matrix without the columns in `aside`,
        and then both again in NumPy.
        """
        if not callable(function):
            raise InputError(f"kernel must be a function kernel(x1, x2); got {function!r}.")
        table = Columns.of(x, "x")
        table.require_rows()
        forms: list[Callable[[], Inputs]] = [lambda: _as_given(table)]
        if hasattr(x, "columns"):
            forms.append(lambda: Inputs.as_matrix(x, DOUBLE, aside))
        mean = pinned(mean) if callable(mean) else mean
        failure: BaseException | None = None
        for traceable in (True, False) if layout is None else (True,):
            for form in forms:
                try:
                    kernel = cls(form(), layout, object(), traceable, pinned(function), mean)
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

    def gram(self, values: Values, a: KernelInputs, b: KernelInputs) -> Float[Array, "a b"]:
        """Return the covariance of two sets of inputs."""
        kernel = self.function if self.layout is None else self.function(self.layout.tree(values))
        result = kernel(self.inputs.tree(a), self.inputs.tree(b))
        if result.shape != (len(a[0]), len(b[0])):
            raise ValueError(
                f"it has the shape {result.shape} for {len(a[0])} and {len(b[0])} rows"
            )
        return _real(result, "kernel").astype(values.dtype)

    def diagonal(self, values: Values, x: KernelInputs) -> Float[Array, " example"]:
        """Return the variance at each input."""
        if self.traceable:
            rows = tuple(leaf[:, None] for leaf in x)
            return jax.vmap(lambda row: self.gram(values, row, row)[0, 0])(rows)
        pieces = zip(*(parts(leaf, 64) for leaf in x), strict=True)
        return np.concatenate([np.diag(self.gram(values, piece, piece)) for piece in pieces])

    def mean(self, values: Values, x: KernelInputs) -> Float[Array, " example"]:
        """Return the prior mean at each input."""
        if not callable(self.mean_function):
            return np.full(len(x[0]), float(self.mean_function))
        known = () if self.layout is None else (self.layout.tree(values),)
        result = jax.vmap(partial(self.mean_function, *known))(self.inputs.tree(x))
        return _real(result, "mean").reshape(len(x[0])).astype(values.dtype)

    def read(self, x: TableLike, name: str) -> KernelInputs:
        """Check a user's table, and return the columns that the kernel reads."""
        if self.witness is not None:
            values, rows, then = self.witness
            require_same(then, self._moments(values, rows), "The kernel or the mean")
        leaves = self.inputs.read(x, name)
        return tuple(
            np.asarray(a, leaf.dtype) for a, leaf in zip(leaves, self.inputs.used, strict=True)
        )

    def _witnessed(self, values: Values, x: TableLike) -> "Kernel":
        leaves = self.read(x, "x")
        rows = tuple(leaf[evenly_spaced(len(leaf), 16)] for leaf in leaves)
        return replace(self, witness=(values, rows, self._moments(values, rows)))

    def _moments(self, values: Values, rows: KernelInputs) -> np.ndarray:
        """Stack the Gram matrix and the mean, without compiled code that could be stale."""
        with precision():
            values, rows = jax.tree.map(
                jnp.asarray if self.traceable else np.asarray, (values, rows)
            )
            return np.vstack([self.gram(values, rows, rows), self.mean(values, rows)])

    def _traced(self, values: Values, table: Columns) -> "Kernel":
        """Trace the functions, to find the columns that they read and to identify their program."""
        inputs = self.inputs
        if inputs.order is not None:
            table = table.only(tuple(leaf.key for leaf in inputs.fields))

        def probe(values: Values, row: PyTree) -> Array:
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

    def _tried(self, x: TableLike) -> "Kernel":
        """Check that a kernel in NumPy works on a few rows."""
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


def _real(result: Array, name: str) -> Array:
    if np.iscomplexobj(result):
        raise InputError(f"The {name} returns complex numbers, and a process's labels are real.")
    return result


def _as_given(table: Columns) -> Inputs:
    rows = zip(table.keys, table.first_rows(), strict=True)
    fields = tuple(Leaf(key, row.shape[1:], DOUBLE.name, True) for key, row in rows)
    return Inputs(table.structure, fields, ())


def over_draws(method: str, kernel: Kernel, draws: Draws, *rows: KernelInputs) -> Array:
    """Call a method of the kernel at each draw of the hyperparameters, and stack the results."""
    if kernel.traceable:
        return _compiled(method, kernel, draws, *rows)
    return np.stack([np.asarray(getattr(kernel, method)(values, *rows)) for values in draws])


@jax.jit(static_argnums=(0, 1))
def _compiled(method: str, kernel: Kernel, draws: Draws, *rows: KernelInputs) -> Array:
    def one(values: Values) -> Array:
        return jnp.asarray(getattr(kernel, method)(values, *rows))

    return one(draws[0])[None] if len(draws) == 1 else jax.vmap(one)(draws)
