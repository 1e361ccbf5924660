"""Figure 3: the slope's error against the number of labels."""

from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    figure, axes = drawing.panels(3)
    for axis, size in zip(axes, run.sweep((20, 200, 2000)), strict=False):
        drawing.errors(axis, problems.one_slope(run, size), f"Pools of {size}")
    run.save(figure, "figure_03")


if __name__ == "__main__":
    script(main)
