import argparse

from profiler_daemon.cli import fleet_hosts, reporting
from profiler_daemon.fleet import messages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    fleet_hosts.add_hosts(parser)
    reporting.add_last(parser)
    reporting.add_views(parser)
    fleet_hosts.add_timeout(parser)
    fleet_hosts.add_connection(parser)


def run(arguments: argparse.Namespace) -> int:
    from profiler_daemon.reports.reading import report_journal
    from profiler_daemon.reports.results import Report

    if arguments.job is None and not arguments.pods:
        arguments.parser.error("give --job, or --pods")
    reporting.check_page(arguments)
    question = messages.Question("journal", arguments.last)
    found, failures = fleet_hosts.ask_all(arguments, fleet_hosts.launcher(arguments), question)
    report = report_journal(found, arguments.last)
    report.unread = failures
    return reporting.show(Report(report), arguments)
