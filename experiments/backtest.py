"""Hide a table's labels, select in rounds, reveal, and compare with random sampling."""

import numpy as np

import fisheral as fal
from experiments import drawing


def show(table, name, realizations, folder="output"):
    print(f"{len(table.y):,} rows ({table.credit}). The target is {table.target}.\n")
    rows = np.random.default_rng(0).permutation(len(table.y))
    known, hidden = rows[:60], rows[60:]

    def part(column, which):
        return None if column is None else column.take(which, axis=0)

    fit = fal.fit(
        table.f,
        table.start,
        part(table.x, known),
        part(table.y, known),
        part(table.error, known),
        table.likelihood,
    )
    picks = fal.select(
        fit, part(table.x, hidden), 15, target=table.target, error=part(table.error, hidden)
    )
    print(f"One round, with all but {len(known)} labels hidden:\n{fit}\n{picks}\n")

    study = table.replay(
        {"fisheral": fal.Robust(), "random": fal.Random()}, rounds=8, realizations=realizations
    )
    print(
        f"The rms error of {table.target} against the whole table's fit, in {realizations} "
        "campaigns:"
    )
    print(f"  {'labels':>6}  {'fisheral':>8}  {'random':>8}  gain (95% interval)")
    for labels, ours, theirs, *gain in zip(
        study.labels, *study.mse.values(), *study.gain_interval("fisheral"), strict=True
    ):
        print(
            f"{labels:6}  {ours**0.5:8.3g}  {theirs**0.5:8.3g}  {gain[0]:.1f} ({gain[1]:.1f} to "
            f"{gain[2]:.1f})"
        )
    print(f"\n{study}\nA gain above the forecast is this table's luck: expect the forecast.")
    figure, (left, right) = drawing.panels(2)
    drawing.errors(left, study, f"The error of {table.target}")
    drawing.gains(right, study, "Random labels that one chosen label is worth", forecast=True)
    drawing.save(figure, folder, name)
    return study
