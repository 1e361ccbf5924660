"""A 96-well plate for an EC50, planned from a guess that may be off."""

import jax
import jax.numpy as jnp
import numpy as np

import fisheral as fal
from experiments.run import script

GUESS = {"bottom": 0.0, "top": 100.0, "log_ec50": 0.0, "slope": 1.0}
NOISE, WELLS = 5.0, 96
DILUTIONS = 3.0 ** (np.arange(12) - 5.5)
DOSES = np.geomspace(DILUTIONS[0], DILUTIONS[-1], 111)
FACTORS = 1, 1.5, 2, 1 / 2, 4


def response(params, dose):
    share = jax.nn.sigmoid(params["slope"] * (jnp.log(dose) - params["log_ec50"]))
    return params["bottom"] + (params["top"] - params["bottom"]) * share


def plates():
    guess = fal.assume(response, GUESS, fal.Gaussian(NOISE))
    yield "12 dilutions", np.repeat(DILUTIONS, WELLS // 12)
    for name, rule in (("default", None), ("classical", fal.DOptimal())):
        picks = fal.select(guess, DOSES, WELLS, "log_ec50", strategy=rule, replicates=True)
        yield name, DOSES[picks.indices]


@jax.jit
def estimates(doses, labels):
    """Each plate's estimate of log EC50, and whether its fit determines all four parameters."""

    def one(y):
        fit, status = fal.core.fit(response, GUESS, doses, y)
        is_determined = jnp.isfinite(jnp.array(jax.tree.leaves(fit.stderr))).all()
        return fit.params["log_ec50"], (status == fal.core.Status.OK) & is_determined

    return jax.lax.map(one, labels)


def main(run):
    count, reference = run.size(400, 20), {}
    print(f"{count} plates each. The error is over that of the dilutions, in the plates that fit.")
    print(
        "| plan | doses | " + " | ".join(f"truth / guess = {factor:g}" for factor in FACTORS) + " |"
    )
    for name, doses in plates():
        cells = []
        for factor in FACTORS:
            truth = GUESS | {"log_ec50": np.log(factor)}
            noise = NOISE * np.random.default_rng(0).normal(size=(count, WELLS))
            with jax.enable_x64(True):
                found, fitted = map(np.asarray, estimates(doses, response(truth, doses) + noise))
            error = (
                np.mean((found[fitted] - np.log(factor)) ** 2) ** 0.5 if fitted.any() else np.inf
            )
            ratio = error / reference.setdefault(factor, error)
            cells.append(f"{ratio:.2f}" + f" ({np.mean(~fitted):.0%} fail)" * bool((~fitted).any()))
        print(f"| {name} | {len(set(doses))} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    script(main)
