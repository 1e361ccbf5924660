"""A parametric model at a point estimate, as a source."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Inexact

from fisheral.arrays import STATIC, namespace, pytree
from fisheral.compat import is_traced
from fisheral.errors import Argument, InputError, UnidentifiedError
from fisheral.inference.forecast_scatter import require_freedom
from fisheral.inference.lack_of_fit import LackOfFit
from fisheral.linalg.factorization import Inverse, rank_tolerance
from fisheral.messages import listing
from fisheral.models.binding import DOUBLE, SINGLE, bind
from fisheral.models.codes import check_complete
from fisheral.models.switches import check_switches
from fisheral.models.witness import Witness
from fisheral.observations.candidates import Candidates
from fisheral.observations.likelihoods.base import Scattered
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.noise_parameters import Spread
from fisheral.observations.observation_model import ObservationModel
from fisheral.sources import targets
from fisheral.sources.dense import DenseSource
from fisheral.tables.columns import Columns, Levels
from fisheral.typing import Array, InformationFactor, PyTree, TableLike, TargetLike


class Labelled(NamedTuple):
    """The labelled rows at the fitted parameters, with the fields as in `Terms`.

    `leverage` allows for the prior and for active bounds. `mask` is false for padding.
    """

    output: Float[Array, "example output"]
    jacobian: Float[Array, "example output free"]
    residuals: Float[Array, " example *output"]
    slope: Float[Array, "example output"]
    weight: Float[Array, "example output"]
    leverage: Float[Array, "example output"] | None
    mask: Bool[Array, " example"]


class Conventions(NamedTuple):
    """The static facts of a fit, most of which later tables must share with the labelled one.

    Attributes:
        dtype: the precision of the results.
        dtype_is_forced: whether the user or the model chose it, so that a table cannot change it.
        had_errors: whether the labelled rows had errors.
        levels: each text column's values, in the order of their codes.
        guessed: whether the parameters were guessed, as in `assume`, and not estimated.
        had_x_errors: whether the labelled rows had errors on x.
        at_bounds: the positions of the parameters that ended at an active bound.
        witness: what f gave for the labelled rows, by which a later change of f is detected.
        bounds: the lower and the upper limit of each parameter, or of all of them.
        particular: the positions of the parameters whose priors tell them from their neighbours.
    """

    dtype: np.dtype = DOUBLE
    dtype_is_forced: bool = False
    had_errors: bool = False
    levels: Levels = ()
    guessed: bool = False
    had_x_errors: bool = False
    at_bounds: tuple[int, ...] = ()
    witness: Witness | None = None
    bounds: tuple[tuple[float, ...] | float, ...] = (-np.inf, np.inf)
    particular: tuple[int, ...] = ()


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Fit(DenseSource):
    """A model with its estimates and their covariance, from `fit` or `assume`.

    Attributes:
        linearization: the observation model at the estimates.
        labelled: the labelled rows there, if there are any.
        conventions: what later tables must share with the labelled one.
        forecast_variance: if noise parameters are estimated, the wider variance components that
            `root`, the candidates' rows and so all forecasts use.
        root_at_estimate: in that case the root at their estimates, which `stderr` uses.
    """

    linearization: ObservationModel
    labelled: Labelled | None = None
    conventions: Conventions = field(default=Conventions(), metadata=STATIC)
    forecast_variance: Float[Array, "..."] | None = None
    root_at_estimate: InformationFactor | None = None
    root: InformationFactor = field(kw_only=True)

    parametric = True

    @property
    def params(self) -> PyTree:
        """The estimates, as a pytree like the initial parameters."""
        return self.linearization.model.layout.tree(self._result(self.linearization.values))

    @property
    def stderr(self) -> PyTree:
        """Their standard errors; 0 for a frozen parameter.

        Raises:
            UnidentifiedError: if the data leave a direction free. Under `jit` those are infinite.
        """
        whiten, unidentified = self._whiten()
        xp = namespace(whiten)
        layout = self.linearization.model.layout
        return layout.tree(
            self._result(
                layout.with_frozen(xp.where(unidentified, xp.inf, xp.linalg.norm(whiten, axis=1)))
            )
        )

    @property
    def covariance(self) -> Float[Array, "parameter parameter"]:
        """The estimates' covariance matrix, in the order of `names`. It raises as `stderr` does."""
        whiten, unidentified = self._whiten()
        whiten = self.linearization.model.layout.with_frozen(
            namespace(whiten).where(unidentified[:, None], np.nan, whiten)
        )
        with jax.default_matmul_precision("highest"):
            return self._result(whiten @ whiten.T)

    @property
    def names(self) -> list[str]:
        """The name of each scalar parameter."""
        return list(self.linearization.model.layout.names)

    @property
    def unidentified(self) -> list[str]:
        """The parameters that take part in a direction that the data leave free."""
        layout = self.linearization.model.layout
        return [
            layout.names[i]
            for i in layout.free[np.asarray(self._inverse().involved(self._tolerance))]
        ]

    @property
    def levels(self) -> dict[str, tuple[str, ...]]:
        """For each text column that the model reads, its values in the order of their codes."""
        return {
            key.removeprefix("['").removesuffix("']"): levels
            for key, levels in self.conventions.levels
        }

    @property
    def noise_params(self) -> dict[str, Float[Array, "*output"]]:
        """Each noise parameter of the likelihood by name, with one value per output."""
        return jax.tree.map(self._result, self.linearization.noise_params)

    @property
    def scatter(self) -> Float[Array, "*output"] | None:
        """The intrinsic standard deviation, one per output; `None` if the likelihood has none."""
        return self.noise_params.get("scatter")

    @property
    def forecast_scatter(self) -> Float[Array, "*output"] | None:
        """The scatter that forecasts use: an estimate is widened to allow for its uncertainty."""
        return jax.tree.map(self._result, self.response.noise_params.get("scatter"))

    @property
    def dispersion(self) -> Float[Array, "*output"] | None:
        """The variance of counts over their mean, one per output; `None` if there is none."""
        return self.noise_params.get("dispersion")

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

    def predict(self, x: TableLike) -> Inexact[np.ndarray, "example ..."]:
        """The expected label of each row of `x`: a mean, a probability or a rate."""
        source, rows = self.read(x, "x")
        return np.asarray(source.linearization.model.as_given(rows.collect("mean")))

    @property
    def response(self) -> ObservationModel:
        if self.forecast_variance is None:
            return self.linearization
        return replace(self.linearization, variance=self.forecast_variance)

    @property
    def estimates_root(self) -> InformationFactor:
        """The root of the information behind `stderr` and `covariance`."""
        return self.root if self.root_at_estimate is None else self.root_at_estimate

    def at_estimate(self) -> Self:
        """Return the fit with its estimated noise taken as known, as in textbook formulas."""
        return replace(
            self, root=self.estimates_root, forecast_variance=None, root_at_estimate=None
        )

    def ordered(self, candidates: Candidates) -> Self:
        # With rows that have no labels yet, standard errors are forecasts.
        return replace(super().ordered(candidates), root_at_estimate=None)

    @property
    def needs_errors(self) -> bool:
        return self.conventions.had_errors

    @property
    def codes(self) -> Levels:
        return self.conventions.levels

    @property
    def needs_x_errors(self) -> bool:
        return self.conventions.had_x_errors

    def point_estimate(self) -> ObservationModel:
        return self.linearization

    def read(
        self, x: TableLike, name: str, dtype: np.dtype | None = None
    ) -> tuple[Self, Candidates]:
        conventions, columns = self.conventions, Columns.of(x, name)
        model, values = self.linearization.model, np.asarray(self.linearization.values)
        bound = bind(
            model,
            values,
            columns,
            conventions.levels,
            conventions.dtype if dtype is None else dtype,
        )
        if (
            dtype is None
            and bound.dtype == SINGLE
            and not (conventions.dtype_is_forced or bound.single_input)
        ):
            bound = bind(model, values, columns, conventions.levels, DOUBLE)
        if conventions.witness is not None:
            conventions.witness.check(bound.model)
        check_complete(
            bound.model,
            values.astype(bound.dtype),
            columns,
            bound.columns,
            conventions.levels,
            estimated=not conventions.guessed,
            particular=conventions.particular,
        )
        likelihood = self.linearization.likelihood
        likelihood.label_shape(bound.output_shape)
        if self.labelled is not None and self.labelled.residuals.shape[1:] != bound.output_shape:
            raise InputError(
                f"f returns {bound.output_shape} for a row of {name}, but returned "
                f"{self.labelled.residuals.shape[1:]} for a labelled row. Their shapes must match."
            )
        if (shape := self.linearization.components.shape[:-1]) not in ((), bound.output_shape):
            raise InputError(
                f"{listing(self.noise_params)} has the shape {shape}, but f returns "
                f"{bound.output_shape} for {name}."
            )
        scattered = isinstance(likelihood, Scattered)
        if bound.model.is_complex and not scattered:
            raise InputError(
                f"f returns complex numbers, which {type(likelihood).__name__} cannot take."
            )
        candidates = Candidates(
            replace(self.response, model=bound.model),
            bound.columns,
            bound.dtype,
            bound.output_shape if scattered else None,
            plain=likelihood.is_plain,
        )
        linearization = replace(self.linearization, model=bound.model)
        if bound.dtype == SINGLE and conventions.dtype == DOUBLE:
            conventions = conventions._replace(dtype=SINGLE, dtype_is_forced=True)
        return replace(
            self, linearization=linearization, conventions=conventions._replace(levels=bound.levels)
        ), candidates

    def target(self, target: TargetLike, dtype: np.dtype | None = None) -> targets.Target:
        layout = self.linearization.model.layout
        if callable(target):
            return targets.derived(layout, self.linearization.values[None], target, dtype)
        return targets.named(layout, target)

    def witnessed(self, rows: Candidates) -> Self:
        """Record what f gave for the labelled `rows`, so that a later change of f is detected."""
        assert self.labelled is not None
        values, outputs = np.asarray(self.linearization.values, rows.dtype), self.labelled.output
        witness = Witness.of(self.linearization.model, values, rows.columns, np.asarray(outputs))
        return replace(self, conventions=self.conventions._replace(witness=witness))

    def check_slopes(self, candidates: Candidates) -> None:
        point = self.linearization
        check_switches(
            point.model,
            np.asarray(point.values),
            candidates.columns,
            candidates.dtype,
            self.conventions.bounds,
        )

    def check_until(self) -> None:
        if self.labelled is not None and self.labelled.leverage is not None:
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

    def describe(self, dimensions: Bool[Array, " free"]) -> str:
        layout = self.linearization.model.layout
        return listing(layout.names[i] for i in layout.free[dimensions])

    def rank_tolerance(self, dtype: np.dtype) -> float:
        return rank_tolerance(dtype)

    def __repr__(self) -> str:
        if is_traced(self) or self.root.ndim != 3:
            return f"Fit({listing(self.names)})"
        layout, values = self.linearization.model.layout, np.asarray(self.linearization.values)
        errors = layout.with_frozen(np.linalg.norm(np.asarray(self._inverse().whiten)[0], axis=1))
        count = 0 if self.labelled is None else int(self.labelled.mask.sum())
        lines = [f"Fit to {count} labels, {type(self.linearization.likelihood).__name__}"]
        unidentified, width = set(self.unidentified), max(map(len, layout.names[:20]))
        for i, name in enumerate(layout.names[:20]):
            note = (
                "(frozen)"
                if i in layout.frozen
                else "(not identified)"
                if name in unidentified
                else f"± {errors[i]:.3g}"
            )
            digits = (
                int(np.clip(3 + np.log10(abs(values[i]) / errors[i]), 4, 15))
                if errors[i] and values[i]
                else 6
            )
            lines.append(f"  {name:<{width}}  {values[i]:.{digits}g} {note}")
        if len(values) > 20:
            lines.append(f"  and {len(values) - 20} more")
        lines += [f"  {name} {_figures(value)}" for name, value in self.noise_params.items()]
        return "\n".join([*lines, *(f"  {warning}" for warning in self.warnings())])

    @property
    def _tolerance(self) -> float:
        rounded = self.conventions.dtype_is_forced and self.conventions.dtype == SINGLE
        return rank_tolerance(SINGLE if rounded else self.root.dtype)

    def _inverse(self) -> Inverse:
        return Inverse.of(self.estimates_root, self._tolerance)

    def _whiten(self) -> tuple[Float[Array, "free free"], Bool[Array, " free"]]:
        """Return H with HH' the covariance, and a mask of the parameters that are not estimable."""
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
        return inverse.whiten[0], unidentified

    def _widened(self, factor: float) -> dict[str, Float[Array, "*output"]]:
        """The noise parameters that forecasts use, where over `factor` times their estimates."""
        return {
            name: value
            for name, value in self.response.noise_params.items()
            if np.any(value > factor * self.linearization.noise_params[name])
        }

    def _result(self, array: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return np.array(array, self.conventions.dtype)[()] if namespace(array) is np else array


def _figures(values: Spread) -> str:
    return listing(f"{value:.4g}" for value in np.ravel(values))
