"""The reader, on real processes."""

import json
import os
import re
import shutil
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from profiler_daemon.client.stack_reader import StackReader
from profiler_daemon.formats.recording import wire
from profiler_daemon.readers.leaves import read_leaves
from profiler_daemon.stacks import layouts
from profiler_daemon.stacks.interpreter import DEEPEST
from support import ROOT, USER, as_user, needs_perf, needs_program, needs_root, run, wait_for
from support.processes import has_ended
from support.stacks import VERSIONS, Read, peer, pid_of, started

TARGET = Path(__file__).with_name("target.py")
LINES = {
    match[1]: number
    for number, line in enumerate(TARGET.read_text().splitlines(), 1)
    if (match := re.search(r"  # (\w+)$", line))
}
STATES = {"sleeps": {"sleep", "poll"}, "reads_a_pipe": {"pipe"}, "reads_a_socket": {"socket"}, "in_a_child": {"pipe"}}


def check_target(read, ids):
    counts = read.counts()
    for function, tid in ids.items():
        own = {key: count for key, count in counts.items() if key[1] == tid}
        state, path = max(own, key=own.get)[2:]
        assert path[-1] == (function, LINES[function])
        assert state in STATES.get(function, {state})
    assert {path[1][0] for (_, tid, _, path) in counts if tid == ids["numbers"] and len(path) > 1} == {"größe_数"}
    assert read.states_in("times_out").keys() >= {"gil", "lock"}  # It must take the GIL back after each wait.


@pytest.mark.parametrize("version", [None, *VERSIONS])
def test_every_thread_and_child_of_each_python(version):
    with started(TARGET, python=peer(f"python{version}") if version else sys.executable) as job:
        check_target(Read(job.pid, lambda: time.sleep(0.8)), json.loads(job.first_line))


@needs_root
def test_a_process_in_a_container_has_the_ids_that_it_knows():
    with started(TARGET, wrap=lambda command: ["unshare", "--pid", "--kill-child", "--mount-proc", *command]) as job:
        ids = json.loads(job.first_line)
        assert ids["numbers"] == 1
        check_target(Read(psutil.Process(job.pid).children()[0].pid, lambda: time.sleep(0.8)), ids)


@needs_program("gcc", "gcc")
@pytest.mark.parametrize("version", VERSIONS)
def test_the_offsets_are_those_of_the_headers(tmp_path, version):
    headers, minor = peer(f"python{version}").parents[1] / f"include/python{version}", int(version[2:])
    frame = "PyFrameObject" if minor == 10 else "_PyInterpreterFrame"

    def by_version(*choices):
        return [field for since, field in choices if minor >= since][-1]

    fields = {
        "main_interpreter": "_PyRuntimeState, interpreters.main",
        "threads": by_version((10, "PyInterpreterState, tstate_head"), (11, "PyInterpreterState, threads.head")),
        "gil": by_version((10, "_PyRuntimeState, ceval.gil"), (12, "PyInterpreterState, ceval.gil")),
        "pthread": "PyThreadState, thread_id",
        "native_id": by_version((10, None), (11, "PyThreadState, native_thread_id")),
        "frame": "PyThreadState, " + by_version((10, "frame"), (11, "cframe"), (13, "current_frame")),
        "c_frame": by_version((10, None), (11, "_PyCFrame, current_frame"), (13, None)),
        "previous": f"{frame}, " + by_version((10, "f_back"), (11, "previous")),
        "code": f"{frame}, " + by_version((10, "f_code"), (13, "f_executable")),
        "instruction": f"{frame}, " + by_version((10, "f_lasti"), (11, "prev_instr"), (13, "instr_ptr")),
        "owner": by_version((10, None), (12, f"{frame}, owner")),
        "instructions": by_version((10, None), (11, "PyCodeObject, co_code_adaptive")),
    } | {
        name: f"PyCodeObject, co_{field}"
        for name, field in (
            ("file", "filename"),
            ("name", "name"),
            ("lines", "linetable"),
            ("first_line", "firstlineno"),
            ("flags", "flags"),
        )
    }
    expected = {f"offsetof({field})": getattr(layouts.LAYOUTS[minor], name) for name, field in fields.items() if field}
    expected |= {
        "sizeof(PyASCIIObject)": layouts.LAYOUTS[minor].ascii_data,
        "sizeof(PyCompactUnicodeObject)": layouts.LAYOUTS[minor].compact_data,
    }
    for field, offset in zip(("threads_head", "ceval_gil"), layouts.OWN_OFFSETS.get(minor, ()), strict=False):
        expected[f"offsetof(_Py_DebugOffsets, interpreter_state.{field})"] = offset
    included = (
        "Python.h",
        "stddef.h",
        "pycore_runtime.h",
        "pycore_interp.h",
        by_version((10, "frameobject.h"), (11, "pycore_frame.h"), (14, "pycore_interpframe.h")),
    )
    lines = [
        *(f'#include "{each}"' for each in included),
        *(f'_Static_assert({key} == {value}, "{key}");' for key, value in expected.items()),
    ]
    (tmp_path / "check.c").write_text("\n".join(lines))
    folders = [f"-I{headers}/{each}" for each in ("", "internal", "internal/mimalloc")]
    run(["gcc", "-DPy_BUILD_CORE", "-fsyntax-only", *folders, tmp_path / "check.c"])


def test_a_free_threaded_python_gets_a_reason_and_no_guess():
    with started("-c", "print(flush=True); input()", python=peer("python3.14t")) as job:
        read = Read(job.pid)
    assert (read.stacks, "free-threaded build of Python 3.14" in read.trouble) == (None, True)


