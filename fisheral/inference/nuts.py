"""NumPyro's No-U-Turn sampler (Hoffman and Gelman, 2014) as a pure function.

Each chain starts near a mode of the posterior, and runs in coordinates that are whitened by the
curvature there. With many parameters, the prior's widths take the place of the curvature.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import namespace
from fisheral.errors import ConvergenceError, InputError, checked_count, optional
from fisheral.inference.latent import Latent, widths
from fisheral.linalg.newton import Mode, find_mode
from fisheral.messages import listing
from fisheral.models.derivatives import with_mended_slopes
from fisheral.observations.observation_model import Parameters
from fisheral.runtime.agreement import check_same_arguments
from fisheral.runtime.devices import Devices, using
from fisheral.runtime.footprint import refusing_what_cannot_fit
from fisheral.typing import Array, Bool, Float, Int, Scalar

if TYPE_CHECKING:
    from numpyro.infer.hmc import HMCState

Position = Float[Array, " dimension"]
"""A point in the unconstrained space in which the chains run."""

_MOST_FOR_NEWTON = 128
_MOST_LOG_DENSITY_GAP = 8.0
"""How far a mode's log density may lie below the highest one's and still get a chain."""

MOST_R_HAT, LEAST_EFFECTIVE, MOST_DIVERGING = 1.05, 100, 0.01


@dataclass(frozen=True)
class Nuts:
    """Settings of the sampler.

    Args:
        draws: how many each chain keeps.
        warmup: the steps before those, which tune it.
        chains: they run side by side under `vmap`.
        acceptance: the rate that the step size is tuned to. Raise it against divergences.
    """

    draws: int = 1000
    warmup: int = 300
    chains: int = 4
    acceptance: float = 0.9

    def __post_init__(self) -> None:
        for name, least in (("draws", 8), ("warmup", 10), ("chains", 1)):
            checked_count(getattr(self, name), name, least)
        if not 0 < self.acceptance < 1:
            raise InputError(f"acceptance must lie between 0 and 1; got {self.acceptance!r}.")


class Chains(NamedTuple):
    """The draws of several chains.

    Attributes:
        values: the draws.
        divergences: the number of divergent transitions in each chain after its warmup.
    """

    values: Float[Array, "chain draw parameter"]
    divergences: Int[Array, " chain"]

    @property
    def flat(self) -> Float[Array, "draw parameter"]:
        """The draws of all chains together."""
        return self.values.reshape(-1, self.values.shape[-1])

    @property
    def r_hat(self) -> Float[Array, " parameter"]:
        """The split R-hat of each value; infinite if the chains are stuck or not finite."""
        xp, (chains, draws, _) = namespace(self.values), self.values.shape
        halves = self.values[:, : draws // 2 * 2].reshape(2 * chains, draws // 2, -1)
        within = halves.var(axis=1, ddof=1).mean(axis=0)
        between = halves.mean(axis=1).var(axis=0, ddof=1)
        ratio = 1 - 2 / draws + between / xp.where(within > 0, within, 1)
        return xp.where(within > 0, xp.sqrt(ratio), np.inf)


class Diagnostics(NamedTuple):
    """Each parameter's rank-normalised R-hat and effective sample size, and the divergences."""

    r_hat: Float[Array, " parameter"]
    effective_size: Float[Array, " parameter"]
    divergences: Int[Array, ""]


