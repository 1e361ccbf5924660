"""A parametric model at a point estimate, as a source."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np

from fisheral.arrays import namespace, pytree
from fisheral.compat import is_traced
from fisheral.errors import Argument, UnidentifiedError
from fisheral.inference.forecast_scatter import require_freedom
from fisheral.inference.lack_of_fit import LackOfFit
from fisheral.linalg.factorization import Inverse, rank_tolerance
from fisheral.messages import listing
from fisheral.models.binding import SINGLE
from fisheral.observations.candidates import Candidates
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.noise_parameters import Spread
from fisheral.observations.observation_model import ObservationModel
from fisheral.sources import targets
from fisheral.sources.fits.parametric import Parametric
from fisheral.typing import Array, Float, Inexact, InformationRoot, PyTree, TargetLike


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Fit(Parametric):
    """A model with its estimates and their covariance, from `fit` or `assume`.

    Attributes:
        forecast_variance: if noise parameters are estimated, the wider variance components that
            `root`, the candidates' rows and so all forecasts use.
        root_at_estimate: in that case the root at their estimates, which `stderr` uses.
    """

    forecast_variance: Float[Array, "..."] | None = None
    root_at_estimate: InformationRoot | None = None

    @property
    def stderr(self) -> PyTree:
        """Their standard errors; 0 for a frozen parameter.

        Raises:
            UnidentifiedError: if the data leave a direction free. Under `jit` those are infinite.
        """
        whiten = self._whiten()
        return self.layout.tree(self._result(namespace(whiten).linalg.norm(whiten, axis=1)))

    @property
    def covariance(self) -> Float[Array, "parameter parameter"]:
        """The estimates' covariance matrix, in the order of `names`. It raises as `stderr` does."""
        whiten = self._whiten()
        with jax.default_matmul_precision("highest"):
            return self._result(whiten @ whiten.T)

    @property
    def unidentified(self) -> list[str]:
        """The parameters that take part in a direction that the data leave free."""
        involved = np.asarray(self._inverse().involved(self._tolerance))
        return [self.layout.names[i] for i in self.layout.free[involved]]

    @property
    def levels(self) -> dict[str, tuple[str, ...]]:
        """For each text column that the model reads, its values in the order of their codes."""
        return {
            key.removeprefix("['").removesuffix("']"): levels
            for key, levels in self.conventions.levels
        }

    @property
    def forecast_scatter(self) -> Float[Array, "*output"] | None:
        """The scatter that forecasts use: an estimate is widened to allow for its uncertainty."""
        return jax.tree.map(self._result, self.response.noise_params.get("scatter"))

    @property
    def residuals(self) -> Inexact[Array, "example ..."]:
        """Each label less its prediction."""
        if self.labelled is None:
            return np.empty(0)
        return self.linearization.model.as_given(self._result(self.labelled.residuals))

    @property
    def lack_of_fit(self) -> LackOfFit | None:
        """Tests of the model against its residuals. A forecast holds only if they pass.

        `None` with too few labels to test, or for a likelihood whose outputs are not independent.
        """
        if self.labelled is None:
            return None
        used = np.asarray(self.labelled.mask)
        rows = jax.tree.map(lambda part: np.asarray(part)[used], self.labelled)
        normal = isinstance(self.linearization.likelihood, Gaussian)
        return LackOfFit.of(
            rows.output,
            rows.jacobian,
            rows.slope,
            rows.weight,
            rows.leverage,
            normal,
            self.needs_errors,
        )

    @property
    def response(self) -> ObservationModel:
        if self.forecast_variance is None:
            return self.linearization
        return replace(self.linearization, variance=self.forecast_variance)

    @property
    def estimates_root(self) -> InformationRoot:
        """The root of the information behind `stderr` and `covariance`."""
        return self.root if self.root_at_estimate is None else self.root_at_estimate

    def at_estimate(self) -> Self:
        """Return the fit with its estimated noise taken as known, as in textbook formulas."""
        return replace(
            self, root=self.estimates_root, forecast_variance=None, root_at_estimate=None
        )

    def with_pending(self, candidates: Candidates) -> Self:
        # With rows that have no labels yet, standard errors are forecasts.
        return replace(super().with_pending(candidates), root_at_estimate=None)

    def target(self, target: TargetLike, dtype: np.dtype | None = None) -> targets.Target:
        if callable(target):
            return targets.derived(self.layout, self.linearization.values[None], target, dtype)
        return targets.named(self.layout, target)

    def check_until(self) -> None:
        if self.labelled is not None:
            leverage = np.asarray(self.labelled.leverage)[np.asarray(self.labelled.mask)]
            for name in self._widened(1.0):
                require_freedom((1 - leverage).sum(axis=0).min(), name)

    def warnings(self) -> list[str]:
        messages = []
        if (tests := self.lack_of_fit) and tests.findings:
            messages.append(f"lack of fit, so distrust forecasts: {'; '.join(tests.findings)}")
        if bounded := [self.names[i] for i in self.conventions.at_bounds]:
            messages.append(
                f"at a bound, which standard errors take no account of: {listing(bounded)}"
            )
        return messages + [
            f"the {name} is uncertain, so forecasts allow for {_figures(value)}"
            for name, value in self._widened(1.1).items()
        ]

    def rank_tolerance(self, dtype: np.dtype) -> float:
        return rank_tolerance(dtype)

    def __repr__(self) -> str:
        if is_traced(self) or self.root.ndim != 3:
            return f"Fit({listing(self.names)})"
        errors = np.linalg.norm(np.asarray(self._inverse().whiten)[0], axis=1)
        notes = dict.fromkeys(self.unidentified, "(not identified)")
        notes |= {self.layout.names[i]: "(frozen)" for i in self.layout.frozen}
        count = 0 if self.labelled is None else int(self.labelled.mask.sum())
        return "\n".join(
            [
                f"Fit to {count} labels, {type(self.linearization.likelihood).__name__}",
                *self._lines(self.layout.with_frozen(errors), notes),
                *(f"  {name} {_figures(value)}" for name, value in self.noise_params.items()),
                *(f"  {warning}" for warning in self.warnings()),
            ]
        )

    @property
    def _tolerance(self) -> float:
        rounded = self.conventions.dtype_is_forced and self.conventions.dtype == SINGLE
        return rank_tolerance(SINGLE if rounded else self.root.dtype)

    def _inverse(self) -> Inverse:
        return Inverse.of(self.estimates_root, self._tolerance)

    def _whiten(self) -> Float[Array, "parameter free"]:
        """Return H with HH' the covariance. An unidentified parameter's row is infinite."""
        inverse = self._inverse()
        unidentified = inverse.involved(self._tolerance)
        if not is_traced(unidentified) and unidentified.any():
            raise UnidentifiedError(
                f"The data do not determine {listing(self.unidentified)}: a combination of them "
                "changes no prediction. Freeze one, add a ",
                Argument("prior", "prior"),
                " that curves downward at these "
                "values, or label more rows. A target that is determined still works.",
            )
        whiten = namespace(inverse).where(unidentified[:, None], np.inf, inverse.whiten[0])
        return self.layout.with_frozen(whiten)

    def _widened(self, factor: float) -> dict[str, Float[Array, "*output"]]:
        """The noise parameters that forecasts use, where over `factor` times their estimates."""
        return {
            name: value
            for name, value in self.response.noise_params.items()
            if np.any(value > factor * self.linearization.noise_params[name])
        }


def _figures(values: Spread) -> str:
    return listing(f"{value:.4g}" for value in np.ravel(values))
