"""The options of an experiment."""

import argparse
from dataclasses import dataclass

import fisheral as fal
from experiments import drawing


@dataclass(frozen=True)
class Run:
    """`quick` keeps one strategy beside random and one value of each sweep, at tiny sizes."""

    quick: bool = False
    output: str = "output"

    @classmethod
    def parse(cls, parser=None):
        parser = parser or argparse.ArgumentParser()
        parser.add_argument(
            "--quick", action="store_true", help="tiny sizes, to check that it runs"
        )
        parser.add_argument("--output", default="output", help="the folder for the plots")
        options = parser.parse_args()
        return cls(options.quick, options.output), options

    def sweep(self, values):
        return values[:1] if self.quick else values

    def size(self, full, quick):
        return quick if self.quick else full

    def against_random(self, strategies):
        return {**dict(self.sweep(list(strategies.items()))), "random": fal.Random()}

    def simulate(
        self, f, truth, draw, strategies, target, realizations=1000, rounds=100, **options
    ):
        sizes = {
            "realizations": self.size(realizations, min(realizations, 20)),
            "rounds": self.size(rounds, 4),
        }
        return fal.simulate(f, truth, draw, strategies, target, **sizes, **options)

    def save(self, figure, name):
        drawing.save(figure, self.output, name)


def script(main):
    main(Run.parse()[0])
