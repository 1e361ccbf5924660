"""The stored form of an ensemble: arrays and plain settings, and never code."""

import ast
import os
import shutil
from dataclasses import asdict, fields
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fisheral.arrays import Array, PyTree
from fisheral.errors import InputError
from fisheral.models.inputs import Inputs, Leaf
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.bernoulli import Bernoulli
from fisheral.observations.likelihoods.categorical import Categorical
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.likelihoods.poisson import Poisson
from fisheral.observations.likelihoods.student_t import StudentT
from fisheral.sources.base import Seen
from fisheral.sources.networks import archive
from fisheral.sources.networks.examples import Examples
from fisheral.sources.networks.modules import Weights, is_module
from fisheral.sources.networks.network import Network, Scaling
from fisheral.sources.networks.shards import Shards
from fisheral.sources.networks.trained import Recipe, Trained, shuffled

_KIND = "saved ensemble"
_LIKELIHOODS = {own.__name__: own for own in (Bernoulli, Categorical, Gaussian, Poisson, StudentT)}
_CODE = "likelihood", "loss", "optimizer"
_NOT_GIVEN = "not given"
_TRAINED = (
    "weights",
    "scaling",
    "examples",
    "scatter",
    "basis",
    "magnitudes",
    "memory",
    "origin",
    "came_trained",
)


class Stored(NamedTuple):
    """What an ensemble is rebuilt from.

    Attributes:
        stretch: of the contrasts. Format 1 has none, and its `noise` is only a lower limit.
        ordered: the rows that `condition` added.
    """

    trained: Trained
    shards: Shards
    members: Any
    stretch: Array | None
    noise: Array
    root: Array
    ordered: Any


def save(path: str | os.PathLike[str], stored: Stored) -> None:
    """Each save is a new numbered folder within `path`, and removes the last once it is whole."""
    path, trained = Path(path), stored.trained
    if path.is_file():
        raise InputError(f"{path} is a file, and an ensemble is saved in a folder.")
    note, earlier = _note(trained), _saves(path)
    for folder in earlier.values():
        archive.read(folder, _KIND)  # only what is ours may be removed
    trees = {name: getattr(trained, name) for name in _TRAINED} | stored._asdict()
    trees |= {"trained": None, "probe": _probe(trained)}
    with archive.drafting(path / f"ensemble-{max(earlier, default=0) + 1}") as draft:
        archive.write(draft, _KIND, note, **trees)
        archive.read(draft, _KIND)  # the earlier save goes only once this one is known to open
    for folder in earlier.values():
        shutil.rmtree(folder.rename(folder.with_suffix(".old")))


def load(
    path: str | os.PathLike[str],
    module: Any,
    params: PyTree,
    likelihood: Likelihood | None,
    optimizer: Any,
    loss: Any,
) -> Stored:
    if not (saves := _saves(Path(path))):
        raise InputError(f"{path} does not hold a saved ensemble.")
    note, trees = archive.read(saves[max(saves)], _KIND)
    network = _network(path, note, trees["weights"], module, params)
    weights = archive.like(network.shapes, trees["weights"])
    if note["version"] == 1:
        _migrate(note, trees, weights, network.outputs)
    columns, shards = (0,) * len(network.inputs.used), Shards(*trees["shards"])
    single = {name: leaves[0] for name, leaves in trees.items()}
    trained = Trained(
        weights,
        archive.like(Scaling(columns, columns, 0, 0), trees["scaling"]),
        archive.like(Examples(columns, 0, 0, 0, 0), trees["examples"]),
        single["scatter"],
        single.get("basis"),
        archive.like(network.shapes.params, trees["magnitudes"]),
        single["memory"],
        archive.like(network.shapes, trees["origin"]),
        single["came_trained"],
        network,
        _recipe(path, note, likelihood, optimizer, loss),
        groups=shards.groups,
    )
    if not (abs(_probe(trained) - single["probe"]) <= 0.02 * trained.examples.spread).all():
        raise InputError(
            f"This is not the network that {path} was saved from: its weights fit, but it predicts "
            "otherwise."
        )
    members, ordered = archive.like(network.shapes, trees["members"]), Seen(*trees["ordered"])
    stretch, root = single.get("stretch"), single.get("root")
    return Stored(trained, shards, members, stretch, single["noise"], root, ordered)


def require_code(recipe: Recipe) -> None:
    """Refuse to train a loaded ensemble in another way than it was."""
    if missing := [name for name in _CODE if getattr(recipe, name) is _NOT_GIVEN]:
        raise InputError(
            f"This ensemble was trained with your own {missing[0]}, which is not stored. Pass it "
            "to Ensemble.load."
        )


def _migrate(
    note: dict[str, Any], trees: dict[str, list[Any]], weights: Weights, outputs: int
) -> None:
    """From format 1, which did not keep where training began, and knew no dispersion."""
    if note["likelihood"] == "Poisson" and note["options"] is not None:
        note["options"] = {"dispersion": 1}
    trees["origin"] = jax.tree.leaves(shuffled(weights, outputs, note["recipe"]["seed"]))
    trees["came_trained"] = [np.array(True)]
    trees["noise"] = trees["least_scatter"]


