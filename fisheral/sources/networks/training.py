"""Train many copies of a network at once, each on its own rows."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fisheral.arrays import Array, PyTree, bucket, pad
from fisheral.models.inputs import Leaves
from fisheral.models.programs import Program
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.runtime.devices import (
    WIDE_VECTORS,
    Devices,
    active,
    device_memory,
    thread_map,
)
from fisheral.runtime.tuning import tuning
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.network import Network
from fisheral.sources.networks.optimizers import extras, needs

_STEPS_A_CALL = 256
_NUMBERS_A_CALL = 2**28
"""A call is kept short, so that progress shows and an interrupt is heard."""

_CACHED_NUMBERS = 2**17


class Batches(NamedTuple):
    """The rows to train on. The loss compares `output * unit + offset` with y.

    Attributes:
        weight: multiplies each row's loss.
        basis: H, if steps are taken in whitened parameters.
        rates: for each leaf of the parameters, what multiplies the optimizer's step.
        penalty: for each leaf, what multiplies half its sum of squares in the loss, if anything.
    """

    x: Leaves
    y: Array
    variance: Array
    weight: Array
    offset: Array
    unit: Array
    basis: Array | None
    rates: PyTree
    penalty: PyTree


class Lane(NamedTuple):
    """One copy: its rows, the seed of their order and of dropout, and its weights' decay a step."""

    rows: Callable[[], np.ndarray]
    seed: tuple[int, ...]
    decay: float


