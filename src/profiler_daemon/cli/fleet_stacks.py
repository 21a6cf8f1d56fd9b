import argparse

from profiler_daemon.cli import fleet_hosts, stacks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    fleet_hosts.add_hosts(parser)
    parser.add_argument("--json", action="store_true", help="print the findings and the groups of stacks as JSON")
    fleet_hosts.add_timeout(parser)
    fleet_hosts.add_connection(parser)


def run(arguments: argparse.Namespace) -> int:
    return stacks.show_remote(arguments, fleet_hosts.launcher(arguments))
