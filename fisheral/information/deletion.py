"""What a batch would lose without each member, and dropping those that it would miss least."""

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, namespace, parts
from fisheral.information.criteria import LCriterion, QuadraticForms, project
from fisheral.information.woodbury import Basis, Running, first_best, follow, restart
from fisheral.linalg import lapack
from fisheral.linalg.factorization import Inverse
from fisheral.pools.pool import shortlist_size


@jax.jit
def prune(
    criterion: LCriterion, root: Array, rows: Array, present: Array, keep: Array
) -> tuple[Array, Array]:
    """Which `keep` of the `present` rows remain, and the criterion's rise without each."""
    members = jnp.arange(len(rows), dtype=jnp.int32)

    def drop(
        _: Array, state: tuple[Array, tuple[Basis, Running]]
    ) -> tuple[Array, tuple[Basis, Running]]:
        present, scored = state
        index = first_best(jnp.where(present, -losses(scored[1].forms), -jnp.inf))
        present = present.at[index].set(False)
        return present, follow(criterion, root, rows, members, present, scored, index, -1, present)

    start = present, restart(criterion, root, rows, members, present)
    present, scored = jax.lax.fori_loop(0, present.sum() - keep, drop, start)
    return present, losses(scored[1].forms)


def influences(root: Array, targets: Array, rows: Array, tolerance: float) -> np.ndarray:
    """The rise in tr(L'ΣL) without each of the rows that `root` holds, on the host."""
    whiten = Inverse.of(root, tolerance).whiten
    toward = (whiten @ whiten.mT @ targets).mT
    found = []
    for part in parts(rows, shortlist_size(rows[0].size * rows.shape[2])):
        seen = (project(vectors, part) for vectors in (toward, whiten.mT))
        found.append(losses(tuple(np.einsum("bvrc,bvsc->brsc", s, s) for s in seen)))
    rises, whole = np.concatenate(found), ((whiten.mT @ targets) ** 2).sum()
    return np.where(rises > 1e6 * whole, np.inf, rises)


def losses(forms: QuadraticForms) -> Array:
    """tr((I - GΣG')⁻¹ GΣWΣG'). A member that alone determines a direction gets a huge loss."""
    xp = namespace(forms)
    numerator, denominator = (xp.moveaxis(form, -1, 0) for form in forms)
    if denominator.shape[-1] == 1:
        along, leverages = numerator[..., 0], denominator[..., 0]
    else:
        leverages, directions = lapack.eigh(denominator)
        along = (directions * (numerator @ directions)).sum(axis=-2)
    return (along / xp.maximum(1 - leverages, xp.finfo(along.dtype).eps)).sum(axis=(1, 2))
