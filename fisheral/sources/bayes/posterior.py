"""Draws from a posterior, as a source.

A criterion for a posterior is the mean of the local criterion over some of the draws, as in
Chaloner and Verdinelli (1995). Each of those draws is one block, with an information matrix of its
own: that of the prior, plus the Fisher information of the labelled rows at that draw.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import numpy as np

from fisheral.arrays import STATIC, pytree
from fisheral.errors import InputError, UnidentifiedError
from fisheral.inference.latent import information_of
from fisheral.inference.nuts import Diagnostics
from fisheral.linalg.factorization import Inverse, invert, rank_tolerance, triangular
from fisheral.observations.likelihoods.base import Likelihood, Scattered, require_stated
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.noise_parameters import Spread
from fisheral.observations.observation_model import ObservationModel
from fisheral.observations.response import Error, Measurement, Response
from fisheral.sources import targets
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.fitting import unfitted
from fisheral.sources.fits.parametric import Conventions, Parametric
from fisheral.tables.columns import numbers
from fisheral.typing import (
    Array,
    Float,
    Inexact,
    InformationRoot,
    Int,
    ModelFn,
    PyTree,
    Shaped,
    TableLike,
    TargetLike,
)

BLOCKS = 32
"""How many draws a criterion is averaged over."""


def thinned(draws: Shaped[Array, "draw ..."], count: int) -> Shaped[Array, "kept ..."]:
    """Return at most `count` of the draws, evenly spaced."""
    return draws[np.linspace(0, len(draws) - 1, min(count, len(draws))).astype(int)]


@pytree
@dataclass(frozen=True)
class Draws(Response):
    """The observation model at several draws, each of which gives one block of a measurement.

    Attributes:
        points: the observation model, with the draw as the first axis of its arrays.
    """

    points: ObservationModel

    def __call__(self, x: PyTree, error: Error) -> Measurement:
        each = jax.vmap(lambda point: point(x, error))(self.points)
        return Measurement(
            each.factors[:, 0], each.noise[:, 0], each.mean.mean(axis=0), each.gradient[:, 0]
        )


@pytree
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Posterior(Parametric):
    """Draws of a model's parameters, from `sample_posterior` or `Posterior.from_draws`.

    Attributes:
        values: the draws of f's parameters.
        variances: the noise parameters at each draw, as variance components.
        diagnostics: the sampler's diagnostics, if the draws come from `sample_posterior`.
        blocks: how many of the draws a criterion is averaged over.
        normal: whether the prior is normal, or for `from_draws` whether the draws look normal.
        root_of_draws: `root` without any rows that `condition` has added.
    """

    values: Float[Array, "draw parameter"]
    variances: Float[Array, "draw ..."]
    diagnostics: Diagnostics | None = None
    blocks: int = field(default=BLOCKS, metadata=STATIC)
    normal: bool = field(default=False, metadata=STATIC)
    root_of_draws: InformationRoot

    @classmethod
    def of(
        cls,
        points: ObservationModel,
        root: Float[Array, "row parameter"],
        blocks: int,
        normal: bool,
        conventions: Conventions,
    ) -> Self:
        """Build it from the model at each draw. Every block gets the information R'R of `root`."""
        roots = triangular(root)[None].repeat(min(blocks, len(points.values)), axis=0)
        return cls(
            jax.tree.map(lambda draws: draws.mean(axis=0), points),
            conventions=conventions,
            values=points.values,
            variances=points.variance,
            blocks=blocks,
            normal=normal,
            root=roots,
            root_of_draws=roots,
        )

    @classmethod
    def from_draws(
        cls,
        f: ModelFn,
        samples: PyTree,
        likelihood: Likelihood = Gaussian(),
        *,
        scatter: Spread | str | None = None,
    ) -> "Posterior":
        """Take the draws of your own sampler, such as NumPyro's `mcmc.get_samples()`.

        The inverse of their covariance stands for the information so far, so the labelled rows
        are not needed.

        Args:
            f: the model, as for `fit`. It receives one draw.
            samples: a pytree with the draws on the first axis of each leaf.
            likelihood: that of the labels to come. Its noise parameters must be stated, apart
                from a scatter whose draws are given.
            scatter: the scatter's draws, or their name in `samples`.
        """
        if isinstance(scatter, str):
            if scatter not in samples:
                raise InputError(f"samples has no {scatter!r}; it has {', '.join(samples)}.")
            others = {name: draws for name, draws in samples.items() if name != scatter}
            return cls.from_draws(f, others, likelihood, scatter=samples[scatter])
        noise = {} if scatter is None else {"scatter": numbers(scatter, "scatter")}
        samples = jax.tree.map_with_path(
            lambda path, leaf: np.atleast_1d(numbers(leaf, f"samples{jax.tree_util.keystr(path)}")),
            samples,
        )
        leaves = jax.tree.leaves(samples)
        counts = {len(leaf) for leaf in [*leaves, *noise.values()] if leaf.ndim}
        if len(counts) != 1 or min(counts) < 8:
            raise InputError(
                f"Each array needs the same 8 or more draws; they have {sorted(counts)}."
            )
        count = min(counts)
        values = np.hstack([leaf.reshape(count, -1) for leaf in leaves], dtype=np.float64)
        first = unfitted(f, jax.tree.map(lambda leaf: leaf[0], samples), likelihood)[0]
        require_stated(likelihood, scatter is not None, ', or its draws, as in scatter="sigma"')
        if noise and not isinstance(likelihood, Scattered):
            raise InputError(f"{type(likelihood).__name__} has no scatter.")
        points = replace(first.linearization, values=values).with_noise(noise)
        if not any(draws.ndim for draws in noise.values()):
            points = points.broadcast((count, *points.components.shape[:-1]))
        spread = triangular((values - values.mean(axis=0)) / np.sqrt(count - 1))
        tolerance = 10 * rank_tolerance(np.float32)  # the draws may have been rounded to it
        if (tied := Inverse.of(spread[None], tolerance).involved(tolerance)).any():
            raise UnidentifiedError(
                f"The draws of {first.describe(tied)} are constant or determine each other. Pass "
                "only the sampled sites that f reads, and more draws than parameters."
            )
        # Under normality the skewness has the variance 6 / n and the excess kurtosis 24 / n.
        scores = (values - values.mean(axis=0)) / values.std(axis=0)
        moments = np.array(
            [(scores**3).mean(axis=0) / 6**0.5, ((scores**4).mean(axis=0) - 3) / 24**0.5]
        )
        normal = bool((abs(moments) < 6 / count**0.5).all())
        return cls.of(points, information_of(values), BLOCKS, normal, Conventions(guessed=True))

    @property
    def centre(self) -> Fit:
        """The model and the labelled rows at the draws' mean, with one block's information."""
        return Fit(self.linearization, self.labelled, self.conventions, root=self.root[:1])

    @property
    def samples(self) -> PyTree:
        """The draws, as a pytree like the prior with the draw on the first axis of each leaf."""
        return self.layout.trees(self.values)

    @property
    def stderr(self) -> PyTree:
        """The draws' standard deviations."""
        return self.layout.tree(self.values.std(axis=0, ddof=1))

    @property
    def noise_params(self) -> dict[str, Float[Array, " draw *output"]]:
        """The draws of each noise parameter by name. One that was not sampled is constant."""
        return self.draws.points.noise_params

    @property
    def r_hat(self) -> PyTree:
        """Each parameter's split R-hat; `None` unless the draws are from `sample_posterior`."""
        return self.diagnostics and self.layout.tree(self.diagnostics.r_hat)

    @property
    def effective_size(self) -> PyTree:
        """Each parameter's effective sample size; `None` where `r_hat` is."""
        return self.diagnostics and self.layout.tree(self.diagnostics.effective_size)

    @property
    def divergences(self) -> Int[Array, ""] | None:
        """The number of divergent transitions; `None` where `r_hat` is."""
        return None if self.diagnostics is None else self.diagnostics.divergences

    def predict(self, x: TableLike) -> Inexact[np.ndarray, "example ..."]:
        """The expected label of each row of `x`, averaged over up to 1,024 of the draws."""
        return Parametric.predict(replace(self, blocks=1024), x)

    @property
    def draws(self) -> Draws:
        """The observation model at every draw."""
        return Draws(replace(self.linearization, values=self.values, variance=self.variances))

    @property
    def response(self) -> Draws:
        return jax.tree.map(lambda draws: thinned(draws, self.blocks), self.draws)

    @property
    def block_weight(self) -> float:
        return 1 / min(self.blocks, len(self.values))

    @property
    def has_ordered_rows(self) -> bool:
        """Whether `condition` has added rows whose labels are not reflected in the draws."""
        labelled = 0 if self.labelled is None else len(self.labelled.mask)
        return self.seen is not None and len(self.seen.mask) > labelled

    def target(self, target: TargetLike, dtype: np.dtype | None = None) -> targets.Target:
        layout, blocks = self.layout, thinned(self.values, self.blocks)
        if callable(target):
            return targets.derived(layout, blocks, target, dtype, self.values)
        named = targets.named(layout, target)
        return replace(
            named,
            jacobian=named.jacobian.repeat(len(blocks), axis=0),
            draws=self.values[:, np.array(named.columns)],
        )

    def calibrated(
        self, target: targets.Target, variances: Float[np.ndarray, " target"]
    ) -> Float[np.ndarray, " target"]:
        """Rescale forecast variances so that they start from the variance of the draws.

        Let S be a target's variance over the draws, and V and V' the variances that the
        information gives before and after the new labels. If S < V, the labels add their precision
        to that of the draws, which gives 1 / (1/S + 1/V' − 1/V). Otherwise the gradients miss some
        of the spread, and the forecast is S V' / V.
        """
        assert target.draws is not None
        whiten = invert(np.asarray(self.root_of_draws, float))
        before = self.block_weight * np.square(whiten.mT @ target.jacobian).sum(axis=(0, 1))
        of_draws = np.var(target.draws, axis=0, ddof=1)
        share = variances / before
        return of_draws * share / (share + (1 - share) * np.minimum(of_draws / before, 1))

    def __repr__(self) -> str:
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(self)):
            return "Posterior"
        lines = [
            f"Posterior of {len(self.values):,} draws",
            *self._lines(self.values.std(axis=0), {}),
        ]
        if (diagnostics := self.diagnostics) is not None:
            lines.append(
                f"  R-hat up to {diagnostics.r_hat.max():.3f}, effective size from "
                f"{diagnostics.effective_size.min():.0f}, {diagnostics.divergences} divergences"
            )
        return "\n".join(lines)
