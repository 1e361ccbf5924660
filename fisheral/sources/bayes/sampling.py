"""`sample_posterior`, and the same as a pure function.

The sampler sees one vector: the parameters of f, followed by the open noise parameters. The
dispersion of a quasi-likelihood has no density, so it is estimated at the draws' mean, and the
draws are then taken again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, bucket, keep_rows, namespace, pad, precision, pytree
from fisheral.errors import InputError, Status, checked_count
from fisheral.inference import nuts
from fisheral.inference.distributions import dist, particular
from fisheral.inference.latent import Latent
from fisheral.inference.nuts import Chains, Diagnostics, Nuts
from fisheral.linalg.factorization import Inverse, qr_update, rank_tolerance
from fisheral.models.binding import DOUBLE
from fisheral.models.model import as_real
from fisheral.models.parameters import Layout
from fisheral.observations.candidates import ZERO_NOISE, cast, refuse_rows
from fisheral.observations.likelihoods.base import Likelihood, require_stated
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.noise_parameters import NoiseParameter, Scatter, Spread
from fisheral.observations.observation_model import ObservationModel, Parameters
from fisheral.sources.bayes.posterior import BLOCKS, Posterior
from fisheral.sources.dense import Seen
from fisheral.sources.fits.estimation import traced_model
from fisheral.sources.fits.fitting import checked_labels, unfitted
from fisheral.sources.fits.labelled import Labelled, LabelledRows, chunked_terms
from fisheral.sources.fits.noise_scoring import NoiseScoring
from fisheral.sources.fits.parametric import Conventions
from fisheral.typing import Array, Bool, Float, Int, ModelFn, PerRow, PyTree, Scalar, TableLike

if TYPE_CHECKING:
    from numpyro.distributions import Distribution


_CHUNKS, _LEAST_ROWS = 32, 4096
"""Labels are padded and cut into this many chunks, of which only the filled ones are read.

A table can therefore grow without a new compilation, and without paying for its padding.
"""

_MOST_R_HAT_IN_THE_CORE = 1.2
"""This is looser than the limit of the checked call, since studies run many short chains."""


@pytree
@dataclass(frozen=True)
class _Unknowns:
    """The observation model as a function of the vector that is sampled.

    Attributes:
        point: the model, with the values of the noise parameters that are not sampled.
        sampled: the noise parameters that follow the parameters of f in the vector.
    """

    point: ObservationModel
    sampled: tuple[NoiseParameter, ...] = field(metadata=STATIC)

    @classmethod
    def of(cls, point: ObservationModel, likelihood: Likelihood, shape: tuple[int, ...]) -> Self:
        """Sample what the user's likelihood leaves open, for outputs of this shape."""
        open_parameters = likelihood.open_parameters
        sampled = tuple(parameter for parameter in open_parameters if not parameter.quasi)
        return cls(point.broadcast(shape) if open_parameters else point, sampled)

    def at(self, vectors: Float[Array, "*draw unknown"]) -> ObservationModel:
        """Return the model at one vector, or at many, with the draw as its arrays' first axis."""
        xp, point, draws = namespace(vectors), self.point, vectors.shape[:-1]
        values, noise = xp.split(vectors, [len(point.values)], axis=-1)
        shape = point.components.shape[:-1]
        noise = xp.moveaxis(noise.reshape(*draws, len(self.sampled), *shape), len(draws), 0)
        return replace(point.broadcast(draws + shape), values=values).with_noise(
            {parameter.name: value for parameter, value in zip(self.sampled, noise, strict=True)}
        )

    def log_likelihood(
        self, rows: LabelledRows, vector: Float[Array, " unknown"]
    ) -> Float[Array, ""]:
        """The log likelihood of the rows at one vector."""
        each = jax.vmap(self.at(vector).log_prob)(rows.x, rows.y, rows.error)
        return jnp.where(rows.mask, each, 0).sum()

    def prior(
        self, latent: Latent, scatter_prior: "Distribution | None", rows: LabelledRows
    ) -> Latent:
        """Extend the prior of f's parameters to the whole vector."""
        for parameter in self.sampled:
            given = scatter_prior if parameter == Scatter() else None
            shape = self.point.components.shape[:-1]
            latent = with_scatter(latent, given, rows.y, rows.mask, shape, parameter)
        return latent


