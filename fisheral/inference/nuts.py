"""NumPyro's No-U-Turn sampler as a pure function, started and whitened at the posterior's modes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree, namespace
from fisheral.errors import ConvergenceError, InputError, checked_count, optional
from fisheral.inference.latent import Latent, widths
from fisheral.linalg.newton import Mode, find_mode
from fisheral.messages import listing
from fisheral.models.derivatives import with_mended_slopes
from fisheral.runtime.agreement import check_same_arguments
from fisheral.runtime.devices import Devices, using
from fisheral.runtime.footprint import refusing_what_cannot_fit

_MOST_FOR_NEWTON = 128
_STARTS_A_CHAIN = 4
_NEGLIGIBLE = 8.0
"""How far a mode's log mass may trail the best one's and still get a chain."""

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
    """`values` is (chain, draw, value), and `divergences` counts each chain's."""

    values: Array
    divergences: Array

    @property
    def flat(self) -> Array:
        return self.values.reshape(-1, self.values.shape[-1])

    @property
    def r_hat(self) -> Array:
        """The split R-hat of each value; infinite if the chains are stuck or not finite."""
        xp, (chains, draws, _) = namespace(self.values), self.values.shape
        halves = self.values[:, : draws // 2 * 2].reshape(2 * chains, draws // 2, -1)
        within, between = (
            halves.var(axis=1, ddof=1).mean(axis=0),
            halves.mean(axis=1).var(0, ddof=1),
        )
        ratio = 1 - 2 / draws + between / xp.where(within > 0, within, 1)
        return xp.where(within > 0, xp.sqrt(ratio), np.inf)


class Diagnostics(NamedTuple):
    """R-hat and the effective sample size of each value, from ranks, and the divergent steps."""

    r_hat: Array
    effective_size: Array
    divergences: Array


def run(
    log_likelihood: Callable[[Array], Array],
    latent: Latent,
    key: Array,
    settings: Nuts,
    acceptance: Array,
    start: Array | None = None,
    numbers: Array | None = None,
    *,
    singular: bool,
) -> Chains:
    """Sample all chains, or those with these `numbers`. Modes are sought from `start` if given.

    `singular` says that autodiff may give NaN where the likelihood is smooth.
    """

    def plain(free: Array) -> Array:
        values, density = latent.constrain(free)
        return -density - log_likelihood(values)

    potential = with_mended_slopes(plain) if singular else plain

    def chain(key: Array, mode: Mode) -> tuple[Array, Array]:
        def whitened(z: Array) -> Array:
            return potential(
                mode.point + mode.whiten @ z
                if mode.whiten.ndim == 2
                else mode.point + mode.whiten * z
            )

        begin, advance = optional("numpyro.infer.hmc", "priors").hmc(whitened, algo="NUTS")
        place, own = jax.random.split(key)
        z = jax.random.normal(place, mode.point.shape, mode.point.dtype)
        z = jnp.where(whitened(z) < mode.loss + 10 * len(z), z, 0)
        state = begin(z, settings.warmup, target_accept_prob=acceptance, rng_key=own)

        def step(state: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            state = advance(state)
            return state, (state.z, state.diverging)

        z, diverged = jax.lax.scan(step, state, length=settings.warmup + settings.draws)[1]
        z = z[settings.warmup :]
        free = mode.point[None] + (
            z @ mode.whiten.T if mode.whiten.ndim == 2 else z * mode.whiten[None]
        )
        values = jax.vmap(latent.constrain)(free)[0]
        return jnp.where(jnp.isfinite(mode.loss), values, jnp.nan), diverged[
            settings.warmup :
        ].sum()

    search, sample = jax.random.split(key)
    modes = _starts(potential, latent, search, settings.chains, start)
    starts = jax.random.split(sample, settings.chains), modes
    own = starts if numbers is None else jax.tree.map(lambda part: part[numbers], starts)
    return Chains(*jax.vmap(chain)(*own))


def converged(
    sample: Callable[..., Chains], arguments: PyTree, settings: Nuts, names: list[str], mesh: Any
) -> tuple[Chains, Diagnostics]:
    """Sample, once more in smaller steps if need be, and refuse chains that did not converge.

    `sample(*arguments, settings, acceptance, numbers)` is pure, and calls `run`.
    """
    from scipy import special, stats

    effective_size = optional("numpyro.diagnostics", "priors").effective_sample_size
    for acceptance in (settings.acceptance, max(0.98, (1 + settings.acceptance) / 2)):
        chains = _shared_out(sample, arguments, settings, acceptance, Devices.of(mesh))
        if not np.isfinite(chains.values).all():
            raise ConvergenceError(
                "The density or its gradient is not finite at any start. Check the model on the "
                "labelled rows, narrow the prior, or pass start=."
            )
        count = len(chains.flat)
        ranks = special.ndtri((stats.rankdata(chains.flat, axis=0) - 0.5) / count)
        ranked = chains._replace(values=ranks.reshape(chains.values.shape))
        with np.errstate(all="ignore"):
            found = Diagnostics(
                ranked.r_hat, effective_size(ranked.values), chains.divergences.sum()
            )
        unmixed = ~((found.r_hat <= MOST_R_HAT) & (found.effective_size >= LEAST_EFFECTIVE))
        if not unmixed.any() and found.divergences <= MOST_DIVERGING * count:
            return chains, found
    if not unmixed.any():
        raise ConvergenceError(
            f"{found.divergences} of {count} steps diverged, so the draws may be biased. Narrow "
            "the prior, write a hierarchy in non-centred form, or check that the model is smooth."
        )
    raise ConvergenceError(
        f"The chains did not converge in {listing(np.array(names)[unmixed])}: R-hat is up to "
        f"{found.r_hat.max():.2f} (at most {MOST_R_HAT} will do) and the effective sample size "
        f"down to {np.nan_to_num(found.effective_size).min():.0f} ({LEAST_EFFECTIVE} are needed). "
        "If the posterior has several modes, such as a sign or an order that the data cannot "
        "tell, choose one with the prior or start=. Else try sampler=Nuts(draws=4000, "
        "warmup=1000)."
    )


def _shared_out(
    sample: Callable[..., Chains],
    arguments: PyTree,
    settings: Nuts,
    acceptance: float,
    devices: Devices,
) -> Chains:
    def own() -> Chains:
        share = devices.share(settings.chains)
        numbers = (share.start + np.arange(devices.padded(max(1, len(share))))) % settings.chains
        with using(devices):
            chains = _sample(sample, settings, devices, arguments, acceptance, numbers)
        return jax.tree.map(lambda part: np.asarray(part)[: len(share)], chains)

    check_same_arguments(lambda: arguments, devices)
    return devices.joined(own)


@refusing_what_cannot_fit("Sample with fewer labels or chains.")
@jax.jit(static_argnums=(0, 1, 2))
def _sample(
    sample: Callable[..., Chains], settings: Nuts, devices: Devices, *rest: PyTree
) -> Chains:
    def shard(arguments: PyTree, acceptance: Array, numbers: Array) -> Chains:
        return sample(*arguments, settings, acceptance, numbers)

    return devices.split(shard, (None, None, 0), 0)(*rest)


def _starts(
    potential: Callable[[Array], Array],
    latent: Latent,
    key: Array,
    chains: int,
    start: Array | None,
) -> Mode:
    """One mode for each chain. Modes that matter get different chains, so that R-hat sees them."""
    from_prior, near_zero = jax.random.split(key)
    draws = latent.free_draws(from_prior)
    if start is None:
        count = _STARTS_A_CHAIN * chains // 2
        small = jax.random.uniform(near_zero, (count, draws.shape[1]), draws.dtype, -2, 2)
        points = jnp.concatenate([draws[np.arange(count) % len(draws)], small])
    else:
        points = latent.release(start)[None]
    if draws.shape[1] > _MOST_FOR_NEWTON:
        losses = jnp.nan_to_num(jax.vmap(potential)(points), nan=jnp.inf, posinf=jnp.inf)
        best = jnp.argsort(losses)[np.arange(chains) % len(points)]
        scales = jnp.broadcast_to(widths(draws), (chains, draws.shape[1]))
        return Mode(points[best], losses[best], scales, losses[best])
    modes = jax.vmap(lambda point: find_mode(potential, point, widths(draws), 0.01))(points)
    # A search that stalled on a plateau would claim a large volume, so mass is judged by height.
    kept = modes.loss <= modes.loss.min() + _NEGLIGIBLE
    order = jnp.argsort(
        jnp.where(
            kept, modes.point @ (1 / widths(draws) * np.cos(np.arange(draws.shape[1]))), jnp.inf
        )
    )
    which = order[jnp.round(jnp.linspace(0, 1, chains) * (kept.sum() - 1)).astype(int)]
    return jax.tree.map(lambda part: part[which], modes)
