"""Figure 8: the slope's error under measurement error."""

from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    figure, (axis,) = drawing.panels()
    drawing.errors(axis, problems.with_errors(run), "Log-normal errors")
    run.save(figure, "figure_08")


if __name__ == "__main__":
    script(main)