def sample_posterior(
    f: ModelFn,
    prior: PyTree,
    x: TableLike = None,
    y: PerRow = None,
    likelihood: Likelihood = Gaussian(),
    seed: int = 0,
    *,
    error: PerRow = None,
    scatter_prior: "Distribution | None" = None,
    start: PyTree = None,
    sampler: Nuts = Nuts(),
    blocks: int = BLOCKS,
    mesh: jax.sharding.Mesh | None = None,
) -> Posterior:
    """Draw the parameters from their posterior by NUTS, or with no labels from their prior.

    Args:
        f: the model, as for `fit`.
        prior: a NumPyro distribution for each parameter, as a pytree that `f` takes.
        x: the labelled examples.
        y: their labels.
        likelihood: the labels' distribution. The noise parameters that it leaves open are sampled
            too. Poisson's dispersion is instead estimated at the draws' mean, and if it exceeds 1
            they are drawn again.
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
    centre = unfitted(f, zeros, likelihood)[0]
    conventions = Conventions(particular=particular(latent.distributions, latent.entries))
    if scatter_prior is not None and Scatter() not in likelihood.open_parameters:
        raise InputError("scatter_prior needs a likelihood whose scatter is left open.")

    if x is None:
        require_stated(likelihood, scatter_prior is not None, " or scatter_prior=")
        shape = centre.linearization.components.shape[:-1]
        with precision():
            root = np.asarray(cast(latent, DOUBLE).root())
            joint = latent
            if scatter_prior is not None:
                joint, shape = latent.plus(scatter_prior), scatter_prior.shape()
            draws = cast(joint, DOUBLE).draw(key, sampler.chains * sampler.draws)
        points = _Unknowns.of(centre.linearization, likelihood, shape).at(np.asarray(draws))
        return Posterior.of(
            points, root, blocks, latent.is_normal, conventions._replace(guessed=True)
        )

    centre, table = replace(centre, conventions=conventions).candidates(x, error, "x")
    shape, count = table.shapes.mean.shape[1:], table.size
    labels = checked_labels(y, x, likelihood, shape)
    if centre.linearization.likelihood == Gaussian() and not np.all(centre.linearization.variance):
        refuse_rows((np.atleast_1d(table.error) == 0, *ZERO_NOISE), table="x")
    size = bucket(count, _LEAST_ROWS)
    inputs, errors = table.inputs(slice(None), size)
    errors = errors if errors.ndim else np.full(size, errors)
    rows = LabelledRows(inputs, pad(labels, size), errors, np.arange(size) < count)
    chunks = jax.tree.map(lambda leaf: leaf.reshape(_CHUNKS, -1, *leaf.shape[1:]), rows)
    unknowns = _Unknowns.of(centre.linearization, likelihood, shape)
    names = centre.names + [p.name for p in unknowns.sampled for _ in range(math.prod(shape))]
    with precision(table.dtype):
        joint = unknowns.prior(latent, scatter_prior, rows)
    first = None if start is None else _starting_vector(start, latent, unknowns, rows)

    def sample(unknowns: _Unknowns) -> tuple[Float[Array, "draw unknown"], Diagnostics]:
        with precision(table.dtype):
            filled_chunks = math.ceil(count * _CHUNKS / size)
            arguments = *cast((unknowns, joint, chunks, first), table.dtype), filled_chunks, key
            chains, diagnostics = nuts.converged(_sample, arguments, sampler, names, mesh)
        return chains.flat.astype(DOUBLE), diagnostics

    terms = partial(chunked_terms, table, labels)
    with precision():
        source = _before_labels(sample, terms, unknowns, likelihood, cast(latent, DOUBLE), blocks)
        conventions = centre.conventions._replace(had_errors=bool(np.any(table.error)))
        source = replace(source, conventions=conventions).witnessed(table)
        source = source.with_pending(replace(table, response=source.response))
    return replace(source, root_of_draws=source.root)


def sample_pure(
    f: ModelFn,
    prior: PyTree,
    rows: LabelledRows,
    likelihood: Likelihood,
    key: jax.Array,
    scatter_prior: "Distribution | None",
    sampler: Nuts,
    blocks: int,
) -> tuple[Posterior, Int[Array, ""]]:
    """The pure sampler; see `fisheral.core.sample_posterior`."""
    latent = Latent.of(prior)
    zeros = jnp.zeros(latent.layout.offsets[-1])
    point, shape = traced_model(f, latent.layout, zeros, likelihood, rows.x)
    y = as_real(rows.y).astype(zeros.dtype).reshape(len(rows.y), *likelihood.label_shape(shape))
    error = jnp.broadcast_to(rows.error, jnp.shape(rows.error) or len(y))
    # Padding is replaced by a labelled row, since even a masked NaN would spoil the gradient.
    stand_in = jnp.where(rows.mask, jnp.arange(len(y)), jnp.argmax(rows.mask))
    x, y, error = jax.tree.map(lambda leaf: leaf[stand_in], (rows.x, y, error))
    rows = LabelledRows(x, y, error, rows.mask)
    unknowns = _Unknowns.of(point, likelihood, shape)
    joint = unknowns.prior(latent, scatter_prior, rows)

    def sample(unknowns: _Unknowns) -> tuple[Float[Array, "draw unknown"], Diagnostics]:
        log_likelihood = partial(unknowns.log_likelihood, rows)
        chains = nuts.run(
            log_likelihood,
            joint,
            key,
            sampler,
            sampler.acceptance,
            singular=point.model.traits.singular,
        )
        return chains.flat, Diagnostics(chains.r_hat, jnp.empty(0), chains.divergences.sum())

    source = _before_labels(sample, rows.terms, unknowns, likelihood, latent, blocks)
    each = source.response.over(x, error)
    root = qr_update(source.root, keep_rows(rows.mask, each.weighted))
    assert source.diagnostics is not None
    mixed = (source.diagnostics.r_hat <= _MOST_R_HAT_IN_THE_CORE).all()
    smooth = source.diagnostics.divergences <= 5 * nuts.MOST_DIVERGING * len(source.values)
    status = jnp.where(mixed & smooth, Status.OK, Status.NOT_CONVERGED)
    status = jnp.where(jnp.isfinite(source.values).all(), status, Status.NOT_FINITE)
    seen = Seen(each.factors, each.noise, rows.mask)
    source = replace(source, root=root, root_of_draws=root, seen=seen, diagnostics=None)
    source = replace(source, examples=rows.examples(point.model))
    return source, status.astype(jnp.int32)


def _before_labels(
    sample: Callable[[_Unknowns], tuple[Float[Array, "draw unknown"], Diagnostics]],
    terms_at: Callable[[ObservationModel], Labelled],
    unknowns: _Unknowns,
    likelihood: Likelihood,
    latent: Latent,
    blocks: int,
) -> Posterior:
    """Sample, and build the posterior with only the prior's information in its blocks.

    Args:
        sample: runs the sampler, and returns its draws and their diagnostics.
        terms_at: computes the labelled rows' terms at a point.
        unknowns: the model that is sampled.
        likelihood: the user's likelihood.
        latent: the prior of f's parameters.
        blocks: how many of the draws a criterion is averaged over.

    Returns:
        The posterior, to whose blocks the caller adds the labelled rows.
    """
    xp = namespace(unknowns)
    root = xp.asarray(latent.root())

    def run(unknowns: _Unknowns, _: None = None) -> tuple[_Unknowns, Posterior]:
        draws, diagnostics = sample(unknowns)
        source = Posterior.of(unknowns.at(draws), root, blocks, latent.is_normal, Conventions())
        terms = terms_at(mean := source.linearization)
        if likelihood.estimates_dispersion:
            unknowns = replace(unknowns, point=_with_dispersion(mean, likelihood, terms, root))
        return unknowns, replace(source, labelled=terms, diagnostics=diagnostics)

    if xp is jnp and likelihood.estimates_dispersion:  # a loop compiles the sampler only once
        return jax.tree.map(lambda both: both[1], jax.lax.scan(run, unknowns, length=2)[1])
    dispersed, source = run(unknowns)
    is_wider = likelihood.estimates_dispersion and dispersed.point.variance.any()
    return run(dispersed)[1] if is_wider else source


def with_scatter(
    latent: Latent,
    given: "Distribution | None",
    y: Float[Array, " example *label"],
    mask: Bool[Array, " example"],
    shape: tuple[int, ...],
    parameter: NoiseParameter = Scatter(),
) -> Latent:
    """Extend a prior by that of a noise parameter, which is by default the scatter.

    Args:
        latent: the prior so far.
        given: the user's prior for it. By default it is a half-Cauchy (Gelman, 2006) whose scale is
            the parameter's starting value. For a scatter that is the labels' standard deviation.
        y: the labels.
        mask: false for the rows that are padding.
        shape: the shape of f's output. Each output has a value of its own.
        parameter: the noise parameter.
    """
    if given is None:
        given = dist().HalfCauchy(_typical_value(parameter, y, mask))
    joint = latent.plus(given)  # which also checks it
    return joint if given.shape() == shape else latent.plus(given.expand(shape))


def _typical_value(
    parameter: NoiseParameter, y: Float[Array, " example *label"], mask: Bool[Array, " example"]
) -> Spread:
    """The value from which a fit to these labels would start to estimate a noise parameter."""
    return parameter.search_range(y, np.zeros(()), mask, float(np.finfo(y.dtype).eps))[0]


def _with_dispersion(
    point: ObservationModel,
    likelihood: Likelihood,
    terms: Labelled,
    prior_root: Float[Array, "parameter parameter"],
) -> ObservationModel:
    """Estimate the quasi-dispersion by one scoring step, which reaches Pearson's estimate."""
    noise = NoiseScoring.of(point, {p: p.least for p in likelihood.open_parameters if p.quasi})
    variance, dtype = point.variance.reshape(noise.least.shape), point.values.dtype
    leverage = terms.leverages(Inverse.of(terms.root(prior_root), rank_tolerance(dtype)).whiten)
    epsilon = float(np.finfo(dtype).eps)
    step = noise.step(variance, terms.noise_score, terms.noise_rows, leverage, epsilon).step
    return replace(point, variance=noise.moved(variance, step).reshape(point.variance.shape))


