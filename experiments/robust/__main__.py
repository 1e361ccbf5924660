"""The default beside the classical rule and random sampling, on real tables and on plates."""

import argparse
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from experiments.robust import campaigns, regressions
from experiments.run import Run

GROUPS = {"tuning": regressions.TUNING, "held out": regressions.HELD_OUT} | regressions.KINDS
COLUMNS = ["target", "rule", "repetition", "round", "error", "stderr", "rmse"]


def records(name, run):
    """Run one table's campaigns, or read them from an earlier run's file."""
    path = Path(run.output) / "robust" / f"{name}{'-quick' * run.quick}.csv"
    if not path.exists():
        rows = campaigns.on_real_labels(regressions.load(name), run.size(50, 3), run.size(6, 1))
        frame = pd.DataFrame(rows, columns=COLUMNS)
        path.parent.mkdir(parents=True, exist_ok=True)
        frame.to_csv(path, index=False)
    return pd.read_csv(path).assign(table=name)


def by_coefficient(frame):
    """Each rule's gain in squared error over random sampling, and how its error bars did."""
    frame = frame.assign(
        squared=frame.error**2, held=frame.error.abs() < 2 * frame.stderr, forecast=frame.rmse**2
    )
    keys = ["table", "target", "round", "rule"]
    means = frame.groupby(keys, sort=False)[["squared", "held", "forecast"]].mean()
    gains = means.squared.xs("random", level="rule") / means.squared
    return means.assign(gain=gains, realised=(means.squared / means.forecast) ** 0.5).reset_index()


def geometric_mean(values):
    return np.exp(np.mean(np.log(values)))


def interval(frame, rule):
    """A 95% interval for the geometric mean gain, from resampling the repetitions."""
    squares = frame.assign(squared=frame.error**2).pivot_table(
        "squared", "repetition", ["rule", "table", "target"]
    )
    draws = np.random.default_rng(0).integers(len(squares), size=(1000, len(squares)))
    ours, theirs = (squares[name].to_numpy()[draws].mean(axis=1) for name in (rule, "random"))
    logs = np.log(theirs / ours).mean(axis=1)
    return np.exp(1.96 * logs.std())


def summarise(frame):
    last = frame[frame["round"] == 4]
    print("| tables | coefficients | rule | gain | below 1 | least | interval holds | rmse fits |")
    for group, names in GROUPS.items():
        if (part := last[last.table.isin(list(names))]).empty:
            continue
        for rule, rows in by_coefficient(part).groupby("rule", sort=False):
            gain, margin = geometric_mean(rows.gain), interval(part, rule)
            fits = f"{rows.realised.between(0.7, 1.4).mean():.0%}" * (rule == "default")
            print(
                f"| {group} | {len(rows)} | {rule} | {gain:.2f} ({gain / margin:.2f} to "
                f"{gain * margin:.2f}) | {(rows.gain < 1).sum()} | {rows.gain.min():.2f} | "
                f"{rows.held.mean():.0%} | {fits} |"
            )
    gains = by_coefficient(frame).query("rule != 'random'")
    print(gains.pivot_table("gain", ["table", "target"], ["rule", "round"]).round(2).to_string())


def if_the_model_is_true(run):
    for rounds, repetitions in run.sweep([(4, run.size(10, 1)), (32, 2)]):
        names = run.sweep(list(regressions.EVERYDAY)[::-1])
        tables = [regressions.load(name) for name in names]
        # A campaign must not use up its pool, or every rule would end with the same rows.
        tables = [table for table in tables if len(table.y) > 4 * campaigns.BATCH * rounds]
        shares = [s for one in tables for s in campaigns.on_true_labels(one, repetitions, rounds)]
        print(
            f"With true labels on {len(tables)} tables' inputs, the default keeps "
            f"{geometric_mean(shares):.2f} of the classical gain at {20 + 15 * rounds} labels."
        )


def main(run, groups=tuple(GROUPS)):
    names = dict.fromkeys(name for group in groups for name in GROUPS.get(group, ()))
    with jax.enable_x64(True):
        if names:
            summarise(
                pd.concat(
                    [records(name, run) for name in (["power plant"] if run.quick else names)]
                )
            )
        if "true" in groups:
            if_the_model_is_true(run)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, "true"], default=[*GROUPS, "true"])
    run, options = Run.parse(parser)
    main(run, options.only)
