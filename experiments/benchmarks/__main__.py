"""Run every benchmark on JAX's default device, check its result, and print one table."""

import argparse
import os

import jax

from experiments.benchmarks import (
    baselines,
    bayes,
    command_line,
    ensembles,
    first_call,
    matrix,
    planning,
    robust,
    scale,
    scoring,
    selecting,
    simulating,
)
from experiments.benchmarks.harness import HEADER, Bench, line

GROUPS = {
    "first_call": first_call,
    "scoring": scoring,
    "selecting": selecting,
    "baselines": baselines,
    "simulating": simulating,
    "ensembles": ensembles,
    "bayes": bayes,
    "planning": planning,
    "robust": robust,
    "scale": scale,
    "matrix": matrix,
    "command_line": command_line,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of an environment with peers.txt installed")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--quick", action="store_true", help="tiny inputs, to check that it runs")
    options = parser.parse_args(arguments)
    bench = Bench(options.peers, options.quick)
    print(
        f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} "
        f"cores\n\n{HEADER}"
    )
    for name in options.only:
        for row in GROUPS[name].run(bench):
            print(line(row), flush=True)


if __name__ == "__main__":
    main()
