"""Train many copies of a network at once by stochastic gradient descent, each on its own rows."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fisheral.arrays import bucket, pad
from fisheral.models.inputs import Leaves
from fisheral.models.programs import Program
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.runtime.devices import WIDE_VECTORS, Devices, active, device_memory, thread_map
from fisheral.runtime.progress import progress_bar
from fisheral.runtime.tuning import tuning
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.network import Network
from fisheral.sources.networks.optimizers import Loss, Optimizer, extra_arguments, needed_arguments
from fisheral.typing import Array, Float, Int, Positions, PyTree, Scalar, Shaped, UInt32

_Carry = tuple[Weights, PyTree]
"""What a step changes: the weights, and the optimizer's state."""


class TrainingData(NamedTuple):
    """The arrays that a step reads. The first four have a row for each example.

    Attributes:
        x: the scaled inputs.
        y: the labels, which the loss compares with `output * unit + offset`.
        variance: each label's variance, for a likelihood that has one.
        weight: the factor on each row's loss.
        offset: see `y`.
        unit: see `y`.
        basis: a matrix H that whitens the parameters, if the optimizer is to step in those. It is
            given H' times the gradient, and its step is multiplied by H.
        rates: for each leaf of the parameters, the factor on the optimizer's step.
        penalty: for each leaf, the factor on half its sum of squares in the loss; or `None`.
    """

    x: Leaves
    y: Shaped[Array, "example ..."]
    variance: Float[Array, "example output"]
    weight: Float[Array, " example"]
    offset: Float[Array, " output"]
    unit: Float[Array, " output"]
    basis: Float[Array, "parameter parameter"] | None
    rates: PyTree
    penalty: PyTree


class TrainingRun(NamedTuple):
    """What sets the training of one copy apart from that of the others.

    Attributes:
        rows: returns the positions of the rows that it reads. They are listed only when needed.
        seed: for the order of those rows, and for dropout.
        decay: the share by which its weights shrink at each step.
    """

    rows: Callable[[], Positions]
    seed: tuple[int, ...]
    decay: float


