import argparse

from profiler_daemon import api, units
from profiler_daemon.cli import common, reporting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "a trace, a recording, a table of steps, a Flight Recorder's dump, or a folder of them"
    parser.add_argument("files", metavar="FILE", nargs="*", help=kinds)
    parser.add_argument("--job", metavar="ID", help="in place of files: a job in the daemon's journal. See `jobs`")
    reporting.add_last(parser)
    reporting.add_step(parser)
    reporting.add_views(parser)
    common.add_socket(parser)


def run(arguments: argparse.Namespace) -> int:
    if bool(arguments.files) == (arguments.job is not None):
        arguments.parser.error("give either files or --job")
    if arguments.last if arguments.files else arguments.step:
        arguments.parser.error("--last goes with --job, and --step with files")
    reporting.check_page(arguments)
    last = arguments.last and units.format_duration(arguments.last)
    found = api.report(*arguments.files, job=arguments.job, last=last, step=arguments.step, socket=arguments.socket)
    return reporting.show(found, arguments)
