"""From a user's network and labelled rows to the warm start: one network trained on all rows."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from fisheral.errors import ConvergenceError, FisheralError, InputError, checked_count
from fisheral.linalg.factorization import Inverse, rank_tolerance
from fisheral.observations.likelihoods.base import Likelihood, Scattered, check_likelihood
from fisheral.sources.fits.fitting import fit
from fisheral.sources.networks.examples import Examples
from fisheral.sources.networks.modules import Weights, is_module
from fisheral.sources.networks.network import Network, Scaling
from fisheral.sources.networks.optimizers import Loss, Optimizer, needed_arguments
from fisheral.sources.networks.pilots import DECAY_EPOCHS, tuned
from fisheral.sources.networks.probing import OutputRange, inputs_of, output_range
from fisheral.sources.networks.trained import NO_PILOT, Recipe, Trained, shuffled
from fisheral.typing import Float, ModelFn, PerRow, PyTree, TableLike

_MOST_IN_A_FORMULA = 16
_MOST_IN_A_LINEAR_MODEL = 512
"""The numbers of parameters up to which a model is solved by `fit`, and not trained."""

DIVERGENCE_ADVICE = "Lower the optimizer's learning rate, or check the loss and the inputs' units."


def prepare(
    module: ModelFn,
    params: PyTree,
    x: TableLike,
    y: PerRow,
    error: PerRow,
    likelihood: Likelihood,
    aside: tuple[PerRow, ...] = (),
    *,
    optimizer: Optimizer | None = None,
    loss: Loss | None = None,
    epochs: int = 24,
    warm_epochs: int | None = None,
    batch_size: int | None = None,
    anneal: bool = True,
    seed: int = 0,
) -> Trained:
    """Check the arguments of `half_sample`, and return the network at its starting weights.

    `aside` holds further arguments that may name columns of x, which are then no inputs.
    """
    check_likelihood(likelihood)
    if loss is not None and not callable(loss):
        raise InputError(f"loss must be a function of one output and its label; got {loss!r}.")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer must be one such as optax.adam(1e-3); got {optimizer!r}.")
    if isinstance(module, type):
        raise InputError(f"Pass an instance of {module.__name__}, and not the class.")
    network = Network.of(module, params, inputs_of(module, params, x, (y, error, *aside)))
    if optimizer is not None:
        needed_arguments(optimizer, network)  # This refuses one that cannot train the network.
    likelihood, stated = likelihood.split()
    if (scatter := np.asarray(stated)).size not in (1, network.outputs):
        raise InputError(
            f"scatter has the shape {scatter.shape}, but the network returns "
            f"{network.output_shape}."
        )
    known = isinstance(likelihood, Scattered) and stated is not None
    recipe = Recipe(
        likelihood,
        tuple(np.full(network.outputs, np.ravel(scatter), float).tolist()) if known else None,
        loss,
        optimizer,
        checked_count(epochs, "epochs", 1),
        None if warm_epochs is None else checked_count(warm_epochs, "warm_epochs", 1),
        None if batch_size is None else checked_count(batch_size, "batch_size", 1),
        bool(anneal),
        checked_count(seed, "seed"),
    )
    examples = Examples.read(network, likelihood, x, y, error)
    if not np.ptp(examples.y, axis=0).any():
        raise InputError(
            f"All {examples.size} labels are equal, so the network has nothing to learn. Label "
            "more rows, or use fit with a prior."
        )
    weights = network.start(seed)
    return Trained(
        weights=weights,
        scaling=Scaling.identity(network),
        examples=examples,
        scatter=examples.spread,
        basis=None,
        magnitudes=jax.tree.map(magnitude, weights.params),
        decay_epochs=np.array(DECAY_EPOCHS[0]),
        uninformed=weights,
        came_trained=np.array(False),
        network=network,
        recipe=recipe,
    )


def warm_start(
    start: Trained,
    module: ModelFn,
    params: PyTree,
    standardize: bool | None,
    pretrained: bool = False,
) -> Trained:
    """Train the network on all rows, unless the user gave weights that already fit them.

    Weights count as fitted if they predict the labels better than the labels' mean does.

    Args:
        start: the result of `prepare`.
        module, params, standardize, pretrained: as for `half_sample`.

    Raises:
        InputError: if a classifier returns probabilities, or if float32 cannot resolve the data.
        ConvergenceError: if the training diverged.
    """
    network, recipe = start.network, start.recipe
    is_formula = network.size <= _MOST_IN_A_FORMULA and not is_module(module)
    outputs = OutputRange() if is_formula else output_range(start)
    if outputs.positive and outputs.bounded and start.classifies and recipe.loss is None:
        raise InputError("The network must return logits. Leave out its last sigmoid or softmax.")

    has_weights = not network.code.draws_weights
    fitted = has_weights and _relative_error(start) < 1
    usable_as_given = params is not None and fitted and not standardize
    if standardize or (standardize is None and not fitted and not is_formula):
        start = _standardized(start, outputs)
        # The weights may have been trained in these units.
        fitted = fitted or (has_weights and _relative_error(start) < 1)
    start.examples.check_resolution(network, start.scaling)

    # The optimum does not depend on the optimizer, which a fitted model needs only for members.
    solvable = recipe.loss is None and (fitted or recipe.optimizer is None)
    if solvable and (is_formula or _is_small_and_linear(start)):
        try:
            return _solved(start)
        except FisheralError:
            if is_formula and recipe.optimizer is None:
                raise
    start = tuned(
        _possibly_memorised(start)
        if fitted and not pretrained
        else replace(start, uninformed=start.weights)
    )
    return start if usable_as_given else _trained_on_all_rows(start, start.warm_epochs)


def as_given(start: Trained) -> Trained:
    """Accept the user's weights without any training, provided that they fit the labels."""
    start.examples.check_resolution(start.network, start.scaling)
    if not (ratio := _relative_error(start)) < 1:
        raise InputError(
            f"The network's squared error on x and y is {ratio:.3g} times that of the labels' "
            "mean. Train it first, and pass x and y in the units it was trained in."
        )
    return _possibly_memorised(start)


