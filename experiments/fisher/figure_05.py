"""Figure 5: the slope's error with and without centring."""

from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    figure, (axis,) = drawing.panels()
    drawing.errors(axis, problems.shifted(run), "x ~ N(2, 1)")
    run.save(figure, "figure_05")


if __name__ == "__main__":
    script(main)
