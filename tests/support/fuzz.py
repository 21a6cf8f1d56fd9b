"""usage: fuzz.py ROUNDS [FIRST_SEED [TARGET...]]

Feeds each reader seeded damage to a valid input, and takes what it reads through to the text, the JSON, the page or the
export. Memory and CPU time are capped. Anything but a result or a ProfilerError is a crash, and each kind of crash is
shown once. It prints, for each target, how many inputs were refused, changed the result, or left it the same.
"""

import collections
import contextlib
import json
import os
import pickle
import random
import resource
import shutil
import struct
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import msgpack
import msgspec
import numpy as np
from damage import Values, mutate
from google.protobuf import json_format

import profiler_daemon
from profiler_daemon import ProfilerError, ProfilerWarning, packing
from profiler_daemon.analysis.op_times import OWN
from profiler_daemon.collectors.perf.streams import SWITCH_STREAM, decode
from profiler_daemon.daemon.journal.store import Store
from profiler_daemon.daemon.requests import RequestReader
from profiler_daemon.formats import parquet
from profiler_daemon.formats.xplane.export import export_traces
from profiler_daemon.formats.xplane.messages import messages
from profiler_daemon.hangs.model import from_record
from profiler_daemon.journal.stretch import Stretch
from profiler_daemon.journal.thinning import thin, unfinished_step
from profiler_daemon.reports import page
from profiler_daemon.reports.export_stacks import export_stacks
from profiler_daemon.reports.export_tables import export_tables
from profiler_daemon.reports.reading import report_journal
from profiler_daemon.reports.results import Report
from profiler_daemon.reports.stacks_view import StacksView

FORMATS = Path(__file__).resolve().parents[1] / "project/formats"
TRACE, RECORDING, MERGED = (
    FORMATS / "with-stacks-v1" / name for name in ("trace.json", "recording.msgpack", "merged.json")
)
STEPS, OPS = (next(FORMATS.glob(f"with-stacks-v1/tables/*.{kind}.parquet")) for kind in ("steps", "ops"))
JOURNAL = FORMATS / "journal-v1.sqlite"
REQUESTS = [{"type": "hello", "version": 1}, {"type": "subscribe", "events": ["cs"]}, {"type": "history", "last": 9}]
# These take so little time that they get this many inputs for each round.
CHEAP = {"request bytes": 40, "ring bytes": 40, "snapshots": 10, "trace bytes": 4, "recording bytes": 4}
SWITCH = struct.pack("=IHHIIq", 14, 0x2000, 24, 7, 7, 99)


def saved(data, name="input"):
    Path(name).write_bytes(data)
    return name


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def views(result):
    result.write_html("page.html")
    return str(result), strict_json("".join(result.json_pieces())), Path("page.html").read_bytes()


def report(data, name="input"):
    return views(profiler_daemon.report(saved(data, name)))


def merge(trace, recording):
    profiler_daemon.merge(trace, recording, "out")
    return Path("out").read_bytes()


def merge_and_report(trace, recording):
    return strict_json(merge(trace, recording)), views(profiler_daemon.report("out"))


def compare(data):
    return views(profiler_daemon.compare(MERGED, saved(data)))


def to_tables(data):
    shutil.rmtree("tables", ignore_errors=True)
    return [path.read_bytes() for path in export_tables([saved(data)], "tables")]


def to_stacks(data):
    export_stacks([saved(data)], "out.pb.gz", "pprof")
    return export_stacks(["input"], "out.folded", "folded").read_bytes()


def to_xspace(data):
    shutil.rmtree("logs", ignore_errors=True)
    (path,) = export_traces([saved(data)], "logs").paths
    return messages().XSpace.FromString(path.read_bytes())


def merge_xspace(data):
    return messages().XSpace.FromString(merge(saved(data), RECORDING))


def compare_ops(data):
    """Only a slower run has its ops looked at."""
    saved(data, "slower.ops.parquet")
    if not os.path.exists("slower.steps.parquet"):
        table, about = read_table(STEPS)
        times = {name: 3 * each for name, each in table.items() if name.endswith("_us")}
        parquet.write("slower.steps.parquet", {"step": table["step"], **times}, about.decode())
    return views(profiler_daemon.compare(STEPS, "slower.steps.parquet"))


def journal_records(data):
    """As the daemon answers."""
    store = Store(Path(saved(data, "journal.sqlite")))
    ranks, found = store.ranks(), []
    for rank, chunks in zip(ranks, store.chunks([each.key for each in ranks], 0), strict=True):
        found += [{"type": "rank", **msgspec.to_builtins(rank)}, *({"type": "chunk", "data": each} for each in chunks)]
    return msgpack.unpackb(msgpack.packb(found))


def thin_and_report(rank, chunks):
    stretch = Stretch(chunks)
    kept = [packing.pack(each) for each in (unfinished_step(stretch), thin(stretch)) if each]
    return report_of_journal(rank, kept)


