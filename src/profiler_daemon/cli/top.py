import argparse
import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live as Screen

from profiler_daemon.cli import common, top_view
from profiler_daemon.client import private
from profiler_daemon.client.connection import (
    COMMAND_PATIENCE,
    Connection,
    RefusedError,
    fetch_status,
    service_path,
)
from profiler_daemon.client.live import Live
from profiler_daemon.records import Record
from profiler_daemon.units import SECOND

_MOST_JOBS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pid", type=common.pid, nargs="+", action="extend", help="only these (default: jobs and busy processes)"
    )
    parser.add_argument("--events", metavar="A,B", type=common.events, help="`perf list` names")
    parser.add_argument("--interval", metavar="D", type=common.duration, default=SECOND, help="default: 1s")
    parser.add_argument("--once", action="store_true", help="print one frame, as when stdout is no terminal")
    common.add_socket(parser)


def run(arguments: argparse.Namespace) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    with contextlib.closing(_Subscriptions(arguments)) as shown:
        if arguments.once or not console.is_terminal:
            time.sleep(arguments.interval / SECOND + 0.2)
            shown.update()
            console.width = console.width if console.is_terminal else 200
            console.print(top_view.frame(shown.host, shown.jobs, shown.status, None, console.width))
            return
        screen = Screen(console=console, screen=True, auto_refresh=False)
        with _keyboard() as keys, screen, contextlib.suppress(KeyboardInterrupt):
            while True:
                shown.update()
                frame = top_view.frame(shown.host, shown.jobs, shown.status, console.height, console.width)
                screen.update(frame, refresh=True)
                pressed = select.select(keys, [], [], arguments.interval / SECOND)[0]
                if pressed and os.read(keys[0], 64).lower() in (b"q", b"\x1b", b""):
                    return


@contextlib.contextmanager
def _keyboard() -> Iterator[list[int]]:
    if not sys.stdin.isatty():
        yield []
        return
    before = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield [0]
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


class _Subscriptions:
    """One to the host, and one to each job that is shown."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.jobs: dict[int, Live] = {}
        self._arguments = arguments
        self._address = private.or_service(service_path(arguments.socket))
        self.status = fetch_status(self._address)
        self.host = self._subscribe({})
        for pid in arguments.pid or ():
            self._follow(pid)
        self._discover()

    def update(self) -> None:
        self.status = fetch_status(self._address)
        self.host.read()
        for pid, job in list(self.jobs.items()):
            try:
                job.read()
            except RefusedError:
                if self._arguments.pid:
                    raise
                job.has_ended = True  # It has gone since the daemon listed it.
            if job.has_ended:
                self.jobs.pop(pid).connection.close()
        self._discover()

    def _discover(self) -> None:
        covered = {*self.jobs, *(thread["process"] for job in self.jobs.values() for thread in job.threads.values())}
        for process in [] if self._arguments.pid else [*self.status["jobs"], *self.status["busy"]]:
            if process["pid"] not in covered and process["pid"] != os.getpid() and len(self.jobs) < _MOST_JOBS:
                covered.add(process["pid"])
                self._follow(process["pid"])

    def _follow(self, pid: int) -> None:
        request = {"pid": pid, "per_op": False, "thread_times": True, "events": self._arguments.events}
        self.jobs[pid] = self._subscribe(request | {"collectors": ["process", "cgroup"]})

    def _subscribe(self, options: Record) -> Live:
        request = {"type": "subscribe", "interval": self._arguments.interval, **options}
        return Live(Connection(self._address, COMMAND_PATIENCE), request)

    def close(self) -> None:
        for live in (self.host, *self.jobs.values()):
            live.connection.close()
