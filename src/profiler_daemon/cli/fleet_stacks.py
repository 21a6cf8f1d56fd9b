import argparse

from profiler_daemon.cli import common, fleet_hosts, stacks_output
from profiler_daemon.fleet import messages
from profiler_daemon.fleet.launch import Launcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    fleet_hosts.add_hosts(parser)
    stacks_output.add_json(parser)
    fleet_hosts.add_timeout(parser)
    fleet_hosts.add_connection(parser)


def run(arguments: argparse.Namespace) -> int:
    return show_remote(arguments, fleet_hosts.launcher(arguments))


def show_remote(arguments: argparse.Namespace, launcher: Launcher) -> int:
    """`stacks --pod` comes here too. Returns the exit status."""
    found, failures = fleet_hosts.ask_all(arguments, launcher, messages.Question("stacks"))
    return stacks_output.show(found, arguments.json) or (common.PARTLY_DONE if failures else 0)
