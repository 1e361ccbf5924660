"""A network's Jacobian, projected to a few dimensions one example at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.compat.jaxprs import first_uses
from fisheral.compat.rewriting import rewritten
from fisheral.models.inputs import Leaves
from fisheral.sources.networks.modules import Weights, unflatten_like
from fisheral.sources.networks.network import Network
from fisheral.typing import Array, Float, Int


class Sketch(NamedTuple):
    """A CountSketch (Charikar, Chen and Farach-Colton, 2002), which keeps inner products unbiased.

    Each dimension is the sum of some parameters' derivatives, with random signs. If there is one
    term in each sum, nothing is lost.

    Attributes:
        entries: the parameter of each term.
        multipliers: its sign, times the standard deviation of that parameter's prior.
    """

    entries: Int[Array, "term dimension"]
    multipliers: Float[Array, "term dimension"]


def draw_sketch(
    scales: Float[np.ndarray, " parameter"], rank: int, rng: np.random.Generator
) -> Sketch:
    """Draw a sketch to at most `rank` dimensions, for priors with these standard deviations."""
    rank = min(rank, len(scales))
    terms = -(-len(scales) // rank)
    entries = rng.permutation(terms * rank).reshape(terms, rank)
    # Entries beyond the last parameter only fill the table, and are multiplied by 0.
    multipliers = np.append(scales, np.float64(0))[np.minimum(entries, len(scales))]
    signs = rng.choice([-1, 1], entries.shape)
    return Sketch((entries % len(scales)).astype(np.int32), (multipliers * signs).astype("f4"))


def sketched_jacobian(
    network: Network, weights: Weights, varied: tuple[int, ...], sketch: Sketch, x: Leaves
) -> tuple[Float[jax.Array, "example output"], Float[jax.Array, "example output dimension"]]:
    """Compute the outputs, and their sketched derivatives by the `varied` leaves of the parameters.

    On a CPU, a network with convolutions takes one example and one output at a time, which is 3
    times as fast as `vmap` for the CIFAR-10 network of the experiments.
    """
    leaves = jax.tree.leaves(weights.params)

    def of_example(row: Leaves) -> tuple[jax.Array, jax.Array]:
        def output(varied_leaves: list[jax.Array]) -> Float[jax.Array, " output"]:
            replaced = dict(zip(varied, varied_leaves, strict=True))
            params = unflatten_like(
                weights.params, [replaced.get(i, a) for i, a in enumerate(leaves)]
            )
            return network.one_row(Weights(params, weights.state), row)

        def sketched_gradient(direction: jax.Array) -> Float[jax.Array, " dimension"]:
            gradient = jnp.concatenate([part.ravel() for part in pull_back(direction)[0]])
            return (gradient[sketch.entries] * sketch.multipliers).sum(axis=0)

        value, pull_back = jax.vjp(output, [leaves[i] for i in varied])
        directions = jnp.eye(len(value), dtype=value.dtype)
        if network.needs_rewriting:
            return value, jnp.stack([sketched_gradient(direction) for direction in directions])
        return value, jax.vmap(sketched_gradient)(directions)

    if network.needs_rewriting:
        return jax.lax.map(rewritten(of_example), x)
    return jax.vmap(of_example)(x)


def last_layer_leaves(network: Network) -> tuple[int, ...]:
    """Return the positions of the last layer among the leaves of the parameters.

    That layer is the last array to be used that is larger than a bias, and all that are used later.
    """
    forward = rewritten(lambda params, state, x: network.predict(Weights(params, state), x))
    program = jax.make_jaxpr(forward)(*network.shapes, network.inputs.shapes(2))
    leaves = jax.tree.leaves(network.shapes.params)
    steps = {i: step for i, step in first_uses(program).items() if i < len(leaves)}
    start = max((step for i, step in steps.items() if leaves[i].size > network.outputs), default=0)
    return tuple(sorted(i for i, step in steps.items() if step >= start))
