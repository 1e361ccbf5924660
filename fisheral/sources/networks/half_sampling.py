"""`half_sample`: from a network and labelled rows to an ensemble."""

import os
from dataclasses import replace

import jax
import numpy as np

from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.runtime.devices import Devices, check_memory, using
from fisheral.sources.networks.ensemble import Ensemble, train_ensemble
from fisheral.sources.networks.optimizers import Loss, Optimizer
from fisheral.sources.networks.shards import deal_shards
from fisheral.sources.networks.warm_start import prepare, warm_start
from fisheral.tables.columns import Columns
from fisheral.typing import ModelFn, PerRow, PyTree, TableLike


def half_sample(
    module: ModelFn,
    x: TableLike,
    y: PerRow,
    params: PyTree = None,
    shards: PerRow = 64,
    epochs: int = 24,
    seed: int = 0,
    *,
    likelihood: Likelihood = Gaussian(),
    error: PerRow = None,
    groups: PerRow = None,
    optimizer: Optimizer | None = None,
    loss: Loss | None = None,
    warm_epochs: int | None = None,
    batch_size: int | None = None,
    anneal: bool = True,
    standardize: bool | None = None,
    pretrained: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: jax.sharding.Mesh | None = None,
) -> Ensemble:
    """Train a warm start on all rows, then 2(M − 1) members from it on complementary halves.

    If those members remember the other half or hardly move, their contrasts are stretched to make
    up for it, or they are trained again from weights that know no label.

    Args:
        module: a Linen module, an NNX module, or a function `f(params, x)` of one example.
        x: the labelled examples: an array, a pytree of arrays or a data frame.
        y: their labels.
        params: the warm start, if you have trained it. Values that predict no better than the
            labels' mean count as a start for training. A plain function always needs them.
        shards: M, a power of two; or each row's own shard, as an array or a column's name.
        epochs: how many times a member reads its half.
        seed: for the shards, the initial weights, the order of rows and dropout.
        likelihood: the labels' distribution, which gives the loss.
        error: each row's known standard deviation, as for `fit`.
        groups: an array or a column's name. Rows of one group stay in one shard.
        optimizer: an optax optimizer. By default Adam.
        loss: `loss(output, y)` for one example in your own units, in place of the likelihood's.
        warm_epochs: for the warm start. By default 64, and more for a small table.
        batch_size: by default a sixteenth of the rows, from 8 to 256.
        anneal: ramp the optimizer's steps up at first, and down to nothing over the second half.
        standardize: let the network see inputs and labels of zero mean and unit spread. By default
            it does, unless it is already trained or is a function of at most 16 parameters.
        pretrained: state that `params` never saw these labels, so that members build on them.
        checkpoint: a folder to keep progress in. The same call resumes from it.
        mesh: a `jax.sharding.Mesh` whose devices and processes share the members.

    Raises:
        InputError: if the optimizer cannot be used, the network is complex, or layers are frozen
            that may have memorised the labels.
        ConvergenceError: if the warm start or a member diverged.
    """
    start = prepare(
        module,
        params,
        x,
        y,
        error,
        likelihood,
        (shards, groups),
        optimizer=optimizer,
        loss=loss,
        epochs=epochs,
        warm_epochs=warm_epochs,
        batch_size=batch_size,
        anneal=anneal,
        seed=seed,
    )
    dealt, count = deal_shards(shards, groups, Columns.of(x, "x"), np.random.default_rng(seed))
    with using(Devices.of(mesh)):
        check_memory(8 * count * start.network.size, "Use fewer shards, or linearize.")
        start = replace(start, groups=dealt.groups)
        saved = start.checkpoint(checkpoint, dealt, count, standardize, params is None, pretrained)
        trained = start.resumed(
            saved, lambda start: warm_start(start, module, params, standardize, pretrained)
        )
        return train_ensemble(trained, dealt, count, saved)
