"""Every choice that depends on the platform, as one record for each.

None of them changes a result. The figures for a CPU were measured. Those for accelerators are
estimates, since fisheral has not been timed on one.
"""

from dataclasses import dataclass, replace

import jax

from fisheral.compat import setting


@dataclass(frozen=True)
class Tuning:
    """How work is cut and scheduled on one platform.

    Attributes:
        is_host: whether the device is the host itself. It then shares the host's memory, NumPy can
            do its work without a transfer, and chunks are sized for a cache and not for memory.
        has_float64: whether float64 is fast and has decompositions. If not, those run on the host.
        stacks_decompositions: whether LAPACK may be given a stack of matrices in one call.
        rewrites_convolutions: whether convolutions are rewritten and kept out of `vmap`.
        work_per_call: a factor on the size of a large table's chunks, and on the training steps in
            one call, so that an accelerator is not left waiting for the host.
        network_chunk_rows: the most rows that a network evaluates at once.
        network_chunk_numbers: the most intermediate numbers that those rows may make.
        iterating_realizations: the most realizations in one `vmap` if their fits iterate, since all
            of them wait for the slowest. `None` sets no limit.
        checkpoint_parts: the fewest parts into which checkpointed work is cut. An accelerator could
            do it all at once, which would leave nothing to save on the way.
    """

    is_host: bool
    has_float64: bool
    stacks_decompositions: bool
    rewrites_convolutions: bool
    work_per_call: int
    network_chunk_rows: int
    network_chunk_numbers: int
    iterating_realizations: int | None
    checkpoint_parts: int


CPU = Tuning(
    is_host=True,
    has_float64=True,
    stacks_decompositions=False,
    rewrites_convolutions=True,
    work_per_call=1,
    network_chunk_rows=1024,
    network_chunk_numbers=2**22,
    iterating_realizations=32,
    checkpoint_parts=1,
)
GPU = Tuning(
    is_host=False,
    has_float64=True,
    stacks_decompositions=True,
    rewrites_convolutions=False,
    work_per_call=64,
    network_chunk_rows=16384,
    network_chunk_numbers=2**27,
    iterating_realizations=None,
    checkpoint_parts=8,
)
BY_PLATFORM = {"cpu": CPU, "tpu": replace(GPU, has_float64=False)}


def tuning() -> Tuning:
    """Return the choices for JAX's default device. Any other accelerator counts as a GPU."""
    return BY_PLATFORM.get(default_device().platform, GPU)


def default_device() -> jax.Device:
    """Return the device on which JAX computes unless it is told otherwise."""
    chosen = setting("jax_default_device")
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
