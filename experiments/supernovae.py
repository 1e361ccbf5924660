"""Which supernovae to measure for the matter density, on a table given by path."""

import argparse

import pandas as pd

from experiments import backtest, tables


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="columns separated by commas or white space, with a header")
    parser.add_argument(
        "--columns",
        nargs=3,
        metavar=("REDSHIFT", "MODULUS", "ERROR"),
        default=["zHD", "MU_SH0ES", "MU_SH0ES_ERR_DIAG"],
        help="by default, those of Pantheon+SH0ES.dat",
    )
    parser.add_argument("--realizations", type=int, default=300)
    parser.add_argument("--output", default="output", help="the folder for the plot")
    options = parser.parse_args(arguments)
    try:
        table = pd.read_csv(
            options.path,
            sep=r"\s*,\s*|\s+",
            engine="python",
            comment="#",
            usecols=options.columns,
            dtype=float,
            encoding="utf-8-sig",
        )
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.path}: {error}")
    if (blank := table.isna().any(axis=1)).any():
        parser.error(f"data row {blank.argmax() + 1} of {options.path} has a blank")
    rows = tables.supernovae(options.path, *(table[name] for name in options.columns))
    print(f"{len(table) - len(rows.y)} rows at z ≤ 0.01 are left out.")
    return backtest.show(rows, "supernovae", options.realizations, options.output)


if __name__ == "__main__":
    main()
