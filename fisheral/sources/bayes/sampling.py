"""`sample_posterior`, checked and as a pure function."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree, bucket, keep_rows, namespace, pad, precision
from fisheral.errors import InputError, Status, checked_count, optional
from fisheral.inference import nuts
from fisheral.inference.distributions import particular
from fisheral.inference.latent import Latent
from fisheral.inference.nuts import Chains, Diagnostics, Nuts
from fisheral.inference.priors import PriorTerms
from fisheral.linalg.factorization import join, qr_update
from fisheral.models.binding import DOUBLE
from fisheral.models.model import Model, as_real
from fisheral.models.parameters import Layout
from fisheral.observations.candidates import cast, zero_noise_error
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.likelihoods.poisson import LEAST_FREEDOM_FOR_DISPERSION
from fisheral.observations.linearization import Linearization
from fisheral.sources.base import Seen
from fisheral.sources.bayes.posterior import BLOCKS, Posterior
from fisheral.sources.fits.fitting import checked_labels, labelled_terms, unfitted
from fisheral.sources.fits.objective import Terms, examine, masked_terms

_CHUNKS, _LEAST_ROWS = 32, 4096
"""Labels are read in as many chunks as they fill, so more of them need no new code."""

_MOST_R_HAT_IN_THE_CORE = 1.2
"""Looser than the checked limit, since studies run many short chains."""


class LabelledRows(NamedTuple):
    x: PyTree
    y: Array
    error: Array
    mask: Array


def sample_posterior(
    f: Any,
    prior: PyTree,
    x: Any = None,
    y: Any = None,
    likelihood: Likelihood = Gaussian(),
    seed: int = 0,
    *,
    error: Any = None,
    scatter_prior: Any = None,
    start: PyTree = None,
    sampler: Nuts = Nuts(),
    blocks: int = BLOCKS,
    mesh: Any = None,
) -> Posterior:
    """Draw the parameters from their posterior by NUTS, or with no labels from their prior.

    Args:
        f: the model, as for `fit`.
        prior: a NumPyro distribution for each parameter, as a pytree that `f` takes.
        x: the labelled examples.
        y: their labels.
        likelihood: the labels' distribution. A scatter that it leaves open is sampled too. A
            dispersion is estimated at the draws' mean, and if it exceeds 1 they are drawn again.
        seed: for the draws.
        error: each row's known standard deviation, as for `fit`.
        scatter_prior: by default a half-Cauchy as wide as the labels' standard deviation.
        start: parameters near the mode that matters, if there are many.
        sampler: the chains' number and length.
        blocks: how many of the draws a criterion is averaged over.
        mesh: a `jax.sharding.Mesh` whose devices and processes share the chains.

    Raises:
        ConvergenceError: if the chains did not converge.
    """
    with precision():  # or a key would keep only 32 bits of its seed
        latent, key = Latent.of(prior), jax.random.key(checked_count(seed, "seed"))
    if not isinstance(sampler, Nuts):
        raise InputError(f"sampler must be a Nuts(...); got {sampler!r}.")
    if (x is None) != (y is None):
        raise InputError("Pass both x and y, or neither.")
    checked_count(blocks, "blocks", 1)
    zeros = latent.layout.tree(np.zeros(latent.layout.offsets[-1]))
    centre, unknown = (
        unfitted(f, zeros, likelihood, None, None, None)[0],
        likelihood.split()[1] is None,
    )
    unlike = particular(latent.distributions, latent.entries)
    centre = replace(centre, conventions=centre.conventions._replace(particular=unlike))
    if scatter_prior is not None and not unknown:
        raise InputError("scatter_prior needs a likelihood whose scatter is left open.")
    with precision():
        root = np.asarray(cast(latent, DOUBLE).root())

    if x is None:
        if unknown and scatter_prior is None:
            raise InputError(
                f"With no labels, pass {type(likelihood).__name__}(scatter=...) or scatter_prior=."
            )
        shape = scatter_prior.shape() if unknown else np.shape(centre.linearization.variance)
        with precision():
            whole = latent.plus(scatter_prior) if unknown else latent
            draws = np.asarray(
                _prior_draws(cast(whole, DOUBLE), key, sampler.chains * sampler.draws)
            )
        values, variances, point = _split(draws, centre.linearization, shape)
        conventions = centre.conventions._replace(guessed=True)
        centre = replace(
            centre, linearization=point, conventions=conventions, root=join(root)[None]
        )
        return Posterior(centre, values, variances, None, blocks, latent.is_normal).knowing(
            centre.root[0]
        )

    centre, table = centre.candidates(x, error, "x")
    shape, count = table.shapes.mean.shape[1:], table.size
    labels = checked_labels(y, x, likelihood, shape)
    exact = (np.atleast_1d(table.error) == 0) & (not np.all(centre.linearization.variance))
    if (
        table.error_shape is not None
        and exact.any()
        and likelihood == Gaussian(likelihood.split()[1])
    ):
        raise zero_noise_error(exact, "x")
    size = bucket(count, _LEAST_ROWS)
    inputs, errors = table.inputs(slice(None), size)
    errors = errors if errors.ndim else np.full(size, errors)
    rows = LabelledRows(inputs, pad(labels, size), errors, np.arange(size) < count)
    chunks = jax.tree.map(lambda leaf: leaf.reshape(_CHUNKS, -1, *leaf.shape[1:]), rows)
    names = centre.names + ["scatter"] * unknown * math.prod(shape)
    with precision(table.dtype):
        whole = (
            with_scatter(latent, scatter_prior, labels, rows.mask[:count], shape)
            if unknown
            else latent
        )
        begin = None if start is None else _begin(start, latent, whole, labels)

    def sampled(point: Linearization) -> tuple[Array, Array, Linearization, Terms, Diagnostics]:
        with precision(table.dtype):
            arguments = cast((point, whole, chunks, begin), table.dtype)
            arguments = *arguments, -(-count * _CHUNKS // size), key
            chains, diagnostics = nuts.converged(_sample, arguments, sampler, names, mesh)
        values, variances, point = _split(chains.flat.astype(DOUBLE), point, shape)
        return values, variances, point, labelled_terms(point, table, labels), diagnostics

    first = centre.linearization
    if likelihood.estimates_dispersion:
        first = replace(first, variance=np.zeros(shape))
    values, variances, point, terms, diagnostics = sampled(first)
    if likelihood.estimates_dispersion and (wider := _dispersed(point, terms, root)).variance.any():
        values, variances, point, terms, diagnostics = sampled(wider)
    own = join(root, terms.rows.reshape(-1, len(root)))
    conventions = centre.conventions._replace(had_errors=bool(np.any(table.error)))
    centre = replace(terms.fit(point, own, np.ones(count, bool)), conventions=conventions)
    centre = centre.witnessed(table)
    source = Posterior(centre, values, variances, diagnostics, blocks, latent.is_normal).knowing(
        root
    )
    with precision():
        return source.ordered(replace(table, response=source.response))


def sample_pure(
    f: Any,
    prior: PyTree,
    rows: LabelledRows,
    likelihood: Likelihood,
    key: Array,
    scatter_prior: Any,
    sampler: Nuts,
    blocks: int,
) -> tuple[Posterior, Array]:
    """See `fisheral.core.sample_posterior`."""
    latent, (code, scatter) = Latent.of(prior), likelihood.split()
    model, zeros = Model.of(f, latent.layout), jnp.zeros(latent.layout.offsets[-1])
    example = jax.tree.map(lambda leaf: leaf[0], rows.x)
    model, shape = model.with_traits(zeros, example), jax.eval_shape(model, zeros, example).shape
    y = as_real(rows.y).astype(zeros.dtype).reshape(len(rows.y), *code.label_shape(shape))
    error = rows.error if rows.error.ndim else jnp.full(len(y), rows.error)
    # Padding takes a labelled row's place, since even a masked NaN would spoil the gradient.
    stand_in = jnp.where(rows.mask, jnp.arange(len(y)), jnp.argmax(rows.mask))
    rows = jax.tree.map(lambda leaf: leaf[stand_in], LabelledRows(rows.x, y, error, None))._replace(
        mask=rows.mask
    )
    point = Linearization(zeros, jnp.square(1.0 if scatter is None else 1.0 * scatter), model, code)
    whole = with_scatter(latent, scatter_prior, y, rows.mask, shape) if scatter is None else latent
    root = latent.root()

    def sampled(point: Linearization) -> tuple[Chains, Array, Array, Linearization, Terms]:
        log_likelihood = partial(_log_likelihood, point, rows)
        chains = nuts.run(
            log_likelihood, whole, key, sampler, sampler.acceptance, singular=model.traits.singular
        )
        values, variances, point = _split(chains.flat, point, shape)
        terms = masked_terms(point, rows.x, rows.error, rows.y, rows.mask)
        return chains, values, variances, point, terms

    def once(point: Linearization, _: None) -> tuple[Linearization, PyTree]:
        found = sampled(point)
        return _dispersed(*found[-2:], root), found

    if code.estimates_dispersion:  # twice, in a loop so that the sampler is compiled once
        point = replace(point, variance=jnp.zeros(shape, zeros.dtype))
        found = jax.tree.map(lambda both: both[1], jax.lax.scan(once, point, length=2)[1])
    else:
        found = sampled(point)
    chains, values, variances, point, terms = found
    centre = terms.fit(point, join(root, terms.rows.reshape(-1, len(root))), rows.mask)
    source = Posterior(centre, values, variances, None, blocks, latent.is_normal).knowing(root)
    each = source.response.over(rows.x, rows.error)
    root = qr_update(source.root, keep_rows(rows.mask, each.weighted))
    good = (chains.r_hat <= _MOST_R_HAT_IN_THE_CORE).all()
    good &= chains.divergences.sum() <= 5 * nuts.MOST_DIVERGING * len(values)
    status = jnp.where(good, Status.OK, Status.NOT_CONVERGED)
    status = jnp.where(jnp.isfinite(values).all(), status, Status.NOT_FINITE).astype(jnp.int32)
    return replace(source, root=root, seen=Seen(each.factors, each.noise, rows.mask)), status


def with_scatter(
    latent: Latent, given: Any, y: Array, mask: Array, shape: tuple[int, ...]
) -> Latent:
    """The prior of the parameters and then of each output's scatter."""
    if given is None:
        xp, count = namespace(y, mask), mask.sum()
        mean = keep_rows(mask, y).sum(axis=0, keepdims=True) / count
        spread = xp.sqrt(keep_rows(mask, (y - mean) ** 2).sum(axis=0) / count)
        spread = xp.where(spread > 0, spread, xp.where(mean[0] != 0, abs(mean[0]), 1))
        given = optional("numpyro.distributions", "priors").HalfCauchy(spread)
    whole = latent.plus(given)
    return whole if given.shape() == shape else latent.plus(given.expand(shape))


