"""Parquet files as columns, through DuckDB."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy.typing as npt

from profiler_daemon.errors import ProfilerError, encodable
from profiler_daemon.files import StrPath, write_whole
from profiler_daemon.formats.arrays import Ints

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAGIC = b"PAR1"
_KEY = "profiler_daemon"


class Texts(NamedTuple):
    """A column whose row `i` is `choices[indices[i]]`."""

    choices: Sequence[str]
    indices: Ints


class Constant(NamedTuple):
    value: int | str | None
    kind: str


Column = npt.NDArray[Any] | Texts | Constant


@contextlib.contextmanager
def connection() -> Iterator["DuckDBPyConnection"]:
    import duckdb

    # It would otherwise download extensions, and spill into the working folder.
    options: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=options | {"temp_directory": ""}) as database:
        try:
            yield database
        except duckdb.Error as error:
            raise ProfilerError(f"cannot use the table: {str(error).splitlines()[0]}") from None


def _quoted(text: str, mark: str) -> str:
    return mark + text.replace(mark, 2 * mark) + mark


def write(path: StrPath, columns: Mapping[str, Column], about: str) -> None:
    """NaN becomes NULL. `about` goes into the file's metadata."""
    arrays: dict[str, Any] = {}
    values: dict[str, Any] = {}
    selected = []
    for index, (name, column) in enumerate(columns.items()):
        slot = f"c{index}"
        if isinstance(column, Constant):
            values[slot] = encodable(column.value) if isinstance(column.value, str) else column.value
            expression = f"${slot}::{column.kind}"
        elif isinstance(column, Texts):
            values[slot], arrays[slot] = list(map(encodable, column.choices)), column.indices.copy()
            expression = f"(${slot}::VARCHAR[])[{slot} + 1]"
        else:
            arrays[slot], expression = column.copy(), slot  # DuckDB needs it contiguous.
        selected.append(f"{expression} AS {_quoted(encodable(name), chr(34))}")
    with connection() as database, tempfile.TemporaryDirectory() as scratch:
        database.register("source", arrays)
        options = f"FORMAT parquet, COMPRESSION zstd, KV_METADATA {{{_KEY}: {_quoted(about, chr(39))}}}"
        target = _quoted(f"{scratch}/table", "'")
        database.execute(f"COPY (SELECT {', '.join(selected)} FROM source) TO {target} ({options})", values)
        with open(f"{scratch}/table", "rb") as table, write_whole(path) as file:
            shutil.copyfileobj(table, file)


def _literal(paths: Sequence[StrPath]) -> list[str]:
    return [glob.escape(os.path.abspath(path)) for path in paths]


def read(database: "DuckDBPyConnection", paths: Sequence[StrPath]) -> dict[str, Any]:
    """The rows of all, in order. `file_index` says which file each is from, and NULL is masked."""
    query = "SELECT *, file_index FROM read_parquet(?, union_by_name = true, hive_partitioning = false)"
    return database.execute(query, [_literal(paths)]).fetchnumpy()


def read_about(database: "DuckDBPyConnection", paths: Sequence[StrPath]) -> list[bytes | None]:
    query = f"SELECT file_name, value FROM parquet_kv_metadata(?) WHERE key = '{_KEY}'"
    found = dict(database.execute(query, [_literal(paths)]).fetchall())
    return [found.get(os.path.abspath(path)) for path in paths]
