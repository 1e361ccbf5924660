"""Drop from a batch, one at a time, the members that it would miss least."""

import jax
import jax.numpy as jnp

from fisheral.design import lapack
from fisheral.design.arrays import Array
from fisheral.design.criteria import Forms, Trace
from fisheral.design.recurrence import Basis, Running, first_best, follow, restart


@jax.jit
def prune(
    criterion: Trace, root: Array, rows: Array, present: Array, keep: Array
) -> tuple[Array, Array]:
    """Which `keep` of the `present` rows remain, and the criterion's rise without each."""
    members = jnp.arange(len(rows), dtype=jnp.int32)

    def drop(
        _: Array, state: tuple[Array, tuple[Basis, Running]]
    ) -> tuple[Array, tuple[Basis, Running]]:
        present, scored = state
        index = first_best(jnp.where(present, -_losses(scored[1].forms), -jnp.inf))
        present = present.at[index].set(False)
        return present, follow(criterion, root, rows, members, present, scored, index, -1, present)

    start = present, restart(criterion, root, rows, members, present)
    present, scored = jax.lax.fori_loop(0, present.sum() - keep, drop, start)
    return present, _losses(scored[1].forms)


def _losses(forms: Forms) -> Array:
    """tr((I - GΣG')⁻¹ GΣWΣG'). A member that alone determines a direction gets a huge loss."""
    numerator, denominator = (jnp.moveaxis(form, -1, 0) for form in forms)
    if denominator.shape[-1] == 1:
        along, leverages = numerator[..., 0], denominator[..., 0]
    else:
        leverages, directions = lapack.eigh(denominator)
        along = (directions * (numerator @ directions)).sum(axis=-2)
    return (along / jnp.maximum(1 - leverages, jnp.finfo(along.dtype).eps)).sum(axis=(1, 2))
