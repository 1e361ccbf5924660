"""Real tables with their labels hidden: the gain that is realised beside the one forecast."""

from experiments import drawing, tables
from experiments.fisher import problems
from experiments.run import script


def main(run):
    figure, axes = drawing.panels(6, rows=2)
    for axis, (name, load) in zip(axes, run.sweep(list(tables.TABLES.items())), strict=False):
        table = load()
        study = table.replay(
            run.against_random(problems.RIVALS),
            rounds=run.size(12, 4),
            realizations=run.size(300, 4),
        )
        problems.report(f"{name} ({table.credit})", study)
        value, low, high = (end[4] for end in study.gain_interval("classical"))
        print(f"  classical at {study.labels[4]} labels: {value:.2f} ({low:.2f} to {high:.2f})")
        print(f"  lack of fit: {'; '.join(table.fit().lack_of_fit.findings) or 'none found'}")
        drawing.gains(axis, study, f"{name}: {table.target}", forecast=True)
        axis.set_yscale("log")
    run.save(figure, "replays")


if __name__ == "__main__":
    script(main)