def run(
    log_likelihood: Callable[[Parameters], Float[Array, ""]],
    latent: Latent,
    key: jax.Array,
    settings: Nuts,
    acceptance: Scalar,
    start: Parameters | None = None,
    numbers: Int[Array, " chain"] | None = None,
    *,
    singular: bool,
) -> Chains:
    """Sample the posterior, without checking convergence.

    Args:
        log_likelihood: a function of the flat vector of parameters.
        latent: the prior.
        key: the random key of all chains together.
        settings: the numbers of chains, warmup steps and draws.
        acceptance: the acceptance rate that the step size is tuned to.
        start: parameters from which to search for the mode. By default there are many random
            starts.
        numbers: which of the chains to run. By default all are run.
        singular: whether autodiff may give NaN where the likelihood is smooth.

    Returns:
        The chains. One whose starting density is not finite holds NaN.
    """

    def negative_log_posterior(free: Position) -> Float[Array, ""]:
        values, log_prior = latent.constrain(free)
        return -log_prior - log_likelihood(values)

    potential = with_mended_slopes(negative_log_posterior) if singular else negative_log_posterior

    def chain(key: jax.Array, mode: Mode) -> tuple[Float[Array, "draw parameter"], Int[Array, ""]]:
        def unwhitened(z: Position) -> Position:
            return mode.point + (mode.whiten @ z if mode.whiten.ndim == 2 else mode.whiten * z)

        def whitened(z: Position) -> Float[Array, ""]:
            return potential(unwhitened(z))

        initialize, advance = optional("numpyro.infer.hmc", "priors").hmc(whitened, algo="NUTS")
        start_key, chain_key = jax.random.split(key)
        z = jax.random.normal(start_key, mode.point.shape, mode.point.dtype)
        z = jnp.where(whitened(z) < mode.loss + 10 * len(z), z, 0)
        state = initialize(z, settings.warmup, target_accept_prob=acceptance, rng_key=chain_key)

        def step(state: "HMCState", _: None) -> tuple["HMCState", tuple[Position, Bool[Array, ""]]]:
            state = advance(state)
            return state, (state.z, state.diverging)

        path, diverged = jax.lax.scan(step, state, length=settings.warmup + settings.draws)[1]
        values = jax.vmap(lambda z: latent.constrain(unwhitened(z))[0])(path[settings.warmup :])
        divergences = diverged[settings.warmup :].sum()
        return jnp.where(jnp.isfinite(mode.loss), values, jnp.nan), divergences

    search_key, sample_key = jax.random.split(key)
    modes = _starts(potential, latent, search_key, settings.chains, start)
    starts = jax.random.split(sample_key, settings.chains), modes
    selected = starts if numbers is None else jax.tree.map(lambda part: part[numbers], starts)
    return Chains(*jax.vmap(chain)(*selected))


def converged(
    sample: Callable[..., Chains],
    arguments: tuple[object, ...],
    settings: Nuts,
    names: list[str],
    mesh: jax.sharding.Mesh | None,
) -> tuple[Chains, Diagnostics]:
    """Sample until the diagnostics pass, with at most one more attempt in smaller steps.

    Args:
        sample: a pure function `sample(*arguments, settings, acceptance, numbers)` that calls
            `run`.
        arguments: its leading arguments.
        settings: the settings of the sampler.
        names: the name of each parameter, for the error message.
        mesh: the devices among which the chains are divided.

    Raises:
        ConvergenceError: if the draws are not finite, the chains did not mix, or too many
            transitions diverged.
    """
    from scipy import special, stats

    effective_size = optional("numpyro.diagnostics", "priors").effective_sample_size
    for acceptance in (settings.acceptance, max(0.98, (1 + settings.acceptance) / 2)):
        chains = _sample_on_devices(sample, arguments, settings, acceptance, Devices.of(mesh))
        if not np.isfinite(chains.values).all():
            raise ConvergenceError(
                "The density or its gradient is not finite at any start. Check the model on the "
                "labelled rows, narrow the prior, or pass start=."
            )
        count = len(chains.flat)
        ranks = special.ndtri((stats.rankdata(chains.flat, axis=0) - 0.5) / count)
        ranked = chains._replace(values=ranks.reshape(chains.values.shape))
        with np.errstate(all="ignore"):
            diagnostics = Diagnostics(
                ranked.r_hat, effective_size(ranked.values), chains.divergences.sum()
            )
        unmixed = ~(
            (diagnostics.r_hat <= MOST_R_HAT) & (diagnostics.effective_size >= LEAST_EFFECTIVE)
        )
        if not unmixed.any() and diagnostics.divergences <= MOST_DIVERGING * count:
            return chains, diagnostics
    if not unmixed.any():
        raise ConvergenceError(
            f"{diagnostics.divergences} of {count} steps diverged, so the draws may be biased. "
            "Narrow the prior, write a hierarchy in non-centred form, or check that the model is "
            "smooth."
        )
    raise ConvergenceError(
        f"The chains did not converge in {listing(np.array(names)[unmixed])}: R-hat is up to "
        f"{diagnostics.r_hat.max():.2f} (at most {MOST_R_HAT} will do) and the effective sample "
        f"size down to {np.nan_to_num(diagnostics.effective_size).min():.0f} "
        f"({LEAST_EFFECTIVE} are needed). "
        "If the posterior has several modes, such as a sign or an order that the data cannot "
        "tell, choose one with the prior or start=. Else try sampler=Nuts(draws=4000, "
        "warmup=1000)."
    )


