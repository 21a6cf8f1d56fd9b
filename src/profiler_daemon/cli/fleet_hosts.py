"""What the fleet's commands share: the flags that name hosts and say how to reach them."""

import argparse
import os

from profiler_daemon import records
from profiler_daemon.capture.request import DEFAULT_TIMEOUT
from profiler_daemon.cli import common, pod_flags
from profiler_daemon.errors import ProfilerError
from profiler_daemon.fleet import hosts, kubectl, messages
from profiler_daemon.fleet.gather import gather
from profiler_daemon.fleet.launch import DEFAULT_FANOUT, Launcher
from profiler_daemon.fleet.one_job import join_records
from profiler_daemon.fleet.slurm import through_slurm
from profiler_daemon.fleet.ssh import through_ssh
from profiler_daemon.records import Record
from profiler_daemon.units import SECOND, format_duration


def add_hosts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", metavar="ID", help="a Slurm job id; with --hosts or --pods, any job's id")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--hosts", metavar="LIST", type=common.argument(hosts.parse), help="node[01-64],other or a file; through ssh"
    )
    where.add_argument(
        "--pods",
        metavar="SELECTOR",
        type=common.argument(kubectl.parse_selector),
        help="labels, such as job-name=train; through kubectl",
    )


def add_timeout(parser: argparse.ArgumentParser) -> None:
    default = f"for each host or pod (default: {format_duration(DEFAULT_TIMEOUT)})"
    parser.add_argument("--timeout", metavar="D", type=common.duration, default=DEFAULT_TIMEOUT, help=default)


def add_connection(parser: argparse.ArgumentParser) -> None:
    at_once = f"hosts to connect to at once (default: {DEFAULT_FANOUT})"
    parser.add_argument("--fanout", metavar="N", type=common.positive, default=DEFAULT_FANOUT, help=at_once)
    parser.add_argument("--ssh-config", metavar="FILE", help="as ssh -F")
    parser.add_argument("--ssh-option", metavar="KEY=VALUE", action="append", default=[], help="as ssh -o; repeatable")
    pod_flags.add(parser)
    common.add_socket(parser)


def launcher(arguments: argparse.Namespace) -> Launcher:
    job, remote = arguments.job, arguments.remote_command
    if job is not None and not (job and job.isprintable()):
        arguments.parser.error("--job takes a job's id")
    if not arguments.hosts and (arguments.ssh_config or arguments.ssh_option):
        arguments.parser.error("--ssh-config and --ssh-option need --hosts")
    if arguments.pods:
        return pod_flags.kubectl(arguments).into_selected(arguments.pods, job)
    pod_flags.refuse(arguments, "--pods")
    if arguments.hosts:
        return through_ssh(arguments.hosts, job, remote, arguments.ssh_config, arguments.ssh_option)
    if job is None:
        arguments.parser.error("give --job, --hosts, or both. In Kubernetes, give --pods")
    return through_slurm(job, remote, arguments.timeout / SECOND)


def first_message(
    arguments: argparse.Namespace, chosen: Launcher, gzip: bool = False, tables: bool = False
) -> messages.Ask:
    """Hosts of one cluster are set up alike, but a pod's paths have nothing to do with this machine's."""
    socket, default = (path and os.path.abspath(path) for path in (arguments.socket, records.chosen_socket()))
    return messages.Ask(chosen.job, socket, None if chosen.has_pods else default, arguments.timeout, gzip, tables)


def ask_all(
    arguments: argparse.Namespace, chosen: Launcher, question: messages.Question
) -> tuple[list[Record], list[str]]:
    """What the hosts answered, and a line on each that did not, which has also been said."""
    answers = gather(chosen, first_message(arguments, chosen), question, arguments.fanout)
    failures = [f"{each.host}: {each.reason.replace('_', ' ')}: {each.message}" for each in answers if each.reason]
    if not (found := [record for each in answers for record in each.records]):
        raise ProfilerError("\n".join(failures))
    for line in failures:
        common.say(line)
    join_records(found, chosen.group)
    return found, failures
