"""A model as the command line names it: a formula, a function in a file, or a network."""

import ast
import re
import runpy
import sys
import warnings
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import TypeAlias

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from fisheral.cli.notation import check_arithmetic, with_powers
from fisheral.cli.table import closest
from fisheral.errors import InputError, optional
from fisheral.typing import Array, Float, ModelFn, PyTree, Scalar, TargetLike

ModelInputs: TypeAlias = Float[np.ndarray, "example dimension"] | pd.DataFrame
"""The x of a model: a formula's design matrix, or the columns that a function reads."""


class Model(ABC):
    """What the commands need to know of a model.

    Attributes:
        f: the function `f(params, row)`.
        start: the starting values of its parameters.
        prior: the prior that its file defines, if any.
        columns: the columns that it reads, spelled as in the model.
        factors: those of them that the model itself declares to be factors.
        label: the column of labels, if the model names it.
    """

    f: ModelFn
    start: PyTree
    prior: PyTree = None
    columns: list[str]
    factors: frozenset[str] = frozenset()
    label: str | None = None

    @abstractmethod
    def inputs(self, frame: pd.DataFrame) -> ModelInputs:
        """Return x for these rows, which are the labelled rows and the candidates together."""

    def labels(self, values: Float[np.ndarray, " example"]) -> Float[np.ndarray, " example"]:
        """Return y for these values of the label's column."""
        return values

    def target(self, names: list[str]) -> TargetLike | None:
        """Turn the values of `--target` into the library's `target`."""
        if len(names) == 1 and ".py:" in names[0]:
            return _load(names[0])[0]
        parameters = [parameter for name in names for parameter in self._parameters(name)]
        return parameters[0] if len(parameters) == 1 else parameters or None

    def _parameters(self, name: str) -> list[str]:
        return [name]


class Formula(Model):
    """A model that is linear in its coefficients, which have the names of formulaic's columns."""

    def __init__(self, text: str) -> None:
        self.text = with_powers(text)
        try:
            parsed = formulaic.Formula(self.text)
            self.left = getattr(parsed, "lhs", None)
            self.right = getattr(parsed, "rhs", parsed)
            # Formulaic calls each part of a term a factor, whether it holds numbers or names.
            left = [factor for term in self.left or () for factor in term.factors]
            right = [factor for term in self.right for factor in term.factors]
        except Exception as error:
            raise InputError(f"The formula {text!r} is not valid: {_first_line(error)}") from error
        labels = {name for factor in left for name in _variables(factor)}
        if len(labels) > 1 or len(left) > 1:
            raise InputError(f"The formula {text!r} must have one column before the ~.")
        self.label = min(labels, default=None)
        self.columns = list(dict.fromkeys(name for factor in right for name in _variables(factor)))
        self.factors = frozenset(
            match[1].strip("` ")
            for factor in right
            for match in re.finditer(r"\bC\((`[^`]*`|\w+) *[,)]", factor.expr)
        )
        self.f = _linear

    def inputs(self, frame: pd.DataFrame) -> Float[np.ndarray, "example dimension"]:
        """Return the design matrix. Its columns also determine the coefficients in `start`."""
        check_arithmetic(self.text, frame.select_dtypes("category").columns)
        matrix = _model_matrix(self.right, frame)
        self.spec = matrix.model_spec
        self.start = OrderedDict.fromkeys(self.spec.column_names, 0.0)
        return np.asarray(matrix, np.float64)

    def labels(self, values: Float[np.ndarray, " example"]) -> Float[np.ndarray, " example"]:
        """Apply the formula's left side, such as `log(y)`."""
        if self.left is None:
            return values
        return np.ravel(_model_matrix(self.left, pd.DataFrame({self.label: values})))

    def _parameters(self, name: str) -> list[str]:
        """Return the coefficients that `name` stands for: one, or all those of a term."""
        terms = {str(term): list(self.start)[span] for term, span in self.spec.term_slices.items()}
        meanings = (
            {coefficient: [coefficient] for coefficient in self.start}
            | {term: terms[term] for term in terms if term != "1"}
            | {term[2:-1]: terms[term] for term in terms if re.fullmatch(r"C\(\w+\)", term)}
        )
        unquoted = {re.sub(r"[` ]", "", known): known for known in meanings}
        return meanings[
            unquoted.get(re.sub(r"[` ]", "", with_powers(name)))
            or closest(name, list(meanings), "The formula has no term")
        ]


