"""Every experiment and benchmark runs, in its quick mode."""

import importlib

import matplotlib
import pytest

from experiments import supernovae
from experiments.benchmarks import __main__ as benchmarks
from experiments.calibration import __main__ as calibration
from experiments.fisher.__main__ import ON_TABLES, SIMULATED
from experiments.run import Run

matplotlib.use("agg")


@pytest.fixture(scope="session")
def quick(tmp_path_factory):
    return Run(quick=True, output=tmp_path_factory.mktemp("plots"))


@pytest.mark.parametrize("name", SIMULATED + ON_TABLES)
def test_a_script_draws_its_plot(name, quick, request, capsys):
    if name in ON_TABLES:
        request.getfixturevalue("data")
    importlib.import_module(f"experiments.fisher.{name}").main(quick)
    assert (quick.output / f"{name}.png").stat().st_size > 10_000
    assert "nan" not in capsys.readouterr().out.split()


@pytest.mark.parametrize(
    "name",
    [
        "halves.arrays",
        "halves.cifar",
        "halves.tabular",
        "halves.search",
        "bayes.logistic",
        "bayes.acquisitions",
        "designs",
    ],
)
def test_a_study_reports_numbers(name, quick, data, capsys):
    importlib.import_module(f"experiments.{name}").main(quick)
    words = capsys.readouterr().out.split()
    assert len(words) > 20
    assert "nan" not in words


@pytest.mark.parametrize("group", benchmarks.GROUPS)
def test_a_benchmark_passes_its_own_checks(group, capsys):
    benchmarks.main(["--quick", "--only", group])
    assert capsys.readouterr().out.count("\n|") > 2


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
