"""Figure 6: the gain with and without centring."""

from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    figure, (axis,) = drawing.panels()
    drawing.gains(axis, problems.shifted(run), "x ~ N(2, 1)")
    run.save(figure, "figure_06")


if __name__ == "__main__":
    script(main)
