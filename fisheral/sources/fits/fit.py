"""A parametric model at a point estimate, as a source."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from fisheral.arrays import STATIC, Array, PyTree, namespace, pytree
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
from fisheral.observations.likelihoods.poisson import LEAST_FREEDOM_FOR_DISPERSION, Poisson
from fisheral.observations.linearization import Linearization
from fisheral.sources import targets
from fisheral.sources.base import Source
from fisheral.tables.columns import Columns, Levels


class Labelled(NamedTuple):
    """The labelled rows at the fitted parameters, with the fields as in `Terms`.

    `leverage` allows for the prior and for active bounds. `mask` is false for padding.
    """

    output: Array  # (example, output)
    jacobian: Array  # (example, output, free parameter)
    residuals: Array
    slope: Array  # the derivative of the negative log likelihood by each output
    weight: Array  # the root of the information about each output; 0 if they are not independent
    leverage: Array | None  # (example, output)
    mask: Array


class Conventions(NamedTuple):
    """The static facts of a fit, most of which later tables must share with the labelled one."""

    dtype: np.dtype = DOUBLE
    dtype_is_forced: bool = False
    had_errors: bool = False
    levels: Levels = ()
    guessed: bool = False  # whether the parameters come from `assume`
    had_x_errors: bool = False
    at_bounds: tuple[int, ...] = ()  # the parameters that ended at an active bound
    witness: Witness | None = None
    bounds: tuple[Any, Any] = (-np.inf, np.inf)  # each parameter's lower and upper limit
    particular: tuple[int, ...] = ()  # the parameters whose priors tell them from their neighbours


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Fit(Source):
    """A model with its estimates and their covariance, from `fit` or `assume`.

    Attributes:
        forecast_variance: if the scatter is estimated, the square of the wider one that `root`,
            the candidates' rows and so all forecasts use.
        root_at_estimate: in that case the root at the estimated scatter, which `stderr` uses.
    """

    linearization: Linearization
    labelled: Labelled | None = None
    conventions: Conventions = field(default=Conventions(), metadata=STATIC)
    forecast_variance: Array | None = None
    root_at_estimate: Array | None = None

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
    def covariance(self) -> Array:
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
    def scatter(self) -> Array:
        """The intrinsic standard deviation, one per output; `None` if the likelihood has none."""
        if not isinstance(self.linearization.likelihood, Scattered):
            return None
        return self._result(self.linearization.variance**0.5)

    @property
    def forecast_scatter(self) -> Array:
        """The scatter that forecasts use: an estimate is widened to allow for its uncertainty."""
        return None if self.scatter is None else self._result(self.response.variance**0.5)

    @property
    def dispersion(self) -> Array:
        """The variance of counts over their mean, one per output; `None` for other labels."""
        return self._dispersion(self.linearization)

    @property
    def residuals(self) -> Array:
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

    def predict(self, x: Any) -> np.ndarray:
        """The expected label of each row of `x`: a mean, a probability or a rate."""
        source, rows = self.read(x, "x")
        return source.linearization.model.as_given(rows.collect("mean"))

    @property
    def response(self) -> Linearization:
        if self.forecast_variance is None:
            return self.linearization
        return replace(self.linearization, variance=self.forecast_variance)

    @property
    def estimates_root(self) -> Array:
        """The root of the information behind `stderr` and `covariance`."""
        return self.root if self.root_at_estimate is None else self.root_at_estimate

    def at_estimate(self) -> Self:
        """Return the fit with its estimated scatter taken as known, as in textbook formulas."""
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

    def point_estimate(self) -> Linearization:
        return self.linearization

    def read(self, x: Any, name: str, dtype: np.dtype | None = None) -> tuple[Self, Candidates]:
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
        if np.shape(self.linearization.variance) not in ((), bound.output_shape):
            raise InputError(
                f"scatter has the shape {np.shape(self.linearization.variance)}, but f returns "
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

    def target(self, target: Any, dtype: np.dtype | None = None) -> targets.Target:
        layout = self.linearization.model.layout
        if callable(target):
            return targets.derived(layout, self.linearization.values[None], target, dtype)
        return targets.named(layout, target)

    def witnessed(self, rows: Candidates) -> Self:
        """Record what f gave for the labelled `rows`, so that a later change of f is detected."""
        assert self.labelled is not None
        point = self.linearization
        values = point.values.astype(rows.dtype)
        witness = Witness.of(point.model, values, rows.columns, self.labelled.output)
        return replace(self, conventions=self.conventions._replace(witness=witness))

    def check_slopes(self, candidates: Candidates) -> None:
        point = self.linearization
        check_switches(
            point.model, point.values, candidates.columns, candidates.dtype, self.conventions.bounds
        )

    def check_until(self) -> None:
        if self.forecast_variance is None or self.labelled is None:
            return
        residual_freedom = 1 - np.asarray(self.labelled.leverage)[np.asarray(self.labelled.mask)]
        freedom = residual_freedom.sum(axis=0).min()
        if self.scatter is not None:
            require_freedom(freedom, "scatter")
        elif freedom >= LEAST_FREEDOM_FOR_DISPERSION:
            require_freedom(freedom, "dispersion")

    def warnings(self) -> list[str]:
        messages = []
        if (tests := self.lack_of_fit) and tests.findings:
            messages.append(f"lack of fit, so distrust forecasts: {'; '.join(tests.findings)}")
        if bounded := [self.names[i] for i in self.conventions.at_bounds]:
            messages.append(
                f"at a bound, which standard errors take no account of: {listing(bounded)}"
            )
        for name, estimate, used in (
            ("scatter", self.scatter, self.forecast_scatter),
            ("dispersion", self.dispersion, self._dispersion(self.response)),
        ):
            if estimate is not None and np.any(used > 1.1 * estimate):
                messages.append(f"the {name} is uncertain, so forecasts allow for {_figures(used)}")
        return messages

    def describe(self, dimensions: np.ndarray) -> str:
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
        if self.scatter is not None:
            lines.append(f"  scatter {_figures(self.scatter)}")
        if self.dispersion is not None:
            lines.append(f"  dispersion {_figures(self.dispersion)}")
        return "\n".join([*lines, *(f"  {warning}" for warning in self.warnings())])

    @property
    def _tolerance(self) -> float:
        rounded = self.conventions.dtype_is_forced and self.conventions.dtype == SINGLE
        return rank_tolerance(SINGLE if rounded else self.root.dtype)

    def _inverse(self) -> Inverse:
        return Inverse.of(self.estimates_root, self._tolerance)

    def _whiten(self) -> tuple[Array, Array]:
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

    def _dispersion(self, point: Linearization) -> Array:
        if not isinstance(point.likelihood, Poisson):
            return None
        return self._result(point.likelihood.dispersion_at(point.variance))

    def _result(self, array: Array) -> Array:
        return np.array(array, self.conventions.dtype)[()] if namespace(array) is np else array


def _figures(values: Array) -> str:
    return listing(f"{value:.4g}" for value in np.ravel(values))