def _sample_on_devices(
    sample: Callable[..., Chains],
    arguments: tuple[object, ...],
    settings: Nuts,
    acceptance: float,
    devices: Devices,
) -> Chains:
    """Run each process's share of the chains on its devices, and gather them all."""

    def local_chains() -> Chains:
        share = devices.share(settings.chains)
        numbers = (share.start + np.arange(devices.padded(max(1, len(share))))) % settings.chains
        with using(devices):
            chains = _sample(sample, settings, devices, arguments, acceptance, numbers)
        return jax.tree.map(lambda part: np.asarray(part)[: len(share)], chains)

    check_same_arguments(lambda: arguments, devices)
    return devices.joined(local_chains)


@refusing_what_cannot_fit("Sample with fewer labels or chains.")
@jax.jit(static_argnums=(0, 1, 2))
def _sample(
    sample: Callable[..., Chains], settings: Nuts, devices: Devices, *rest: object
) -> Chains:
    def shard(
        arguments: tuple[object, ...], acceptance: Scalar, numbers: Int[Array, " chain"]
    ) -> Chains:
        return sample(*arguments, settings, acceptance, numbers)

    return devices.split(shard, (None, None, 0), 0)(*rest)


def _starts(
    potential: Callable[[Position], Float[Array, ""]],
    latent: Latent,
    key: jax.Array,
    chains: int,
    start: Parameters | None,
) -> Mode:
    """Choose a mode for each chain. Competing modes get different chains, so R-hat detects them.

    With too many parameters for Newton's method, the best starting points stand in for modes.
    """
    from_prior, near_zero = jax.random.split(key)
    draws = jax.vmap(latent.release)(latent.draw(from_prior, 256))
    if start is None:
        count = 2 * chains  # of each kind
        small = jax.random.uniform(near_zero, (count, draws.shape[1]), draws.dtype, -2, 2)
        points = jnp.concatenate([draws[np.arange(count) % len(draws)], small])
    else:
        points = jnp.asarray(latent.release(start))[None]
    if draws.shape[1] > _MOST_FOR_NEWTON:
        losses = jnp.nan_to_num(jax.vmap(potential)(points), nan=jnp.inf, posinf=jnp.inf)
        best = jnp.argsort(losses)[np.arange(chains) % len(points)]
        scales = jnp.broadcast_to(widths(draws), (chains, draws.shape[1]))
        return Mode(points[best], losses[best], scales, losses[best])
    modes = jax.vmap(lambda point: find_mode(potential, point, widths(draws), 0.01))(points)
    # Modes are compared by density, since a search that stalled on a plateau claims a large mass.
    kept = modes.loss <= modes.loss.min() + _MOST_LOG_DENSITY_GAP
    order = jnp.argsort(
        jnp.where(
            kept, modes.point @ (1 / widths(draws) * np.cos(np.arange(draws.shape[1]))), jnp.inf
        )
    )
    which = order[jnp.round(jnp.linspace(0, 1, chains) * (kept.sum() - 1)).astype(int)]
    return jax.tree.map(lambda part: part[which], modes)
