"""A simulated month in the journal, and the stacks of thousands of simulated ranks."""

import sqlite3
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from benchmarks.daemons import daemon
from benchmarks.harness import Row
from profiler_daemon import packing
from profiler_daemon.daemon.journal import store
from profiler_daemon.hangs import model
from profiler_daemon.journal import chunks
from profiler_daemon.journal.stretch import Stretch
from profiler_daemon.journal.thinning import thin
from profiler_daemon.reports.stacks_view import StacksView

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import cli
from support.lives import BEGIN, FRAMES, made_up

RANKS, WINDOW, WINDOWS, SLOW_WINDOW = 8, 3000, 30 * 24 * 6, 1000  # A window is ten minutes of 200 ms steps.
STACKS, DEPTH = 400, 25


def varied(entries):
    """Their samples, spread over as many stacks as a real model has."""
    for about, data, steps in entries:
        chunk = chunks.unpack(data)
        rows = chunks.unpack_samples(chunk.samples[0]).rows
        samples = chunks.Samples(list(FRAMES), [(-1, 0), (0, 1), (0, 2)], memory=[(about.pid, rows[0][0], 10**9)])
        samples.frames += [(f"layer_{n}", f"/env/site-packages/models/part_{n % 40}.py", n) for n in range(STACKS)]
        samples.nodes += [(1 if depth == 0 else 2 + depth, 3 + depth) for depth in range(DEPTH)]
        for when, node, *rest in rows:
            if node == 1:
                samples.nodes.append((2 + DEPTH, 3 + when // 1000 % STACKS))
                node = len(samples.nodes) - 1
            samples.rows.append((when, node, *rest))
        used = sorted({frame for _, frame in samples.nodes})
        samples.frames, samples.nodes = (
            [samples.frames[n] for n in used],
            [(a, used.index(b)) for a, b in samples.nodes],
        )
        chunk.samples = [packing.pack(samples)]
        yield about, packing.pack(chunk), steps


def shifted(window, steps, nanoseconds):
    rows = [
        (a + steps, b + steps, n, start + nanoseconds, end + nanoseconds, *rest)
        for a, b, n, start, end, *rest in window.rows
    ]
    tracks = [msgspec.structs.replace(each, times=[at + nanoseconds for at in each.times]) for each in window.tracks]
    return packing.pack(msgspec.structs.replace(window, rows=rows, tracks=tracks))


def write_month(path):
    """Two windows are thinned from whole steps, and repeated. All later thinning is the store's own.

    The other ranks are copies of the first.
    """
    usual, slow = (
        thin(Stretch(data for _, data, _ in varied(made_up(WINDOW + 10, extra))))
        for extra in (lambda number: 300 * (number % 500 == 499), lambda number: 80 * (1000 <= number < 2400))
    )
    journal, last = store.Store(path), list(varied(made_up(2 * WINDOW - 100)))
    journal.write([], 0, 1 << 40)
    about, steps, passed = last[-1][0], 0, time.time_ns() - BEGIN - (WINDOWS + 60) * 604 * 10**9
    about.started = BEGIN + passed
    with sqlite3.connect(path) as database:
        for number in range(WINDOWS):
            window = slow if number == SLOW_WINDOW else usual
            data, end = shifted(window, steps, passed), max(row[4] for row in window.rows) + passed
            database.execute("INSERT INTO chunks VALUES (?, 1, ?, ?, ?)", (about.key, end, WINDOW + 10, data))
            store.join_old(database, about.key)
            steps, passed = steps + WINDOW + 10, end - BEGIN
        for each, data, count in last:
            chunk = chunks.unpack(data)
            chunk.offset += passed
            numbers = memoryview(bytearray(chunk.steps[0].value)).cast("d")
            for index in range(count):
                numbers[index] += steps
            chunk.steps[0].value = numbers.tobytes()
            database.execute(
                "INSERT INTO chunks VALUES (?, 0, ?, ?, ?)", (about.key, each.last + passed, count, packing.pack(chunk))
            )
        about.steps, about.last = about.steps + steps, about.last + passed
        about.ended = chunks.Ended("exit", 0, about.last)
        ranks = [msgspec.structs.replace(about, key=f"boot-{100 + n}-1", rank=n) for n in range(RANKS)]
        for each in ranks[1:]:
            copy = "INSERT INTO chunks SELECT ?, level, end, steps, data FROM chunks WHERE rank = ?"
            database.execute(copy, (each.key, about.key))
    journal.write([(each, None, 0) for each in ranks], 0, 1 << 40)
    return about.steps


def snapshots(count):
    """Each rank has three threads and four workers, with stacks 40 deep. Rank 77 has not called the all-reduce."""

    def thread(tid, top):
        frames = [(top, "/home/me/train.py", 9), *((f"f{n}", "/env/site-packages/torch/a.py", n) for n in range(39))]
        return {"tid": tid, "frames": frames, "state": "lock"}

    for rank in range(count):
        is_late = rank == 77
        own = {"pid": 1, "threads": [thread(1, "load" if is_late else "reduce"), thread(2, "log"), thread(3, "feed")]}
        group = {"title": "default_pg", "ranks": {"first": 0, "count": count}, "reached": 9 - is_late}
        pending = [] if is_late else [{"group": "0", "operation": "all_reduce", "number": 9}]
        found = {"processes": [own, *({"pid": 9 + n, "threads": [thread(9, "work")]} for n in range(4))], "steps": 9}
        found |= {"idle": 10**11, "still": 10**11, "collectives": {"groups": {"0": group}, "pending": pending}}
        yield {
            "key": str(rank),
            "host": f"n{rank // 8}",
            "pid": 1,
            "job": "1",
            "rank": rank,
            "time": 0,
            "data": packing.pack(found),
        }


def run():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"journal/{Path(folder).stat().st_uid}.sqlite")
        steps = write_month(path)
        yield Row(
            "Journal: a month of eight ranks on disk", [path.stat().st_size / 1e6], 200, " MB", f"{steps:,} steps each"
        )
        with daemon(f"state_dir: {folder}\njournal: {{duration: 40d}}") as served:
            start = time.monotonic()
            text = cli("report", "--job", "8812", "--socket", served.socket).stdout
            took = time.monotonic() - start
    first = SLOW_WINDOW * (WINDOW + 10) + 1000
    assert f"steps {first}-{first + 1399}" in text and "poll_scheduler" in text, text
    yield Row("  Its report, by the wall clock", [took], 10, " s")

    records, start = list(snapshots(4096)), time.process_time()
    text = StacksView(list(map(model.from_record, records))).as_text()
    assert "Hung: rank 77" in text, text
    yield Row("Grouping the stacks of 4,096 ranks, with the verdict", [time.process_time() - start], 5, " s")