def continued(trained: Trained) -> Trained:
    """Update a warm start whose `examples` have grown.

    By default its weights are shrunk and perturbed first (Ash and Adams, 2020). Hidden units that
    the old rows did not need have died, and only noise revives them.
    """
    if trained.basis is not None:
        return _solved(trained)
    trained = replace(trained, pilot=NO_PILOT)
    if not trained.decays or not trained.is_standardized:
        epochs = max(trained.recipe.epochs, trained.warm_epochs / 2)
        return _trained_on_all_rows(tuned(trained), epochs)
    rng = np.random.default_rng(trained.recipe.seed)

    def shrink_and_perturb(leaf: np.ndarray, size: np.ndarray) -> np.ndarray:
        noise = rng.normal(0, 0.8 * size, leaf.shape) if leaf.ndim > 1 else 0
        return np.asarray(leaf / 2 + noise, np.float32)

    params = jax.tree.map(shrink_and_perturb, trained.weights.params, trained.magnitudes)
    start = replace(trained, weights=Weights(params, trained.weights.state))
    start = tuned(_standardized(start, output_range(trained)))
    return _trained_on_all_rows(start, start.warm_epochs)


def magnitude(leaf: Float[np.ndarray, "..."]) -> Float[np.ndarray, ""]:
    """Return a leaf's root mean square, but at least what is usual for weights of its shape."""
    usual = 0.125 if leaf.ndim < 2 else 0.5 * (leaf.shape[-1] / leaf.size) ** 0.5
    return np.maximum(np.sqrt(np.mean(leaf**2)), np.float32(usual))


