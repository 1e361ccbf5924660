"""A model as the command line names it: a formula, a function in a file, or a network."""

import ast
import contextlib
import re
import runpy
import sys
import warnings
from abc import ABC, abstractmethod
from collections import OrderedDict
from functools import cache
from pathlib import Path
from typing import Any

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from fisheral.cli.notation import check_arithmetic, with_powers
from fisheral.cli.table import closest
from fisheral.errors import InputError, optional


class Model(ABC):
    """`columns` are those that it reads, by its own names. `factors` are declared as names."""

    label: str | None = None
    columns: list[str]
    factors: frozenset[str] = frozenset()
    prior: Any = None
    f: Any
    start: Any

    @abstractmethod
    def inputs(self, frame: pd.DataFrame) -> Any:
        """x for these rows. They are labelled rows and candidates together, so that both agree."""

    def labels(self, values: np.ndarray) -> np.ndarray:
        return values

    def target(self, names: list[str]) -> Any:
        if len(names) == 1 and ".py:" in names[0]:
            return defined(names[0])[0]
        found = [own for name in names for own in self._parameters(name)]
        return found[0] if len(found) == 1 else found or None

    def _parameters(self, name: str) -> list[str]:
        return [name]


class Formula(Model):
    """Linear in its coefficients, which are named as formulaic names its columns."""

    def __init__(self, text: str) -> None:
        self.text = with_powers(text)
        try:
            parsed: Any = formulaic.Formula(self.text)
            left = [factor for term in getattr(parsed, "lhs", ()) for factor in term.factors]
            self.right = getattr(parsed, "rhs", parsed)
            right = [factor for term in self.right for factor in term.factors]
        except Exception as error:
            raise InputError(f"The formula {text!r} is not valid: {_first_line(error)}") from error
        if (
            len(labels := {name for factor in left for name in _variables(factor)}) > 1
            or len(left) > 1
        ):
            raise InputError(f"The formula {text!r} must have one column before the ~.")
        self.left, self.label = getattr(parsed, "lhs", None), min(labels, default=None)
        self.columns = list(dict.fromkeys(name for factor in right for name in _variables(factor)))
        self.factors = frozenset(
            match[1].strip("` ")
            for factor in right
            for match in re.finditer(r"\bC\((`[^`]*`|\w+) *[,)]", factor.expr)
        )
        self.f = _linear

    def inputs(self, frame: pd.DataFrame) -> np.ndarray:
        check_arithmetic(self.text, frame.select_dtypes("category").columns)
        matrix = _evaluated(self.right, frame)
        self.spec = matrix.model_spec
        self.start = OrderedDict.fromkeys(self.spec.column_names, 0.0)
        return np.asarray(matrix, np.float64)

    def labels(self, values: np.ndarray) -> np.ndarray:
        if self.left is None:
            return values
        return np.ravel(_evaluated(self.left, pd.DataFrame({self.label: values})))

    def _parameters(self, name: str) -> list[str]:
        """A term stands for all its coefficients."""
        terms = {str(term): list(self.start)[span] for term, span in self.spec.term_slices.items()}
        known = {own: [own] for own in self.start} | {
            own: found for own, found in terms.items() if own != "1"
        }
        known |= {
            own[2:-1]: found for own, found in terms.items() if re.fullmatch(r"C\(\w+\)", own)
        }
        bare = {re.sub(r"[` ]", "", own): own for own in known}
        return known[
            bare.get(re.sub(r"[` ]", "", with_powers(name)))
            or closest(name, list(known), "The formula has no term")
        ]


class Function(Model):
    """`f(params, row)` from a file, which may also define `start` and `prior`."""

    def __init__(self, spec: str, start: dict[str, Any]) -> None:
        self.f, names = defined(spec)
        self.start, self.prior = names.get("start", {}), names.get("prior")
        if start:
            self.start = {**self.start, **start}
        if not jax.tree.leaves(self.start):
            raise InputError(
                f"{spec} needs starting values: pass --start name=value for each parameter, or "
                "define start in the file."
            )
        # Codes must be whole to index with, and whole numbers fail in other places.
        read: dict[str, None] = {}
        params = jax.tree.map(
            lambda a: jnp.asarray(a, float), self.start, is_leaf=lambda a: isinstance(a, list)
        )
        for value in (jnp.float32(1), jnp.int32(0), 1):
            with contextlib.suppress(Exception):
                self.f(params, _Recorder(read, value))
                break
        self.columns = list(read)

    def inputs(self, frame: pd.DataFrame) -> pd.DataFrame:
        whole = [
            name for name in frame if frame[name].dtype.kind == "f" and _are_codes(frame[name])
        ]
        return frame.astype(dict.fromkeys(whole, np.int64)) if self.columns else frame.assign(_=0.0)


def perceptron(widths: list[int]) -> Any:
    linen = optional("flax.linen", "networks")
    hidden = [layer for width in widths for layer in (linen.Dense(width), linen.relu)]
    return linen.Sequential([*hidden, linen.Dense(1)])


def code_file(spec: str) -> Path:
    return Path(spec.rpartition(":")[0])


def defined(spec: str) -> tuple[Any, dict[str, Any]]:
    """The function that `file.py:name` stands for, and all that the file defines."""
    if not (path := code_file(spec)).is_file():
        raise InputError(f"{spec!r} must be file.py:function, in a file that exists.")
    names = _run(path.resolve(), path.stat().st_mtime_ns)
    functions = [name for name, value in names.items() if callable(value) and name[0] != "_"]
    return names[closest(spec.rpartition(":")[2], functions, f"{path} has no function")], names


@cache
def _run(path: Path, _: int) -> dict[str, Any]:
    sys.path.insert(0, str(path.parent))  # as for a script
    try:
        return runpy.run_path(str(path))
    except Exception as error:
        raise InputError(f"{path.name} failed: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))


class _Recorder(dict[str, Any]):
    def __init__(self, read: dict[str, None], value: Any) -> None:
        self.read, self.value = read, value

    def __missing__(self, name: str) -> Any:
        self.read[name] = None
        return self.value


def _linear(coefficients: dict[str, Any], row: Any) -> Any:
    return row @ jnp.stack(list(coefficients.values()))


def _are_codes(column: pd.Series) -> bool:
    return bool((column == column.round()).all() and column.abs().max() < 2**31)


def _variables(factor: Any) -> list[str]:
    """Formulaic's own list misses those inside transforms that have a state, such as poly."""
    if factor.eval_method.value != "python":
        return [factor.expr] * (factor.eval_method.value == "lookup")
    quoted = re.findall(r"`([^`]*)`", factor.expr)
    nodes = list(ast.walk(ast.parse(re.sub(r"`[^`]*`", "0", factor.expr).strip())))
    code = {getattr(node, "func", None) for node in nodes}
    code |= {node.value for node in nodes if isinstance(node, ast.Attribute)}
    return quoted + [node.id for node in nodes if isinstance(node, ast.Name) and node not in code]


def _evaluated(terms: Any, frame: pd.DataFrame) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # a row that is not finite is named later
            return terms.get_model_matrix(frame, output="numpy", na_action="ignore", context={})
    except Exception as error:
        raise InputError(f"The formula failed: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
