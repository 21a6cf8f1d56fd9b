"""What `trace`, `fleet trace` and `run` share: the profiler's flags, and printing each process's outcome."""

import argparse
import sys
from collections.abc import Iterable

from profiler_daemon import jobs
from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.capture.request import DEFAULT_DURATION, DEFAULT_TIMEOUT, DURATION, TIMEOUT, Bounds, CaptureRequest
from profiler_daemon.cli import common
from profiler_daemon.errors import describe
from profiler_daemon.units import format_duration

_HELP = ("ops' input shapes", "every Python call, which is slow", "allocations", "FLOP estimates", "module names")


def add_timing(parser: argparse.ArgumentParser) -> None:
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--duration", metavar="D", type=common.duration, help=f"default: {format_duration(DEFAULT_DURATION)}"
    )
    length.add_argument("--steps", metavar="N", type=common.positive)
    when = parser.add_mutually_exclusive_group()
    when.add_argument("--start-at", metavar="TIME", type=common.moment, help="ISO 8601, or +10s")
    when.add_argument("--start-step", metavar="N", type=common.whole, help="the job's first step is 0")
    when.add_argument("--step-multiple", metavar="N", type=common.positive, help="start at the next multiple of N")
    parser.add_argument(
        "--timeout",
        metavar="D",
        type=common.duration,
        default=DEFAULT_TIMEOUT,
        help=f"default: {format_duration(DEFAULT_TIMEOUT)}",
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--events", metavar="A,B", type=common.events, help="`perf list` names")
    parser.add_argument(
        "--activities",
        metavar="A,B",
        type=common.argument(jobs.parse_activities),
        default=[],
        help=f"{', '.join(jobs.ACTIVITIES)}, or Kineto's activity types (default: all that the job uses)",
    )
    for option, what in zip(jobs.OPTIONS, _HELP, strict=True):
        parser.add_argument(f"--{option.replace('_', '-')}", action="store_true", help=f"record {what}")
    rate = f"samples of Python's stacks a second, or 0 for none (default: {jobs.STACK_RATE})"
    parser.add_argument("--stack-rate", metavar="N", type=common.whole, default=jobs.STACK_RATE, help=rate)
    parser.add_argument("--gzip", action="store_true", help="compress the traces")
    parser.add_argument("--no-report", action="store_true", help="do not end with the summary of `report`")


def request(arguments: argparse.Namespace, **timing: int | None) -> CaptureRequest:
    """From the flags of `add_options`."""
    options = [option for option in jobs.OPTIONS if getattr(arguments, option)]
    if arguments.stack_rate > jobs.MOST_STACK_RATE:
        arguments.parser.error(f"--stack-rate takes at most {jobs.MOST_STACK_RATE}")
    return CaptureRequest.from_record(
        timing
        | {
            "stack_rate": arguments.stack_rate,
            "events": arguments.events,
            "activities": arguments.activities,
            "options": options,
        }
    )


def timed_request(arguments: argparse.Namespace) -> CaptureRequest:
    """From the flags of `add_timing` too."""
    keys = ("duration", "steps", "start_at", "start_step", "step_multiple", "timeout")
    asked = request(arguments, **{key: getattr(arguments, key) for key in keys})
    if not DURATION.includes(asked.duration) or not TIMEOUT.includes(asked.timeout):
        arguments.parser.error(f"--duration takes {describe_range(DURATION)}, and --timeout {describe_range(TIMEOUT)}")
    return asked


def describe_range(bounds: Bounds) -> str:
    return f"from {format_duration(bounds.least)} to {format_duration(bounds.most)}"


def tell(outcome: Outcome, print_path: bool, host: str = "") -> None:
    label = f"{host}: {outcome.label}" if host else outcome.label
    for note in outcome.notes:
        common.say(f"{label}: {note}")
    if outcome.file is None:
        common.say(f"{label}: {str(outcome.reason).replace('_', ' ')}: {outcome.message}")
        return
    if outcome.pause_ms is not None:
        common.say(f"{label}: done. The job paused for {outcome.pause_ms:.0f} ms.")
    if print_path:
        common.write(sys.stdout, f"{outcome.file}\n")


def summarize(arguments: argparse.Namespace, outcomes: Iterable[Outcome]) -> None:
    summarize_files(arguments, [outcome.file for outcome in outcomes if outcome.file])


def summarize_files(arguments: argparse.Namespace, files: list[str]) -> None:
    """On stderr, since stdout holds the files' names or is the job's. The files matter more, so it never raises."""
    if arguments.no_report or not files:
        return
    from profiler_daemon.reports import text
    from profiler_daemon.reports.reading import make_report

    try:
        common.say(f"\n{text.render(make_report(files))}")
    except Exception as error:
        common.say(f"There is no summary: {describe(error)}")
