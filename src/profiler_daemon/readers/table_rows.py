"""The rows of many tables of steps at once. A job has few of the parts and measures, and the others are not read."""

import glob
import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from profiler_daemon.files import StrPath
from profiler_daemon.formats import parquet
from profiler_daemon.formats.parquet_footer import read_footers

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_TEXTS = ("job", "host")


class Rows(NamedTuple):
    columns: dict[str, Any]
    abouts: list[bytes | None]  # For each file.


def use_one_thread(database: "DuckDBPyConnection") -> None:
    """The files are small and each is read once, so other threads and a cache would only add CPU time and memory."""
    database.execute("SET threads = 1; SET enable_external_file_cache = false")
    if database.execute("FROM duckdb_settings() WHERE name = 'async_threads'").fetchall():  # From DuckDB 2.0.
        database.execute("SET async_threads = 0")


def read_rows(
    database: "DuckDBPyConnection", paths: Sequence[StrPath], parts: Collection[str], measures: Collection[str]
) -> Rows:
    """As `parquet.read`, but a column of `parts` that is all 0, or of `measures` that is all NULL, may be absent."""
    if (footers := read_footers(paths)) is None:
        return Rows(parquet.read(database, paths), parquet.read_about(database, paths))
    empty = sorted(footers.all_null_or_zero.intersection(parts) | footers.all_null.intersection(measures))
    texts = [name for name in _TEXTS if name in footers.columns]

    others = f"* EXCLUDE ({', '.join([*empty, *texts])})" if empty or texts else "*"
    selected = ", ".join([others, "file_index", *map(_where_it_changes, texts)])
    by_name = not footers.are_alike  # Which takes half as long again.
    query = f"SELECT {selected} FROM read_parquet(?, union_by_name = {by_name}, hive_partitioning = false)"
    columns = database.execute(query, [[glob.escape(os.path.abspath(path)) for path in paths]]).fetchnumpy()
    return Rows(columns | {name: _filled_forward(columns[name]) for name in texts}, footers.abouts)


def _where_it_changes(name: str) -> str:
    """NULL in the other rows, since a Python string for each is slow to make."""
    text = f"coalesce({name}::VARCHAR, '')"
    return f"nullif({text}, lag({text}) OVER ()) AS {name}"


def _filled_forward(column: Any) -> Any:
    changes = np.flatnonzero(~np.ma.getmaskarray(column))
    return np.repeat(np.ma.getdata(column)[changes], np.diff(changes, append=len(column)))