def _dispersed(point: Linearization, terms: Terms, prior_root: Array) -> Linearization:
    """With the dispersion that Pearson's residuals at `point` give, less 1, as its variance."""
    xp, zeros = namespace(terms), 0 * point.values
    unbounded, epsilon = zeros > 0, float(np.finfo(zeros.dtype).eps)
    prior = PriorTerms(zeros.sum(), zeros, prior_root)
    local = examine(terms, prior, point.values, unbounded, unbounded, epsilon)
    excess = xp.where(local.freedom < LEAST_FREEDOM_FOR_DISPERSION, 0, local.variance_step)
    return replace(point, variance=xp.maximum(excess, 0).reshape(point.variance.shape))


def _begin(start: PyTree, latent: Latent, whole: Latent, labels: np.ndarray) -> np.ndarray:
    layout, values = Layout.of(start)
    if layout != latent.layout:
        raise InputError("start must have the same names and shapes as prior.")
    return np.append(values, np.full(whole.layout.offsets[-1] - len(values), labels.std() / 4 or 1))


def _split(
    draws: Array, point: Linearization, shape: tuple[int, ...]
) -> tuple[Array, Array, Linearization]:
    """The draws' parameters and squared scatters, and the model at their means."""
    xp, size = namespace(draws), len(point.values)
    values, scatters = draws[:, :size], draws[:, size:]
    if scatters.size:
        variances = scatters.reshape(len(draws), *shape) ** 2
    else:
        variances = xp.broadcast_to(point.variance, (len(draws), *xp.shape(point.variance)))
    return (
        values,
        variances,
        replace(point, values=values.mean(axis=0), variance=variances.mean(axis=0)),
    )


