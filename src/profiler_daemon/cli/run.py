import argparse
import json
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import msgpack

import profiler_daemon
from profiler_daemon.capture import run_folder
from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.cli import capturing, common
from profiler_daemon.cli.child import Child, end_like
from profiler_daemon.client import private
from profiler_daemon.client.connection import service_path
from profiler_daemon.client.hook import planned
from profiler_daemon.files import check_writable
from profiler_daemon.records import FOREVER, SOCKET_VARIABLE

_NO_STEPS = (
    "Nothing was captured: the job imported torch, and made no step. A step ends with a torch optimizer's step(), "
    "or with profiler_daemon.step()."
)
_NO_TORCH = (
    "Nothing was captured: no process imported torch or called profiler_daemon.step(), in a Python 3.10 or later that "
    "was started without -I, -E or -S, and with `run`'s PYTHONPATH."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip", metavar="N", type=common.whole, default=5, help="steps to let pass (default: 5)")
    parser.add_argument("--steps", metavar="N", type=common.positive, default=5, help="steps to capture (default: 5)")
    parser.add_argument("-o", "--output", metavar="DIR", default="traces", help="default: traces")
    parser.add_argument("--quiet", action="store_true", help="leave stdout to the job, and name the traces on stderr")
    capturing.add_options(parser)
    common.add_socket(parser)
    parser.add_argument("words", metavar="-- COMMAND", nargs=argparse.REMAINDER)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.words[arguments.words[:1] == ["--"] :]
    if not command:
        arguments.parser.error("name a command, as in: run -- python train.py")
    request = capturing.request(arguments, start_step=arguments.skip, steps=arguments.steps, timeout=FOREVER)
    folder = Path(arguments.output)
    check_writable(folder / "trace")
    with tempfile.TemporaryDirectory(".part", ".profiler-daemon-", folder, ignore_cleanup_errors=True) as spool:
        environment = _environment(arguments, request, spool)
        try:
            child = Child(command, environment)
        except OSError as error:
            hint = " Put python before it." if command[0].endswith(".py") else ""
            common.say(f"cannot run {command[0]}: {error.strerror}.{hint}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        collector = _Collector(Path(spool), folder, request, arguments)
        status = child.wait()
        collector.finish(status)
    capturing.summarize(arguments, collector.outcomes)
    return end_like(status)


def _environment(arguments: argparse.Namespace, request: CaptureRequest, spool: str) -> dict[str, str]:
    service = service_path(arguments.socket)
    address = private.or_service(service)
    plan = {
        "order": request.record(),
        "events": request.events,
        "folder": os.path.abspath(spool),
        "socket": address if isinstance(address, str) else address.decode("latin-1"),
        "packages": {each.__name__: each.__path__[0] for each in (msgpack, profiler_daemon)},
    }
    path = os.pathsep.join(filter(None, [str(Path(planned.__file__).with_name("site")), os.environ.get("PYTHONPATH")]))
    chosen = {SOCKET_VARIABLE: os.path.abspath(service)} if arguments.socket else {}
    return {**os.environ, **chosen, "PYTHONPATH": path, planned.VARIABLE: json.dumps(plan)}


class _Collector(threading.Thread):
    """Merges each process's capture as it appears, while the job goes on."""

    def __init__(self, spool: Path, folder: Path, request: CaptureRequest, arguments: argparse.Namespace) -> None:
        super().__init__(daemon=True)
        self._spool, self._folder, self._request, self._arguments = spool, folder, request, arguments
        self._has_ended = threading.Event()
        self._seen: set[Path] = set()
        self.outcomes: list[Outcome] = []
        self.start()

    def run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._has_ended.wait(0.25)
            for result in sorted(set(self._spool.glob(f"*/{planned.RESULT}")) - self._seen):
                # The steps after a capture say how much it slowed the job.
                self._has_ended.wait(min(result.stat().st_mtime - time.time(), 0) + planned.AFTER_TIME + 0.6)
                self._seen.add(result)
                self._tell(run_folder.merge_result(result, self._request, self._folder, self._arguments.gzip))

    def _tell(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        capturing.tell(outcome, print_path=not self._arguments.quiet)
        if self._arguments.quiet and outcome.file:
            common.say(outcome.file)

    def finish(self, status: int) -> None:
        """Says why of each process that was not captured. `status` is the command's."""
        self._has_ended.set()
        self.join()
        how = "it was killed, left by os._exit, or outlived the command"
        if status < 0:
            how = f"the command was ended by a signal ({signal.strsignal(-status)})"
        for progress in sorted(self._spool.glob(f"*/{planned.PROGRESS}")):
            if progress.with_name(planned.RESULT) not in self._seen:
                self._tell(run_folder.unfinished(progress, how))
        if (unsupported := self._spool / planned.UNSUPPORTED).exists():
            common.say(f"No ops were captured: {unsupported.read_text()}")
        elif not self.outcomes:
            common.say(_NO_STEPS if (self._spool / planned.HAS_TORCH).exists() else _NO_TORCH)
        sys.stdout.flush()
