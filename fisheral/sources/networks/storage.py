"""The stored form of an ensemble, which holds arrays and plain settings and never any code."""

import ast
import os
import shutil
from dataclasses import asdict, is_dataclass
from itertools import zip_longest
from pathlib import Path

import jax
import numpy as np

from fisheral.compat.flax_modules import is_linen
from fisheral.errors import InputError
from fisheral.models.inputs import Inputs, Leaf
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.bernoulli import Bernoulli
from fisheral.observations.likelihoods.categorical import Categorical
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.likelihoods.poisson import Poisson
from fisheral.observations.likelihoods.student_t import StudentT
from fisheral.sources.networks import archive
from fisheral.sources.networks.examples import Examples
from fisheral.sources.networks.modules import Weights, is_module, unflatten_like
from fisheral.sources.networks.network import Network, Predictions, Scaling
from fisheral.sources.networks.optimizers import Loss, Optimizer
from fisheral.sources.networks.shards import Shards
from fisheral.sources.networks.trained import Recipe, Trained, shuffled
from fisheral.typing import ModelFn, PyTree

_LIKELIHOODS = {cls.__name__: cls for cls in (Bernoulli, Categorical, Gaussian, Poisson, StudentT)}
_CODE = "loss", "optimizer"
_NOT_GIVEN = "not given"
"""What a loaded recipe holds in place of the user's own code, if `load` was not given that."""

_FIELD_BY_KEY = {
    "weights": "weights",
    "scaling": "scaling",
    "examples": "examples",
    "scatter": "scatter",
    "basis": "basis",
    "magnitudes": "magnitudes",
    "memory": "decay_epochs",
    "origin": "uninformed",
    "came_trained": "came_trained",
}
"""The fields of `Trained` that are saved, by their keys in the files. The keys must not change."""


def save(path: str | os.PathLike[str], trained: Trained, **parts: object) -> None:
    """Write a new numbered folder within `path`, and remove earlier saves once it is known good.

    It holds the warm start, and the ensemble's other `parts` with their names as keys.
    """
    path = Path(path)
    note, earlier = _note(trained), _saves(path)
    for folder in earlier.values():
        archive.read(folder)  # This raises for a folder that is not ours to remove.
    parts |= {key: getattr(trained, name) for key, name in _FIELD_BY_KEY.items()}
    parts["probe"] = _first_predictions(trained)
    archive.write(path / f"ensemble-{max(earlier, default=0) + 1}", note, parts)
    for folder in earlier.values():
        shutil.rmtree(folder.rename(folder.with_suffix(".old")))


def load(
    path: str | os.PathLike[str],
    module: ModelFn,
    params: PyTree,
    likelihood: Likelihood | None,
    optimizer: Optimizer | None,
    loss: Loss | None,
) -> tuple[Trained, dict[str, list[np.ndarray]]]:
    """Read the latest save in `path`, and join it to the code that `Ensemble.load` was given.

    Returns:
        The warm start, and the leaves of each part by its key. A part that was `None` is absent.

    Raises:
        InputError: if there is no readable save, or if it was made from another network.
    """
    path = Path(path)
    if not (saves := _saves(path)):
        raise InputError(f"{path} does not hold a saved ensemble.")
    note, trees = archive.read(saves[max(saves)])
    network = _network(path, note, trees["weights"], module, params)
    weights = unflatten_like(network.shapes, trees["weights"])
    if note["version"] == 1:  # It has no uninformed weights, and its counts have no dispersion.
        if note["likelihood"] == "Poisson" and note["options"] is not None:
            note["options"] = {"dispersion": 1}
        uninformed = shuffled(weights, network.outputs, note["recipe"]["seed"])
        trees["origin"] = jax.tree.leaves(uninformed)
        trees["came_trained"] = [np.array(True)]
    *x, y, observed, error, mask = trees["examples"]
    arrays = {key: leaves[0] for key, leaves in trees.items()}
    trained = Trained(
        weights=weights,
        scaling=unflatten_like(Scaling.identity(network), trees["scaling"]),
        examples=Examples(tuple(x), y, observed, error, mask),
        scatter=arrays["scatter"],
        basis=arrays.get("basis"),
        magnitudes=unflatten_like(weights.params, trees["magnitudes"]),
        decay_epochs=arrays["memory"],
        uninformed=unflatten_like(network.shapes, trees["origin"]),
        came_trained=arrays["came_trained"],
        network=network,
        recipe=_recipe(path, note, likelihood, {"optimizer": optimizer, "loss": loss}),
        groups=Shards(*trees["shards"]).groups,
    )
    change = abs(_first_predictions(trained) - arrays["probe"])
    if not (change <= 0.02 * trained.examples.spread).all():
        raise InputError(
            f"This is not the network that {path} was saved from: its weights fit, but it predicts "
            "otherwise."
        )
    return trained, trees


def require_code(recipe: Recipe) -> None:
    """Refuse to train a loaded ensemble without the loss and optimizer that it was trained with."""
    if missing := [name for name in _CODE if getattr(recipe, name) is _NOT_GIVEN]:
        raise InputError(
            f"This ensemble was trained with your own {missing[0]}, which is not stored. Pass it "
            "to Ensemble.load."
        )


