"""The manual's snippets run, and every public name is in it."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

import fisheral as fal

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p)], ids=lambda page: page.name)
def test_snippets_run_and_print(page, capsys):
    exec(
        compile("\n".join(snippets(page)), page.name, "exec", dont_inherit=True),
        {"__name__": __name__},
    )
    assert capsys.readouterr().out


def test_every_public_name_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in fal.__all__ if not re.search(rf"[`.]{name}\b", text)] == []
    assert all(getattr(fal, name).__doc__ for name in fal.__all__)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs_and_draws(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    book = nbclient.NotebookClient(nbformat.read(path, 4), timeout=200).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "Selection of" in str(outputs)
