"""What an ensemble and a linearized network share as sources.

A selection reads each candidate's information rows several times, and running a network is
expensive. So the network runs once for each candidate, and its results are kept as `Features`.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np

from fisheral.arrays import STATIC
from fisheral.errors import InputError, Row
from fisheral.information.criteria import project
from fisheral.linalg.factorization import invert
from fisheral.models.binding import SINGLE
from fisheral.models.inputs import Leaves
from fisheral.observations.candidates import Candidates
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.response import Error, Measurement, Response
from fisheral.runtime.devices import active, sharded
from fisheral.runtime.progress import progress_bar
from fisheral.runtime.resources import cache_room
from fisheral.sources.dense import DenseSource
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.network import HostLeaves, Network, PerOutput, Scaling
from fisheral.sources.networks.trained import Trained
from fisheral.tables.columns import Columns, first_row
from fisheral.tables.spool import scratch
from fisheral.typing import Array, Float, PyTree, TableLike

_BYTES_IN_MEMORY = 2**32


class Features(NamedTuple):
    """The results of running the networks, for one candidate or for many.

    Attributes:
        values: the predictions.
        rows: for each output, a vector whose inner products are the predictions' prior covariances.
    """

    values: Float[Array, "*candidate output"]
    rows: Float[Array, "*candidate output dimension"]


@dataclass(frozen=True)
class NetworkResponse(Response):
    """A response in two stages, which takes either an example or the `Features` of one.

    Attributes:
        weights: those of the network, or the stacked weights of an ensemble's members.
        scaling: the units that the network works in.
        noise: the standard deviation of a label, apart from its known error.
        network: the code.
        likelihood: the labels' distribution.
    """

    weights: Weights
    scaling: Scaling
    noise: PerOutput
    network: Network = field(metadata=STATIC)
    likelihood: Likelihood = field(metadata=STATIC)

    @property
    def chunk_size(self) -> int:
        """The number of rows for which `features` is called at once."""
        return self.network.chunk_size()

    @abstractmethod
    def features(self, x: Leaves) -> Features:
        """The expensive stage: run the network on a chunk of scaled rows."""

    @abstractmethod
    def measure(self, features: Features, error: Error) -> Measurement:
        """The cheap stage: combine one candidate's features with its known error."""

    def for_features(self) -> Self:
        """Drop the large arrays that the cheap stage does not need."""
        return replace(self, weights=Weights(None, None))

    def __call__(self, x: PyTree, error: Error) -> Measurement:
        if not isinstance(x, Features):
            inputs = self.network.inputs
            batch = self.scaling.inputs(tuple(leaf[None] for leaf in inputs.pick(x)), inputs)
            x = jax.tree.map(
                lambda leaf: leaf[0].astype(self.scaling.unit.dtype), self.features(batch)
            )
        return self.measure(x, error)


@dataclass(frozen=True, eq=False, repr=False)
class NetworkSource(DenseSource):
    """A source that is made from a network, which `trained` holds with its labelled rows."""

    trained: Trained

    @property
    @abstractmethod
    def response(self) -> NetworkResponse: ...

    @property
    def params(self) -> PyTree:
        """The parameters trained on all rows, for use with the module itself.

        Raises:
            InputError: if they are for standardized inputs or labels, and so not for yours.
        """
        if self.trained.is_standardized:
            raise InputError(
                "These parameters work in standardized units, not in yours. Use predict, update or "
                "linearize on this source, or train with standardize=False."
            )
        return self.trained.weights.params

    @property
    def needs_errors(self) -> bool:
        return bool(self.trained.examples.error.any())

    @property
    def factors_are_gradients(self) -> bool:
        """Whether the information factors equal the gradient of the expected label."""
        return True

    def read(
        self, x: TableLike, name: str, dtype: np.dtype | None = None
    ) -> tuple[Self, Candidates]:
        features = self.evaluate(self.trained.network.read(x, name), name)
        return self, self._as_candidates(features, name, SINGLE if dtype is None else dtype)

    def evaluate(self, x: HostLeaves, name: str) -> Features:
        """Compute the features of every row of the table called `name`, as arrays on the host.

        Past 4 GiB they go to a temporary file.
        """
        devices, network, size = active(), self.trained.network, len(x[0])
        with jax.enable_x64(False):
            response = devices.copy(self.response)
        compute, width = partial(_features, devices, response), devices.count * response.chunk_size
        arrays: list[np.ndarray] = []
        with progress_bar("predicting", size, "row") as progress:
            for place, features in network.over_chunks(compute, x, self.trained.scaling, width):
                arrays = arrays or [_allocate((size, *part.shape[1:])) for part in features]
                for array, part in zip(arrays, features, strict=True):
                    if (faults := ~np.isfinite(part)).any():
                        raise InputError(
                            "The network is not finite at ",
                            Row(place.start + first_row(faults), name),
                            ". Drop that row or change the network.",
                        )
                    array[place] = part
                progress.update(len(features.values))
        return Features(*arrays)

    def labelled(self, features: Features) -> Candidates:
        """Turn the features of the labelled rows into candidates, with those rows' known errors."""
        candidates = self._as_candidates(features, "x", SINGLE)
        return replace(candidates, error=self.trained.examples.error)

    def stderr(self, x: TableLike) -> Float[np.ndarray, " example *output"]:
        """The standard error of each prediction, counting the rows that `condition` has added."""
        pool = self.read(x, "x")[1].pool("gradient")
        whiten = invert(np.asarray(self.information(pool.shape), np.float64)).mT.astype(SINGLE)
        norms = [
            np.linalg.norm(project(whiten, np.asarray(rows)[:count]), axis=1).reshape(-1, count)
            for _, count, rows in pool.chunks()
        ]
        return self.in_label_shape(np.concatenate(norms, axis=1).T)

    def in_label_shape(
        self, array: Float[Array, "example flat_output ..."]
    ) -> Float[np.ndarray, "example ..."]:
        """Give the axis of the outputs the shape of one label, which drops it if there is one."""
        return np.reshape(array, (len(array), *self.trained.network.result_shape, *array.shape[2:]))

    def _as_candidates(self, features: Features, name: str, dtype: np.dtype) -> Candidates:
        response = self.response.for_features()
        columns = Columns(name, jax.tree.structure(features), ("", ""), features, (dtype, dtype))
        takes_errors = isinstance(response.likelihood, Scattered)
        error_shape = response.network.result_shape if takes_errors else None
        return Candidates(response, columns, dtype, error_shape, self.factors_are_gradients)


@sharded((None, 0), 0)
def _features(response: NetworkResponse, x: Leaves) -> Features:
    return response.features(x)


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    fits_in_memory = 4 * math.prod(shape) <= cache_room(_BYTES_IN_MEMORY)
    return np.empty(shape, SINGLE) if fits_in_memory else scratch(shape, SINGLE)
