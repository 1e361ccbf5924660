"""Present a selection as a printed summary, a ranked table and a picture."""

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

import fisheral as fal
from fisheral.cli import writing
from fisheral.cli.arguments import Setup
from fisheral.cli.options import SelectOptions
from fisheral.cli.table import Table
from fisheral.errors import InputError

_MOST_SHOWN = 10
_SAFE_NUMBER = r"(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d{1,2})?)?"
"""A blank, or a number that has no leading zero or long run of digits to lose."""


def report(picks: fal.Selection, pool: Table, setup: Setup, options: SelectOptions) -> None:
    """Print the forecast and the first picks, and write the table and the plot if asked to."""
    ids = [pool.find(options.id)] if options.id else []
    chosen = pool.part(picks.indices)
    if ids and not options.replicates and (twice := chosen.ids(ids[0]).duplicated()).any():
        pool.note(f"several picks share the id {chosen.ids(ids[0])[twice].iloc[0]!r}")
    numeric = {pool.find(name): pool.numbers(name) for name in setup.numeric_columns}

    cells = chosen.frame.reset_index(drop=True)
    typed = options.output is not None and options.output.suffix.lower() in (".xlsx", ".parquet")
    for name in [name for name in cells if is_string_dtype(cells[name])]:
        # In a format that has types, each column must be either numbers or text.
        if typed and name not in ids and (name in numeric or _holds_numbers(pool, name, setup)):
            whole = chosen.text(name).str.fullmatch(r"-?\d{1,15}").all()
            cells[name] = pool.numbers(name)[picks.indices].astype(np.int64 if whole else float)
        else:
            cells[name] = chosen.text(name).to_numpy()
    results = _result_columns(picks, chosen)
    table = pd.concat([results.iloc[:, :1], cells, results.iloc[:, 1:]], axis=1)

    print("\n".join(line for line in repr(picks).splitlines() if not line.startswith("  indices")))
    if len(table):
        inputs = [pool.find(name) for name in setup.model.columns[:4]]
        columns = list(dict.fromkeys([results.columns[0], *ids, *inputs, *results.columns[1:6]]))
        shown = table[columns][: _MOST_SHOWN if options.output else None]
        print(f"\n{shown.to_string(index=False, float_format='{:.4g}'.format)}")
    if options.output is not None:
        writing.write_table(table, options.output, ids, pool.separator)
        print(f"Wrote {len(table):,} picks to {options.output}.")
    if options.plot is not None:
        coordinates = numeric or {"row": pool.frame.index.to_numpy()}
        across, up, *_ = *coordinates, None
        with writing.picture(options.plot) as (left, right):
            fal.plots.picks(picks, coordinates, across, up, left)
            fal.plots.forecast(picks, picks.costs is not None, right)


def _result_columns(picks: fal.Selection, chosen: Table) -> pd.DataFrame:
    """Return the rank and the other results. A name that the pool has too gets a prefix."""

    def unused(name: str) -> str:
        return unused(f"pick_{name}") if chosen.has(name) else name

    frame = picks.to_frame().assign(position=chosen.frame.index).reset_index()
    return frame.rename(columns={"position": "pool_row"}).rename(columns=unused)


def _holds_numbers(pool: Table, name: str, setup: Setup) -> bool:
    """Return whether a column that the model does not read can be written as numbers unharmed."""
    if setup.as_written(name) or pool.holds_text(name):
        return False
    try:
        pool.numbers(name)
    except InputError:
        return False
    return bool(pool.text(name).str.fullmatch(_SAFE_NUMBER).all())
