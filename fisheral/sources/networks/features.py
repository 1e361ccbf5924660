"""A network's rows are dear, so each candidate's are computed once and kept."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from fisheral.arrays import Array, PyTree
from fisheral.errors import InputError, Row
from fisheral.information.criteria import project
from fisheral.linalg.factorization import invert
from fisheral.models.binding import SINGLE
from fisheral.models.inputs import Leaves
from fisheral.observations.candidates import Candidates
from fisheral.observations.likelihoods.base import Scattered
from fisheral.observations.response import Measurement, Response
from fisheral.runtime.devices import active, sharded, thread_map
from fisheral.runtime.progress import progress_bar
from fisheral.runtime.resources import cache_room
from fisheral.sources.base import Source
from fisheral.sources.networks.network import Network, Scaling
from fisheral.sources.networks.trained import Trained
from fisheral.tables.columns import Columns, first_row
from fisheral.tables.spool import scratch

_BYTES_IN_MEMORY = 2**32


class Features(NamedTuple):
    """Per candidate: (output,) values, and (output, dimension) rows."""

    values: Array
    rows: Array

    @classmethod
    def gathered(
        cls, chunks: Iterable[tuple[slice, "Features"]], size: int, name: str
    ) -> "Features":
        """Past 4 GiB, the rows go to a temporary file."""
        whole = None
        with progress_bar("predicting", size, "row") as progress:
            for which, part in chunks:
                whole = whole or cls(*(_empty((size, *column.shape[1:])) for column in part))
                count = which.stop - which.start
                for column, found in zip(whole, part, strict=True):
                    if (faults := ~np.isfinite(found[:count])).any():
                        raise InputError(
                            "The network is not finite at ",
                            Row(which.start + first_row(faults), name),
                            ". Drop that row or change the network.",
                        )
                    column[which] = found[:count]
                progress.update(count)
        assert whole is not None
        return whole


class Staged(Response):
    """A response in two stages. It takes a raw example, or the `Features` of one."""

    network: Network
    scaling: Scaling

    @property
    def chunk_size(self) -> int:
        return self.network.chunk_size()

    @abstractmethod
    def features(self, x: Leaves) -> Features:
        """The dear stage, for a chunk of scaled rows."""

    @abstractmethod
    def measure(self, features: Features, error: Array) -> Measurement:
        """The cheap stage, for one candidate."""

    @abstractmethod
    def light(self) -> "Staged":
        """Without the weights, which the cheap stage does not need."""

    def __call__(self, x: PyTree, error: Array) -> Measurement:
        if not isinstance(x, Features):
            form = self.network.inputs
            batch = self.scaling.inputs(tuple(leaf[None] for leaf in form.pick(x)), form)
            x = jax.tree.map(
                lambda leaf: leaf[0].astype(self.scaling.unit.dtype), self.features(batch)
            )
        return self.measure(x, error)


@dataclass(frozen=True, eq=False, repr=False)
class NetworkSource(Source):
    """What an ensemble and a linearised network share."""

    trained: Trained

    @property
    @abstractmethod
    def response(self) -> Staged: ...

    def evaluate(self, x: Leaves, name: str) -> Features:
        """Every row's features, on the host."""
        devices = active()
        with jax.enable_x64(False):
            response = devices.copy(self.response)
        size = devices.count * response.chunk_size
        chunks = response.network.chunks(x, self.trained.scaling, size)
        found = thread_map(lambda chunk: (chunk[0], _features(devices, response, chunk[1])), chunks)
        return Features.gathered(found, len(x[0]), name)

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

    def read(self, x: Any, name: str, dtype: np.dtype | None = None) -> tuple[Self, Candidates]:
        features = self.evaluate(self.trained.network.read(x, name), name)
        return self, self.stored(features, name, SINGLE if dtype is None else dtype)

    def stored(self, features: Features, name: str, dtype: np.dtype = SINGLE) -> Candidates:
        columns = Columns(name, jax.tree.structure(features), ("", ""), features, (dtype, dtype))
        likelihood = self.trained.recipe.likelihood
        shape = self.trained.network.result_shape if isinstance(likelihood, Scattered) else None
        return Candidates(self.response.light(), columns, dtype, shape, self.plain)

    @property
    def plain(self) -> bool:
        """Whether the factors are the mean's gradient."""
        return True

    def labelled(self, features: Features) -> Candidates:
        """The labelled rows as candidates, from their features."""
        return replace(self.stored(features, "x"), error=self.trained.examples.error)

    def stderr(self, x: Any) -> np.ndarray:
        """The standard error of each prediction, counting the rows that `condition` has added."""
        pool = self.read(x, "x")[1].pool("gradient")
        whiten = invert(np.asarray(self.information(pool.shape), np.float64)).mT.astype(SINGLE)
        found = [
            np.linalg.norm(project(whiten, np.asarray(rows)[:count]), axis=1).reshape(-1, count)
            for _, count, rows in pool.chunks()
        ]
        return self.shaped(np.concatenate(found, axis=1).T)

    def shaped(self, array: np.ndarray, *more: int) -> np.ndarray:
        """From (example, output, ...) to the shape of the user's labels."""
        return array.reshape(len(array), *self.trained.network.result_shape, *more)


@sharded((None, 0), 0)
def _features(response: Staged, x: Leaves) -> Features:
    return response.features(x)


def _empty(shape: tuple[int, ...]) -> np.ndarray:
    return (np.empty if 4 * math.prod(shape) <= cache_room(_BYTES_IN_MEMORY) else scratch)(
        shape, SINGLE
    )
