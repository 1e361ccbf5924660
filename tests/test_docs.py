"""The manual's snippets run and give sound results, and every public name is in it."""

import inspect
import re
import shlex
import shutil
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree

import fisheral as fal
from fisheral.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(snippets(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fisheral ")]


def recorded(name, results):
    """Wrap a public function so that its name, arguments and result are added to `results`."""
    function = getattr(fal, name)

    def call(*arguments, **options):
        result = function(*arguments, **options)
        named = inspect.signature(function).bind(*arguments, **options).arguments
        results.append((name, named, result))
        return result

    return call


def check_selection(picks, arguments):
    """The batch is what was asked for, and it lowers every target's standard error."""
    assert len(picks) == (arguments.get("n") or len(picks)) > 0
    assert arguments.get("replicates") or len(set(picks.indices)) == len(picks)
    for path in picks.stderr_path.values():
        assert 0 < path[-1] < path[0]
        assert path[-1] <= (arguments.get("until") or np.inf)
    if arguments.get("budget"):
        assert 0.8 * arguments["budget"] < picks.costs.sum() <= arguments["budget"]
    if picks.efficiency is not None:
        assert picks.efficiency > (0.4 if isinstance(picks.strategy, fal.Robust) else 0.75)


def check_study(study, arguments):
    """No fit fails, the intervals cover, and the first strategy is forecast to beat random."""
    first = next(iter(study.mse))
    assert not study.failed[first].any()
    # A replay picks much the same rows each time, so its coverage hangs on their luck.
    assert study.coverage[first][-1] > (0.7 if "y" in arguments else 0.85)
    assert study.forecast_gain(first)[-1] > 1
    assert study.mse[first][-1] < study.mse[first][0]


def check_fit(fit, _):
    """The labels determine every parameter, and at least one is clearly not zero."""
    params, stderr = (ravel_pytree(tree)[0] for tree in (fit.params, fit.stderr))
    assert np.isfinite(stderr).all()
    assert (abs(params) > 2 * stderr).any()


def check_output(path, picks):
    table = pd.read_csv(path) if path.suffix == ".csv" else pd.read_excel(path, engine="calamine")
    assert list(table["rank"]) == list(range(1, len(picks) + 1))
    np.testing.assert_allclose(table.gain, picks.gains, rtol=1e-6)


CHECKS = {
    "fit": check_fit,
    "select": check_selection,
    "simulate": check_study,
    "replay": check_study,
}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets(p, "python") or commands(p)], ids=lambda page: page.name
)
def test_snippets_give_sound_results(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    shutil.copytree(ROOT / "examples", "examples")
    results = []
    for name in CHECKS:
        monkeypatch.setattr(fal, name, recorded(name, results))
    code = "\n".join(snippets(page, "python"))
    exec(compile(code, page.name, "exec", dont_inherit=True), {"__name__": __name__})
    for command in commands(page):
        assert main(command) == 0
        if command[0] == "select" and "--output" in command:
            check_output(Path(command[command.index("--output") + 1]), results[-1][2])
    assert results
    for name, arguments, result in results:
        CHECKS[name](result, arguments)
    printed = capsys.readouterr().out
    assert printed
    assert not re.search(r"\b(nan|inf)\b", printed)


def test_links_lead_somewhere():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
        return [re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles]

    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            assert (path := page.parent / name if name else page).exists(), (page, name)
            assert not anchor or anchor in anchors(path), (page, name, anchor)


def test_every_public_name_is_documented():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in fal.__all__ if not re.search(rf"[`.]{name}\b", text)] == []
    # A dataclass without a docstring gets its signature as one.
    docstrings = {name: getattr(fal, name).__doc__ or f"{name}(" for name in fal.__all__}
    assert [name for name, text in docstrings.items() if text.startswith(f"{name}(")] == []


@pytest.mark.scripts
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs_and_draws(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    book = nbclient.NotebookClient(nbformat.read(path, 4), timeout=200).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "Selection of" in str(outputs)
