"""Figure 2: a linear model's prediction variance from random halves, over an orthogonal array's.

The text speaks both of an average variance and of one corner, so both are shown.
"""

import numpy as np

import fisheral as fal
from experiments import drawing
from experiments.run import script


def variances(columns):
    """At the corner where every feature is +1, and averaged over all corners."""
    design = np.concatenate([np.ones((*columns.shape[:-1], 1)), columns], axis=-1)
    values, vectors = np.linalg.eigh(design.mT @ design)
    values = np.maximum(values, 1e-12)  # halves that happen to be collinear
    return np.stack([(vectors.sum(axis=-2) ** 2 / values).sum(axis=-1), (1 / values).sum(axis=-1)])


def efficiencies(rows, features, count, rng):
    """Both medians over `count` simulations, and the half-width of their 95% intervals."""
    array = fal.orthogonal_array(rows).astype(float)
    halves = np.broadcast_to(array[:, :1], (count // 20, rows, features))
    random = np.hstack([variances(rng.permuted(halves, axis=1)) for _ in range(20)])
    ratios = random / variances(array[:, :features])[:, None]
    low, middle, high = np.quantile(ratios, 0.5 + np.array([-0.98, 0, 0.98]) / count**0.5, axis=1)
    return middle, (high - low) / 2


def main(run):
    rng, count = np.random.default_rng(0), run.size(80_000, 400)
    figure, (axis,) = drawing.panels()
    print(
        "| rows | features | one corner | all corners | (n - 1) / (n - 1 - p) |\n"
        + "| --- " * 5
        + "|"
    )
    for rows in run.sweep([16, 32, 64, 128, 256]):
        features = np.array([0, 1, 2, 4, 8])
        middle, width = np.array([efficiencies(rows, p, count, rng) for p in features]).swapaxes(
            0, 1
        )
        rule = (rows - 1) / (rows - 1 - features)
        for p, values, widths, expected in zip(features, middle, width, rule, strict=True):
            cells = " | ".join(f"{v:.3f} ± {w:.3f}" for v, w in zip(values, widths, strict=True))
            print(f"| {rows} | {p} | {cells} | {expected:.3f} |")
        (line,) = axis.plot(features, rule, "-", linewidth=1, label=f"n = {rows}")
        for marker, values in zip("xD", middle.T, strict=True):
            axis.plot(features, values, marker, color=line.get_color(), markersize=4)
    axis.set(xlabel="features", ylabel="median relative efficiency")
    axis.legend(title="lines: the paper's rule\n◆ all corners, × one corner")
    run.save(figure, "arrays")


if __name__ == "__main__":
    script(main)
