"""Deletion diagnostics for the L-criterion: how much it rises if one candidate is left out.

They give the influence of labelled rows, and the backward elimination of the BAIT strategy.
"""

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
    """Remove the candidate whose loss raises the criterion least, until `keep` remain.

    Args:
        criterion: what to keep low.
        root: the information factor without the batch.
        rows: the batch's rows, as (candidate, block, row, dimension).
        present: a mask of the candidates that are in the batch at the start.
        keep: how many to keep.

    Returns:
        A mask of the remaining candidates, and for each of those the rise in the criterion if it
        were removed too. Both are (candidate,).
    """
    members = jnp.arange(len(rows), dtype=jnp.int32)

    def drop(
        _: Array, state: tuple[Array, tuple[Basis, Running]]
    ) -> tuple[Array, tuple[Basis, Running]]:
        present, scoring = state
        index = first_best(jnp.where(present, -losses(scoring[1].forms), -jnp.inf))
        present = present.at[index].set(False)
        return present, follow(criterion, root, rows, members, present, scoring, index, -1, present)

    start = present, restart(criterion, root, rows, members, present)
    present, scoring = jax.lax.fori_loop(0, present.sum() - keep, drop, start)
    return present, losses(scoring[1].forms)


def influences(root: Array, targets: Array, rows: Array, tolerance: float) -> np.ndarray:
    """Compute the rise in tr(L'ΣL) if each labelled candidate alone were left out, on the host.

    Args:
        root: the information factor, which already includes `rows`.
        targets: L, as (block, dimension, target).
        rows: the labelled rows, as (candidate, block, row, dimension).
        tolerance: see `rank_tolerance`.

    Returns:
        A rise for each candidate. One of over a million times the criterion is given as infinite.
    """
    whiten = Inverse.of(root, tolerance).whiten
    target_covariance = (whiten @ whiten.mT @ targets).mT
    pieces = []
    for part in parts(rows, shortlist_size(rows[0].size * rows.shape[2])):
        projections = (project(vectors, part) for vectors in (target_covariance, whiten.mT))
        pieces.append(losses(tuple(np.einsum("bvrc,bvsc->brsc", s, s) for s in projections)))
    rises, criterion_value = np.concatenate(pieces), ((whiten.mT @ targets) ** 2).sum()
    return np.where(rises > 1e6 * criterion_value, np.inf, rises)


def losses(forms: QuadraticForms) -> Array:
    """Compute tr((I - GΣG')⁻¹ GΣWΣG'), the rise in tr(WΣ) without each member of a design.

    This is the Woodbury downdate. `forms` holds GΣWΣG' and GΣG', where Σ includes the member. One
    that alone determines a direction has leverage 1, and gets a huge finite loss.
    """
    xp = namespace(forms)
    numerator, denominator = (xp.moveaxis(form, -1, 0) for form in forms)
    if denominator.shape[-1] == 1:
        numerators, leverages = numerator[..., 0], denominator[..., 0]
    else:
        leverages, directions = lapack.eigh(denominator)
        numerators = (directions * (numerator @ directions)).sum(axis=-2)
    return (numerators / xp.maximum(1 - leverages, xp.finfo(numerators.dtype).eps)).sum(axis=(1, 2))
