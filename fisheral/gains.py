"""`information_gain`: what a batch is expected to tell, in the three terms of one identity."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from fisheral.arrays import precision
from fisheral.errors import InputError, checked_count
from fisheral.models.binding import DOUBLE
from fisheral.pools.eligible import Eligible
from fisheral.runtime.blas import one_host_thread
from fisheral.selection.call import check_source
from fisheral.sources.base import Source
from fisheral.sources.bayes.posterior import Posterior
from fisheral.sources.bayes.process import GaussianProcess
from fisheral.sources.bayes.process_gain import process_gain
from fisheral.strategies.bald import joint_gain
from fisheral.strategies.request import Request


class InformationGain(float):
    """The predictive gain in nats, as a number that also holds its parts.

    Attributes:
        predictive: what the labels tell of the function.
        parameter: what they tell of the target, or of a Gaussian process's hyperparameters.
        conditional: what they tell of the function once those are known. It is the difference.
        stderr: the Monte Carlo error of the first two given the draws, where labels were sampled.
    """

    predictive: float
    parameter: float
    conditional: float
    stderr: float

    def __new__(cls, parameter: float, conditional: float = 0.0, stderr: float = 0.0) -> Self:
        self = super().__new__(cls, parameter + conditional)
        self.predictive, self.stderr = float(self), float(stderr)
        self.parameter, self.conditional = float(parameter), float(conditional)
        return self

    def __repr__(self) -> str:
        return (
            f"{self.predictive:.4g} nats: {self.parameter:.4g} about the parameters, "
            f"{self.conditional:.4g} given them"
        )


def information_gain(
    source: Source,
    batch: Any,
    error: Any = None,
    *,
    target: Any = None,
    x_error: Any = None,
    seed: int = 0,
) -> InformationGain:
    """The joint expected information gain from labelling all of `batch`.

    Args:
        source: any source. Without draws, the gain is half the rise in the log determinant.
        batch: one candidate or many, in the pool's format.
        error, x_error: as for `select`.
        target: as for `select`. Without one, a parametric source's whole gain is about parameters.
        seed: for the Monte Carlo estimate with sampled hyperparameters.
    """
    check_source(source)
    with precision(), one_host_thread():
        goal = None if target is None else source.target(target, DOUBLE)
        if isinstance(source, GaussianProcess):
            rng = np.random.default_rng(checked_count(seed, "seed"))
            sites = source.sites(batch, error, "batch", x_error)
            return InformationGain(*process_gain(source, sites, rng))
        source, rows = source.candidates(batch, error, "batch", None, x_error)
        if not isinstance(source, Posterior):  # whose gain comes from its draws
            source.check_slopes(rows)
        request = Request(
            source, rows, rows, 0, None, Eligible(rows.size), np.empty(0, int), False, 0
        )
        if request.start is not None:
            raise InputError(
                "The source leaves some parameters undetermined, so any label on them gains "
                "without bound. Give it a prior."
            )
        whole = joint_gain(request)
        part = whole if goal is None else min(whole, joint_gain(replace(request, target=goal)))
        return InformationGain(part, whole - part)