def test_what_is_no_python_gets_a_reason():
    with started("-c", "echo; read line", python=shutil.which("sh")) as job:
        assert "no CPython" in Read(job.pid).trouble


@needs_root
def test_another_users_process_is_not_read_and_the_remedy_is_said():
    code = f"from profiler_daemon.client.stack_reader import StackReader; print(StackReader({os.getpid()}).trouble)"
    assert "Call profiler_daemon.attach()" in run(as_user(USER, [sys.executable, "-c", code])).stdout


def test_a_thread_has_its_python_name_and_no_value_is_kept():
    secret, stop = "a secret of the job's", threading.Event()
    thread = threading.Thread(target=lambda value=secret: stop.wait(), name="uploader")
    read = Read(None, lambda: (thread.start(), time.sleep(0.3), stop.set()))
    assert (os.getpid(), thread.native_id, "uploader") in read.stacks.names
    assert secret not in repr(read.messages)


CHANGING = """\
import os, sys, time
print(flush=True)
for _ in range(30):
    if not (child := os.fork()):
        os.execv(sys.executable, [sys.executable, "-S", "-c", "import time; time.sleep(0.02)"])
    assert os.wait() == (child, 0)
print("whole", flush=True)
"""


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.kill(os.getpid(), 9)", "os.execlp('sleep', 'sleep', '30')"])
def test_a_job_that_forks_execs_and_ends_is_unharmed_and_its_reader_ends(ending):
    start = (
        f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
        "from support.stacks import StackReader, pid_of\n"
        "reader = StackReader(); reader.start(500, 0); reader._started.wait(); print(pid_of(reader), flush=True)\n"
    )
    # A child that outlives the job, and that no fork hook has run in, holds the job's end of the socket.
    linger = "import ctypes\nif not ctypes.PyDLL(None).fork(): os.read(0, 1); os._exit(0)\n"
    with started("-c", start + CHANGING + linger + ending) as job:
        assert [job.stdout.readline(), job.stdout.readline()] == ["\n", "whole\n"]
        reader = int(job.first_line)
        wait_for(lambda: has_ended(reader))


def test_a_reader_that_is_killed_costs_only_its_stacks():
    with started("-c", "print(flush=True); input()") as job:
        reader = StackReader(job.pid)
        reader.start(100, 0)
        reader._started.wait()
        os.kill(pid_of(reader), 9)
        wait_for(lambda: reader.trouble)
        reader.stop()
        assert ("ended early" in reader.trouble, job.poll()) == (True, None)


def test_many_threads_and_a_deep_stack_are_bounded_and_counted():
    code = """\
import sys, threading, time
sys.setrecursionlimit(2000)
def down(depth):
    while depth == 0: pass
    down(depth - 1)
for _ in range(400): threading.Thread(target=time.sleep, args=[60], daemon=True).start()
threading.Thread(target=down, args=[1000], daemon=True).start()
print(flush=True)
input()
"""
    with started("-c", code) as job:
        read = Read(job.pid, lambda: time.sleep(1))
    assert (len(read.stacks.names) <= 129, read.stacks.skipped > 0, read.stacks.cut > 0) == (True, True, True)
    assert max(len(path) for *_, path in read.counts()) == DEEPEST + 1
    assert read.states_in("down")["running"]  # It is past the limit on threads, and holds the GIL.


@needs_perf
def test_native_samples_name_their_library_and_function():
    with started(
        "-c", "import zlib, os\ndata = os.urandom(1 << 20)\nprint(flush=True)\nwhile True: zlib.crc32(data)"
    ) as job:
        read = Read(job.pid)
    leaves = read_leaves([each for each in read.messages if isinstance(each, wire.Leaves)], 0, lambda times: times)
    found = [leaves.symbols[each] for each in leaves.indices]
    assert sum(library.startswith("libz") and "crc32" in function for library, function in found) > 0.8 * len(found)
    assert set(leaves.tids.tolist()) == {job.pid}


TIMED = """\
import json, sys, threading, time
spent, done = dict.fromkeys(["tight", "in_c", "naps", "yields"], 0.0), threading.Event()
def tight():
    for each in range(60_000): pass
def in_c():
    sum(range(400_000))
def naps():
    time.sleep(0.004)
def yields():
    sum(each for each in range(50_000))
def main():
    print(flush=True)
    end = time.perf_counter() + 6
    while time.perf_counter() < end:
        for function in (tight, in_c, naps, yields):
            start = time.perf_counter()
            function()
            spent[function.__name__] += time.perf_counter() - start
    print(json.dumps(spent), flush=True)
main()
"""


@pytest.mark.system
@pytest.mark.alone
@pytest.mark.parametrize("version", ["3.10", "3.12", "3.14"])
def test_shares_are_those_that_the_job_measures_and_stacks_are_real(version):
    spent = {}
    with started("-c", TIMED, python=peer(f"python{version}")) as job:
        read = Read(job.pid, lambda: spent.update(json.loads(job.stdout.readline())), rate=500)
    counts = read.counts()
    real = {(), ("main",), ("main", "yields", "<genexpr>"), *(("main", name) for name in spent)}
    is_real = [
        tuple(name for name, _ in path[1:]) in real and path[0][0] == "<module>" and (len(path) < 3 or path[1][1] == 17)
        for *_, path in counts.elements()
    ]
    assert sum(is_real) >= 0.99 * len(is_real)
    for name, seconds in spent.items():
        assert read.states_in(name).total() / counts.total() == pytest.approx(seconds / sum(spent.values()), abs=0.03)
    assert "gil" not in read.states_in("naps")
