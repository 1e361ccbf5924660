"""Deletion diagnostics for the L-criterion: how much it rises if one candidate is left out.

They give the influence of labelled rows, and the backward elimination of the BAIT strategy.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from fisheral.arrays import cond, namespace, parts, set_at
from fisheral.information.criteria import LCriterion, QuadraticForms, project
from fisheral.information.dense import DenseState
from fisheral.information.ties import first_best
from fisheral.information.woodbury import WoodburyScores
from fisheral.linalg import lapack
from fisheral.linalg.factorization import Inverse
from fisheral.pools.pool import shortlist_size
from fisheral.typing import Index, InformationFactor, Mask, PerCandidate, Rows, TargetJacobian


@jax.jit
def prune(
    criterion: LCriterion, root: InformationFactor, rows: Rows, present: Mask, keep: Index
) -> tuple[Mask, PerCandidate]:
    """Remove the candidate whose loss raises the criterion least, until `keep` remain.

    Args:
        criterion: what to keep low.
        root: the information factor without the batch.
        rows: the batch's rows.
        present: a mask of the candidates that are in the batch at the start.
        keep: how many to keep.

    Returns:
        A mask of the remaining candidates, and for each of those the rise in the criterion if it
        were removed too.
    """
    state, members = DenseState(criterion, root, rows), jnp.arange(len(rows), dtype=jnp.int32)

    def drop(_: Index, carry: tuple[Mask, WoodburyScores]) -> tuple[Mask, WoodburyScores]:
        present, running = carry
        index = first_best(jnp.where(present, -losses(running.forms), -jnp.inf))
        present = set_at(present, index, False)
        running = running.update(index, -1.0, present)
        return present, cond(
            running.stale, lambda _: state.given(members, present).scores(), running
        )

    start = present, state.given(members, present).scores()
    present, running = jax.lax.fori_loop(0, present.sum() - keep, drop, start)
    return present, losses(running.forms)


def influences(
    root: InformationFactor, targets: TargetJacobian, rows: Rows, tolerance: float
) -> Float[np.ndarray, " candidate"]:
    """Compute the rise in tr(L'ΣL) if each labelled candidate alone were left out, on the host.

    Args:
        root: the information factor, which already includes `rows`.
        targets: the targets' gradients L.
        rows: the labelled rows.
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


def losses(forms: QuadraticForms) -> PerCandidate:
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
