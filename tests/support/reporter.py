"""Processes that run the lines that a test gives them: an attached job, and one that writes to the socket itself."""

import contextlib
from types import SimpleNamespace

from support.jobs import running

_OBEY = """
for line in sys.stdin:
    exec(line)
    print("done", flush=True)
"""
_REPORTER = """
import os, socket, sys, time
from array import array
import msgpack

connection = socket.socket(socket.AF_UNIX)
connection.connect({socket!r})
connection.recv(1)  # The rest stays unread, as an order would.
made = 0

def send(**record):
    connection.sendall(msgpack.packb(record))

def message(rows, dropped=0, name="step"):
    global made
    first, now = made + dropped, time.monotonic_ns()
    made += (dropped + rows) * (name == "step")
    starts = array("q", range(now - rows, now)).tobytes()
    ends = array("q", range(now - rows + 1, now + 1)).tobytes()
    values = array("d", range(first, first + rows)).tobytes()
    details = dict.fromkeys(("on_cpu_us", "runnable_us", "gc_us"), bytes(8 * rows))
    return dict(type="spans", name=name, rows=rows, start=starts, end=ends, value=values, details=details,
                dropped=dropped)

def steps(*arguments, **options):
    send(**message(*arguments, **options))

send(type="hello", version=1)
"""
_ATTACHED = """
import os, sys, time
os.environ["PROFILER_DAEMON_SOCKET"] = {socket!r}
import profiler_daemon
from profiler_daemon import step
profiler_daemon.attach()
"""


@contextlib.contextmanager
def _obeying(code, wrap):
    with running(code + _OBEY, wrap) as process:

        def do(line):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"

        def end():
            process.stdin.close()
            assert process.wait(60) == 0

        do("pass")
        yield SimpleNamespace(pid=process.pid, do=do, end=end)


@contextlib.contextmanager
def reporter(daemon, wrap=list, attach=True):
    """Its lines can call `send(**record)` and `steps(rows, dropped=0, name="step")`."""
    with _obeying(_REPORTER.format(socket=daemon.socket), wrap) as job:
        if attach:
            job.do("send(type='attach')")
        yield job


def attached_job(daemon, wrap=list):
    """Its lines can call `step()`."""
    return _obeying(_ATTACHED.format(socket=daemon.socket), wrap)
