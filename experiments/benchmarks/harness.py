"""Timing, the peers' process, and the table."""

import json
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass
class Row:
    """One benchmark: our first and best seconds, and the baseline's."""

    name: str
    first: float
    best: float
    check: str
    baseline: str = ""
    baseline_seconds: float | None = None


@dataclass
class Bench:
    """`peers` is the Python of the peers' environment; `quick` shrinks every input."""

    peers: str | None
    quick: bool

    def size(self, full, quick):
        return quick if self.quick else full

    def time(self, job, repeats=5):
        """The first call's seconds, the best later call's, and the result."""
        seconds = []
        for _ in range(2 if self.quick else 1 + repeats):
            start = time.perf_counter()
            result = job()
            seconds.append(time.perf_counter() - start)
        return seconds[0], min(seconds[1:]), result

    def peer(self, job, rows, count=0):
        """The peer's seconds and first results, or Nones without peers."""
        if self.peers is None:
            return None, None
        with tempfile.TemporaryDirectory() as folder:
            np.save(path := Path(folder) / "rows.npy", rows)
            command = [self.peers, Path(__file__).with_name("peers.py"), job, path, str(count)]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        reply = json.loads(output.splitlines()[-1])
        return reply["seconds"], np.array(reply["result"])


HEADER = (
    "| job | first call, s | later calls, s | baseline | its time, s | ratio | check |\n"
    "| --- | --- | --- | --- | --- | --- | --- |"
)


def line(row):
    known = row.baseline_seconds is not None
    against = (
        [row.baseline, f"{row.baseline_seconds:.3g}", f"{row.baseline_seconds / row.best:.1f}x"]
        if known
        else ["", "", ""]
    )
    return (
        "| "
        + " | ".join([row.name, f"{row.first:.3g}", f"{row.best:.3g}", *against, row.check])
        + " |"
    )


def agreement(theirs, ours):
    """How long the peer's picks match ours."""
    if theirs is None:
        return ""
    return (
        f"; the peer's first {np.cumprod(theirs == ours[: len(theirs)]).sum()} of {len(theirs)} "
        "agree"
    )


def alone(script):
    """Run a script in a new process. Gives what it printed, and its peak resident gigabytes."""
    peak = "import resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    # Through a small process, since a child's peak starts at its parent's size.
    relay = [sys.executable, "-c", "import subprocess, sys; subprocess.check_call(sys.argv[1:])"]
    command = [*relay, sys.executable, "-c", f"{textwrap.dedent(script)}\n{peak}"]
    *lines, last = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    return [float(word) for word in lines], int(last) * (
        1 if sys.platform == "darwin" else 1024
    ) / 1e9


def require(condition, message):
    if not condition:
        raise SystemExit(f"Wrong result: {message}")
