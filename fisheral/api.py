"""The public names."""

from fisheral import core, plots
from fisheral.errors import (
    ConvergenceError,
    FisheralError,
    InfeasibleError,
    InputError,
    UnidentifiedError,
)
from fisheral.gains import InformationGain, information_gain
from fisheral.inference.nuts import Nuts
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.likelihoods.bernoulli import Bernoulli
from fisheral.observations.likelihoods.categorical import Categorical
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.likelihoods.poisson import Poisson
from fisheral.observations.likelihoods.student_t import StudentT
from fisheral.observations.noise_parameters import NoiseParameter
from fisheral.scores import fisher_scores
from fisheral.selection.call import select
from fisheral.selection.constraints import Include, PerGroup, SameLevel, Spacing
from fisheral.selection.result import Selection
from fisheral.sources.bayes.hyperparameters import gaussian_process
from fisheral.sources.bayes.posterior import Posterior
from fisheral.sources.bayes.process import GaussianProcess
from fisheral.sources.bayes.sampling import sample_posterior
from fisheral.sources.factors import Factors
from fisheral.sources.fits.fit import Fit
from fisheral.sources.fits.fitting import assume, fit
from fisheral.sources.networks.ensemble import Ensemble
from fisheral.sources.networks.half_sampling import half_sample
from fisheral.sources.networks.linearized import Linearized, linearize
from fisheral.sources.networks.shards import orthogonal_array
from fisheral.strategies.a_optimal import AOptimal
from fisheral.strategies.adjusted_fisher import AdjustedFisher
from fisheral.strategies.bait import Bait
from fisheral.strategies.bald import Bald
from fisheral.strategies.base import Strategy
from fisheral.strategies.core_set import CoreSet
from fisheral.strategies.d_optimal import DOptimal
from fisheral.strategies.i_optimal import IOptimal
from fisheral.strategies.lcmd import Lcmd
from fisheral.strategies.max_variance import MaxVariance
from fisheral.strategies.random import Random
from fisheral.strategies.robust import Robust
from fisheral.studies import theory
from fisheral.studies.efficiency import Efficiency
from fisheral.studies.learner import Learner
from fisheral.studies.replay import replay
from fisheral.studies.retraining import relative_efficiency
from fisheral.studies.simulate import simulate
from fisheral.studies.study import Study

__all__ = [
    "AOptimal",
    "AdjustedFisher",
    "Bait",
    "Bald",
    "Bernoulli",
    "Categorical",
    "ConvergenceError",
    "CoreSet",
    "DOptimal",
    "Efficiency",
    "Ensemble",
    "Factors",
    "FisheralError",
    "Fit",
    "Gaussian",
    "GaussianProcess",
    "IOptimal",
    "Include",
    "InfeasibleError",
    "InformationGain",
    "InputError",
    "Lcmd",
    "Learner",
    "Likelihood",
    "Linearized",
    "MaxVariance",
    "NoiseParameter",
    "Nuts",
    "PerGroup",
    "Poisson",
    "Posterior",
    "Random",
    "Robust",
    "SameLevel",
    "Scattered",
    "Selection",
    "Spacing",
    "Strategy",
    "StudentT",
    "Study",
    "UnidentifiedError",
    "assume",
    "core",
    "fisher_scores",
    "fit",
    "gaussian_process",
    "half_sample",
    "information_gain",
    "linearize",
    "orthogonal_array",
    "plots",
    "relative_efficiency",
    "replay",
    "sample_posterior",
    "select",
    "simulate",
    "theory",
]
