import argparse
import json
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import msgpack

import profiler_daemon
from profiler_daemon import exits
from profiler_daemon.capture import folders, no_capture, run_folder
from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.capture.request import DURATION, CaptureRequest
from profiler_daemon.cli import capturing, common
from profiler_daemon.cli.child import Child, end_like
from profiler_daemon.client import private
from profiler_daemon.client.connection import service_path
from profiler_daemon.client.hook import planned
from profiler_daemon.records import FOREVER, SOCKET_VARIABLE

_SKIP = _STEPS = 5
_UNANNOUNCED = (signal.SIGINT, signal.SIGPIPE)  # As in a shell.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    skip = f"steps to let pass (default: {_SKIP}, or 0 with --duration alone)"
    parser.add_argument("--skip", metavar="N", type=common.whole, help=skip)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", metavar="N", type=common.positive, help=f"steps to capture (default: {_STEPS})")
    duration = "capture for this long, from when the job's model first runs. It needs no steps"
    length.add_argument("--duration", metavar="D", type=common.duration, help=duration)
    step = "a step is each record_function range, or call of a function, method or nn.Module class, with this name"
    parser.add_argument("--step", metavar="NAME", type=_step_name, help=step)
    parser.add_argument("-o", "--output", metavar="DIR", default="traces", help="default: traces")
    parser.add_argument("--quiet", action="store_true", help="leave stdout to the job, and name the traces on stderr")
    capturing.add_options(parser)
    common.add_socket(parser)
    parser.add_argument("words", metavar="-- COMMAND", nargs=argparse.REMAINDER)


@common.argument
def _step_name(text: str) -> str:
    if text.isdigit():
        raise ValueError(f"it takes a name. For a number of steps, use --steps {text}")
    if not text.strip() or not text.isprintable():
        raise ValueError("it takes the name of a range, a function or a module's class")
    return text


def _request(arguments: argparse.Namespace) -> CaptureRequest:
    duration, skip = arguments.duration, arguments.skip
    if duration and not DURATION.includes(duration):
        arguments.parser.error(f"--duration takes {capturing.describe_range(DURATION)}")
    if skip is None:
        skip = 0 if duration and not arguments.step else _SKIP
    steps = None if duration else arguments.steps or _STEPS
    return capturing.request(arguments, start_step=skip, steps=steps, duration=duration, timeout=FOREVER)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.words[arguments.words[:1] == ["--"] :]
    if not command:
        arguments.parser.error("name a command, as in: run -- python train.py")
    request = _request(arguments)
    folder = Path(arguments.output)
    folders.check_output(folder)
    with tempfile.TemporaryDirectory(".part", ".profiler-daemon-", folder, ignore_cleanup_errors=True) as spool:
        if not folders.has_temporary_folder():
            common.say(f"warning: {folders.NO_TEMPORARY_FOLDER} For this run, TMPDIR is a folder in {folder}.")
            folders.use_as_temporary(Path(spool, "tmp/files"))  # Too deep for a file in it to be taken for a result.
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
    if status < 0 and -status not in _UNANNOUNCED:
        common.say(f"The command was {exits.ended_by_signal(-status)}.")
    return end_like(status)


def _environment(arguments: argparse.Namespace, request: CaptureRequest, spool: str) -> dict[str, str]:
    service = service_path(arguments.socket)
    address = private.or_service(service)
    plan = {
        "order": request.record(),
        "step_name": arguments.step,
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
            for result in sorted(set(self._spool.glob(f"*/{planned.RESULT}")) - self._seen, key=os.path.getmtime):
                # The steps after a capture say how much it slowed the job.
                self._has_ended.wait(min(result.stat().st_mtime - time.time(), 0) + planned.AFTER_TIME + 0.6)
                self._seen.add(result)
                self._tell(run_folder.merge_result(result, self._request, self._folder, self._arguments.gzip))

    def _tell(self, outcome: Outcome) -> None:
        for earlier in self.outcomes:
            if self._request.steps is None and earlier.pid == outcome.pid and earlier.file and outcome.file:
                Path(earlier.file).unlink(missing_ok=True)
                outcome.add_note(f"This replaces {earlier.file}, which was taken before the job's model ran.")
                earlier.file = None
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
            how = "the command was ended by a signal"
        for progress in sorted(self._spool.glob(f"*/{planned.PROGRESS}")):
            if progress.with_name(planned.RESULT) not in self._seen:
                self._tell(run_folder.unfinished(progress, how))
        if (unsupported := self._spool / planned.UNSUPPORTED).exists():
            common.say(f"No ops were captured: {unsupported.read_text()}")
        elif not self.outcomes and status < 0:
            common.say(f"Nothing was captured: {how}, before any capture began.")
        elif not self.outcomes:
            common.say(no_capture.why(self._spool, self._request, self._arguments.step))
