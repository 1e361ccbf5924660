"""How numbers are written: decimal points, decimal commas and marks between thousands."""

from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd

POINT = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
COMMA = r"[-+]?\d*,\d+([eE][-+]?\d+)?"


def thousands(mark: str) -> str:
    """Return the pattern of a whole number with this mark between its thousands."""
    return rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"


def as_numbers(text: pd.Series, decimal: str | None) -> pd.Series:
    """Read cells as numbers, with NaN for each cell that is not one.

    Args:
        text: the cells.
        decimal: the decimal mark, or `None` to take each cell in its likeliest reading.
    """
    plain = text.str.fullmatch(POINT) & (decimal != ",")
    rest = text[~plain].str.replace("−", "-")
    for mark, other in (".,", ",."):
        fraction = rf"([{mark}]\d+)" + "?" * (decimal == mark)
        grouped = rest.str.fullmatch(thousands(other) + fraction) & (decimal != other)
        rest = rest.mask(grouped, rest.str.replace(other, ""))
    valid = rest.str.fullmatch(POINT.replace(r"\.", f"[{decimal or '.,'}]"))
    numerals = text.mask(~plain, rest[valid].str.replace(",", "."))
    return numerals.astype("float64[pyarrow]").astype(np.float64)  # Arrow's parser is the fastest


@partial(np.vectorize, otypes=[float])
def last_digits(value: float) -> float:
    """Return the place value of each number's last digit other than 0, such as 0.01 for 3.14."""
    exponent = Decimal(str(value)).normalize().as_tuple().exponent
    return 10.0**exponent if isinstance(exponent, int) else np.nan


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
    whole = as_numbers(text[text.str.fullmatch(r"[-+]?\d+")], mark).abs().max()
    fractions = as_numbers(cells, mark).abs()
    padded = one_writer and cells.str.endswith("0").any()
    return marked & bool(0 < whole < 1000 and (padded or whole > 10 * fractions.median()))
