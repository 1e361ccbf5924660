"""Maximum variance, predictive gain and parameter gain side by side, on a Gaussian process."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

import fisheral as fal
from experiments import drawing
from experiments.run import script

PRIOR = {"size": dist.LogNormal(0.0, 0.5), "scale": dist.LogNormal(0.0, 0.7)}
NOISES = {"constant noise": lambda x: 0 * x, "noise that grows with x": lambda x: 0.02 * x**2}


def kernel(params):
    return lambda a, b: (
        params["size"] ** 2 * jnp.exp(-(((a[:, None] - b) / params["scale"]) ** 2) / 2)
    )


def main(run):
    x, grid = np.array([0.5, 1.0, 2.5, 5.5, 6.0, 8.0]), np.linspace(0, 10, run.size(101, 4))
    y = np.sin(x) + 0.1 * np.random.default_rng(0).normal(size=len(x))
    sampler = run.size(fal.Nuts(500, 200), fal.Nuts(256, 100))
    sampled = fal.gaussian_process(kernel, x, y, 0.1, prior=PRIOR, sampler=sampler)
    fixed = fal.gaussian_process(kernel(sampled.params), x, y, 0.1)
    figure, axes = drawing.panels(2)
    for axis, (title, noise) in zip(axes, NOISES.items(), strict=True):
        known, mixed = (
            [fal.information_gain(source, [at], noise(at)) for at in grid]
            for source in (fixed, sampled)
        )
        curves = {
            "variance": fixed.stderr(grid) ** 2,
            "predictive gain": np.array(known),
            "predictive gain, kernel uncertain": np.array(mixed),
            "parameter gain": np.array([gain.parameter for gain in mixed]),
        }
        for name, curve in curves.items():
            agreement = stats.spearmanr(curve, curves["variance"]).statistic
            print(
                f"{title}, {name}: peak {curve.max():.3f} at x = {grid[curve.argmax()]:.1f}, rank "
                f"correlation with the variance {agreement:.2f}"
            )
            axis.plot(grid, curve / curve.max(), label=name)
        axis.plot(x, 0 * x, "k|")
        axis.set(xlabel="x", ylabel="relative to its peak", title=title, ylim=(-0.03, 1.4))
        axis.legend(fontsize="small", loc="upper left")
    run.save(figure, "acquisitions")


if __name__ == "__main__":
    script(main)
