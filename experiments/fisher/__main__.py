"""Run the experiments on the Fisher paper, or some of them."""

import argparse
import importlib

from experiments.run import Run

SIMULATED = [
    *(f"figure_{number:02}" for number in range(1, 13)),
    "correlated",
    "nonlinear",
    "batches",
]
ON_TABLES = ["replays", "des"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=SIMULATED + ON_TABLES, default=SIMULATED + ON_TABLES
    )
    run, options = Run.parse(parser)
    for name in options.only:
        print(f"\n== {name}", flush=True)
        importlib.import_module(f"experiments.fisher.{name}").main(run)
