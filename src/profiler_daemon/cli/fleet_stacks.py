import argparse

from profiler_daemon.cli import fleet_hosts, stacks
from profiler_daemon.fleet import messages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    fleet_hosts.add_hosts(parser)
    parser.add_argument("--json", action="store_true", help="print the findings and the groups of stacks as JSON")
    fleet_hosts.add_timeout(parser)
    fleet_hosts.add_connection(parser)


def run(arguments: argparse.Namespace) -> int:
    found, failures = fleet_hosts.ask_all(arguments, messages.Question("stacks"))
    return stacks.show(found, arguments.json) or 3 * bool(failures)
