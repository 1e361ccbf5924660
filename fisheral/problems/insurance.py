"""Join a parametric source and some candidates as a `MisspecifiedState`.

The code runs in NumPy for `select` and is traced in the core. The pool that defines the wanted
parameters, and over which the departures are standardised, is the candidates together with the
labelled and pending rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax

from fisheral.arrays import cond, identity_like, keep_rows, namespace
from fisheral.inference import departures
from fisheral.information.criteria import Criterion, LCriterion
from fisheral.information.misspecified import MisspecifiedState, Sums, Units
from fisheral.linalg import lapack
from fisheral.linalg.factorization import column_norms, invert, join, stacked, triangular, weighted
from fisheral.observations.response import Measurement
from fisheral.sources.bayes.posterior import thinned
from fisheral.sources.fits.examples import Examples
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.labelled import Labelled
from fisheral.sources.fits.parametric import Parametric
from fisheral.sources.fits.plausible import EachRow, rows_at_draws, with_positive_diagonal
from fisheral.sources.targets import Target
from fisheral.typing import Array, Float, InformationRoot, Rows, Square, TargetJacobian

_BESIDE_DRAWS = 0.02
"""The size of the departures before any label, for a model whose draws spread the design."""

MOST_WORK = 2**14
"""About how many operations the draws may add to one candidate's score."""


class Insured(NamedTuple):
    """The parts of a `MisspecifiedState` that do not depend on the criterion.

    Attributes:
        units: the candidates.
        stages: the sums over the labelled and pending rows, for each stage of regularisation.
        pool_coefficients: the features' regression on each block's rows, over the pool.
        whiten: the map from the parameters' gradients to the state's coordinates.
        allowance: how much is allowed for.
        repeats: the number of the source's own blocks.
        draws: the parameters of each block, if they were drawn around a fit.
        drift: for those, the regression of the rows' change on the rows at the estimates.
    """

    units: Units
    stages: list[Sums]
    pool_coefficients: Float[Array, "block dimension feature"]
    whiten: Square
    allowance: departures.Allowance
    repeats: int
    draws: Float[Array, "block parameter"] | None
    drift: Square | None

    def targets(self, jacobian: TargetJacobian, target: Target | None) -> TargetJacobian:
        """Convert gradients to the state's coordinates, and follow them to each block's parameters.

        Args:
            jacobian: the gradients at the estimates.
            target: what they are combinations of, or `None` if they are those of predictions.
        """
        xp, blocks = namespace(self.whiten, jacobian), len(self.pool_coefficients)
        targets = self.whiten.T[None] @ _blocks(xp.asarray(jacobian, self.whiten.dtype), blocks)
        if self.draws is None or self.drift is None:
            return targets
        if target is None:
            return targets + self.drift.mT @ targets
        here, there = (
            self.whiten.T[None] @ xp.asarray(part, self.whiten.dtype)
            for part in (target.jacobian, target.jacobian_at(self.draws))
        )
        scale, ones = column_norms(here)[:, None], xp.ones_like(here[0, :, 0])
        combinations = departures.pool_coefficients(
            (here / scale)[0, :, None], targets[0, :, None], ones
        )
        return targets + (there - here) / scale @ combinations[None]

    def states(self, criterion: Criterion, target: Target | None) -> list[MisspecifiedState]:
        """Return the state at each stage, for an L-, D- or Ds-criterion on this target."""
        xp, given = namespace(self.whiten), criterion.targets
        if given is not None and (criterion.jointly or target is not None):
            targets = self.targets(given, None if criterion.jointly else target)
        else:  # all the parameters, whose gradients are the same everywhere
            everything = identity_like(self.whiten)[None] if given is None else given
            targets = self._replace(draws=None).targets(everything, None)
        state = MisspecifiedState(
            self.units, self.stages[0], self.pool_coefficients, targets, self.repeats
        )
        if not isinstance(criterion, LCriterion):
            # Orthonormal targets keep V well conditioned, and shift its log determinant.
            filler = identity_like(targets.mT @ targets) * ~targets.any(axis=1, keepdims=True)
            factor = join(targets, filler)
            offset = xp.log(xp.diagonal(factor, axis1=1, axis2=2) ** 2).sum(axis=1).mean()
            state = replace(state, targets=targets @ invert(factor), offset=offset, is_log_det=True)
        return [replace(state, sums=sums) for sums in self.stages]


