"""Print the calibration table of docs/calibration.md."""

import argparse
import importlib
import itertools

from experiments.calibration.common import LABELS
from experiments.run import Run

PARTS = ("fits", "posteriors", "processes", "networks")


def cell(row):
    """Coverage, the forecast's coverage, the forecast over the realised error, and refusals."""
    figures = [f"{100 * row[key]:.0f}" for key in ("coverage", "forecast_coverage") if key in row]
    figures += [f"{row['forecast_over_realised']:.2f}"] if "forecast_over_realised" in row else []
    refused = f" ({row['refused']} of {row['runs']} refused)" if row["refused"] else ""
    return (", ".join(figures) + refused).strip()


def main(run, parts=PARTS):
    print(f"| source | likelihood | {' | '.join(f'{count} labels' for count in LABELS)} |")
    print("| --- " * (2 + len(LABELS)) + "|")
    for part in parts:
        rows = importlib.import_module(f"experiments.calibration.{part}").rows(run.quick)
        for names, group in itertools.groupby(rows, lambda row: (row["source"], row["likelihood"])):
            print(f"| {' | '.join([*names, *map(cell, group)])} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    run, options = Run.parse(parser)
    main(run, options.only)
