"""What a fit and a posterior share: a model f with named parameters, and how it reads tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import numpy as np

from fisheral.arrays import STATIC, namespace
from fisheral.errors import InputError
from fisheral.messages import aligned, listing
from fisheral.models.binding import DOUBLE, SINGLE, bind
from fisheral.models.codes import check_complete
from fisheral.models.parameters import Layout
from fisheral.models.switches import check_switches
from fisheral.models.witness import Witness
from fisheral.observations.candidates import Candidates
from fisheral.observations.likelihoods.base import Scattered
from fisheral.observations.observation_model import ObservationModel
from fisheral.sources.dense import DenseSource
from fisheral.sources.fits.examples import MOST_PARAMETERS, Examples
from fisheral.sources.fits.labelled import Labelled
from fisheral.tables.columns import Columns, Levels
from fisheral.typing import Array, Bool, Float, Inexact, InformationRoot, PyTree, TableLike


class Conventions(NamedTuple):
    """The static facts of a source, most of which later tables must share with the labelled one.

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


@dataclass(frozen=True, eq=False, repr=False)
class Parametric(DenseSource):
    """A source whose dimensions are the free parameters of a model f.

    Attributes:
        linearization: the observation model at the estimates, or at the mean of the draws.
        labelled: what the labelled rows contribute there, if there are any.
        conventions: what later tables must share with the labelled one.
        examples: the inputs of the rows in `seen`.
    """

    linearization: ObservationModel
    labelled: Labelled | None = None
    conventions: Conventions = field(default=Conventions(), metadata=STATIC)
    root: InformationRoot = field(kw_only=True)
    examples: Examples | None = field(default=None, kw_only=True)

    parametric = True

    @property
    def layout(self) -> Layout:
        """Where each parameter lies in the flat vector."""
        return self.linearization.model.layout

    @property
    def params(self) -> PyTree:
        """The estimates or the draws' means, as a pytree like the one that f takes."""
        return self.layout.tree(self._result(self.linearization.values))

    @property
    def names(self) -> list[str]:
        """The name of each scalar parameter."""
        return list(self.layout.names)

    @property
    def noise_params(self) -> dict[str, Float[Array, "*output"]]:
        """Each noise parameter of the likelihood by name, with one value per output."""
        return jax.tree.map(self._result, self.linearization.noise_params)

    @property
    def scatter(self) -> Float[Array, "*output"] | None:
        """The intrinsic standard deviation, one per output; `None` if the likelihood has none."""
        return self.noise_params.get("scatter")

    @property
    def dispersion(self) -> Float[Array, "*output"] | None:
        """The variance of counts over their mean, one per output; `None` if there is none."""
        return jax.tree.map(self._result, self.linearization.noise_params.get("dispersion"))

    def predict(self, x: TableLike) -> Inexact[np.ndarray, "example ..."]:
        """The expected label of each row of `x`: a mean, a probability or a rate."""
        source, rows = self.read(x, "x")
        return np.asarray(source.linearization.model.as_given(rows.collect("mean")))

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
        if bound.dtype == SINGLE and conventions.dtype == DOUBLE:
            conventions = conventions._replace(dtype=SINGLE, dtype_is_forced=True)
        source = replace(
            self,
            linearization=replace(self.linearization, model=bound.model),
            conventions=conventions._replace(levels=bound.levels),
        )
        error_shape = bound.output_shape if scattered else None
        return source, Candidates(
            source.response, bound.columns, bound.dtype, error_shape, plain=likelihood.is_plain
        )

    def with_pending(self, candidates: Candidates) -> Self:
        return super().with_pending(candidates).with_examples(candidates)

    def with_examples(self, candidates: Candidates) -> Self:
        """Record the inputs of rows that have just joined `seen`, if an allowance can use them."""
        if len(self.layout.free) > MOST_PARAMETERS:
            return self
        examples = Examples.read(candidates, self.linearization.model.reads)
        return replace(self, examples=examples.after(self.examples))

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

    def describe(self, dimensions: Bool[Array, " free"]) -> str:
        return listing(self.layout.names[i] for i in self.layout.free[dimensions])

    def _lines(self, errors: Float[Array, " parameter"], notes: Mapping[str, str]) -> list[str]:
        """Print the first 20 estimates, each with its standard error or else with its note."""
        names, table = self.names, []
        for name, value, error in zip(names[:20], self.linearization.values, errors, strict=False):
            digits = np.clip(3 + np.log10(abs(value) / error), 4, 15) if error and value else 6
            table.append([name, f"{value:.{int(digits)}g} " + notes.get(name, f"± {error:.3g}")])
        return aligned(table) + [f"  and {len(names) - 20} more"] * (len(names) > 20)

    def _result(self, array: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return np.array(array, self.conventions.dtype)[()] if namespace(array) is np else array
