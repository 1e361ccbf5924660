"""How numbers are written: decimal points, decimal commas and marks between thousands."""

import numpy as np
import pandas as pd

POINT = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
COMMA = r"[-+]?\d*,\d+([eE][-+]?\d+)?"


def thousands(mark: str) -> str:
    """Return the pattern of a whole number with this mark between its thousands."""
    return rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"


def as_floats(text: pd.Series) -> pd.Series:
    """Convert text with decimal points to numbers, by Arrow's fast parser."""
    return text.astype("float64[pyarrow]").astype(np.float64)


def with_points(text: pd.Series, decimal: str | None) -> pd.Series:
    """Rewrite each cell with a decimal point and no mark between thousands.

    Args:
        text: the cells.
        decimal: the decimal mark, or `None` to take each cell in its likeliest reading.

    Returns:
        The numbers as text, and a missing value for each cell that is not a number.
    """
    simple = text.str.fullmatch(POINT)
    if decimal != "," and (simple | (text == "")).all():
        return text.where(simple)
    for mark, other in (".,", ",."):
        fraction = rf"([{mark}]\d+)" + "?" * (decimal == mark)
        grouped = text.str.fullmatch(thousands(other) + fraction)
        text = text.mask(grouped, text[grouped].str.replace(other, ""))
    text = text.str.replace("−", "-").str.replace(",", ".")
    return text.where(text.str.fullmatch(POINT))


def like_thousands(text: pd.Series, mark: str, one_writer: bool = True) -> pd.Series:
    """Find cells such as 3.910 whose column suggests that they stand for 3910.

    The column must also have whole numbers below 1,000, such as 950, and read as decimals the
    cells must be far smaller than those.

    Args:
        text: the cells of a column.
        mark: a point or a comma.
        one_writer: whether all the cells come from one file. A last digit of 0 is then evidence,
            since a program that keeps the zero of 3.910 would have written 950.000.

    Returns:
        A mask of those cells.
    """
    marked = text.str.contains(mark, regex=False)
    for cells in (text[marked][:100], text[marked]):  # the first few nearly always settle it
        if cells.empty or not cells.str.fullmatch(thousands(mark)).all():
            return marked & False
    whole = as_floats(text[text.str.fullmatch(r"[-+]?\d+")]).abs().max()
    fractions = as_floats(with_points(cells, mark)).abs()
    padded = one_writer and cells.str.endswith("0").any()
    return marked & bool(0 < whole < 1000 and (padded or whole > 10 * fractions.median()))
