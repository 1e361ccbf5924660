"""Present a selection as a printed summary, a ranked table and a picture."""

import pandas as pd
from pandas.api.types import is_string_dtype

import fisheral as fal
from fisheral.cli import writing
from fisheral.cli.arguments import Setup
from fisheral.cli.numerals import like_thousands, thousands
from fisheral.cli.options import SelectOptions
from fisheral.cli.table import Table

_MOST_SHOWN = 10


def report(picks: fal.Selection, pool: Table, setup: Setup, options: SelectOptions) -> None:
    """Print the forecast and the first picks, and write the table and the plot if asked to."""
    ids = [pool.find(options.id)] if options.id else []
    chosen = pool.part(picks.indices)
    if ids and not options.replicates and (twice := chosen.ids(ids[0]).duplicated()).any():
        pool.note(f"several picks share the id {chosen.ids(ids[0])[twice].iloc[0]!r}")
    numeric = {pool.find(name): pool.numbers(name) for name in setup.numeric_columns}

    cells = chosen.frame.reset_index(drop=True)
    for name in cells.columns:
        if is_string_dtype(cells[name]):
            cells[name] = chosen.text(name).to_numpy()
    texts = ids
    if options.output is not None and options.output.suffix.lower() in (".xlsx", ".parquet"):
        # These formats have types, so each column must be either numbers or text.
        for name in numeric.keys() - ids:
            cells[name] = numeric[name][picks.indices]
        others = (name for name in cells if name not in numeric and is_string_dtype(cells[name]))
        texts = ids + [name for name in others if setup.as_written(name) or _stays_text(pool, name)]
    results = _result_columns(picks, chosen)
    table = pd.concat([results.iloc[:, :1], cells, results.iloc[:, 1:]], axis=1)

    print("\n".join(line for line in repr(picks).splitlines() if not line.startswith("  indices")))
    if len(table):
        inputs = [pool.find(name) for name in setup.model.columns[:4]]
        columns = list(dict.fromkeys([results.columns[0], *ids, *inputs, *results.columns[1:6]]))
        shown = table[columns][: _MOST_SHOWN if options.output else None]
        print(f"\n{shown.to_string(index=False, float_format='{:.4g}'.format)}")
    if options.output is not None:
        writing.write_table(table, options.output, texts, pool.separator)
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


def _stays_text(pool: Table, name: str) -> bool:
    """Return whether the pool's file stores a column as text, or its 1.250 may stand for 1250."""
    if pool.holds_text(name):
        return True
    cells = pool.written(name)
    if pool.decimal == "," or (pool.decimal is None and pool.separator == ";"):
        return bool(cells.str.fullmatch(thousands(".")).any())
    return pool.decimal is None and bool(like_thousands(cells, ".").any())
