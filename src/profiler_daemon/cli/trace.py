import argparse
import contextlib
import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path

from profiler_daemon.capture.fetch import Fetch
from profiler_daemon.capture.host import HostCapture, NoJobError
from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.cli import capturing, common, fleet_trace, target_flags
from profiler_daemon.client import private
from profiler_daemon.client.connection import service_path
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import check_writable

_NO_SERVICE = "No daemon is listening on {}, so no job's profiler can be reached. Start one to get ops."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    target_flags.add(parser)
    capturing.add_timing(parser)
    parser.add_argument("-o", "--output", metavar="DIR", required=True)
    capturing.add_options(parser)
    parser.add_argument("--json", action="store_true", help="print what became of each process as JSON")
    common.add_socket(parser)


def run(arguments: argparse.Namespace) -> int:
    request = capturing.timed_request(arguments)
    if launcher := target_flags.pod_launcher(arguments):
        return fleet_trace.capture_remote(arguments, request, launcher)
    folder = Path(arguments.output)
    check_writable(folder / "trace")
    service = service_path(arguments.socket)
    address = private.or_service(service) if arguments.pid else service
    if address != service:
        common.say(_NO_SERVICE.format(service))
    capture = HostCapture(address, common.say, is_private=address != service)
    outcomes = _find(arguments, capture)
    capture.wait(dict.fromkeys(capture.targets, request))
    try:
        capture.start(capture.plan(request), folder, arguments.gzip)
        ended = dict(capture.outcomes())
    except KeyboardInterrupt:
        _after_interrupt(capture.fetches.values())
        raise
    outcomes += [ended[pid] for pid in capture.targets]

    for outcome in outcomes:
        capturing.tell(outcome, print_path=not arguments.json)
    if arguments.json:
        print(json.dumps({"targets": list(map(dataclasses.asdict, outcomes))}, indent=2), flush=True)
    else:
        capturing.summarize(arguments, outcomes)
    done = sum(outcome.file is not None for outcome in outcomes)
    return 0 if done == len(outcomes) else common.PARTLY_DONE if done else 1


def _find(arguments: argparse.Namespace, capture: HostCapture) -> list[Outcome]:
    """Returns the outcomes of the pids that cannot be captured."""
    if arguments.pid:
        return capture.find_pids(arguments.pid)
    try:
        capture.find_job(arguments.job)
    except NoJobError as error:
        raise ProfilerError(f"{error} See `profiler-daemon status`, or use --pid.") from None
    return []


def _after_interrupt(fetches: Iterable[Fetch]) -> None:
    for fetch in fetches:
        if fetch.is_writing:  # A merge that has begun is finished, unless Ctrl-C comes again.
            with contextlib.suppress(KeyboardInterrupt):
                fetch.join()
                capturing.tell(fetch.outcome, print_path=True)
        elif fetch.stock_path:
            common.say(f"{fetch.outcome.label}: Kineto cannot be called off. It will write {fetch.stock_path}")
