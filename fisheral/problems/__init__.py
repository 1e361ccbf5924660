"""A source joined to a pool: what a strategy is given to choose from.

The core joins them as a pure `problem.Problem`, and `select` as a checked `request.Request`, which
reads a pool in chunks. Both offer a criterion the same `InformationState`. That state is dense
unless the source's type has registered other classes, as a Gaussian process does in `process.py`.
"""

from fisheral.problems import process

__all__ = ["process"]
