"""Imports point down the layers, and heavy libraries load only on use."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "errors",
    "typing",
    "files",
    "messages",
    "compat",
    "arrays",
    "runtime",
    "linalg",
    "pools",
    "information",
    "search",
    "tables",
    "models",
    "observations",
    "inference",
    "sources",
    "problems",
    "strategies",
    "core",
    "selection",
    "scores",
    "gains",
    "studies",
    "plots",
    "api",
    "cli",
    "__init__",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "layer",
    sorted(
        p.stem
        for p in (ROOT / "fisheral").iterdir()
        if p.suffix == ".py" or (p / "__init__.py").exists()
    ),
)
def test_imports_point_down(layer):
    for path in [*ROOT.glob(f"fisheral/{layer}.py"), *ROOT.glob(f"fisheral/{layer}/**/*.py")]:
        used = {name.split(".")[1] for name in imports(path) if name.startswith("fisheral.")}
        assert used <= set(LAYERS[: LAYERS.index(layer) + 1]), path


def test_experiments_use_public_names_only():
    for path in ROOT.glob("experiments/**/*.py"):
        assert not [name for name in imports(path) if name.startswith("fisheral.")], path


def test_importing_loads_nothing_heavy():
    code = (
        "import sys, fisheral; fisheral.select; print([m for m in ('numpyro', 'flax', 'pandas', "
        "'matplotlib') if m in sys.modules])"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout.strip()
        == "[]"
    )
