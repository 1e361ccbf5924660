"""The fit of a learner's model to the whole population, from which a study measures errors.

A model that differs from the truth has no true parameters. Its estimates from ever more random rows
tend to the values that maximise its expected log likelihood, and those take their place.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from fisheral.arrays import precision
from fisheral.errors import FisheralError
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.likelihoods.student_t import StudentT
from fisheral.observations.observation_model import ObservationModel
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.fitting import fit
from fisheral.sources.fits.labelled import LabelledRows
from fisheral.studies.campaign import Campaign, RoundPool
from fisheral.typing import PyTree

_ROWS, _NUMBERS = 2**19, 2**24
"""The sample has this many candidates, or fewer if their x and gradients pass so many numbers."""


def population_fit(
    campaign: Campaign,
    pools: Callable[[ObservationModel, jax.Array, int], RoundPool],
    truth: ObservationModel,
    for_truth: Callable[[PyTree], PyTree],
    has_errors: bool,
) -> Fit:
    """Fit the learner's model to a large sample of candidates, all labelled by the truth.

    Expected labels cannot stand in for drawn ones. They would leave the noise out of an estimated
    scatter, which sets the weights of rows with known errors, and a robust fit is not linear in
    its labels. Where the noise is symmetric, each candidate enters twice, with its noise and with
    the opposite. That keeps the labels' distribution, and in least squares the noise cancels.

    Args:
        campaign: the study, whose learner is fitted.
        pools: `pools(truth, key, size)` gives a round's candidates.
        truth: the model that makes the labels.
        for_truth: converts a pool's x to the types in which the truth reads it.
        has_errors: whether the candidates have known errors.
    """
    refit, size = campaign.refit, campaign.sizes.pool_size
    learner, mirrored = refit.learner, type(truth.likelihood) in (Gaussian, StudentT)
    assert learner.f is not None

    # The sample is made of whole pools, since what `draw` returns may depend on their size.
    def labelled_pool(truth: ObservationModel, key: jax.Array) -> LabelledRows:
        rows = pools(truth, key, size).reveal(jnp.arange(size, dtype=jnp.int32))
        if not mirrored:
            return rows
        means = jax.vmap(truth.model, (None, 0))(truth.values, for_truth(rows.x))
        opposite = rows._replace(y=2 * means - rows.y)
        return jax.tree.map(lambda *both: jnp.concatenate(both), rows, opposite)

    with precision(campaign.dtype):
        # The study's seed is left out, so that studies with different seeds can be pooled.
        key = jax.random.fold_in(jax.random.key(0), 2**31 - 1)
        x = jax.eval_shape(lambda: pools(truth, key, size).x)
        width = sum(leaf.size for leaf in jax.tree.leaves(x)) // size
        width += len(refit.start.model.layout.free) * campaign.outputs
        keys = jax.random.split(key, max(1, min(_ROWS, _NUMBERS // width) // size))
        stacked = jax.device_get(jax.lax.map(partial(labelled_pool, jax.device_put(truth)), keys))
    rows = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), stacked)
    try:
        result = fit(
            learner.f,
            learner.params,
            rows.x,
            rows.y,
            rows.error if has_errors else None,
            refit.likelihood,
            learner.prior,
            bounds=learner.bounds,
            frozen=learner.frozen,
            dtype=campaign.dtype,
        )
    except FisheralError as cause:
        raise type(cause)(
            f"Errors are measured from the fit of the learner's f to {len(rows.y):,} rows from "
            "draw, with labels from the truth, and that fit failed. ",
            *cause.args,
        ) from cause
    # A study keeps this fit, and has no use for the sample's rows.
    return replace(result.at_estimate(), labelled=None, examples=None)
