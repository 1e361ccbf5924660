"""One slope with 100 labels taken in batches, from pools of 200."""

from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    figure, axes = drawing.panels(3)
    for axis, batch in zip(axes, run.sweep((5, 20, 50)), strict=False):
        strategies = run.against_random(problems.RIVALS)
        study = run.simulate(
            problems.line,
            problems.TRUTH,
            problems.normal(),
            strategies,
            "slope",
            rounds=100 // batch,
            batch=batch,
        )
        title = f"Batches of {batch}"
        drawing.gains(axis, problems.report(title, study), title)
    run.save(figure, "batches")


if __name__ == "__main__":
    script(main)
