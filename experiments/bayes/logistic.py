"""Logistic regression by NUTS: the Fisher paper's section 6.2, which reports no result."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpyro.distributions as dist

import fisheral as fal
from experiments import drawing
from experiments.fisher import problems
from experiments.run import script

TRUTH = {"intercept": 0.0, "slope": 0.5}  # the first pair of the paper's Figure 11


@dataclass(frozen=True)
class Uncertainty(fal.Strategy):
    """Take the candidate whose predicted probability is nearest to one half."""

    def init(self, problem):
        return -jnp.abs(problem.measure().mean - 0.5), jnp.int32(fal.core.Status.OK)

    def score(self, state):
        return state


STRATEGIES = {
    "BALD": fal.Bald(),
    "classical": fal.DOptimal(),
    "Algorithm 1": fal.AdjustedFisher(),
    "uncertainty": Uncertainty(),
}


def main(run):
    prior = dict.fromkeys(TRUTH, dist.Normal(0.0, 1.0))
    learner = fal.Learner(
        prior=prior, sampler=fal.Nuts(draws=384, warmup=96, chains=1, acceptance=0.95)
    )
    figure, axes = drawing.panels(2)
    for axis, target in run.sweep(list(zip(axes, ("slope", "intercept"), strict=True))):
        study = run.simulate(
            problems.line,
            TRUTH,
            problems.normal(10.0, 10.0),
            run.against_random(STRATEGIES),
            target,
            realizations=run.size(100, 2),
            rounds=10,
            batch=4,
            likelihood=fal.Bernoulli(),
            learner=learner,
            pool_size=100,
        )
        print(f"The {target}. {study}")
        for name, stderr in study.stderr.items():
            settled = stderr[~study.failed[name][:, -1], -1]
            spread = settled.std() / len(settled) ** 0.5
            print(f"  {name}: posterior standard deviation {settled.mean():.3f} ± {spread:.3f}")
        drawing.gains(axis, study, target)
    run.save(figure, "logistic")


if __name__ == "__main__":
    script(main)
