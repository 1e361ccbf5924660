"""The elimination rate of a drug, from candidate times spread over two days."""

import jax
import jax.numpy as jnp
import numpy as np

import fisheral as fal
from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def concentration(params, t):
    return params["scale"] * (
        jnp.exp(-params["elimination"] * t) - jnp.exp(-params["absorption"] * t)
    )


def times(key, m):
    return jnp.exp(jax.random.uniform(key, (m,), minval=np.log(0.05), maxval=np.log(48.0)))


def main(run):
    truth = {"scale": 21.8, "elimination": 0.05884, "absorption": 4.298}
    learner = fal.Learner({"scale": 10.0, "elimination": 0.2, "absorption": 2.0})
    strategies = run.against_random(problems.RIVALS)
    study = run.simulate(
        concentration, truth, times, strategies, "elimination", learner=learner, initial=20
    )
    figure, (axis,) = drawing.panels()
    drawing.gains(axis, problems.report("Elimination rate", study), "Elimination rate")
    run.save(figure, "nonlinear")


if __name__ == "__main__":
    script(main)
