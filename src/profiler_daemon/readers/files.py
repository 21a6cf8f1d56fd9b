"""From the paths that a user names, to profiles."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from profiler_daemon.analysis.profile import Profile
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import StrPath
from profiler_daemon.formats import parquet
from profiler_daemon.formats.source import Source
from profiler_daemon.readers import flight_recorder, tables
from profiler_daemon.readers.trace import read_trace

_IN_FOLDERS = (".json", ".json.gz", ".msgpack", ".msgpack.gz")
_BESIDE_STEPS = (tables.OPS_ENDING, tables.SERIES_ENDING)


def files_in(paths: Sequence[StrPath]) -> Iterator[StrPath]:
    """A folder stands for the traces and recordings in it, or else for its tables of steps, and for its dumps."""
    for path in dict.fromkeys(paths):
        if not os.path.isdir(path):
            yield path
            continue
        names = sorted(os.listdir(path))
        found = [name for name in names if name.endswith(_IN_FOLDERS) and not name.endswith(".stacks.json")]
        found = found or [name for name in names if name.endswith(tables.STEPS_ENDING)]
        if not (found := found + _dumps(path, names)):
            raise ProfilerError(f"{path} holds no trace, recording or table. Name the files, if they end otherwise.")
        yield from (Path(path, name) for name in found)


def _dumps(folder: StrPath, names: list[str]) -> list[str]:
    """They have no ending. If one is a pickle, so should be all whose names differ only in their rank."""
    families: dict[str, list[str]] = {}
    for name in (each for each in names if flight_recorder.RANK_IN_NAME.search(each) and Path(folder, each).is_file()):
        families.setdefault(flight_recorder.RANK_IN_NAME.sub("", name), []).append(name)
    return [
        name for family in families.values() if any(_is_dump(Path(folder, each)) for each in family) for name in family
    ]


def _is_dump(path: Path) -> bool:
    with contextlib.suppress(ProfilerError), contextlib.closing(Source(path)) as source:
        first = next(source.blocks(), b"")
        return flight_recorder.is_pickle(first) and b"pg_config" in first
    return False


def batches(paths: list[StrPath]) -> list[list[StrPath]]:
    """Tables of steps are read together, and any other file alone."""
    steps = [path for path in paths if os.fspath(path).endswith(tables.STEPS_ENDING)]
    left_out = (tables.STEPS_ENDING, *_BESIDE_STEPS) if steps else ()  # A shell's *.parquet names all three kinds.
    others = [[path] for path in paths if not os.fspath(path).endswith(left_out)]
    return [*others, steps] if steps else others


def read_profiles(batch: Sequence[StrPath], columns: tables.Columns, needs_ranges: bool = False) -> list[Profile]:
    """`columns` says which parts and measures a table may hold."""
    path, is_recording = batch[0], False
    if len(batch) == 1:
        with contextlib.closing(Source(path)) as source:
            first = next(source.blocks(), b"")[:4]
            if flight_recorder.is_pickle(first):
                return [flight_recorder.read_dump(source)]
            is_recording = bool(first) and (0x80 <= first[0] <= 0x8F or first[0] in (0xDE, 0xDF))  # A msgpack map.
            if not is_recording and first != parquet.MAGIC:
                return [read_trace(source)]
            if is_recording and not needs_ranges:
                return _read_recording(source)
    if needs_ranges:
        kind = "recording" if is_recording else "table"
        raise ProfilerError(f"{path} is a {kind}, which has no ranges. Leave out --step, or give a trace.")
    return tables.read_tables(batch, columns)


def _read_recording(source: Source) -> list[Profile]:
    from profiler_daemon.formats.recording.reader import parse
    from profiler_daemon.readers.recording import read_recording

    return read_recording(parse(source.blocks(), os.fspath(source.path)))