def _note(trained: Trained) -> dict[str, Any]:
    inputs, recipe, own = trained.network.inputs, trained.recipe, type(trained.recipe.likelihood)
    params, state = trained.weights
    if (table := _skeleton(inputs.structure)) is None:
        raise InputError("To be saved, x must be made of arrays, dicts and plain tuples.")
    for key, levels in inputs.levels:
        if odd := [level for level in levels if not isinstance(level, str | int | float)]:
            raise InputError(
                f"To be saved, the categories of x{key} must be text or numbers; one is {odd[0]!r}."
            )
    return {
        "x": table,
        "params": _skeleton(jax.tree.structure(params)),
        "state": _skeleton(jax.tree.structure(state)),
        "weights": _shapes(trained.weights),
        "fields": inputs.fields,
        "levels": inputs.levels,
        "order": inputs.order,
        "recipe": {f.name: getattr(recipe, f.name) for f in fields(recipe) if f.name not in _CODE},
        "likelihood": own.__name__,
        "options": asdict(recipe.likelihood) if own in _LIKELIHOODS.values() else None,  # type: ignore[call-overload]
        "own": [name for name in _CODE[1:] if getattr(recipe, name) is not None],
    }


def _probe(trained: Trained) -> np.ndarray:
    """A few predictions, by which `load` knows the network again."""
    return trained.predict(trained.examples.take(slice(16)).x)


def _inputs(note: dict[str, Any]) -> Inputs:
    return Inputs(
        _structure(note["x"]),
        tuple(Leaf(key, tuple(shape), *rest) for key, shape, *rest in note["fields"]),
        tuple((key, tuple(levels)) for key, levels in note["levels"]),
        note["order"] and tuple(note["order"]),
    )


def _network(
    path: str | os.PathLike[str],
    note: dict[str, Any],
    leaves: list[Any],
    module: Any,
    params: PyTree,
) -> Network:
    """The user's code, with weights of the saved form."""
    other = f"This is not the network that {path} was saved from"
    if params is None and not is_module(module):
        if note["params"] is None:
            raise InputError(
                f"{path} was saved from a module, or with parameters of a type of your own. Pass "
                "that module, or pass parameters of that form as params=."
            )
        structure = _structure(note["params"])
        params = structure.unflatten(leaves[: structure.num_leaves])
    elif params is None and hasattr(module, "apply") and note["params"] and note.get("state"):
        # A Linen module may have been given other variables than its `init` makes.
        form = _structure(f"({note['params']}, {note['state']})")
        own, state = form.unflatten(leaves)
        params = {"params": own, **state}
    try:
        network = Network.of(module, params, _inputs(note))
    except InputError as error:
        raise InputError(f"{other}. ", *error.args) from error
    if (found := _shapes(network.shapes)) != note["weights"]:
        odd = next(
            saved or own for saved, own in zip_longest(note["weights"], found) if saved != own
        )
        raise InputError(f"{other}: see {odd}. If you passed params to half_sample, pass them too.")
    return network


def _recipe(
    path: str | os.PathLike[str],
    note: dict[str, Any],
    likelihood: Likelihood | None,
    optimizer: Any,
    loss: Any,
) -> Recipe:
    if note["options"] is not None:
        likelihood = _LIKELIHOODS[note["likelihood"]](**note["options"])
    elif type(likelihood).__name__ != note["likelihood"] or likelihood is None:
        raise InputError(f"{path} needs likelihood={note['likelihood']}(...), which is your own.")
    given = {"optimizer": optimizer, "loss": loss}
    given |= {name: _NOT_GIVEN for name in note["own"] if given[name] is None}
    scatter = note["recipe"]["scatter"]
    settings = note["recipe"] | {"scatter": scatter and tuple(scatter)}
    return Recipe(likelihood.split()[0], **given, **settings)


def _saves(path: Path) -> dict[int, Path]:
    numbers = {folder.name.removeprefix("ensemble-"): folder for folder in path.glob("ensemble-*")}
    return {int(number): folder for number, folder in numbers.items() if number.isdecimal()}


def _shapes(weights: Weights) -> list[str]:
    """Names are those of the keys alone, which do not change with Flax's containers."""
    return [
        "/".join(str(key.key) for key in path if hasattr(key, "key")) + str(list(leaf.shape))
        for path, leaf in jax.tree.leaves_with_path(weights)
    ]


def _skeleton(structure: Any) -> str | None:
    """A pytree's form as a Python literal, or `None` if it has other containers."""
    try:
        text = repr(structure.unflatten([0] * structure.num_leaves))
        return text if _structure(text) == structure else None
    except Exception:  # a container of the user's own may fail in any way
        return None


def _structure(text: str) -> PyTree:
    return jax.tree.structure(ast.literal_eval(text))