def _starting_vector(
    start: PyTree, latent: Latent, unknowns: _Unknowns, rows: LabelledRows
) -> Float[np.ndarray, " unknown"]:
    """The user's starting values, followed by a quarter of each noise parameter's typical value."""
    layout, values = Layout.of(start)
    if layout != latent.layout:
        raise InputError("start must have the same names and shapes as prior.")
    shape = unknowns.point.components.shape[:-1]
    noise = [np.full(shape, _typical_value(p, rows.y, rows.mask) / 4) for p in unknowns.sampled]
    return np.append(values, noise)


def _sample(
    unknowns: _Unknowns,
    latent: Latent,
    chunks: LabelledRows,
    start: Parameters | None,
    count: Int[Array, ""],
    key: jax.Array,
    settings: Nuts,
    acceptance: Scalar,
    numbers: Int[Array, " chain"],
) -> Chains:
    """Run the sampler on the first `count` chunks of rows. See `nuts.run` for the rest.

    JAX cannot differentiate a loop of traced length in reverse mode, so each chunk's log likelihood
    is differentiated inside the loop.
    """

    def value_and_gradient(vector: Parameters) -> tuple[Float[Array, ""], Parameters]:
        def add(i: Int[Array, ""], so_far: tuple[Scalar, Parameters]) -> tuple[Scalar, Parameters]:
            rows = jax.tree.map(lambda leaf: leaf[i], chunks)
            term = jax.value_and_grad(unknowns.log_likelihood, 1)(rows, vector)
            return jax.tree.map(jnp.add, so_far, term)

        return jax.lax.fori_loop(
            0, count, add, (jnp.zeros((), vector.dtype), jnp.zeros_like(vector))
        )

    log_likelihood = jax.custom_jvp(lambda vector: value_and_gradient(vector)[0])

    @log_likelihood.defjvp
    def _(primals: tuple[Parameters], tangents: tuple[Parameters]) -> tuple[Array, Array]:
        value, gradient = value_and_gradient(*primals)
        return value, gradient @ tangents[0]

    return nuts.run(
        log_likelihood,
        latent,
        key,
        settings,
        acceptance,
        start,
        numbers,
        singular=unknowns.point.model.traits.singular,
    )
