"""Figure 11: a logistic regression's scores, by the paper's rule and by Bernoulli's information."""

import numpy as np
from scipy.special import expit

import fisheral as fal
from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    logits = np.linspace(-6, 6, 1201)
    figure, axes = drawing.panels(2)
    for axis, (intercept, slope) in zip(axes, ((0.0, 0.5), (-5.0, 1.0)), strict=True):
        # The paper measures x from the midpoint, where the intercept is 0.
        x, centred = logits / slope, {"intercept": 0.0, "slope": slope}
        source = fal.assume(problems.line, centred, fal.Bernoulli())
        for target, colour in (("intercept", "C0"), ("slope", "C1")):
            ranking = fal.select(source, x, len(x), target, strategy=fal.AdjustedFisher())
            paper = ranking.gains[np.argsort(ranking.indices)]
            for rule, scores, style in (
                ("paper", paper, "-"),
                ("Bernoulli", fal.fisher_scores(source, x, target), "--"),
            ):
                peak = expit(-abs(logits[scores.argmax()]))
                print(
                    f"θ = ({intercept}, {slope}), {target}, {rule}: peaks at p = {peak:.3f} and "
                    f"{1 - peak:.3f}"
                )
                axis.plot(
                    x - intercept / slope,
                    scores / scores.max(),
                    style,
                    color=colour,
                    label=f"{target}, {rule}",
                )
        axis.set(
            xlabel="x",
            ylabel="score, relative to its peak",
            title=f"θ = ({intercept}, {slope})",
            ylim=(0, 1.3),
        )
        axis.legend(fontsize="small", ncols=2, loc="upper center")
    run.save(figure, "figure_11")


if __name__ == "__main__":
    script(main)
