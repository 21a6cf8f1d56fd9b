"""Samples of native code, with the library and the function of each."""

from collections.abc import Callable, Sequence

import numpy as np

from profiler_daemon.analysis.profile import Leaves
from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.elf import functions_at
from profiler_daemon.formats.recording import wire
from profiler_daemon.formats.recording.sample_columns import DamageError, column_of

_NO_FILE = ("code compiled at run time", "")


def read_leaves(batches: Sequence[wire.Leaves], origin: int, convert: Callable[[Floats], Floats]) -> Leaves:
    """A function has a name only on a host that has the job's own libraries."""
    files, columns = dict[tuple[str, int], int](), []
    try:
        for batch in batches:
            own = np.array([*(files.setdefault(each, len(files)) for each in batch.files), -1])
            times, offsets = (column_of(each, "<i8", batch.rows) for each in (batch.time, batch.offset))
            tids, indices = (column_of(each, "<i4", batch.rows) for each in (batch.tid, batch.file))
            columns.append((times - origin, tids, own[indices.clip(-1, len(own) - 1)], offsets))
    except DamageError as error:
        raise ProfilerError(f"the recording is damaged: {error}. Record again.") from None
    times, tids, indices, offsets = map(np.concatenate, zip(*columns, strict=True))
    symbols, found = {_NO_FILE: 0}, np.zeros(len(times), np.int64)
    for index, (path, inode) in enumerate(files):
        distinct, places = np.unique(offsets[indices == index], return_inverse=True)
        names = [(path.rpartition("/")[2], name) for name in functions_at(path, inode, distinct)]
        found[indices == index] = np.array([symbols.setdefault(each, len(symbols)) for each in names], np.int64)[places]
    order = np.argsort(times, kind="stable")
    return Leaves(list(symbols), convert(times[order].astype(float)), tids[order].astype(np.int64), found[order])