def _possibly_memorised(start: Trained) -> Trained:
    """Mark weights that may have been fitted to these very rows, and find uninformed ones.

    Residuals alone cannot tell labels that were memorised from a function that was learnt
    elsewhere. So the weights count as uninformed only if they are too few to hold the labels, or if
    the residuals are as large as a known noise. Otherwise a shuffled copy takes that part.
    """
    examples, network, scatter = start.examples, start.network, start.recipe.scatter
    harmless = 4 * network.size <= examples.size
    if scatter is not None and not harmless:
        squares = ((examples.observed - start.predict(examples.x)) ** 2).mean(axis=0)
        variance = (np.square(scatter) + examples.error**2).mean(axis=0)
        harmless = bool(((variance / 1.5 < squares) & (squares < 1.5 * variance)).all())
    uninformed = (
        start.weights if harmless else shuffled(start.weights, network.outputs, start.recipe.seed)
    )
    return replace(start, uninformed=uninformed, came_trained=np.array(True))


def _standardized(start: Trained, outputs: OutputRange) -> Trained:
    """Standardize the inputs, and the labels as far as the range of the `outputs` can follow."""
    likelihood = start.recipe.likelihood
    scaling = start.examples.standardized(start.network, likelihood)
    if outputs.positive or outputs.bounded:
        unit = np.ones_like(scaling.unit) if outputs.bounded else scaling.unit
        scaling = scaling._replace(offset=0 * scaling.offset, unit=unit)
    return replace(
        start, scaling=scaling, scatter=scaling.unit if likelihood.is_plain else start.scatter
    )


def _is_small_and_linear(start: Trained) -> bool:
    """Whether the model is linear, and small enough for each half of the rows to determine it.

    If a half did not, its member would keep what the other half had taught the warm start.
    """
    labels = start.examples.size * start.network.outputs
    most = min(_MOST_IN_A_LINEAR_MODEL, labels / 3)
    return start.network.size <= most and start.network.is_linear


def _relative_error(trained: Trained) -> float:
    """The mean squared error on the labelled rows, as a multiple of that of the labels' mean."""
    errors, constant = trained.training_errors()
    with np.errstate(all="ignore"):
        return float(errors.mean() / constant.mean())


def _trained_on_all_rows(start: Trained, epochs: float) -> Trained:
    size = start.examples.size
    run = start.run_on(partial(np.arange, size), 0, size)
    (trained,) = start.train_each([run], start.steps(size, epochs), "warm start")
    if not (ratio := _relative_error(trained)) < 2:
        raise ConvergenceError(
            f"The warm start diverged: its squared error is {ratio:.3g} times that of the labels' "
            f"mean. {DIVERGENCE_ADVICE} If it needs x in raw units, pass standardize=False."
        )
    return trained


def _solved(start: Trained) -> Trained:
    """Solve a small or linear model by `fit`, and let its members step in whitened parameters.

    Plain gradient steps would barely move along its weak directions, and so understate its errors.
    With R'R the information of n rows, the whitening basis is √n R⁻¹.
    """
    examples, recipe = start.examples, start.recipe
    data, unit = start.training_data(), start.loss_units()[1]

    def f(params: PyTree, row: tuple[jax.Array, ...]) -> Float[jax.Array, " output"]:
        weights = Weights(params, start.weights.state)
        outputs, _ = start.network.apply(weights, tuple(leaf[None] for leaf in row))
        return outputs[0] * data.unit + data.offset

    likelihood = recipe.likelihood
    if recipe.scatter is not None and isinstance(likelihood, Scattered):
        likelihood = replace(likelihood, scatter=recipe.scatter / unit)
    error = examples.error / unit if examples.error.any() else None
    result = fit(f, start.weights.params, data.x, data.y, error, likelihood)
    whiten = Inverse.of(result.root, rank_tolerance(np.float32)).whiten[0]
    return replace(
        start,
        weights=Weights(result.params, start.weights.state),
        scatter=start.scatter if result.scatter is None else np.asarray(result.scatter) * unit,
        basis=whiten * np.sqrt(examples.size),
    )
