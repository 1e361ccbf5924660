"""The negative log posterior of a fit, and the quantities that a step of Fisher scoring needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fisheral.arrays import namespace, set_at
from fisheral.inference.priors import Prior
from fisheral.linalg.factorization import Inverse, column_norms, rank_tolerance
from fisheral.messages import listing
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.observation_model import ObservationModel
from fisheral.sources.fits.labelled import Labelled, LabelledRows
from fisheral.sources.fits.noise_scoring import Components, NoiseScoring, NoiseStep
from fisheral.typing import Array, Bool, Float, Int, Shaped

Free = Float[Array, " free"]
"""One number for each parameter of f that is not frozen."""


class Local(NamedTuple):
    """The quadratic approximation of the objective at one point, and the steps that it implies.

    Attributes:
        loss: the negative log posterior, or infinity if it or its derivatives are not finite.
        gradient: its gradient, with zeros for the parameters at an active bound.
        root: the triangular R for which R'R is the information, the prior's included.
        movable: false for the parameters at an active bound.
        newton: the full Fisher scoring step.
        distance: the length of that step in standard errors, which is the Newton decrement.
        rank: the rank of the information about the movable parameters.
        reach: the norm of each column of the Jacobian, or how far a parameter moves the outputs.
        loss_rounding: the rounding error to expect in `loss`.
        distance_rounding: the rounding error to expect in `distance`.
        noise: the scoring step for the noise parameters.
        leverage: the diagonal of the hat matrix.
    """

    loss: Float[Array, ""]
    gradient: Free
    root: Float[Array, "free free"]
    movable: Bool[Array, " free"]
    newton: Free
    distance: Float[Array, ""]
    rank: Int[Array, ""]
    reach: Free
    loss_rounding: Float[Array, ""]
    distance_rounding: Float[Array, ""]
    noise: NoiseStep
    leverage: Float[Array, "example output"]


@dataclass(frozen=True)
class Objective:
    """The problem of estimating a model's parameters and its noise parameters from labelled rows.

    It is shared by `fit`, which evaluates the rows in chunks on the host, and the pure `core.fit`.

    Attributes:
        start: the model at the starting values of both.
        terms: computes what the labelled rows contribute at a point.
        prior: the prior and the bounds.
        noise: which noise parameters are estimated, and their limits.
        dtype: the precision in which f runs.
    """

    start: ObservationModel
    terms: Callable[[ObservationModel], Labelled]
    prior: Prior
    noise: NoiseScoring
    dtype: np.dtype

    @classmethod
    def of(
        cls,
        point: ObservationModel,
        likelihood: Likelihood,
        prior: Prior,
        rows: LabelledRows,
        terms: Callable[[ObservationModel], Labelled],
        dtype: np.dtype,
    ) -> "Objective":
        """Set up the problem, and choose the values that the noise parameters start from.

        Args:
            point: the model at the starting values, with noise parameters in the output's shape.
            likelihood: the user's likelihood. Its open noise parameters are estimated.
            rows: the labels and their errors, which set those starting values.
            prior, terms, dtype: as the attributes.
        """
        labels = rows.y, namespace(rows.y).asarray(rows.error), rows.mask
        epsilon = float(np.finfo(dtype).eps)
        ranges = {p: p.search_range(*labels, epsilon) for p in likelihood.open_parameters}
        start = point.with_noise({p.name: first for p, (first, _) in ranges.items()})
        start = start.broadcast(point.components.shape[:-1])
        noise = NoiseScoring.of(start, {p: least for p, (_, least) in ranges.items()})
        return cls(start, terms, prior, noise, dtype)

    @property
    def limits(self) -> Float[np.ndarray, "2 free"]:
        """The lower and the upper bound of each free parameter."""
        return self.prior.limits[:, self.prior.layout.free].astype(self.start.values.dtype)

    @property
    def names(self) -> Shaped[np.ndarray, " free"]:
        """The names of the free parameters."""
        return np.array(self.prior.layout.names)[self.prior.layout.free]

    @property
    def unit_outputs(self) -> bool:
        """Whether a change of 1 in an output is material, as it is for logits and log rates."""
        return not isinstance(self.start.likelihood, Scattered)

    def describe(self, free: Free) -> str:
        """List these values of the free parameters, for a message."""
        return listing(f"{n} = {value:.6g}" for n, value in zip(self.names, free, strict=True))

    def at(self, free: Free, variance: Components) -> ObservationModel:
        """Return the model at these free parameters and variance components."""
        layout = self.prior.layout
        values = set_at(self.start.values, layout.free, free) if layout.frozen else free
        return replace(
            self.start, values=values, variance=variance.reshape(self.start.variance.shape)
        )

    def evaluate(self, free: Free, variance: Components) -> Local:
        """Sum the rows and the prior into the quadratic approximation of the objective.

        A bound is active if the parameter lies on it and the descent direction points outward.
        """
        point = self.at(free, variance)
        terms, prior = self.terms(point), self.prior.terms(point.values)
        xp, width, epsilon = namespace(terms), len(free), float(np.finfo(self.dtype).eps)
        rows, jacobian = terms.rows.reshape(-1, width), terms.jacobian.reshape(-1, width)
        loss, root = terms.loss.sum() + prior.loss, terms.root(prior.root)
        gradient = terms.slope.ravel() @ jacobian + prior.gradient
        finite = xp.isfinite(loss) & xp.isfinite(gradient).all() & xp.isfinite(root).all()
        movable = ~(
            ((free <= self.limits[0]) & (gradient > 0))
            | ((free >= self.limits[1]) & (gradient < 0))
        )
        root, gradient = xp.where(finite, root, 0), xp.where(finite & movable, gradient, 0)

        inverse = Inverse.of(root * movable[None], rank_tolerance(self.dtype))
        whiten = inverse.whiten * movable[:, None]
        whitened = gradient @ whiten

        # An output is rounded at its own size, or at that of the terms which cancelled in it.
        sizes = xp.abs(terms.output).ravel() + xp.abs(jacobian) @ xp.abs(free)
        loss_rounding = (
            8
            * epsilon
            * (xp.abs(terms.loss).sum() + xp.abs(terms.slope).ravel() @ sizes + xp.abs(loss))
        )
        sensitivity = column_norms(jacobian, 0.0)
        weight = (column_norms(rows, 0.0) / xp.where(sensitivity > 0, sensitivity, 1)).max()
        distance_rounding = epsilon * weight * xp.sqrt((sizes**2).mean() * width)

        leverage = terms.leverages(whiten)
        return Local(
            xp.where(finite, loss, xp.inf),
            gradient,
            root,
            movable,
            -whiten @ whitened,
            xp.linalg.norm(whitened),
            inverse.rank,
            sensitivity,
            loss_rounding,
            distance_rounding,
            self.noise.step(variance, terms.noise_score, terms.noise_rows, leverage, epsilon),
            leverage,
        )
