"""The manual's snippets run, and every public name is in it."""

import re
import shlex
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

import fisheral as fal
from fisheral.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(snippets(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fisheral ")]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets(p, "python") or commands(p)], ids=lambda page: page.name
)
def test_snippets_run_and_print(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    shutil.copytree(ROOT / "examples", "examples")
    code = "\n".join(snippets(page, "python"))
    exec(compile(code, page.name, "exec", dont_inherit=True), {"__name__": __name__})
    assert [main(command) for command in commands(page)] == [0] * len(commands(page))
    assert capsys.readouterr().out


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


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs_and_draws(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    book = nbclient.NotebookClient(nbformat.read(path, 4), timeout=200).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "Selection of" in str(outputs)
