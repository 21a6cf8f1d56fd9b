"""Writing sampled stacks for other viewers."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from profiler_daemon.analysis.code import Code
from profiler_daemon.analysis.profile import Profile
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import StrPath, check_writable, is_stream, write_whole
from profiler_daemon.formats import pprof
from profiler_daemon.formats.stacks import Stacks
from profiler_daemon.readers.files import files_in, read_profiles
from profiler_daemon.records import STACK_STATES
from profiler_daemon.reports.table_columns import COLUMNS

_NAMES = {"pprof": "stacks.pb.gz", "folded": "stacks.folded"}


def export_stacks(paths: Sequence[StrPath], output: StrPath, kind: str) -> Path:
    """Into one file. `output` is its folder, unless it has an ending or is a file already."""
    path = Path(output)
    if path.is_dir() or os.fspath(output).endswith("/") or not (path.suffix or path.exists() or is_stream(path)):
        path /= _NAMES[kind]
    check_writable(path)
    files, totals, interval, why = list(files_in(paths)), list[pprof.StackTotal](), 0, ""
    if any(path.exists() and os.path.exists(each) and path.samefile(each) for each in files):
        raise ProfilerError(f"{path} is one of the inputs, which would be lost. Choose another output.")
    for profile in (each for file in files for each in read_profiles([file], COLUMNS)):
        if profile.stacks:
            totals += _totals(profile, profile.stacks)
            interval = round(profile.stacks.interval * 1000)
        why = profile.coverage.unavailable.get("stacks", why) if profile.coverage else why
    if not totals:
        why = f": {why}" if why else ". `run`, `trace` and profiler_daemon.profile take them, at any rate but 0."
        raise ProfilerError(f"{files[0]} has no sampled stacks{why}")
    with write_whole(path) as file:
        file.writelines([pprof.pprof(totals, interval)] if kind == "pprof" else pprof.folded(totals))
    return path


def _totals(profile: Profile, stacks: Stacks) -> Iterator[pprof.StackTotal]:
    code, counts = Code(stacks), Counter[tuple[int, int, int]]()
    for *key, count in zip(
        *(each.tolist() for each in (stacks.threads, stacks.stacks, stacks.states, stacks.counts)), strict=True
    ):
        counts[key[0], key[1], key[2]] += count
    rank = "" if profile.identity.rank is None else f"rank {profile.identity.rank} "
    for (thread, node, state), count in counts.items():
        if not code.is_ours[thread]:
            frames, time = tuple(code.path(node)), round(count * stacks.interval * 1000)
            yield pprof.StackTotal(frames, rank + code.thread_title(thread), STACK_STATES[state], count, time)
