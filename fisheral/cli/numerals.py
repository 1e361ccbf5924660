"""How numbers are written: decimal points, decimal commas and marks between thousands."""

import numpy as np
import pandas as pd

POINT = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
COMMA = r"[-+]?\d*,\d+([eE][-+]?\d+)?"


def thousands(mark: str) -> str:
    """The pattern of a whole number with this mark between its thousands."""
    return rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"


def as_floats(text: pd.Series) -> pd.Series:
    return text.astype("float64[pyarrow]").astype(np.float64)


def with_points(text: pd.Series, decimal: str | None) -> pd.Series:
    """Each cell in its likeliest reading, with a decimal point. What is no number is missing."""
    plain = text.str.fullmatch(POINT)
    if decimal != "," and (plain | (text == "")).all():
        return text.where(plain)
    for mark, other in (".,", ",."):
        fraction = rf"([{mark}]\d+)" + "?" * (decimal == mark)
        grouped = text.str.fullmatch(thousands(other) + fraction)
        text = text.mask(grouped, text[grouped].str.replace(other, ""))
    text = text.str.replace("−", "-").str.replace(",", ".")
    return text.where(text.str.fullmatch(POINT))


def like_thousands(text: pd.Series, mark: str, one_writer: bool = True) -> pd.Series:
    """The cells such as 3.910, if their column also has cells such as 950 that suggest 3910.

    Read as decimals they would be far smaller than the whole numbers. Also, `one_writer` who
    keeps the last zero of 3.910 would have written 950.000.
    """
    marked = text.str.contains(mark, regex=False)
    for cells in (text[marked][:100], text[marked]):  # the first few nearly always settle it
        if cells.empty or not cells.str.fullmatch(thousands(mark)).all():
            return marked & False
    whole = as_floats(text[text.str.fullmatch(r"[-+]?\d+")]).abs().max()
    fractions = as_floats(with_points(cells, mark)).abs()
    padded = one_writer and cells.str.endswith("0").any()
    return marked & bool(0 < whole < 1000 and (padded or whole > 10 * fractions.median()))
