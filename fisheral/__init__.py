"""Which candidates should be measured next?"""

from fisheral import core
from fisheral.errors import ConvergenceError, FisheralError, InputError, UnidentifiedError
from fisheral.scores import fisher_scores
from fisheral.selection import Selection, select
from fisheral.sources.factors import Factors
from fisheral.sources.fit import Fit
from fisheral.sources.fitting import assume, fit
from fisheral.sources.likelihoods.base import Likelihood, Scattered
from fisheral.sources.likelihoods.bernoulli import Bernoulli
from fisheral.sources.likelihoods.categorical import Categorical
from fisheral.sources.likelihoods.gaussian import Gaussian
from fisheral.sources.likelihoods.poisson import Poisson
from fisheral.sources.likelihoods.student_t import StudentT
from fisheral.strategies.a_optimal import AOptimal
from fisheral.strategies.adjusted_fisher import AdjustedFisher
from fisheral.strategies.base import Strategy
from fisheral.strategies.d_optimal import DOptimal
from fisheral.strategies.i_optimal import IOptimal
from fisheral.strategies.random import Random

__all__ = [
    "AOptimal",
    "AdjustedFisher",
    "Bernoulli",
    "Categorical",
    "ConvergenceError",
    "DOptimal",
    "Factors",
    "FisheralError",
    "Fit",
    "Gaussian",
    "IOptimal",
    "InputError",
    "Likelihood",
    "Poisson",
    "Random",
    "Scattered",
    "Selection",
    "Strategy",
    "StudentT",
    "UnidentifiedError",
    "assume",
    "core",
    "fisher_scores",
    "fit",
    "select",
]