@dataclass(frozen=True)
class Trainer:
    """All that a compiled step depends on."""

    network: Network
    likelihood: Likelihood
    loss: Callable[[Array, Array], Array] | None
    optimizer: Any
    batch_size: int
    anneal: bool

    @property
    def mean_pace(self) -> float:
        """The mean of `_pace` over a run."""
        return 0.725 if self.anneal else 1.0

    def groups(self, count: int, least: int = 1) -> list[range]:
        """Which copies train together: what fits a core's cache, or an accelerator's memory."""
        numbers = 4 * self.network.size + self.batch_size * self.network.footprint
        if tuning().is_host:
            size = 1 if self.network.needs_rewriting else min(8, _CACHED_NUMBERS // numbers)
        else:
            size = device_memory() // (64 * numbers)
        return active().groups(count, size, least)

    def run(
        self,
        start: Weights,
        data: Batches,
        lanes: Sequence[Lane],
        steps: int,
        groups: Sequence[range],
        width: int,
        advance: Callable[[int], Any],
    ) -> Iterator[Weights]:
        """The stacked weights of each group, of up to `width` copies. `advance` counts steps."""
        size, stop = bucket(len(data.y), 1024), threading.Event()
        by_row = jax.tree.map(lambda column: pad(column, size), data[:4])
        devices = active() if width > 1 else Devices()
        with jax.enable_x64(False):
            data = devices.copy(Batches._make([*by_row, *data[4:]]))
        width = devices.padded(width)
        work = (
            width
            // devices.count
            * self.batch_size
            * (self.network.footprint + self.network.size // 16)
        )
        stride = int(np.clip(_NUMBERS_A_CALL * tuning().work_per_call // work, 1, _STEPS_A_CALL))

        def train(group: range) -> Weights:
            members = pad(np.array(group), width).tolist()
            seeds = [np.random.SeedSequence(lanes[i].seed) for i in members]
            orders = [
                _order(lanes[i].rows(), stride * self.batch_size, np.random.default_rng(seed))
                for i, seed in zip(members, seeds, strict=True)
            ]
            keys = np.stack([seed.generate_state(2) for seed in seeds])
            decays = np.array([lanes[i].decay for i in members], np.float32)
            carry = _begin(self.optimizer, devices, width, start)
            for done in range(0, steps, stride):
                rows = np.stack([next(order) for order in orders]).reshape(width, stride, -1)
                count = min(stride, steps - done)
                jax.block_until_ready(carry)
                if stop.is_set():
                    break
                carry = _advance(self, devices, carry, data, rows, keys, decays, done, count, steps)
                advance(len(group) * count)
            return jax.tree.map(lambda leaf: np.asarray(leaf)[: len(group)], carry[0])

        try:
            yield from thread_map(train, groups, job_bytes=32 * width * self.network.size)
        finally:
            stop.set()

    def program(self, data: Batches) -> bytes:
        """A digest of one step, which tells optimizers and losses apart from process to process."""
        shapes, rows = self.network.shapes, np.zeros(self.batch_size, np.int32)
        with jax.enable_x64(False):
            carry = shapes, jax.eval_shape(self.optimizer.init, shapes.params)
            return Program.of(
                jax.jit(self.step).trace(carry, data, rows, jax.random.key(0), 1.0, 0.0)
            ).digest

    def row_loss(self, output: Array, y: Array, variance: Array) -> Array:
        if self.loss is not None:
            shape = self.network.result_shape
            return jnp.sum(self.loss(output.reshape(shape), y.reshape(shape) if y.ndim else y))
        return -jnp.sum(self.likelihood.log_prob(output, y, variance))

    def step(
        self,
        carry: tuple[Weights, PyTree],
        data: Batches,
        rows: Array,
        key: Array,
        pace: Array,
        decay: Array,
    ) -> tuple[Weights, PyTree]:
        weights, moments = carry
        x, y, variance, weight = jax.tree.map(lambda column: column[rows], data[:4])

        def loss(params: PyTree) -> tuple[Array, PyTree]:
            output, state = self.network.apply(Weights(params, weights.state), x, key)
            output = output * data.unit[None] + data.offset[None]
            value = (weight * jax.vmap(self.row_loss)(output, y, variance)).mean()
            if data.penalty is not None:
                terms = jax.tree.map(lambda c, w: c * (w**2).sum() / 2, data.penalty, params)
                value += sum(jax.tree.leaves(terms))
            return value, state

        (value, state), slopes = jax.value_and_grad(loss, has_aux=True)(weights.params)
        if data.basis is not None:
            slopes = _times(data.basis.T, slopes)
        more = extras(needs(self.optimizer, self.network), lambda p: loss(p)[0], value, slopes)
        updates, moments = self.optimizer.update(slopes, moments, weights.params, **more)
        if data.basis is not None:
            updates = _times(data.basis, updates)

        def moved(old: Array, change: Array, rate: Array) -> Array:
            # At √(2·decay) times its magnitude, Adam's steps just make up for a leaf's decay.
            rate = pace * rate * jnp.where(decay > 0, jnp.sqrt(2 * decay), 1)
            return (old * (1 - pace * decay) if old.ndim > 1 else old) + rate * change

        return Weights(jax.tree.map(moved, weights.params, updates, data.rates), state), moments


def _order(rows: np.ndarray, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Epoch after shuffled epoch, so that every batch is full."""
    rows, waiting = rows.astype(np.int32), np.empty(0, np.int32)
    while True:
        if len(waiting) < count:
            epochs = np.tile(rows, (-(-(count - len(waiting)) // len(rows)), 1))
            waiting = np.append(waiting, rng.permuted(epochs, axis=1))
        yield waiting[:count]
        waiting = waiting[count:]


def _times(matrix: Array, tree: PyTree) -> PyTree:
    vector, restore = ravel_pytree(tree)
    return restore(jnp.matmul(matrix, vector, precision="highest"))


def _pace(share: Array) -> Array:
    """Rise at first, and fall to nothing: else contrasts would measure the optimizer's jitter."""
    return jnp.minimum(20 * share, 1) * jnp.cos(jnp.pi * jnp.maximum(share - 0.5, 0)) ** 2


@partial(jax.jit, static_argnums=(0, 1, 2))
def _begin(
    optimizer: Any, devices: Devices, width: int, weights: Weights
) -> tuple[Weights, PyTree]:
    def shard(weights: Weights) -> PyTree:
        carry, lanes = (weights, optimizer.init(weights.params)), width // devices.count
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (lanes, *jnp.shape(leaf))), carry)

    return devices.split(shard, None, 0)(weights)


@jax.jit(static_argnums=(0, 1), donate_argnums=2, compiler_options=WIDE_VECTORS)
def _advance(trainer: Trainer, devices: Devices, *arguments: Any) -> tuple[Weights, PyTree]:
    axes = 0, None, 0, 0, 0, None, None, None
    return devices.split(partial(_steps, trainer), axes, 0)(*arguments)


def _steps(
    trainer: Trainer,
    carry: tuple[Weights, PyTree],
    data: Batches,
    rows: Array,
    keys: Array,
    decays: Array,
    done: Array,
    count: Array,
    total: Array,
) -> tuple[Weights, PyTree]:
    step = trainer.network.at_speed(trainer.step)

    def lane(carry: PyTree, rows: Array, key: Array, decay: Array) -> PyTree:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")

        def one(i: Array, carry: PyTree) -> PyTree:
            pace = _pace((done + i + 0.5) / total) if trainer.anneal else 1.0
            return step(carry, data, rows[i], jax.random.fold_in(key, done + i), pace, decay)

        return jax.lax.fori_loop(0, count, one, carry)

    if len(rows) > 1:
        return jax.vmap(lane)(carry, rows, keys, decays)
    alone = lane(*jax.tree.map(lambda leaf: leaf[0], (carry, rows, keys, decays)))
    return jax.tree.map(lambda leaf: leaf[None], alone)