@dataclass(frozen=True)
class Trainer:
    """The settings that a compiled step depends on. Equal trainers share compiled code."""

    network: Network
    likelihood: Likelihood
    loss: Loss | None
    optimizer: Optimizer
    batch_size: int
    anneal: bool

    @property
    def mean_schedule(self) -> float:
        """The mean over a run of the factor on the learning rate; see `_schedule`."""
        return 0.725 if self.anneal else 1.0

    def groups(self, count: int, least: int = 1) -> list[range]:
        """Cut `count` copies into `least` or more groups, each of which trains under one `vmap`.

        A group fits into a core's cache of 2¹⁷ numbers, or into an accelerator's memory. On a CPU
        that is twice as fast as single copies for one hidden layer of 32 units, and 1.3 times for
        two of 64.
        """
        numbers = 4 * self.network.size + self.batch_size * self.network.footprint
        if tuning().is_host:
            size = 1 if self.network.needs_rewriting else min(8, 2**17 // numbers)
        else:
            size = device_memory() // (64 * numbers)
        return active().groups(count, size, least)

    def train(
        self,
        start: Weights,
        data: TrainingData,
        runs: Sequence[TrainingRun],
        steps: int,
        title: str,
        width: int,
        groups: Sequence[range],
    ) -> Iterator[Weights]:
        """Train groups of copies, each group in a thread.

        Args:
            start: the weights that every copy starts from.
            data: the rows that the copies choose from.
            runs: a description of each copy.
            steps: the number of steps for each copy.
            title: that of the progress bar.
            width: the size to which every group is padded, so that all share compiled code.
            groups: the positions in `runs` of each group's copies.

        Yields:
            Each group's weights, with the copy as the first axis of every leaf.
        """
        by_row = jax.tree.map(lambda column: pad(column, bucket(len(column), 1024)), data[:4])
        devices = active() if width > 1 else Devices()
        with jax.enable_x64(False):
            data = devices.copy(TrainingData._make([*by_row, *data[4:]]))
        width = devices.padded(width)
        row_numbers = self.network.footprint + self.network.size // 16
        step_numbers = width // devices.count * self.batch_size * row_numbers
        # A compiled call is kept short, so that progress shows and an interrupt takes effect.
        affordable = 2**28 * tuning().work_per_call // step_numbers
        stride = int(np.clip(affordable, 1, 256))
        abandoned = threading.Event()

        def train_group(group: range) -> Weights:
            copies = [runs[i] for i in pad(np.array(group), width)]
            orders = [_shuffled_rows(run, stride * self.batch_size) for run in copies]
            keys = np.stack([np.random.SeedSequence(run.seed).generate_state(2) for run in copies])
            decays = np.array([run.decay for run in copies], np.float32)
            carry = _begin(self.optimizer, devices, width, start)
            for done in range(0, steps, stride):
                rows = np.stack([next(order) for order in orders]).reshape(width, stride, -1)
                count = min(stride, steps - done)
                jax.block_until_ready(carry)
                if abandoned.is_set():
                    break
                carry = _advance(self, devices, carry, data, rows, keys, decays, done, count, steps)
                progress.update(len(group) * count)
            return jax.tree.map(lambda leaf: np.asarray(leaf)[: len(group)], carry[0])

        try:
            with progress_bar(title, sum(map(len, groups)) * steps, "step") as progress:
                yield from thread_map(train_group, groups, job_bytes=32 * width * self.network.size)
        finally:
            abandoned.set()

    def digest(self, data: TrainingData) -> bytes:
        """Hash the program of one step, by which a checkpoint knows the optimizer and the loss."""
        shapes, rows = self.network.shapes, np.zeros(self.batch_size, np.int32)
        with jax.enable_x64(False):
            carry = shapes, jax.eval_shape(self.optimizer.init, shapes.params)
            return Program.of(
                jax.jit(self.step).trace(carry, data, rows, jax.random.key(0), 1.0, 0.0)
            ).digest

    def row_loss(self, output: jax.Array, y: jax.Array, variance: jax.Array) -> jax.Array:
        """One example's loss: the user's own, or else the negative log likelihood."""
        if self.loss is not None:
            shape = self.network.result_shape
            return jnp.sum(self.loss(output.reshape(shape), y.reshape(shape) if y.ndim else y))
        return -jnp.sum(self.likelihood.log_prob(output, y, variance))

    def step(
        self,
        carry: _Carry,
        data: TrainingData,
        rows: Int[jax.Array, " batch"],
        key: jax.Array,
        schedule: Scalar,
        decay: Scalar,
    ) -> _Carry:
        """Take one step on a batch, with decoupled weight decay (Loshchilov and Hutter, 2019).

        With u the optimizer's step and r a leaf's rate, a leaf w becomes

            w (1 − schedule · decay) + schedule · r · √(2 · decay) · u.

        Adam's steps have a size of about 1, so at this learning rate they just make up for the
        decay of a leaf of size r. Without decay the square root is left out. Vectors, such as
        biases, do not shrink.
        """
        weights, optimizer_state = carry
        x, y, variance, weight = jax.tree.map(lambda column: column[rows], data[:4])

        def loss(params: PyTree) -> tuple[jax.Array, PyTree]:
            output, state = self.network.apply(Weights(params, weights.state), x, key)
            output = output * data.unit[None] + data.offset[None]
            value = (weight * jax.vmap(self.row_loss)(output, y, variance)).mean()
            if data.penalty is not None:
                terms = jax.tree.map(lambda c, w: c * (w**2).sum() / 2, data.penalty, params)
                value += sum(jax.tree.leaves(terms))
            return value, state

        (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(weights.params)
        if data.basis is not None:
            gradient = _times(data.basis.T, gradient)
        names = needed_arguments(self.optimizer, self.network)
        extra = extra_arguments(names, lambda params: loss(params)[0], value, gradient)
        updates, optimizer_state = self.optimizer.update(
            gradient, optimizer_state, weights.params, **extra
        )
        if data.basis is not None:
            updates = _times(data.basis, updates)

        def moved(leaf: jax.Array, update: jax.Array, rate: jax.Array) -> jax.Array:
            step_size = schedule * rate * jnp.where(decay > 0, jnp.sqrt(2 * decay), 1)
            return (leaf * (1 - schedule * decay) if leaf.ndim > 1 else leaf) + step_size * update

        params = jax.tree.map(moved, weights.params, updates, data.rates)
        return Weights(params, state), optimizer_state


def _shuffled_rows(run: TrainingRun, count: int) -> Iterator[Positions]:
    """Yield a run's rows `count` at a time. One shuffled epoch runs on into the next."""
    rng = np.random.default_rng(run.seed)
    rows, waiting = run.rows().astype(np.int32), np.empty(0, np.int32)
    while True:
        if len(waiting) < count:
            epochs = np.tile(rows, (-(-(count - len(waiting)) // len(rows)), 1))
            waiting = np.append(waiting, rng.permuted(epochs, axis=1))
        yield waiting[:count]
        waiting = waiting[count:]


def _times(matrix: Float[Array, "parameter parameter"], tree: PyTree) -> PyTree:
    """Multiply a matrix into a pytree that is taken as one vector."""
    vector, restore = ravel_pytree(tree)
    return restore(jnp.matmul(matrix, vector, precision="highest"))


def _schedule(share: jax.Array) -> jax.Array:
    """The factor on the learning rate once this share of the steps is done.

    It rises linearly over the first twentieth, and falls to 0 as a squared cosine over the second
    half. Without that fall, contrasts would measure the optimizer's jitter.
    """
    return jnp.minimum(20 * share, 1) * jnp.cos(jnp.pi * jnp.maximum(share - 0.5, 0)) ** 2


@jax.jit(static_argnums=(0, 1, 2))
def _begin(optimizer: Optimizer, devices: Devices, width: int, weights: Weights) -> _Carry:
    """Make `width` copies of the weights and of the optimizer's first state, over the devices."""

    def on_device(weights: Weights) -> _Carry:
        copies = width // devices.count
        carry = weights, optimizer.init(weights.params)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (copies, *jnp.shape(leaf))), carry)

    return devices.split(on_device, None, 0)(weights)


@jax.jit(static_argnums=(0, 1), donate_argnums=2, compiler_options=WIDE_VECTORS)
def _advance(trainer: Trainer, devices: Devices, *arguments: object) -> _Carry:
    """Run `_steps`, with the copies divided among the devices."""
    axes = 0, None, 0, 0, 0, None, None, None
    return devices.split(partial(_steps, trainer), axes, 0)(*arguments)


def _steps(
    trainer: Trainer,
    carry: _Carry,
    data: TrainingData,
    rows: Int[jax.Array, "copy step batch"],
    keys: UInt32[jax.Array, "copy 2"],
    decays: Float[jax.Array, " copy"],
    done: Int[jax.Array, ""],
    count: Int[jax.Array, ""],
    total: Int[jax.Array, ""],
) -> _Carry:
    """Take `count` more steps for each copy, when `done` steps out of `total` are behind it."""
    step = trainer.network.with_fast_convolutions(trainer.step)

    def one_copy(carry: _Carry, rows: jax.Array, key: jax.Array, decay: jax.Array) -> _Carry:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")

        def one_step(i: jax.Array, carry: _Carry) -> _Carry:
            schedule = _schedule((done + i + 0.5) / total) if trainer.anneal else 1.0
            return step(carry, data, rows[i], jax.random.fold_in(key, done + i), schedule, decay)

        return jax.lax.fori_loop(0, count, one_step, carry)

    if len(rows) > 1:
        return jax.vmap(one_copy)(carry, rows, keys, decays)
    # A single copy stays out of `vmap`, as a network with convolutions must on a CPU.
    alone = one_copy(*jax.tree.map(lambda leaf: leaf[0], (carry, rows, keys, decays)))
    return jax.tree.map(lambda leaf: leaf[None], alone)