def report_of_journal(rank, chunks):
    return views(Report(report_journal([rank, *({"type": "chunk", "data": each} for each in chunks)])))


def show_stacks(ranks):
    whose = {"host": "node7", "pid": 4100, "job": "8812", "time": 1}
    view = StacksView(
        [from_record({"key": str(rank), "rank": rank, "data": data, **whose}) for rank, data in enumerate(ranks)]
    )
    return view.as_text(), strict_json(json.dumps(view.as_json()))


def report_dumps(dumps):
    return views(profiler_daemon.report(*(saved(each, f"dump_{rank}") for rank, each in enumerate(dumps))))


def of_bytes(data):
    return data, lambda chance: mutate(data, chance)


def of_values(value, encode=lambda value: value):
    values = Values(value)
    return encode(value), lambda chance: encode(values.damaged(chance))


def of_each(items, encode):
    """The damage stays inside one of them."""
    sources = [of_values({"item": item}, lambda value: encode(value["item"])) for item in items]

    def damaged(chance):
        hit = chance.randrange(len(items))
        return [damage(chance) if index == hit else valid for index, (valid, damage) in enumerate(sources)]

    return [valid for valid, _ in sources], damaged


def of_json(path):
    return of_values(json.loads(path.read_bytes()), lambda value: json.dumps(value, default=repr).encode())


def of_recording():
    return of_values(records_of(RECORDING), lambda records: b"".join(map(msgpack.packb, records)))


def of_stacks():
    (stacks,) = (each for each in records_of(RECORDING) if each["type"] == "stacks")
    others = b"".join(msgpack.packb(each) for each in records_of(RECORDING) if each != stacks)
    return of_values(stacks, lambda stacks: others + msgpack.packb(stacks))


def of_embedded():
    """What a merged trace holds as data."""
    trace = json.loads(MERGED.read_bytes())

    def encode(profile):
        return json.dumps(trace | {"profilerDaemon": trace["profilerDaemon"] | {"profile": profile}}).encode()

    return of_values(trace["profilerDaemon"]["profile"], encode)


def records_of(path):
    with open(path, "rb") as file:
        return list(msgpack.Unpacker(file))


def of_chunks(chunks):
    return of_each(chunks, lambda data: data)


def read_table(path):
    with parquet.connection() as database:
        table, (about,) = parquet.read(database, [path]), parquet.read_about(database, [path])
    del table["file_index"]
    return table, about


def of_table(path, names=()):
    """With `names`, it has only those columns, and no metadata."""
    table, about = read_table(path)
    table, about = ({name: table[name] for name in names}, "null") if names else (table, about)
    rows = len(table["step"])

    def encode(value):
        columns = {"filler": np.zeros(rows)}
        for name, cells in value["columns"].items() if isinstance(value["columns"], dict) else ():
            cells = ((cells if isinstance(cells, list) and cells else [cells]) * rows)[:rows]
            is_numeric = all(each is None or isinstance(each, int | float) for each in cells)
            numbers = is_numeric and np.array([np.nan if each is None else each for each in cells])
            columns[name] = numbers if is_numeric else parquet.Texts(list(map(str, cells)), np.arange(rows))
        parquet.write("table", columns, json.dumps(value["about"]))
        return Path("table").read_bytes()

    return of_values(
        {"columns": {name: each.tolist() for name, each in table.items()}, "about": json.loads(about)}, encode
    )


def xspace():
    space = to_xspace(TRACE.read_bytes())
    for line in (line for plane in space.planes for line in plane.lines):
        del line.events[3:]
    return space