class Function(Model):
    """A function `f(params, row)` from a file, which may also define `start` and `prior`.

    Args:
        spec: the function's place, as in `model.py:f`.
        start: starting values from the command line, which take precedence over the file's.
    """

    def __init__(self, spec: str, start: dict[str, float | list[float]]) -> None:
        self.f, definitions = _load(spec)
        self.prior = definitions.get("prior")
        self.start = definitions.get("start", {})
        if start:
            self.start = {**self.start, **start}
        if not jax.tree.leaves(self.start):
            raise InputError(
                f"{spec} needs starting values: pass --start name=value for each parameter, or "
                "define start in the file."
            )
        self.columns = self._columns_read(spec)

    def _columns_read(self, spec: str) -> list[str]:
        """Call the function on a row that has every column, and see which of them it looks up."""
        params = jax.tree.map(
            lambda a: jnp.asarray(a, float), self.start, is_leaf=lambda a: isinstance(a, list)
        )
        names: list[str] = []
        # A factor's code must be a whole number to index with, but a whole number fails elsewhere.
        for value in (jnp.float32(1), jnp.int32(0), 1):
            row: dict[str, object] = defaultdict(repeat(value).__next__)
            try:
                self.f(params, row)
                break
            except KeyError as error:
                raise InputError(
                    f"{spec} looks up {error}, which is not a parameter. Correct the name, or give "
                    "it a starting value."
                ) from error
            except Exception:  # the library explains it if it also happens with the real rows
                continue
            finally:
                names += row
        return list(dict.fromkeys(names))

    def inputs(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the frame, with whole numbers as integers so that they can index an array."""
        if not self.columns:
            return frame.assign(_=0.0)  # the library counts rows by a column
        whole = [name for name, column in frame.select_dtypes(float).items() if _are_codes(column)]
        return frame.astype(dict.fromkeys(whole, np.int64))


def perceptron(widths: list[int]) -> ModelFn:
    """Return a Flax network with hidden ReLU layers of these widths, and one output."""
    linen = optional("flax.linen", "networks")
    hidden = [layer for width in widths for layer in (linen.Dense(width), linen.relu)]
    return linen.Sequential([*hidden, linen.Dense(1)])


def code_file(spec: str) -> Path:
    """Return the file in `file.py:name`."""
    return Path(spec.rpartition(":")[0])


def _load(spec: str) -> tuple[ModelFn, dict[str, PyTree]]:
    """Return the function that `file.py:name` stands for, and everything that the file defines."""
    if not (path := code_file(spec)).is_file():
        raise InputError(f"{spec!r} must be file.py:function, in a file that exists.")
    names = _run(path.resolve(), path.stat().st_mtime_ns)
    functions = [name for name, value in names.items() if callable(value) and name[0] != "_"]
    return names[closest(spec.rpartition(":")[2], functions, f"{path} has no function")], names


@cache
def _run(path: Path, modified: int) -> dict[str, PyTree]:
    """Run a file as a script, once for each time at which it was `modified`."""
    sys.path.insert(0, str(path.parent))
    try:
        return runpy.run_path(str(path))
    except Exception as error:
        raise InputError(f"{path.name} failed: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))


def _linear(coefficients: dict[str, jax.Array], row: Float[Array, " dimension"]) -> Scalar:
    return row @ jnp.stack(list(coefficients.values()))


def _are_codes(column: pd.Series) -> bool:
    return bool((column == column.round()).all() and column.abs().max() < 2**31)


def _variables(factor: formulaic.parser.types.Factor) -> list[str]:
    """Return the columns that one part of a term reads.

    Formulaic's own list misses those inside a transform that has a state, such as `poly`.
    """
    if factor.eval_method.value != "python":
        return [factor.expr] if factor.eval_method.value == "lookup" else []
    quoted = re.findall(r"`([^`]*)`", factor.expr)
    nodes = list(ast.walk(ast.parse(re.sub(r"`[^`]*`", "0", factor.expr).strip())))
    # The names of functions and of modules are not columns.
    code = {getattr(node, "func", None) for node in nodes}
    code |= {node.value for node in nodes if isinstance(node, ast.Attribute)}
    return quoted + [node.id for node in nodes if isinstance(node, ast.Name) and node not in code]


def _model_matrix(terms: formulaic.Formula, frame: pd.DataFrame) -> formulaic.ModelMatrix:
    try:
        with warnings.catch_warnings(action="ignore"):  # a row that is not finite is named later
            return terms.get_model_matrix(frame, output="numpy", na_action="ignore", context={})
    except Exception as error:
        raise InputError(f"The formula failed: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
