"""A network's Jacobian, folded into a few dimensions one example at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree
from fisheral.compat import Literal
from fisheral.models.inputs import Leaves
from fisheral.models.rewriting import rewritten
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.network import Network


class Sketch(NamedTuple):
    """A CountSketch: each dimension sums some parameters' slopes, with random signs.

    Both arrays are (term, dimension). With one term it loses nothing.
    """

    entries: Array
    multipliers: Array

    @classmethod
    def of(cls, scales: np.ndarray, rank: int, rng: np.random.Generator) -> "Sketch":
        """For parameters whose priors have these widths."""
        rank = min(rank, len(scales))
        terms = -(-len(scales) // rank)
        entries = rng.permutation(terms * rank).reshape(terms, rank)
        multipliers = np.append(scales, np.float64(0))[np.minimum(entries, len(scales))]
        signs = rng.choice([-1, 1], entries.shape)
        return cls((entries % len(scales)).astype(np.int32), np.float32(multipliers * signs))


def sketched(
    network: Network, weights: Weights, moving: tuple[int, ...], sketch: Sketch, x: Leaves
) -> tuple[Array, Array]:
    """The outputs, and their slopes by the leaves in `moving` as (example, output, dimension)."""
    leaves, structure = jax.tree.flatten(weights.params)

    def one(row: Leaves) -> tuple[Array, Array]:
        def output(own: list[Array]) -> Array:
            moved = dict(zip(moving, own, strict=True))
            params = jax.tree.unflatten(
                structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
            )
            return network.one_row(Weights(params, weights.state), row)

        def folded(direction: Array) -> Array:
            slopes = jnp.concatenate([slope.ravel() for slope in pull(direction)[0]])
            return (slopes[sketch.entries] * sketch.multipliers).sum(axis=0)

        value, pull = jax.vjp(output, [leaves[i] for i in moving])
        directions = jnp.eye(len(value), dtype=value.dtype)
        if network.needs_rewriting:
            return value, jnp.stack([folded(direction) for direction in directions])
        return value, jax.vmap(folded)(directions)

    return jax.lax.map(rewritten(one), x) if network.needs_rewriting else jax.vmap(one)(x)


def last_layer(network: Network) -> tuple[int, ...]:
    """The last array of weights that the forward pass reaches, and the leaves that come after."""
    forward = rewritten(lambda params, state, x: network.predict(Weights(params, state), x))
    program = jax.make_jaxpr(forward)(*network.shapes, network.inputs.shapes(2)).jaxpr
    leaves: list[PyTree] = jax.tree.leaves(network.shapes.params)
    first: dict[int, int] = {}
    places = {variable: i for i, variable in enumerate(program.invars[: len(leaves)])}
    for step, equation in enumerate(program.eqns):
        for variable in equation.invars:
            if not isinstance(variable, Literal) and variable in places:
                first.setdefault(places[variable], step)
    start = max((step for i, step in first.items() if leaves[i].size > network.outputs), default=0)
    return tuple(sorted(i for i, step in first.items() if step >= start))