def _log_likelihood(point: Linearization, rows: LabelledRows, values: Array) -> Array:
    size = len(point.values)
    point = replace(
        point,
        values=values[:size],
        variance=values[size:] ** 2 if len(values) > size else point.variance,
    )
    return jnp.where(rows.mask, jax.vmap(point.log_prob)(rows.x, rows.y, rows.error), 0).sum()


def _summed(term: Callable[[Array, Array], Array], count: Array) -> Callable[[Array], Array]:
    """Σ term(i, values) for i < count. Each term is differentiated inside the loop."""

    @jax.custom_jvp
    def total(values: Array) -> Array:
        zero = jnp.zeros((), values.dtype)
        return jax.lax.fori_loop(0, count, lambda i, so_far: so_far + term(i, values), zero)

    @total.defjvp
    def slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        def add(i: Array, so_far: PyTree) -> PyTree:
            return jax.tree.map(jnp.add, so_far, jax.value_and_grad(term, 1)(i, values))

        (values,) = primals
        zeros = jnp.zeros((), values.dtype), jnp.zeros_like(values)
        value, gradient = jax.lax.fori_loop(0, count, add, zeros)
        return value, gradient @ tangents[0]

    return total


def _sample(
    point: Linearization,
    latent: Latent,
    chunks: LabelledRows,
    start: Array | None,
    count: Array,
    key: Array,
    settings: Nuts,
    acceptance: Array,
    numbers: Array,
) -> Chains:
    def term(i: Array, values: Array) -> Array:
        return _log_likelihood(point, jax.tree.map(lambda leaf: leaf[i], chunks), values)

    return nuts.run(
        _summed(term, count),
        latent,
        key,
        settings,
        acceptance,
        start,
        numbers,
        singular=point.model.traits.singular,
    )


_prior_draws = jax.jit(Latent.draw, static_argnums=2)