def draw_count(source: Parametric, shape: tuple[int, ...]) -> int:
    """Choose how many draws to average over, for candidates' rows of `shape`."""
    blocks, height, width = shape
    point = source.linearization
    is_constant = point.model.traits.linear and point.likelihood.is_plain
    is_constant &= not getattr(point.likelihood, "proportional", 0)
    affordable = [n for n in (16, 8, 4) if work(n, height, width) <= MOST_WORK]
    count = max(affordable, default=1)
    if isinstance(source, Fit):
        return 1 if is_constant else count
    return min(blocks, count, 4 if is_constant else count)


def work(blocks: int, height: int, width: int) -> int:
    """Estimate the operations in the score of one candidate whose rows have this shape."""
    height = min(height, blocks * width)
    return blocks * height * (height * (height + width) + width**2)


def insure(
    source: Parametric,
    roots: Sequence[InformationRoot],
    measurement: Measurement,
    examples: Examples,
    each_row: EachRow,
    size: float | None,
) -> Insured:
    """Build the departures, learn how much to allow for them, and draw the parameters.

    Args:
        source: the fit, guess or posterior, with any pending rows.
        roots: its information root, regularised ever less if it is singular.
        measurement: the candidates' measurements.
        examples: their inputs, and for how many of the pool's rows each stands.
        each_row: evaluates a function for the candidates.
        size: the departures' mean square in units of the noise, or `None` to learn it.
    """
    xp, rows = namespace(measurement), measurement.weighted
    blocks, dtype = draw_count(source, rows.shape[1:]), rows.dtype
    known, pool = _with_known_rows(source, rows, examples)
    count, weights = len(known), (pool.weights / pool.weights.sum()).astype(dtype)

    # In these coordinates the pool's mean information is about the identity, whatever the units.
    first_block = xp.concatenate([known, rows])[:, :1]
    average = triangular(stacked(weighted(first_block, weights)))
    so_far = xp.asarray(roots[0][:1], dtype) / (1 + pool.mask[:count].sum().astype(dtype)) ** 0.5
    whiten = invert(with_positive_diagonal(join(average, so_far)))[0]
    first_block = first_block[:, 0] @ whiten[None]
    features = departures.features(pool.inputs, pool.errors, first_block, weights)
    features = keep_rows(pool.mask, features)
    leverages = xp.where(pool.mask, departures.relative_leverages(first_block, weights), 1)

    draws = drift = None
    if isinstance(source, Fit) and blocks > 1:
        shares = (examples.weights / examples.weights.sum()).astype(dtype)
        draws, rows = rows_at_draws(source, measurement, shares, whiten, blocks, each_row)
        changes = rows.swapaxes(1, 2) @ whiten[None, None] - first_block[count:, :, None]
        changes = changes.reshape(*changes.shape[:2], -1)
        drift = departures.pool_coefficients(first_block[count:], changes, shares)
        drift = drift.reshape(len(whiten), blocks, -1).swapaxes(0, 1)
    known, rows = (
        _blocks(part.swapaxes(0, 1), blocks) @ whiten[None, None] for part in (known, rows)
    )
    rows = xp.concatenate([known, rows], axis=1)
    factors = [_blocks(xp.asarray(root, dtype), blocks) @ whiten[None] for root in roots]
    # What the known rows do not account for is a prior, or regularisation, and counts as unbiased.
    flat = known.reshape(blocks, count * known.shape[2], len(whiten))
    priors = [_semidefinite(factor.mT @ factor - flat.mT @ flat) for factor in factors]
    if size is None and source.labelled is None and blocks > 1:
        size = _BESIDE_DRAWS
    allowance = _allowance(source, whiten, features, leverages, priors[-1][0], size)
    features = features * allowance.size**0.5
    coefficients = departures.pool_coefficients(rows, features, weights)
    units = _units(rows, features, 1 + allowance.share * (leverages - 1))

    own = Units._make(part[..., :count] for part in units)
    stages = [
        Sums(prior, prior, prior @ coefficients).plus(own, xp.ones(count, dtype))
        for prior in priors
    ]
    candidates = Units._make(part[..., count:] for part in units)
    return Insured(candidates, stages, coefficients, whiten, allowance, len(roots[0]), draws, drift)


