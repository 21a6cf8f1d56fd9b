"""What the fleet's commands share: the flags that name hosts and say how to reach them."""

import argparse
import os
import shlex

from profiler_daemon import records
from profiler_daemon.capture.request import DEFAULT_TIMEOUT
from profiler_daemon.cli import common
from profiler_daemon.errors import ProfilerError
from profiler_daemon.fleet import hosts, launch, messages
from profiler_daemon.fleet.gather import gather
from profiler_daemon.records import Record
from profiler_daemon.units import SECOND, format_duration


def add_hosts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", metavar="ID", help="a Slurm job id; with --hosts, also a torchrun run id")
    parser.add_argument(
        "--hosts", metavar="LIST", type=common.argument(hosts.parse), help="node[01-64],other or a file; through ssh"
    )


def add_timeout(parser: argparse.ArgumentParser) -> None:
    default = f"for each host (default: {format_duration(DEFAULT_TIMEOUT)})"
    parser.add_argument("--timeout", metavar="D", type=common.duration, default=DEFAULT_TIMEOUT, help=default)


def add_connection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fanout", metavar="N", type=common.positive, default=64, help="hosts to connect to at once (default: 64)"
    )
    parser.add_argument("--ssh-config", metavar="FILE", help="as ssh -F")
    parser.add_argument("--ssh-option", metavar="KEY=VALUE", action="append", default=[], help="as ssh -o; repeatable")
    parser.add_argument(
        "--remote-command",
        metavar="COMMAND",
        type=common.argument(shlex.split),
        help="how to run profiler-daemon on a host (default: with this Python's path, else from the PATH)",
    )
    common.add_socket(parser)


def launcher(arguments: argparse.Namespace) -> launch.Launcher:
    job, remote = arguments.job, arguments.remote_command
    if job is not None and not (job and job.isprintable()):
        arguments.parser.error("--job takes a job's id")
    if arguments.hosts:
        return launch.through_ssh(arguments.hosts, job, remote, arguments.ssh_config, arguments.ssh_option)
    if job is None:
        arguments.parser.error("give --job, --hosts, or both")
    if arguments.ssh_config or arguments.ssh_option:
        arguments.parser.error("--ssh-config and --ssh-option need --hosts")
    return launch.through_slurm(job, remote, arguments.timeout / SECOND)


def first_message(
    arguments: argparse.Namespace, job: str | None, gzip: bool = False, tables: bool = False
) -> messages.Ask:
    socket, default = (path and os.path.abspath(path) for path in (arguments.socket, records.chosen_socket()))
    return messages.Ask(job, socket, default, arguments.timeout, gzip, tables)


def ask_all(arguments: argparse.Namespace, question: messages.Question) -> tuple[list[Record], list[str]]:
    """What the hosts answered, and a line on each that did not, which has also been said."""
    chosen = launcher(arguments)
    answers = gather(chosen, first_message(arguments, chosen.job), question, arguments.fanout)
    failures = [f"{each.host}: {each.reason.replace('_', ' ')}: {each.message}" for each in answers if each.reason]
    if not (found := [record for each in answers for record in each.records]):
        raise ProfilerError("\n".join(failures))
    for line in failures:
        common.say(line)
    return found, failures
