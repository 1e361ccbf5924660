"""From a user's network and labelled rows to the one trained network that the rest starts from."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from fisheral.arrays import Array, PyTree
from fisheral.errors import ConvergenceError, FisheralError, InputError, checked_count
from fisheral.linalg.factorization import Inverse, rank_tolerance
from fisheral.models.inputs import Leaves
from fisheral.observations.likelihoods.base import Likelihood, Scattered, check_likelihood
from fisheral.sources.fits.fitting import fit
from fisheral.sources.networks.examples import Examples
from fisheral.sources.networks.modules import Weights, is_module
from fisheral.sources.networks.network import Network
from fisheral.sources.networks.optimizers import check_optimizer
from fisheral.sources.networks.pilots import MEMORIES, piloted
from fisheral.sources.networks.probing import inputs_of
from fisheral.sources.networks.trained import NO_PILOT, Recipe, Trained, shuffled

_FEW = 16
_FEW_IF_LINEAR = 512

DIVERGENCE_ADVICE = "Lower the optimizer's learning rate, or check the loss and the inputs' units."


def prepare(
    module: Any,
    params: PyTree,
    x: Any,
    y: Any,
    error: Any,
    likelihood: Likelihood,
    aside: tuple[Any, ...] = (),
    *,
    optimizer: Any = None,
    loss: Any = None,
    epochs: int = 24,
    warm_epochs: int | None = None,
    batch_size: int | None = None,
    anneal: bool = True,
    seed: int = 0,
) -> Trained:
    """Check everything, and train nothing yet."""
    check_likelihood(likelihood)
    if loss is not None and not callable(loss):
        raise InputError(f"loss must be a function of one output and its label; got {loss!r}.")
    if isinstance(module, type):
        raise InputError(f"Pass an instance of {module.__name__}, and not the class.")
    network = Network.of(module, params, inputs_of(module, params, x, (y, error, *aside)))
    if optimizer is not None:
        check_optimizer(optimizer, network)
    code, fixed = likelihood.split()
    scatter = np.asarray(fixed)
    if scatter.size not in (1, network.outputs):
        raise InputError(
            f"scatter has the shape {scatter.shape}, but the network returns "
            f"{network.output_shape}."
        )
    known = isinstance(likelihood, Scattered) and fixed is not None
    recipe = Recipe(
        code,
        tuple(np.broadcast_to(scatter.ravel() * 1.0, network.outputs).tolist()) if known else None,
        loss,
        optimizer,
        checked_count(epochs, "epochs", 1),
        None if warm_epochs is None else checked_count(warm_epochs, "warm_epochs", 1),
        None if batch_size is None else checked_count(batch_size, "batch_size", 1),
        bool(anneal),
        checked_count(seed, "seed"),
    )
    examples = Examples.of(network, code, x, y, error)
    if not np.ptp(examples.y, axis=0).any():
        raise InputError(
            f"All {examples.size} labels are equal, so the network has nothing to learn. Label "
            "more rows, or use fit with a prior."
        )
    scaling = examples.as_written(network)
    weights = network.start(seed)
    magnitudes = jax.tree.map(magnitude, weights.params)
    memory = np.array(MEMORIES[0])
    return Trained(
        weights,
        scaling,
        examples,
        examples.spread,
        None,
        magnitudes,
        memory,
        weights,
        np.array(False),
        network,
        recipe,
    )


def warm_start(
    start: Trained, module: Any, params: PyTree, standardize: bool | None, pretrained: bool = False
) -> Trained:
    """Train `start`, unless `params` were given and already beat the labels' mean."""
    network, examples = start.network, start.examples
    formula = network.size <= _FEW and not is_module(module)
    reach = _Reach(False, False) if formula else _reach(start)
    if all(reach) and start.classifies and start.recipe.loss is None:
        raise InputError("The network must return logits. Leave out its last sigmoid or softmax.")
    fresh = params is None and hasattr(module, "apply")
    works_as_written = not fresh and _beats_the_mean(start)
    fitted = works_as_written and not standardize
    if not (fitted or formula) if standardize is None else standardize:
        start = _standardized(start, reach)
    examples.check_resolution(network, start.scaling)
    given = params is not None and fitted
    fitted = works_as_written or (not fresh and start.is_standardized and _beats_the_mean(start))
    # The optimum does not depend on the optimizer, which a trained model needs only for members.
    solvable = start.recipe.loss is None and (fitted or start.recipe.optimizer is None)
    if solvable and (formula or _is_small_and_linear(start)):
        try:
            return _solved(start)
        except FisheralError:
            if formula and start.recipe.optimizer is None:
                raise
    start = piloted(
        _doubted(start) if fitted and not pretrained else replace(start, origin=start.weights)
    )
    return start if given else _checked(start.further(start.warm_epochs))


def _doubted(start: Trained) -> Trained:
    """For weights that may have been fitted to these very rows.

    Residuals alone cannot tell labels that were memorised from a function that was learnt
    elsewhere. So the weights are an origin only if they are too few to hold the labels, or if the
    residuals are as large as a known noise.
    """
    examples, network, scatter = start.examples, start.network, start.recipe.scatter
    harmless = 4 * network.size <= examples.size
    if scatter is not None and not harmless:
        squares = ((examples.observed - start.predict(examples.x)) ** 2).mean(axis=0)
        known = (np.square(scatter) + examples.error**2).mean(axis=0)
        harmless = bool(((known / 1.5 < squares) & (squares < 1.5 * known)).all())
    origin = start.weights
    if not harmless:
        origin = shuffled(origin, network.outputs, start.recipe.seed)
    return replace(start, origin=origin, came_trained=np.array(True))


