"""Find out in what form a network takes a table."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree
from fisheral.errors import InputError
from fisheral.models.binding import DOUBLE, SINGLE, bind
from fisheral.models.inputs import Inputs, Leaf
from fisheral.models.model import Model
from fisheral.models.parameters import Layout
from fisheral.sources.networks.modules import adapt, batch_of, is_module, real
from fisheral.tables.columns import Columns


def inputs_of(module: Any, params: PyTree, x: Any, aside: tuple[Any, ...]) -> Inputs:
    """Find which columns the network reads, and which of them it indexes with."""
    table = Columns.of(x, "x")
    table.require_rows()
    if table.keys == ("",) and (row := table.first_rows()[0]).dtype.kind == "f":
        return Inputs(table.structure, (Leaf("", row.shape[1:], SINGLE.name, True),), ())
    try:
        return _as_given(module, params, table)
    except InputError as error:
        if error.__cause__ is None or not is_module(module):
            raise
        cause = error.__cause__
    if hasattr(x, "columns") and not isinstance(cause, KeyError):
        return Inputs.as_matrix(x, SINGLE, aside)
    raise InputError(
        f"The network failed on rows of x. {table.summary()} {type(cause).__name__}: {cause}"
    ) from cause


def _as_given(module: Any, params: PyTree, table: Columns) -> Inputs:
    def probe(_: Any, example: PyTree) -> Array:
        example = jax.tree.map(lambda leaf: leaf.astype(_narrow(leaf.dtype)), example)
        code = adapt(module, params, example)
        shapes = jax.eval_shape(code.start, jax.random.key(0), batch_of(example, 2))
        weights = jax.tree.map(jnp.zeros_like, shapes)
        batch = jax.tree.map(lambda leaf: leaf[None], example)
        return real(code.apply(weights, batch, None)[0]).astype(float)

    layout, nothing = Layout.of(0.0)
    bound = bind(Model.of(probe, layout), nothing, table, (), DOUBLE)
    if not any(bound.reads):
        raise InputError("The network's output does not depend on x.")
    return Inputs.bound(table, bound, _narrow)


def _narrow(dtype: np.dtype) -> str:
    return {"f": SINGLE.name, "b": "bool"}.get(np.dtype(dtype).kind, "int32")
