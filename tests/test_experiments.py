"""Every experiment and benchmark runs in its quick mode, and shows what it is meant to."""

import importlib
import re

import matplotlib
import numpy as np
import pytest

from experiments import supernovae
from experiments.benchmarks import __main__ as benchmarks
from experiments.calibration import __main__ as calibration
from experiments.fisher.__main__ import ON_TABLES, SIMULATED
from experiments.robust import __main__ as robust
from experiments.run import Run

matplotlib.use("agg")
pytestmark = pytest.mark.scripts


NUMBER = r"(-?\d+(?:\.\d+)?)"
FORECAST_GAIN = rf"\n  (?:classical|BALD) .*\) +{NUMBER}\n"

# Each pattern picks numbers from what a script prints, all of which must lie in the range.
PRINTED = {
    # Picks at the edges pin down a slope far better than those at the centre.
    "figure_01": [
        (rf"for the slope: .* slope ± {NUMBER}", 0, 0.15),
        (rf"centre: .* {NUMBER}", 2, 9),
    ],
    # The mean of the largest of 10 χ² draws.
    "figure_02": [(rf"m = 10, k = 1: exact {NUMBER}", 3.799, 3.8)],
    "figure_03": [(FORECAST_GAIN, 1.5, 6)],
    "figure_05": [(FORECAST_GAIN, 2, 9)],
    # The largest |x| of 20 normal draws is 2.17 on average.
    "figure_07": [(rf"\|x\| is {NUMBER}", 2, 2.35)],
    "figure_08": [(FORECAST_GAIN, 3, 30)],
    "figure_10": [(rf"radius {NUMBER}", 2.4, 2.85)],
    # A logistic slope's c-optimal design has its points at p = 0.083 and 0.917.
    "figure_11": [(rf"slope, Bernoulli: peaks at p = {NUMBER}", 0.082, 0.084)],
    "figure_12": [(rf"Smirnov p = {NUMBER}", 0.01, 1)],
    "correlated": [(FORECAST_GAIN, 3, 30)],
    "nonlinear": [(FORECAST_GAIN, 1.2, 5)],
    "batches": [(FORECAST_GAIN, 2, 12)],
    "replays": [(FORECAST_GAIN, 3, 30)],
    # The survey's paper gives 0.352 ± 0.017, with systematic errors that this fit leaves out.
    "des": [(rf"omega_m +{NUMBER}", 0.335, 0.369)],
    # With 8 features in 16 rows, the gain is near its bound of 15 / 7.
    "halves.arrays": [(rf"\| 16 \| 8 \| {NUMBER}", 1.5, 15 / 7)],
    # A network that has barely been trained gives each of 10 classes 0.1, for an error of 0.09.
    "halves.cifar": [(rf"\| \d+ \| {NUMBER} ±", 0.08, 0.1)],
    # One quick realization ranks nothing, but every route must get an efficiency.
    "halves.tabular": [(rf"\| {route} \| {NUMBER} \(", 0, 4) for route in ("default", "LCMD")],
    "halves.search": [(rf"\| {route} \| {NUMBER} \(", 0, 4) for route in ("ensemble", "gradients")],
    "bayes.logistic": [(FORECAST_GAIN, 1.5, 12)],
    # Predictive gain ranks candidates as the variance does, unless the noise varies.
    "bayes.acquisitions": [
        (rf"constant noise, predictive gain: .* {NUMBER}\n", 0.99, 1),
        (rf"grows with x, predictive gain: .* {NUMBER}\n", -1, 0.8),
    ],
    "designs": [
        (rf"compartments, D \| 12 \| {NUMBER}", 0.999, 1.001),
        (rf"wells \| {NUMBER}", 0.99, 1),
    ],
}
GAIN_CURVES = "figure_04", "figure_06", "figure_09"


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    """Run a script, check the numbers that it prints, and return the axes that it saved."""
    axes = []
    save = Run.save

    def record(run, figure, name):
        save(run, figure, name)
        assert (tmp_path / f"{name}.png").exists()
        axes.extend(ax for ax in figure.axes if ax.has_data())

    def run(module):
        importlib.import_module(f"experiments.{module}").main(Run(quick=True, output=tmp_path))
        printed = capsys.readouterr().out
        assert "nan" not in printed.split()
        name = module.removeprefix("fisher.")
        for pattern, low, high in () if name in GAIN_CURVES else PRINTED[name]:
            values = [float(text) for text in re.findall(pattern, printed)]
            assert values, (pattern, printed)
            assert low <= min(values) <= max(values) <= high, pattern
        return axes

    monkeypatch.setattr(Run, "save", record)
    return run


@pytest.mark.parametrize("name", SIMULATED + ON_TABLES)
def test_a_script_of_the_fisher_paper_shows_its_result(name, run_script, request):
    if name in ON_TABLES:
        request.getfixturevalue("data")
    axes = run_script(f"fisher.{name}")
    assert axes
    for ax in axes:
        assert ax.get_xlabel()
        assert ax.get_ylabel()
        assert all(np.isfinite(line.get_xydata()).all() for line in ax.lines)
    if name in GAIN_CURVES:  # the strategies start from the same rows, and selection then gains
        gain = axes[0].lines[0].get_ydata()
        assert gain[0] == pytest.approx(1)
        assert gain[-1] > 1


@pytest.mark.parametrize("name", [name for name in PRINTED if name not in SIMULATED + ON_TABLES])
def test_a_study_reports_its_result(name, run_script, data):
    run_script(name)


@pytest.mark.parametrize("group", benchmarks.GROUPS)
def test_a_benchmark_passes_its_own_checks(group, capsys):
    benchmarks.main(["--quick", "--only", group])
    assert capsys.readouterr().out.count("\n|") > 2


def test_the_default_is_compared_on_a_real_table(data, tmp_path, capsys):
    robust.main(Run(quick=True, output=tmp_path), ["everyday"])
    gains = dict(re.findall(rf"\| everyday \| 4 \| (\w+) \| {NUMBER}", capsys.readouterr().out))
    assert float(gains["default"]) > float(gains["random"]) == 1


def test_the_supernova_example_gains_on_pantheon(data, tmp_path):
    path = data / "science" / "Pantheon+SH0ES.dat"
    study = supernovae.main([str(path), "--realizations", "100", "--output", str(tmp_path)])
    assert study.reference == pytest.approx(0.349, abs=5e-4)
    assert study.gain_interval("fisheral").low[4] > 2


@pytest.mark.parametrize("part", calibration.PARTS)
def test_the_calibration_study_runs(part):
    for row in importlib.import_module(f"experiments.calibration.{part}").rows(quick=True):
        assert row["refused"] < row["runs"]
        assert row["coverage"] >= 0.5