def as_given(start: Trained) -> Trained:
    """For weights that must already be trained."""
    start.examples.check_resolution(start.network, start.scaling)
    own, constant = start.errors()
    if not own.mean() < constant.mean():
        raise InputError(
            f"The network's squared error on x and y is {own.mean() / constant.mean():.3g} times "
            "that of the labels' mean. Train it first, and pass x and y in the units it was "
            "trained in."
        )
    return _doubted(start)


def continued(trained: Trained) -> Trained:
    """The warm start once its examples have grown."""
    if trained.basis is not None:
        return _solved(trained)
    trained = replace(trained, pilot=NO_PILOT)
    if not trained.decays or not trained.is_standardized:
        trained = piloted(trained)
        return _checked(trained.further(max(trained.recipe.epochs, trained.warm_epochs / 2)))
    rng, old = np.random.default_rng(trained.recipe.seed), trained.weights

    def loosened(leaf: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Units that the old rows did not need have died, and only noise revives them."""
        noise = rng.normal(0, 0.8 * size, leaf.shape) if leaf.ndim > 1 else 0
        return np.asarray(leaf / 2 + noise, np.float32)

    weights = Weights(jax.tree.map(loosened, old.params, trained.magnitudes), old.state)
    start = piloted(_standardized(replace(trained, weights=weights), _reach(trained)))
    return _checked(start.further(start.warm_epochs))


def _standardized(start: Trained, reach: "_Reach") -> Trained:
    likelihood = start.recipe.likelihood
    scaling = start.examples.standardized(start.network, likelihood)
    if reach.positive or reach.bounded:  # such an output could not follow centred labels
        unit = np.ones_like(scaling.unit) if reach.bounded else scaling.unit
        scaling = scaling._replace(offset=0 * scaling.offset, unit=unit)
    return replace(
        start, scaling=scaling, scatter=scaling.unit if likelihood.is_plain else start.scatter
    )


def _is_small_and_linear(start: Trained) -> bool:
    """Each half of the rows must determine it, or members would keep what the other half taught."""
    size, labels = start.network.size, start.examples.size * start.network.outputs
    return size <= min(_FEW_IF_LINEAR, labels / 3) and start.network.is_linear


def magnitude(leaf: np.ndarray) -> np.ndarray:
    """Its root mean square, or for a leaf that starts near zero what is usual for its shape."""
    usual = 0.125 if leaf.ndim < 2 else 0.5 * (leaf.shape[-1] / leaf.size) ** 0.5
    return np.maximum(np.sqrt(np.mean(leaf**2)), np.float32(usual))


class _Reach(NamedTuple):
    """Of a network's outputs, whatever its weights."""

    positive: bool
    bounded: bool


def _reach(start: Trained) -> _Reach:
    """By trying huge weights of either sign."""
    network, rng, reach = start.network, np.random.default_rng(0), _Reach(True, True)
    x = tuple(
        np.full(leaf.shape, leaf.dtype.kind == "f", leaf.dtype) for leaf in network.inputs.shapes(2)
    )
    for _ in range(24):
        params = jax.tree.map(
            lambda leaf, size: (leaf + size) * np.float32(rng.choice([-1e6, 1e6])),
            start.weights.params,
            start.magnitudes,
        )
        output = network.outputs_of(Weights(params, start.weights.state), x)
        reach = _Reach(
            reach.positive and not (output < 0).any(),
            reach.bounded and not (abs(output) > 1e3).any(),
        )
        if not any(reach):
            break
    return reach


def _beats_the_mean(trained: Trained) -> bool:
    own, constant = trained.errors()
    return bool(own.mean() < constant.mean())


def _checked(trained: Trained) -> Trained:
    own, constant = trained.errors()
    if not own.mean() < 2 * constant.mean():
        raise ConvergenceError(
            f"The warm start diverged: its squared error is {own.mean() / constant.mean():.3g} "
            f"times that of the labels' mean. {DIVERGENCE_ADVICE} If it needs x in raw units, "
            "pass standardize=False."
        )
    return trained


def _solved(start: Trained) -> Trained:
    """A small or linear model is solved by `fit`, and its members step in whitened parameters.

    Plain gradient steps would barely move along its weak directions, and so understate its errors.
    """
    network, examples, recipe = start.network, start.examples, start.recipe
    data, unit = start.batches(), start.loss_units()[1]

    def f(params: PyTree, row: Leaves) -> Array:
        weights = Weights(params, start.weights.state)
        return (
            network.apply(weights, tuple(leaf[None] for leaf in row))[0][0] * data.unit
            + data.offset
        )

    likelihood = recipe.likelihood
    if recipe.scatter is not None:
        likelihood = replace(likelihood, scatter=recipe.scatter / unit)  # type: ignore[type-var]
    error = examples.error / unit if examples.error.any() else None
    result = fit(f, start.weights.params, data.x, data.y, error, likelihood)
    whiten = Inverse.of(result.root, rank_tolerance(np.float32)).whiten[0]
    return replace(
        start,
        weights=Weights(result.params, start.weights.state),
        scatter=start.scatter if result.scatter is None else result.scatter * unit,
        basis=whiten * np.sqrt(examples.size),
    )
