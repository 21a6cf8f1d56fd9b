"""The flags that say how to reach pods, for every command that takes --pod or --pods."""

import argparse
import shlex

from profiler_daemon.cli import common
from profiler_daemon.fleet.kubectl import Kubectl
from profiler_daemon.units import SECOND


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--namespace", metavar="NAME", help="of the pods (default: the context's)")
    parser.add_argument("--context", metavar="NAME", help="of your kubeconfig (default: the current one)")
    parser.add_argument("--container", metavar="NAME", help="the job's (default: the one with the daemon's socket)")
    parser.add_argument(
        "--remote-command",
        metavar="COMMAND",
        type=common.argument(shlex.split),
        help="how to run profiler-daemon there (default: with this Python's path, from the PATH, or with python3)",
    )


def refuse(arguments: argparse.Namespace, needed: str) -> None:
    """For a command that names no pod."""
    if arguments.namespace or arguments.context or arguments.container:
        arguments.parser.error(f"--namespace, --context and --container need {needed}")


def kubectl(arguments: argparse.Namespace) -> Kubectl:
    seconds = arguments.timeout / SECOND
    return Kubectl(arguments.context, arguments.namespace, arguments.container, arguments.remote_command, seconds)
