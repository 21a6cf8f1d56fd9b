import argparse
import dataclasses
import json
import signal
from pathlib import Path

from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.cli import capturing, common, fleet_hosts
from profiler_daemon.files import check_writable
from profiler_daemon.fleet import manifest
from profiler_daemon.fleet.capture import Capture
from profiler_daemon.fleet.launch import Launcher
from profiler_daemon.records import Record
from profiler_daemon.units import MILLISECOND, SECOND

_CAPTURED = (".json", ".gz", ".parquet")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    fleet_hosts.add_hosts(parser)
    capturing.add_timing(parser)
    parser.add_argument("-o", "--output", metavar="DIR", required=True)
    parser.add_argument(
        "--format", choices=("trace", "parquet"), default="trace", help="parquet: only each rank's tables travel"
    )
    capturing.add_options(parser)
    parser.add_argument("--json", action="store_true", help="print what became of each host and rank as JSON")
    fleet_hosts.add_connection(parser)


def run(arguments: argparse.Namespace) -> int:
    request = capturing.timed_request(arguments)
    launcher = fleet_hosts.launcher(arguments)
    return capture_remote(arguments, request, launcher, tables=arguments.format == "parquet", with_manifest=True)


def capture_remote(
    arguments: argparse.Namespace,
    request: CaptureRequest,
    launcher: Launcher,
    *,
    tables: bool = False,
    with_manifest: bool = False,
) -> int:
    """`trace --pod` comes here too. Returns the exit status."""
    folder = Path(arguments.output)
    check_writable(folder / manifest.NAME)
    if any(path.name.endswith(_CAPTURED) for path in folder.iterdir()):
        common.say(f"warning: {folder} holds an earlier capture. Tools that open the folder will mix the two.")
    ask = fleet_hosts.first_message(arguments, launcher, arguments.gzip, tables)
    capture = Capture(launcher, ask, request, folder, arguments.fanout, common.say)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        capture.run()
    finally:
        found = manifest.describe(capture.sessions, launcher.job)
        if with_manifest and any(target["files"] for target in found["targets"]):
            manifest.write(found, folder)
    return _tell(arguments, request, found)


def _tell(arguments: argparse.Namespace, request: CaptureRequest, found: Record) -> int:
    targets, failed = found["targets"], [host for host in found["hosts"] if host["reason"]]
    silent = {host["host"] for host in failed}
    for target in targets:
        if target["file"] or target["host"] not in silent:
            outcome = Outcome(**{field.name: target[field.name] for field in dataclasses.fields(Outcome)})
            capturing.tell(outcome, print_path=False, host=target["host"])
    for host in failed:
        common.say(f"{host['host']}: {host['reason'].replace('_', ' ')}: {host['message']}")
    with_ranks = {target["host"] for target in targets}
    for host in found["hosts"]:
        if host["host"] not in with_ranks | silent:
            common.say(f"warning: {host['host']} gave no rank of its own. It leads to the same daemon as another host.")
        if abs(offset := host["clock_offset_ns"] or 0) - (host["clock_uncertainty_ns"] or 0) > 10 * MILLISECOND:
            side = "ahead of" if offset > 0 else "behind"
            common.say(f"warning: {host['host']}'s clock is {abs(offset) / SECOND:.3f} s {side} this one. Check NTP.")
    done = [target for target in targets if target["file"]]
    missed = [target for target in done if target["steps"] and target["missed_steps"]]
    if missed:
        common.say(f"warning: {len(missed)} of {len(done)} ranks missed the common steps. Their notes say why.")
    if request.steps and not request.names_a_step and any(target["kind"] == "stock" for target in done):
        common.say("warning: a stock job tells no one its step, so its ranks may differ. Give --step-multiple.")
    files = [file for target in done for file in target["files"]]
    if arguments.json:
        print(json.dumps(found, indent=2), flush=True)
    elif files:
        print("\n".join(files), flush=True)
        capturing.summarize_files(arguments, files)
    return 1 if not done else common.PARTLY_DONE if failed or missed or len(done) < len(targets) else 0