def _note(trained: Trained) -> archive.Note:
    """Describe all that is not an array, and refuse a table whose form could not be read back.

    | key                   | value                                                                |
    | x, params, state      | the forms of the table and the weights, from `_as_literal`           |
    | weights               | the name and the shape of each array of weights                      |
    | fields, levels, order | those of the network's `Inputs`                                      |
    | recipe                | the user's settings for training, apart from code                    |
    | likelihood, options   | the name of its class, and its arguments unless that is the user's   |
    | own                   | which of "loss" and "optimizer" were the user's own                  |

    Format 1 has no `state`.
    """
    inputs, recipe = trained.network.inputs, trained.recipe
    if (table := _as_literal(inputs.structure)) is None:
        raise InputError("To be saved, x must be made of arrays, dicts and plain tuples.")
    for key, levels in inputs.levels:
        if odd := [level for level in levels if not isinstance(level, str | int | float)]:
            raise InputError(
                f"To be saved, the categories of x{key} must be text or numbers; one is {odd[0]!r}."
            )
    likelihood = recipe.likelihood
    is_built_in = type(likelihood) in _LIKELIHOODS.values()
    return {
        "x": table,
        "params": _as_literal(jax.tree.structure(trained.weights.params)),
        "state": _as_literal(jax.tree.structure(trained.weights.state)),
        "weights": _names_and_shapes(trained.weights),
        "fields": inputs.fields,
        "levels": inputs.levels,
        "order": inputs.order,
        "recipe": {k: v for k, v in vars(recipe).items() if k not in ("likelihood", *_CODE)},
        "likelihood": type(likelihood).__name__,
        "options": asdict(likelihood) if is_built_in and is_dataclass(likelihood) else None,
        "own": [name for name in _CODE if getattr(recipe, name) is not None],
    }


def _first_predictions(trained: Trained) -> Predictions:
    """Predict a few labelled rows, by which `load` recognises the network."""
    return trained.predict(trained.examples.take(slice(16)).x)


def _network(
    path: Path, note: archive.Note, leaves: list[np.ndarray], module: ModelFn, params: PyTree
) -> Network:
    """Trace the user's code, and check that its weights have the form of the saved `leaves`."""
    if params is None and not is_module(module):
        if note["params"] is None:
            raise InputError(
                f"{path} was saved from a module, or with parameters of a type of your own. Pass "
                "that module, or pass parameters of that form as params=."
            )
        structure = _from_literal(note["params"])
        params = structure.unflatten(leaves[: structure.num_leaves])
    elif params is None and is_linen(module) and note["params"] and note.get("state"):
        # A Linen module may have been given other variables than its `init` makes.
        params, state = _from_literal(f"({note['params']}, {note['state']})").unflatten(leaves)
        params = {"params": params, **state}
    inputs = Inputs(
        _from_literal(note["x"]),
        tuple(Leaf(key, tuple(shape), dtype, read) for key, shape, dtype, read in note["fields"]),
        tuple((key, tuple(levels)) for key, levels in note["levels"]),
        note["order"] and tuple(note["order"]),
    )
    mismatch = f"This is not the network that {path} was saved from"
    try:
        network = Network.of(module, params, inputs)
    except InputError as error:
        raise InputError(f"{mismatch}. ", *error.args) from error
    for saved, traced in zip_longest(note["weights"], _names_and_shapes(network.shapes)):
        if saved != traced:
            raise InputError(
                f"{mismatch}: see {saved or traced}. If you passed params to half_sample, pass "
                "them too."
            )
    return network


def _recipe(
    path: Path, note: archive.Note, likelihood: Likelihood | None, code: dict[str, object]
) -> Recipe:
    """Rebuild the recipe from the saved settings, and from the user's loss and optimizer."""
    if note["options"] is not None:
        likelihood = _LIKELIHOODS[note["likelihood"]](**note["options"])
    elif likelihood is None or type(likelihood).__name__ != note["likelihood"]:
        raise InputError(f"{path} needs likelihood={note['likelihood']}(...), which is your own.")
    settings = note["recipe"].copy()
    settings |= code | {name: _NOT_GIVEN for name in note["own"] if code[name] is None}
    settings["scatter"] = settings["scatter"] and tuple(settings["scatter"])
    return Recipe(likelihood.split()[0], **settings)


def _saves(path: Path) -> dict[int, Path]:
    """Find the saves in a folder, by their numbers."""
    numbers = {folder.name.removeprefix("ensemble-"): folder for folder in path.glob("ensemble-*")}
    return {int(number): folder for number, folder in numbers.items() if number.isdecimal()}


def _names_and_shapes(weights: Weights) -> list[str]:
    """Describe each array by its dict keys alone, which do not change with Flax's containers."""
    return [
        "/".join(str(key.key) for key in path if hasattr(key, "key")) + str(list(leaf.shape))
        for path, leaf in jax.tree.leaves_with_path(weights)
    ]


def _as_literal(structure: jax.tree_util.PyTreeDef) -> str | None:
    """Write a pytree's form as a Python literal, or return `None` if it has other containers."""
    try:
        text = repr(structure.unflatten([0] * structure.num_leaves))
        return text if _from_literal(text) == structure else None
    except Exception:  # A container of the user's own may fail in any way.
        return None


def _from_literal(text: str) -> jax.tree_util.PyTreeDef:
    return jax.tree.structure(ast.literal_eval(text))
