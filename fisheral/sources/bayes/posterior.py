"""Draws from a posterior, as a source."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np

from fisheral.arrays import STATIC, Array, PyTree, pytree
from fisheral.errors import InputError, UnidentifiedError
from fisheral.inference.latent import information_of
from fisheral.inference.nuts import Diagnostics
from fisheral.linalg.factorization import Inverse, invert, rank_tolerance, triangular
from fisheral.observations.candidates import Candidates
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.linearization import Linearization
from fisheral.observations.response import Measurement, Response
from fisheral.sources import targets
from fisheral.sources.base import Source
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.fitting import unfitted
from fisheral.tables.columns import Levels, numbers

BLOCKS = 32
"""How many draws a criterion is averaged over."""

_FOR_PREDICTION = 1024


def thinned(draws: Array, count: int) -> Array:
    """At most `count` of them, evenly spaced."""
    return draws[np.linspace(0, len(draws) - 1, min(count, len(draws))).astype(int)]


@pytree
@dataclass(frozen=True)
class Draws(Response):
    """The model at several draws, which are the blocks. Both arrays have the draw first."""

    points: Linearization

    def thinned(self, count: int) -> "Draws":
        return jax.tree.map(lambda draws: thinned(draws, count), self)

    def __call__(self, x: PyTree, error: Array) -> Measurement:
        each = jax.vmap(lambda point: point(x, error))(self.points)
        return Measurement(
            each.factors[:, 0], each.noise[:, 0], each.mean.mean(axis=0), each.gradient[:, 0]
        )


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Source):
    """Draws of a model's parameters, from `sample_posterior` or `Posterior.from_draws`."""

    centre: Fit  # at the draws' mean
    values: Array
    variances: Array
    diagnostics: Diagnostics | None = None
    blocks: int = field(default=BLOCKS, metadata=STATIC)
    normal: bool = field(default=False, metadata=STATIC)  # its prior, or its draws
    own_root: Array = None  # `root` as the draws know it, once `condition` has added to that

    parametric = True

    @classmethod
    def from_draws(
        cls, f: Any, samples: PyTree, likelihood: Likelihood = Gaussian(), *, scatter: Any = None
    ) -> "Posterior":
        """From a sampler of your own, such as NumPyro's `mcmc.get_samples()`.

        Their covariance stands for what is known, so the labelled rows are not needed.

        Args:
            f: the model, as for `fit`. It receives one draw.
            samples: a pytree with the draws on the first axis of each leaf.
            likelihood: that of the labels to come.
            scatter: its draws, or their name in `samples`, if the likelihood leaves it open.
        """
        if isinstance(scatter, str):
            if scatter not in samples:
                raise InputError(f"samples has no {scatter!r}; it has {', '.join(samples)}.")
            scatter, samples = samples[scatter], {k: v for k, v in samples.items() if k != scatter}
        samples = jax.tree.map_with_path(
            lambda path, leaf: np.atleast_1d(numbers(leaf, f"samples{jax.tree_util.keystr(path)}")),
            samples,
        )
        leaves = jax.tree.leaves(samples)
        counts = {len(leaf) for leaf in leaves} | (
            {np.size(scatter, 0)} if np.ndim(scatter) else set()
        )
        if len(counts) != 1 or min(counts) < 8:
            raise InputError(
                f"Each array needs the same 8 or more draws; they have {sorted(counts)}."
            )
        count = min(counts)
        values = np.hstack([leaf.reshape(count, -1) for leaf in leaves], dtype=np.float64)
        means = jax.tree.map(lambda leaf: leaf.mean(axis=0, dtype=np.float64), samples)
        centre = unfitted(f, means, likelihood, None, None, None)[0]
        centre = replace(centre, conventions=centre.conventions._replace(guessed=True))
        if scatter is not None and not isinstance(likelihood, Scattered):
            raise InputError(f"{type(likelihood).__name__} has no scatter.")
        if (
            scatter := likelihood.split()[1] if scatter is None else numbers(scatter, "scatter")
        ) is None:
            raise InputError(
                'Pass the scatter\'s draws, as in scatter="sigma", or fix it in the likelihood.'
            )
        shape = np.shape(scatter)[np.shape(scatter)[:1] == (count,) :]
        variances = np.broadcast_to(np.square(scatter, dtype=np.float64), (count, *shape))
        spread = triangular((values - values.mean(axis=0)) / np.sqrt(count - 1))
        tolerance = 10 * rank_tolerance(np.float32)  # the draws may have been rounded to it
        if (tied := Inverse.of(spread[None], tolerance).involved(tolerance)).any():
            raise UnidentifiedError(
                f"The draws of {centre.describe(tied)} are constant or determine each other. Pass "
                "only the sampled sites that f reads, and more draws than parameters."
            )
        point = replace(centre.linearization, variance=variances.mean(axis=0))
        centre = replace(centre, linearization=point, root=triangular(information_of(values))[None])
        scores = (values - values.mean(axis=0)) / values.std(axis=0)
        moments = np.array(
            [(scores**3).mean(axis=0) / 6**0.5, ((scores**4).mean(axis=0) - 3) / 24**0.5]
        )
        normal = bool((abs(moments) < 6 / count**0.5).all())
        return cls(centre, values, variances, normal=normal).knowing(centre.root[0])

    def knowing(self, root: Array) -> "Posterior":
        """With the same information for every draw."""
        return replace(self, root=root[None].repeat(min(self.blocks, len(self.values)), axis=0))

    @property
    def samples(self) -> PyTree:
        """A pytree like the prior, with the draws on the first axis."""
        return self.centre.linearization.model.layout.trees(self.values)

    @property
    def params(self) -> PyTree:
        """The draws' means."""
        return self._tree(self.values.mean(axis=0))

    @property
    def stderr(self) -> PyTree:
        """The draws' standard deviations."""
        return self._tree(self.values.std(axis=0, ddof=1))

    @property
    def scatter(self) -> Array:
        """The scatter's draws; `None` if the likelihood has none."""
        return None if self.centre.scatter is None else self.variances**0.5

    @property
    def dispersion(self) -> Array:
        """The variance of counts over their mean; `None` for other labels."""
        return self.centre.dispersion

    @property
    def r_hat(self) -> PyTree:
        """Each parameter's split R-hat; `None` unless these draws are from NUTS here."""
        return self.diagnostics and self._tree(self.diagnostics.r_hat)

    @property
    def effective_size(self) -> PyTree:
        """Each parameter's effective sample size, likewise."""
        return self.diagnostics and self._tree(self.diagnostics.effective_size)

    @property
    def divergences(self) -> Array:
        """How many steps diverged, likewise."""
        return self.diagnostics and self.diagnostics.divergences

    def predict(self, x: Any) -> np.ndarray:
        """The expected label of each row of `x`, averaged over the draws."""
        source, rows = replace(self, blocks=_FOR_PREDICTION).read(x, "x")
        return source.centre.linearization.model.as_given(rows.collect("mean"))

    @property
    def draws(self) -> Draws:
        return Draws(
            replace(self.centre.linearization, values=self.values, variance=self.variances)
        )

    @property
    def response(self) -> Draws:
        return self.draws.thinned(self.blocks)

    @property
    def block_weight(self) -> float:
        return 1 / min(self.blocks, len(self.values))

    @property
    def needs_errors(self) -> bool:
        return self.centre.needs_errors

    @property
    def has_ordered_rows(self) -> bool:
        """Whether `condition` has added rows that the draws know nothing of."""
        labelled = 0 if self.centre.seen is None else len(self.centre.seen.mask)
        return self.seen is not None and len(self.seen.mask) > labelled

    def point_estimate(self) -> Linearization:
        return self.centre.linearization

    @property
    def codes(self) -> Levels:
        return self.centre.codes

    def read(self, x: Any, name: str, dtype: np.dtype | None = None) -> tuple[Self, Candidates]:
        centre, candidates = self.centre.read(x, name, dtype)
        source = replace(self, centre=centre)
        return source, replace(candidates, response=source.response)

    def target(self, target: Any, dtype: np.dtype | None = None) -> targets.Target:
        layout, blocks = self.centre.linearization.model.layout, thinned(self.values, self.blocks)
        if callable(target):
            return targets.derived(layout, blocks, target, dtype, self.values)
        found = targets.named(layout, target)
        return replace(
            found,
            jacobian=found.jacobian.repeat(len(blocks), axis=0),
            draws=self.values[:, np.array(found.columns)],
        )

    def check_slopes(self, candidates: Candidates) -> None:
        self.centre.check_slopes(candidates)

    def condition(self, x: Any, error: Any = None, x_error: Any = None) -> Self:
        return replace(super().condition(x, error, x_error), own_root=self._root_of_draws)

    def calibrated(self, target: targets.Target, variances: np.ndarray) -> np.ndarray:
        """They start from the draws' own spread, however far from normal that is.

        Labels add their precision to it. But where the gradients miss some of the spread, labels
        shrink it only by the factor that they shrink the rest.
        """
        whiten = invert(np.asarray(self._root_of_draws, float))
        local = self.block_weight * np.square(whiten.mT @ target.jacobian).sum(axis=(0, 1))
        spread = np.var(target.draws, axis=0, ddof=1)  # type: ignore[arg-type]
        left, ratio = variances / local, spread / local
        return spread * left / (left + (1 - left) * np.minimum(ratio, 1))

    def describe(self, dimensions: np.ndarray) -> str:
        return self.centre.describe(dimensions)

    def __repr__(self) -> str:
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(self)):
            return "Posterior"
        names, found = self.centre.names, self.diagnostics
        lines, width = [f"Posterior of {len(self.values):,} draws"], max(map(len, names[:20]))
        for name, draws in zip(names[:20], self.values.T, strict=False):
            digits = int(np.clip(3 + np.log10(abs(draws.mean()) / draws.std() + 1), 4, 15))
            lines.append(f"  {name:<{width}}  {draws.mean():.{digits}g} ± {draws.std():.3g}")
        lines += [f"  and {len(names) - 20} more"] * (len(names) > 20)
        if found is not None:
            lines.append(
                f"  R-hat up to {found.r_hat.max():.3f}, effective size from "
                f"{found.effective_size.min():.0f}, {found.divergences} divergences"
            )
        return "\n".join(lines)

    @property
    def _root_of_draws(self) -> Array:
        return self.root if self.own_root is None else self.own_root

    def _tree(self, vector: Array) -> PyTree:
        return self.centre.linearization.model.layout.tree(vector)