def _with_known_rows(source: Parametric, rows: Rows, examples: Examples) -> tuple[Rows, Examples]:
    """Return the labelled and pending examples' rows, and those examples before the candidates."""
    xp, seen, known = namespace(rows), source.seen, source.examples
    if seen is None or known is None:
        return rows[:0], examples
    known_rows = keep_rows(seen.mask, seen.factors / keep_rows(seen.mask, seen.noise, 1)[..., None])
    # Rows that were chosen for being extreme must not outweigh the pool that is left.
    share = xp.minimum(1, examples.weights.sum() / xp.maximum(known.weights.sum(), 1))
    known = known._replace(weights=share * known.weights)
    return xp.asarray(known_rows, rows.dtype), examples.after(known)


def _semidefinite(matrices: Square) -> Square:
    """Drop any negative part, which rounding or a discount for errors on x may have left."""
    values, vectors = lapack.eigh(matrices)
    return departures.steadied((vectors * values.clip(0)[:, None]) @ vectors.mT)


def _blocks(array: Float[Array, "_ ..."], count: int) -> Float[Array, "block ..."]:
    """Thin or repeat an array's blocks to `count`."""
    return namespace(array).broadcast_to(thinned(array, count), (count, *array.shape[1:]))


def _allowance(
    source: Parametric,
    whiten: Square,
    features: departures.ByRow,
    leverages: departures.Weights,
    prior: Square,
    size: float | None,
) -> departures.Allowance:
    """Learn the allowance from the labelled rows, which come first among the examples."""
    xp, labelled = namespace(features), source.labelled
    if labelled is None or source.examples is None:
        rows = xp.zeros((1, features.shape[1], len(whiten)), whiten.dtype)
        mask, residuals = xp.zeros(1, bool), rows[..., 0]
    else:
        labelled = jax.tree.map(lambda part: xp.asarray(part, whiten.dtype), labelled)
        mask, rows = labelled.mask > 0, labelled.rows @ whiten[None]
        residuals = _standardised_residuals(labelled, rows, whiten)
    rows, features, residuals = (
        keep_rows(mask, part[: len(mask)]) for part in (rows, features, residuals)
    )
    return departures.learned_allowance(
        rows, features, residuals, xp.where(mask, leverages[: len(mask)], 1), prior, size
    )


def _standardised_residuals(
    labelled: Labelled, rows: departures.ByRow, whiten: Square
) -> Float[Array, "example row"]:
    """Return the e for which G'e is each label's score, which are its Pearson residuals.

    Where a label's outputs are not independent, this is the solution of least length.
    """
    xp, is_weighted = namespace(rows), labelled.weight != 0

    def of_least_length(_: Array) -> Float[Array, "example row"]:
        scores = -labelled.slope[:, None] @ labelled.jacobian @ whiten[None]
        inverse = lapack.inverse_cholesky(departures.steadied(rows @ rows.mT))
        return (inverse.mT @ (inverse @ (rows @ scores.mT)))[..., 0]

    residuals = -labelled.slope * is_weighted / xp.where(is_weighted, labelled.weight, 1)
    if residuals.shape != rows.shape[:2]:
        return of_least_length(residuals)
    return cond(~is_weighted.any(), of_least_length, residuals)


def _units(
    rows: Float[Array, "block example row dimension"],
    features: departures.ByRow,
    variances: departures.Weights,
) -> Units:
    """Lay out the examples for the state. Rows that outnumber all blocks' dimensions are merged."""
    blocks, count, height, width = rows.shape
    if height > blocks * width:
        basis = lapack.qr_basis(rows.transpose(1, 2, 0, 3).reshape(count, height, -1), "reduced")
        rows, features = basis.mT[None] @ rows, basis.mT @ features
    return Units(rows.transpose(0, 2, 3, 1), features.transpose(1, 2, 0), variances)
