"""The stored form of an ensemble: arrays and plain settings, and never code."""

import ast
import os
import shutil
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import jax

from fisheral.design.arrays import Array, PyTree
from fisheral.errors import InputError
from fisheral.sources.base import Seen
from fisheral.sources.inputs import Inputs, Leaf
from fisheral.sources.likelihoods.base import Likelihood
from fisheral.sources.likelihoods.bernoulli import Bernoulli
from fisheral.sources.likelihoods.categorical import Categorical
from fisheral.sources.likelihoods.gaussian import Gaussian
from fisheral.sources.likelihoods.poisson import Poisson
from fisheral.sources.likelihoods.student_t import StudentT
from fisheral.sources.networks import archive
from fisheral.sources.networks.examples import Examples
from fisheral.sources.networks.modules import Weights, is_module
from fisheral.sources.networks.network import Network, Scaling
from fisheral.sources.networks.shards import Shards
from fisheral.sources.networks.trained import Recipe, Trained

_KIND = "saved ensemble"
_LIKELIHOODS = {own.__name__: own for own in (Bernoulli, Categorical, Gaussian, Poisson, StudentT)}
_CODE = "likelihood", "loss", "optimizer"
_NOT_GIVEN = "not given"


def save(
    path: str | os.PathLike[str],
    trained: Trained,
    shards: Shards,
    members: Weights,
    root: Array,
    ordered: Seen | None,
) -> None:
    """Each save is a new numbered folder within `path`, and removes the last once it is whole."""
    path, inputs, recipe = Path(path), trained.network.inputs, trained.recipe
    if path.is_file():
        raise InputError(f"{path} is a file, and an ensemble is saved in a folder.")
    earlier = _saves(path)
    for folder in earlier.values():
        archive.read(folder, _KIND)  # only what is ours may be removed
    own = type(recipe.likelihood)
    note = {
        "x": _skeleton(inputs.structure),
        "params": _skeleton(jax.tree.structure(trained.weights.params)),
        "weights": _shapes(trained.weights),
        "fields": inputs.fields,
        "levels": inputs.levels,
        "order": inputs.order,
        "recipe": {f.name: getattr(recipe, f.name) for f in fields(recipe) if f.name not in _CODE},
        "likelihood": own.__name__,
        "options": asdict(recipe.likelihood) if own in _LIKELIHOODS.values() else None,  # type: ignore[call-overload]
        "own": [name for name in _CODE[1:] if getattr(recipe, name) is not None],
    }
    if note["x"] is None:
        raise InputError("To be saved, x must be made of arrays, dicts and plain tuples.")
    archive.write(
        path / f"ensemble-{max(earlier, default=0) + 1}",
        _KIND,
        note,
        weights=trained.weights,
        scaling=trained.scaling,
        examples=trained.examples,
        scatter=trained.scatter,
        basis=trained.basis,
        magnitudes=trained.magnitudes,
        memory=trained.memory,
        least_scatter=trained.least_scatter,
        shards=shards,
        members=members,
        root=root,
        ordered=ordered,
        probe=trained.predict(trained.examples.take(slice(16)).x),
    )
    for folder in earlier.values():
        shutil.rmtree(folder.rename(folder.with_suffix(".old")))


def load(
    path: str | os.PathLike[str],
    module: Any,
    likelihood: Likelihood | None,
    optimizer: Any,
    loss: Any,
) -> tuple[Trained, Shards, Weights, Array, Seen]:
    if not (saves := _saves(Path(path))):
        raise InputError(f"{path} does not hold a saved ensemble.")
    note, trees = archive.read(saves[max(saves)], _KIND)
    inputs = Inputs(
        _structure(note["x"]),
        tuple(Leaf(key, tuple(shape), *rest) for key, shape, *rest in note["fields"]),
        tuple((key, tuple(levels)) for key, levels in note["levels"]),
        note["order"] and tuple(note["order"]),
    )
    params = None
    if not is_module(module):
        if note["params"] is None:
            raise InputError(
                f"{path} was saved from a module, or with parameters of a custom type."
            )
        structure = _structure(note["params"])
        params = structure.unflatten(trees["weights"][: structure.num_leaves])
    network = Network.of(module, params, inputs)
    if _shapes(network.shapes) != note["weights"]:
        odd = sorted(set(_shapes(network.shapes)) ^ set(note["weights"]))
        raise InputError(f"This is not the network that {path} was saved from: see {odd[0]}.")
    if note["options"] is not None:
        likelihood = _LIKELIHOODS[note["likelihood"]](**note["options"])
    elif type(likelihood).__name__ != note["likelihood"] or likelihood is None:
        raise InputError(f"{path} needs likelihood={note['likelihood']}(...), which is your own.")
    given = {"optimizer": optimizer, "loss": loss}
    given |= {name: _NOT_GIVEN for name in note["own"] if given[name] is None}
    settings = note["recipe"] | {
        "scatter": note["recipe"]["scatter"] and tuple(note["recipe"]["scatter"])
    }
    columns = (0,) * len(inputs.used)
    trained = Trained(
        archive.like(network.shapes, trees["weights"]),
        archive.like(Scaling(columns, columns, 0, 0), trees["scaling"]),
        archive.like(Examples(columns, 0, 0, 0, 0), trees["examples"]),
        trees["scatter"][0],
        trees.get("basis", [None])[0],
        archive.like(network.shapes.params, trees["magnitudes"]),
        trees["memory"][0],
        trees["least_scatter"][0],
        network,
        Recipe(likelihood.split()[0], **given, **settings),
    )
    gap = trained.predict(trained.examples.take(slice(16)).x) - trees["probe"][0]
    if not (abs(gap) <= 0.02 * trained.examples.spread).all():
        raise InputError(
            f"This is not the network that {path} was saved from: its weights fit, but it predicts "
            "otherwise."
        )
    members = archive.like(network.shapes, trees["members"])
    root = trees.get("root", [None])[0]
    return trained, Shards(*trees["shards"]), members, root, Seen(*trees["ordered"])


def require_code(recipe: Recipe) -> None:
    """Refuse to train a loaded ensemble in another way than it was."""
    if missing := [name for name in _CODE if getattr(recipe, name) is _NOT_GIVEN]:
        raise InputError(
            f"This ensemble was trained with your own {missing[0]}, which is not stored. Pass it "
            "to Ensemble.load."
        )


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
    text = repr(structure.unflatten([0] * structure.num_leaves))
    try:
        return text if _structure(text) == structure else None
    except (ValueError, SyntaxError):
        return None


def _structure(text: str) -> PyTree:
    return jax.tree.structure(ast.literal_eval(text))
