"""Targets: the parameters, or functions of them, that a batch should estimate precisely."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, namespace, precision, pytree
from fisheral.errors import InputError
from fisheral.messages import listing
from fisheral.models.binding import DOUBLE, bind
from fisheral.models.model import Model
from fisheral.models.parameters import Layout
from fisheral.models.switches import check_switches
from fisheral.observations.candidates import cast
from fisheral.tables.columns import Columns
from fisheral.typing import Array, Bool, Float, PyTree, TargetJacobian, TargetLike


@pytree
@dataclass(frozen=True)
class Target:
    """The targets, linearized at the current parameters.

    By the delta method, their covariance is L'M⁻¹L for the information M.

    Attributes:
        jacobian: the targets' gradients L.
        layout: the pytree in which results go back to the user.
        names: the name of each scalar target.
        columns: their dimensions, if the targets are parameters and not a function of them.
        draws: their values at each of a posterior's draws.
        function: the function of the parameters, if the targets are one.
    """

    jacobian: TargetJacobian
    layout: Layout = field(metadata=STATIC)
    names: tuple[str, ...] = field(metadata=STATIC)
    columns: tuple[int, ...] | None = field(default=None, metadata=STATIC)
    draws: Float[Array, "draw target"] | None = None
    function: Model | None = field(default=None, metadata=STATIC)

    def jacobian_at(self, values: Float[Array, "block parameter"]) -> TargetJacobian:
        """Return L at other parameters, or the present L where the function has no gradient."""
        xp = namespace(values)
        if self.function is None:
            return xp.broadcast_to(self.jacobian, (len(values), *self.jacobian.shape[1:]))
        there = xp.asarray(_compiled(self.function, values, None)[0]).mT
        return xp.where(xp.isfinite(there).all(axis=1, keepdims=True), there, self.jacobian)

    def describe(self, which: Bool[Array, " target"] | np.bool | None = None) -> str:
        """List the targets' names for a message: all of them, or those that `which` selects."""
        return listing(self.names if which is None else np.array(self.names)[which])


def named(layout: Layout, target: TargetLike) -> Target:
    """Make a target of the parameters that a name, a path or a list of them covers.

    Frozen parameters are left out, unless all are frozen, which is an error.
    """
    if isinstance(target, list) and any(map(callable, target)):
        raise InputError(
            "A list of targets holds names. For several functions, pass one that returns a dict."
        )
    entries = layout.find(target, "target")
    if (is_free := np.isin(entries, layout.free)).any() and not is_free.all():
        entries = entries[is_free]  # as for a factor whose reference level is frozen
    if not entries.size:
        raise InputError("target is empty. Name at least one parameter, or leave it out.")
    if frozen := [layout.names[i] for i in np.intersect1d(entries, layout.frozen).astype(int)]:
        raise InputError(
            f"The target {listing(frozen)} is frozen, so no label can tell anything of it."
        )
    columns = np.searchsorted(layout.free, entries.ravel())
    jacobian = (np.arange(len(layout.free))[:, None] == columns).astype(np.float64)
    names = tuple(layout.names[i] for i in entries.ravel())
    return Target(
        jacobian[None], Layout.of(np.zeros(entries.shape))[0], names, tuple(columns.tolist())
    )


def derived(
    layout: Layout,
    values: Float[Array, "block parameter"],
    function: Callable[[PyTree], PyTree],
    dtype: np.dtype | None,
    draws: Float[Array, "draw parameter"] | None = None,
) -> Target:
    """Make a target of a function of the parameters, linearized in each block.

    Args:
        layout: the layout of the parameters.
        values: where to linearize.
        function: maps the pytree of parameters to a pytree of real numbers.
        dtype: the precision in which the function is compiled and checked. With `None` it is only
            traced, as the pure core requires.
        draws: a posterior's draws at which to evaluate it too.
    """
    result_layouts = []

    def flat(params: PyTree, _: object) -> Array:
        leaves, structure = jax.tree.flatten(function(params))
        if any(map(jnp.iscomplexobj, leaves)):
            raise InputError("The target is complex. Return its real and imaginary parts.")
        result_layouts.append(Layout(structure, tuple(jnp.shape(leaf) for leaf in leaves)))
        return jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])

    model = Model.of(flat, layout)
    if dtype is None:
        gradient, draws = _evaluate(model, values, draws)
    else:
        point = np.asarray(values[0])
        try:
            bound = bind(model, point, Columns.of(np.zeros(1), ""), (), dtype)
        except InputError as error:
            if (cause := error.__cause__) is None:
                raise
            raise InputError(
                f"The target function failed on the parameters. {type(cause).__name__}: {cause}"
            ) from cause
        if draws is None:  # draws show the spread that a gradient misses
            check_switches(bound.model, point, bound.columns, bound.dtype, role="the target")
        with precision(bound.dtype):
            evaluated = _compiled(bound.model, *cast((values, draws), bound.dtype))
        model, (gradient, draws) = bound.model, cast(evaluated, DOUBLE)
    result_layout = result_layouts[-1]
    title = getattr(function, "__name__", "<lambda>").replace("<lambda>", "target")
    is_scalar = result_layout.paths == [""] and result_layout.shapes == ((),)
    names = tuple(
        title if is_scalar else title + ("" if name[0] == "[" else ".") + name
        for name in result_layout.names
    )
    target = Target(gradient.mT, result_layout, names, None, draws, model)
    if dtype is not None and (faults := ~np.isfinite(gradient).all(axis=(0, 2))).any():
        raise InputError(
            f"The gradient of {target.describe(faults)} is not finite at the current parameters."
        )
    return target


def _evaluate(
    model: Model,
    values: Float[Array, "block parameter"],
    draws: Float[Array, "draw parameter"] | None,
) -> tuple[Array, Array | None]:
    """The Jacobians at `values` as (block, target, dimension), and the targets at any `draws`."""
    gradient = jax.vmap(lambda point: model.linearize(point, None)[1])(values)
    return gradient, None if draws is None else jax.vmap(lambda point: model(point, None))(draws)


_compiled = jax.jit(_evaluate, static_argnums=0)
