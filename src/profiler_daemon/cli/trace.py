import argparse
import contextlib
import dataclasses
import importlib
import json
import time
from pathlib import Path

from profiler_daemon.cli import capturing, common
from profiler_daemon.client import private
from profiler_daemon.client.connection import service_path
from profiler_daemon.client.trigger.bundle import Outcome
from profiler_daemon.client.trigger.fetch import Fetch
from profiler_daemon.client.trigger.targets import Finder, await_step, common_step
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import check_writable
from profiler_daemon.records import Record
from profiler_daemon.units import SECOND

_NO_SERVICE = "No daemon is listening on {}, so no job's profiler can be reached. Start one to get ops."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--pid", type=common.pid, nargs="+", action="extend", help="a launcher's means its ranks")
    which.add_argument("--job", metavar="ID", help="a Slurm job id, or a torchrun run id")
    which.add_argument("--all", action="store_true", help="all of your jobs")
    capturing.add_timing(parser)
    parser.add_argument("-o", "--output", metavar="DIR", required=True)
    capturing.add_options(parser)
    parser.add_argument("--json", action="store_true", help="print what became of each process as JSON")
    common.add_socket(parser)


def run(arguments: argparse.Namespace) -> int:
    request = capturing.request(arguments)
    folder = Path(arguments.output)
    check_writable(folder / "trace")
    service = service_path(arguments.socket)
    address = private.or_service(service) if arguments.pid else service
    if address != service:
        common.say(_NO_SERVICE.format(service))
    targets, outcomes = _choose(arguments, Finder(address, is_private=address != service))
    _await_start(arguments, address, targets)

    is_unplanned = not (arguments.start_at or arguments.step_multiple) and arguments.start_step is None
    steps = common_step(targets, time.monotonic_ns()) if arguments.steps and is_unplanned else {}
    fetches = []
    for target in targets:
        step = {"start_step": steps[target["pid"]]} if target["pid"] in steps else {}
        fetches.append(Fetch(address, target, request | step, folder, arguments.gzip, common.say))
    _finish(fetches)
    outcomes += [fetch.outcome for fetch in fetches]

    for outcome in outcomes:
        capturing.tell(outcome, print_path=not arguments.json)
    if arguments.json:
        print(json.dumps({"targets": list(map(dataclasses.asdict, outcomes))}, indent=2), flush=True)
    else:
        capturing.summarize(arguments, outcomes)
    done = sum(outcome.file is not None for outcome in outcomes)
    return 0 if done == len(outcomes) else 3 if done else 1


def _choose(arguments: argparse.Namespace, finder: Finder) -> tuple[list[Record], list[Outcome]]:
    if not arguments.pid:
        found = finder.all_of_mine() if arguments.all else finder.of_job(arguments.job)
        if not found:
            which = "of yours" if arguments.all else f'of yours with the id "{arguments.job}"'
            raise ProfilerError(
                f"no job {which} is attached or has KINETO_USE_DAEMON=1. See `profiler-daemon status`, or use --pid."
            )
        return found, []
    results = [finder.of_pid(pid) for pid in dict.fromkeys(arguments.pid)]
    targets = {target["pid"]: target for each in results if isinstance(each, list) for target in each}
    return list(targets.values()), [each for each in results if isinstance(each, Outcome)]


def _await_start(arguments: argparse.Namespace, address: str | bytes, targets: list[Record]) -> None:
    """Counting begins with the request, so a distant start is waited for here."""
    lead = 8 * SECOND if any(target["kind"] == "stock" for target in targets) else SECOND // 2
    if targets and arguments.start_at and (wait := (arguments.start_at - lead - time.time_ns()) / SECOND) > 0:
        common.say(f"Waiting {wait + lead / SECOND:.0f} s for the start.")
        time.sleep(wait)
    if targets and arguments.start_step:
        await_step(address, {target["pid"] for target in targets}, arguments.start_step, common.say)


def _finish(fetches: list[Fetch]) -> None:
    try:
        for fetch in fetches:
            fetch.start()
        importlib.import_module("profiler_daemon.merged.trace")  # While the jobs are being captured.
        for fetch in fetches:
            fetch.join()
    except KeyboardInterrupt:
        for fetch in fetches:
            if fetch.is_writing:  # A merge that has begun is finished, unless Ctrl-C comes again.
                with contextlib.suppress(KeyboardInterrupt):
                    fetch.join()
                    capturing.tell(fetch.outcome, print_path=True)
            elif fetch.stock_path:
                common.say(f"{fetch.outcome.label}: Kineto cannot be called off. It will write {fetch.stock_path}")
        raise
