"""Figure 9: the gain under measurement error."""

from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    figure, (axis,) = drawing.panels()
    drawing.gains(axis, problems.with_errors(run), "Log-normal errors")
    run.save(figure, "figure_09")


if __name__ == "__main__":
    script(main)
