"""Learn by trial which columns of a table a network reads, and what range its outputs have."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.errors import InputError
from fisheral.models.binding import DOUBLE, SINGLE, bind
from fisheral.models.inputs import Inputs, Leaf
from fisheral.models.model import Model
from fisheral.models.parameters import Layout
from fisheral.sources.networks.modules import Weights, adapt, batch_of, is_module
from fisheral.sources.networks.trained import Trained
from fisheral.tables.columns import Columns
from fisheral.typing import ModelFn, PerRow, PyTree, TableLike


def inputs_of(module: ModelFn, params: PyTree, x: TableLike, aside: tuple[PerRow, ...]) -> Inputs:
    """Find which columns of x the network reads, and which of them it uses as integer codes.

    The network is traced on the table as it is, by the same `bind` as the model of a fit. A module
    that fails on a data frame's dict of columns gets them as one matrix instead.

    Args:
        module: the network.
        params: its parameters, if the user gave any.
        x: the labelled examples.
        aside: the call's other arguments, such as y. Their columns are left out of a matrix.
    """
    table = Columns.of(x, "x")
    table.require_rows()
    if table.keys == ("",) and (row := table.first_rows()[0]).dtype.kind == "f":
        # One array of floats leaves nothing to find out.
        return Inputs(table.structure, (Leaf("", row.shape[1:], SINGLE.name, True),), ())

    def probe(_: object, example: PyTree) -> jax.Array:
        example = jax.tree.map(lambda leaf: leaf.astype(_in_32_bits(leaf.dtype)), example)
        code = adapt(module, params, example)
        shapes = jax.eval_shape(code.initialize, jax.random.key(0), batch_of(example, 2))
        weights = jax.tree.map(jnp.zeros_like, shapes)
        batch = jax.tree.map(lambda leaf: leaf[None], example)
        return jnp.abs(code.apply(weights, batch, None)[0]).astype(float)  # It may be complex.

    try:
        bound = bind(Model.of(probe, Layout.of(0.0)[0]), np.zeros(1), table, (), DOUBLE)
    except InputError as error:
        if (cause := error.__cause__) is None or not is_module(module):
            raise
        if hasattr(x, "columns") and not isinstance(cause, KeyError):
            return Inputs.as_matrix(x, SINGLE, aside)
        raise InputError(
            f"The network failed on rows of x. {table.summary()} {type(cause).__name__}: {cause}"
        ) from cause
    if not any(bound.model.reads):
        raise InputError("The network's output does not depend on x.")
    return Inputs.bound(table, bound, _in_32_bits)


def _in_32_bits(dtype: np.dtype) -> str:
    return {"f": SINGLE.name, "b": "bool"}.get(np.dtype(dtype).kind, "int32")


class OutputRange(NamedTuple):
    """What holds for a network's outputs whatever its weights, because of its last activation.

    Attributes:
        positive: they are never negative, as after a softplus.
        bounded: they are never large, as after a tanh.
    """

    positive: bool = False
    bounded: bool = False


def output_range(trained: Trained) -> OutputRange:
    """Find the range of the outputs, by 24 trials with weights of ±10⁶ times their size."""
    network, rng = trained.network, np.random.default_rng(0)
    x = tuple(np.full(a.shape, a.dtype.kind == "f", a.dtype) for a in network.inputs.shapes(2))

    def extreme(leaf: np.ndarray, size: np.ndarray) -> np.ndarray:
        return (leaf + size) * np.float32(rng.choice([-1e6, 1e6]))

    trials = (jax.tree.map(extreme, trained.weights.params, trained.magnitudes) for _ in range(24))
    outputs = np.array([network.run(Weights(trial, trained.weights.state), x) for trial in trials])
    return OutputRange(positive=not (outputs < 0).any(), bounded=not (abs(outputs) > 1e3).any())
