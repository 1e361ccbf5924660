"""A selection as a ranked table, a summary and a picture."""

import re
from dataclasses import replace
from functools import partial

import pandas as pd
from pandas.api.types import is_string_dtype

import fisheral as fal
from fisheral.cli import writing
from fisheral.cli.arguments import Setup
from fisheral.cli.numerals import like_thousands, thousands
from fisheral.cli.options import Wanted
from fisheral.cli.table import Table, comparable

_MOST_SHOWN = 10
_OUR_NAMES = re.compile(r"(pick_)*(rank|pool_row|gain|cumulative_cost|stderr_.*)")


def report(picks: fal.Selection, pool: Table, setup: Setup, wanted: Wanted) -> None:
    ids = [pool.find(wanted.id)] if wanted.id else []
    chosen = replace(pool, frame=pool.frame.iloc[picks.indices])
    if ids and not wanted.replicates and (twice := chosen.ids(ids[0]).duplicated()).any():
        pool.note(f"several picks share the id {chosen.ids(ids[0])[twice].iloc[0]!r}")
    numeric = {
        pool.find(name): pool.numbers(name)
        for name in setup.model.columns
        if name not in setup.factors
    }

    theirs, ours = _users_columns(chosen), _our_columns(picks, chosen)
    texts = ids
    if wanted.output is not None and wanted.output.suffix.lower() in (".xlsx", ".parquet"):
        for name in numeric.keys() - ids:
            theirs[name] = numeric[name][picks.indices]
        others = (own for own in theirs if own not in numeric and is_string_dtype(theirs[own]))
        texts = ids + [own for own in others if setup.as_written(own) or _stays_text(pool, own)]
    table = pd.concat([ours.iloc[:, :1], theirs, ours.iloc[:, 1:]], axis=1)

    print("\n".join(line for line in repr(picks).splitlines() if not line.startswith("  indices")))
    if len(table):
        read = [pool.find(name) for name in setup.model.columns[:4]]
        columns = list(dict.fromkeys([ours.columns[0], *ids, *read, *ours.columns[1:6]]))
        shown = table[columns][: _MOST_SHOWN if wanted.output else None]
        print(f"\n{shown.to_string(index=False, float_format='{:.4g}'.format)}")
    if wanted.output is not None:
        writing.write_table(table, wanted.output, texts, pool.separator, partial(_are_picks, pool))
        print(f"Wrote {len(table):,} picks to {wanted.output}.")
    if wanted.plot is not None:
        coordinates = numeric or {"row": pool.frame.index.to_numpy()}
        across, up, *_ = *coordinates, None
        with writing.picture(wanted.plot) as (left, right):
            fal.plots.picks(picks, coordinates, across, up, left)
            fal.plots.forecast(picks, picks.costs is not None, right)


def _stays_text(pool: Table, name: str) -> bool:
    """Whether the pool's file stores a column as text, or its 1.250 may stand for 1250."""
    if pool.holds_text(name):
        return True
    cells = pool.written(name)
    if pool.decimal == "," or (pool.decimal is None and pool.separator == ";"):
        return bool(cells.str.fullmatch(thousands(".")).any())
    return pool.decimal is None and bool(like_thousands(cells, ".").any())


def _are_picks(pool: Table, old: Table) -> bool:
    """Whether a table holds only our own columns and cells that the pool has too."""
    theirs = [name for name in old.frame if pool.has(name)]
    ours = [name for name in old.frame if name not in theirs]
    if not theirs or len(ours) < 4 or not all(map(_OUR_NAMES.fullmatch, ours)):
        return False
    found, known = (
        pd.MultiIndex.from_arrays([comparable(table, name) for name in theirs])
        for table in (old, pool)
    )
    return bool(found.isin(known).all())


def _users_columns(chosen: Table) -> pd.DataFrame:
    frame = chosen.frame.reset_index(drop=True)
    for name in frame.columns:
        if is_string_dtype(frame[name]):
            frame[name] = chosen.text(name).to_numpy()
    return frame


def _our_columns(picks: fal.Selection, chosen: Table) -> pd.DataFrame:
    def unused(name: str) -> str:
        return unused(f"pick_{name}") if chosen.has(name) else name

    frame = picks.to_frame().assign(position=chosen.frame.index).reset_index()
    return frame.rename(columns={"position": "pool_row"}).rename(columns=unused)