def of_xspace():
    def numbers(value):
        """protobuf's JSON has 64-bit integers as strings."""
        if isinstance(value, dict):
            return {key: each if key in ("name", "strValue") else numbers(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(numbers, value))
        return int(value) if isinstance(value, str) and value.isdigit() else value

    def encode(value):
        space = messages().XSpace()
        with contextlib.suppress(json_format.ParseError):  # It keeps what came before a value of the wrong type.
            json_format.ParseDict(value, space)
        return space.SerializeToString()

    return of_values(numbers(json_format.MessageToDict(xspace())), encode)


def snapshots():
    """Rank 1 waits on a socket, and rank 0 for it."""
    (late,) = (each["data"] for each in records_of(RECORDING) if each["type"] == "snapshot")
    first = msgspec.to_builtins(
        from_record(dict.fromkeys(("key", "host", "pid", "job", "rank", "time")) | {"data": late})
    )
    first |= {"key": "", "host": "", "time": 0}
    thread, collectives = first["processes"][0]["threads"][0], first["collectives"]
    thread["frames"] = [
        ("all_reduce", "/env/site-packages/torch/distributed/distributed_c10d.py", 9),
        *thread["frames"][2:],
    ]
    collectives["groups"]["0"]["reached"] = 15
    collectives["pending"] = [{"group": "0", "operation": "all_reduce", "number": 15, "peer": None, "sizes": "[[8]]"}]
    return [packing.pack(first), late]


def dumps():
    def entry(name, number, state):
        return {
            "process_group": ["0", "default_pg"],
            "profiling_name": name,
            "collective_seq_id": number,
            "state": state,
        }

    config, done = {"0": {"desc": "default_pg", "ranks": "[0, 1, 2]"}}, entry("nccl:all_reduce", 6, "completed")
    calls = [[done, entry("nccl:all_reduce", 7, "scheduled")], [done, entry("nccl:send 1->2", 6, "scheduled")], [done]]
    return [{"pg_config": config, "entries": each} for each in calls]


def targets():
    """By name: a valid input with a way to damage it, and what is done with it."""
    rank, *chunks = journal_records(JOURNAL.read_bytes())
    chunks = [each["data"] for each in chunks]
    return {
        "request bytes": (
            of_bytes(b"".join(map(msgpack.packb, REQUESTS))),
            lambda data: list(RequestReader().feed(data)),
        ),
        "ring bytes": (of_bytes(SWITCH * 9), lambda data: repr(decode(SWITCH_STREAM, data))),
        "trace bytes": (of_bytes(TRACE.read_bytes()), lambda data: merge_and_report(saved(data), RECORDING)),
        "trace values": (of_json(TRACE), lambda data: merge_and_report(saved(data), RECORDING)),
        "recording bytes": (of_bytes(RECORDING.read_bytes()), lambda data: merge_and_report(TRACE, saved(data))),
        "recording values": (of_recording(), lambda data: merge_and_report(TRACE, saved(data))),
        "report of a recording": (of_recording(), report),
        "report of a plain trace": (of_json(TRACE), report),
        "report of a merged trace": (of_json(MERGED), report),
        "report of drawn tracks": (
            of_json(FORMATS / "merged-v1.json"),
            lambda data: views(profiler_daemon.report(saved(data), step="sleep")),
        ),
        "report of embedded data": (of_embedded(), report),
        "comparison": (of_json(TRACE), compare),
        "export of tables": (of_embedded(), to_tables),
        "export of stacks": (of_stacks(), to_stacks),
        "export to xspace": (of_json(MERGED), to_xspace),
        "xspace bytes": (of_bytes(xspace().SerializeToString()), merge_xspace),
        "xspace values": (of_xspace(), merge_xspace),
        "table bytes": (of_bytes(STEPS.read_bytes()), report),
        "table of steps": (of_table(STEPS), report),
        "table of ops": (of_table(OPS, ("step", "name", "calls", "dur_us", OWN)), compare_ops),
        "journal bytes": (
            of_bytes(JOURNAL.read_bytes()),
            lambda data: views(Report(report_journal(journal_records(data)))),
        ),
        "journal ranks": (of_values(rank), lambda rank: report_of_journal(rank | {"type": "rank"}, chunks)),
        "journal chunks": (of_chunks(chunks), lambda chunks: report_of_journal(rank, chunks)),
        "journal thinning": (of_chunks(chunks), lambda chunks: thin_and_report(rank, chunks)),
        "snapshots": (of_chunks(snapshots()), show_stacks),
        "dumps": (of_each(dumps(), pickle.dumps), report_dumps),
    }


def main(rounds, first, names):
    outcomes, crashes = collections.defaultdict(collections.Counter), set()
    for name, ((valid, damage), use) in targets().items():
        if names and not any(each in name for each in names):
            continue
        expected = use(valid)
        for seed in range(first, first + rounds * CHEAP.get(name, 1)):
            damaged = damage(random.Random(seed))
            try:
                outcome = "same" if use(damaged) == expected else "changed"
            except ProfilerError:
                outcome = "refused"
            except Exception as error:
                outcome, frames = "crashed", traceback.extract_tb(error.__traceback__)
                last = ([each for each in frames if "profiler_daemon" in each.filename] or frames)[-1]
                if (kind := (type(error), last.filename, last.lineno)) not in crashes:
                    crashes.add(kind)
                    print(f"{name}, seed {seed}\n{traceback.format_exc(-6)}", file=sys.stderr)
            outcomes[name][outcome] += 1
    print(json.dumps(outcomes))
    return bool(crashes)


if __name__ == "__main__":
    rounds, first = int(sys.argv[1]), int(next(iter(sys.argv[2:]), 0))
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60 + 2 * rounds,) * 2)
    warnings.simplefilter("error")  # numpy's would reach the user's terminal.
    warnings.simplefilter("ignore", ProfilerWarning)
    page._plotly = lambda: ""  # Its 5 MB hold no input, and would take most of the time.
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        sys.exit(main(rounds, first, sys.argv[3:]))
