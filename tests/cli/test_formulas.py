"""A formula gives the terms that its arithmetic suggests, or says how to write them."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fisheral as fal
from fisheral.cli.models import Formula

X, Z = np.array([1.0, 2, 3, 5]), np.array([4.0, 1, 2, 7])
FRAME = pd.DataFrame({"x": X, "z": Z, "a^b": X, "site": pd.Categorical(list("nsns"))})


@pytest.mark.parametrize(
    ("term", "advice"),
    [
        ("x:x", "I(x**2)"),
        ("x*x", "I(x**2)"),
        ("x:z:x", "I(x**2)"),
        ("site*x*x", "I(x**2)"),
        ("x*(z + x)", "I(x**2)"),
        ("(x + z)*(x + z)", "I(x**2)"),
        ("x/x", "I(x**2)"),
        ("log(x):log( x )", "I(log(x)**2)"),
        ("(x)^3", "I(x**3)"),
        ("log(x)^2", "I(log(x)**2)"),
        ("{x - 1}**2", "I((x - 1)**2)"),
        ("`a^b`^2", "I(`a^b`**2)"),
        ("(x:z)^2", "I((x * z)**2)"),
        ("1/x", "I(1/x)"),
    ],
)
def test_a_term_that_the_notation_would_drop_is_refused(term, advice):
    with pytest.raises(fal.InputError, match=re.escape(f"Write {advice}")):
        Formula(f"y ~ {term}").inputs(FRAME)
    assert Formula(f"y ~ {advice}").inputs(FRAME).shape == (4, 2)


def test_so_is_one_on_the_label():
    with pytest.raises(fal.InputError, match=re.escape("Write I(y**2)")):
        Formula("y*y ~ x").inputs(FRAME)


@pytest.mark.parametrize(
    ("term", "last_column"),
    [
        ("I(x^2)", X**2),
        ("{2*x^2 + 1}", 2 * X**2 + 1),
        ("log(10^x)", X * np.log(10)),
        ("I((x + 1)^(1/2))", np.sqrt(X + 1)),
        ("I(`a^b`^2)", X**2),
        ("I(1.0*((x > 1)^(z > 3)))", [1, 1, 1, 0]),
        ("(x + z)^2", X * Z),
        ("x:I(x**2)", X**3),
        ("site*(x + site)", X * [0, 1, 0, 1]),
    ],
)
def test_a_caret_in_a_call_is_a_power_and_interactions_still_work(term, last_column):
    assert_allclose(Formula(f"y ~ {term}").inputs(FRAME)[:, -1], last_column)


def test_a_target_may_be_spelled_as_its_term_was():
    (model := Formula("y ~ x + I(x^2)")).inputs(FRAME)
    assert model.target(["I(x^2)"]) == "I(x ** 2)"
