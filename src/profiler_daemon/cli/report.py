import argparse

from profiler_daemon.cli import common, reporting
from profiler_daemon.errors import ProfilerError
from profiler_daemon.reports.model import Report
from profiler_daemon.reports.reading import make_report, report_journal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "a trace, a recording, a table of steps, a Flight Recorder's dump, or a folder of them"
    parser.add_argument("files", metavar="FILE", nargs="*", help=kinds)
    parser.add_argument("--job", metavar="ID", help="in place of files: a job in the daemon's journal. See `jobs`")
    reporting.add_last(parser)
    parser.add_argument("--step", metavar="NAME", help="take the record_function ranges of this name as the steps")
    reporting.add_views(parser)
    common.add_socket(parser)


def run(arguments: argparse.Namespace) -> int:
    if bool(arguments.files) == (arguments.job is not None):
        arguments.parser.error("give either files or --job")
    if arguments.last if arguments.files else arguments.step:
        arguments.parser.error("--last goes with --job, and --step with files")
    reporting.check_page(arguments)
    report = make_report(arguments.files, arguments.step) if arguments.files else _of_job(arguments)
    return reporting.show(report, arguments)


def _of_job(arguments: argparse.Namespace) -> Report:
    from profiler_daemon.capture.snapshots import ask_journal, ask_snapshots
    from profiler_daemon.client.connection import service_path

    address = service_path(arguments.socket)
    found = ask_journal(address, arguments.job[:200], arguments.last)
    if not (ranks := [each for each in found if each["type"] == "rank"]):
        raise ProfilerError(
            f'the journal holds no job of yours with the id "{arguments.job}". See `profiler-daemon jobs`.'
        )
    if not all(each["ended"] for each in ranks):
        found += ask_snapshots(address, arguments.job)
    return report_journal(found, arguments.last)
