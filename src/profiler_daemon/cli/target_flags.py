"""What `trace` and `stacks` share: the flags that say which processes are meant."""

import argparse

from profiler_daemon.cli import common, pod_flags
from profiler_daemon.fleet import kubectl
from profiler_daemon.fleet.launch import DEFAULT_FANOUT, Launcher


def add(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--pid", type=common.pid, nargs="+", action="extend", help="a launcher's means its ranks")
    which.add_argument("--job", metavar="ID", help="a Slurm job id, a torchrun run id, or another that `jobs` lists")
    which.add_argument("--all", action="store_true", help="all jobs that you may see")
    which.add_argument(
        "--pod",
        metavar="NAMESPACE/NAME",
        type=common.argument(kubectl.parse_pod),
        nargs="+",
        action="extend",
        help="the jobs in a pod, through kubectl",
    )
    pod_flags.add(parser)
    parser.set_defaults(fanout=DEFAULT_FANOUT)


def pod_launcher(arguments: argparse.Namespace) -> Launcher | None:
    """None if the processes are on this host."""
    if arguments.pod:
        return pod_flags.kubectl(arguments).into_pods(arguments.pod, None)
    pod_flags.refuse(arguments, "--pod")
    if arguments.remote_command:
        arguments.parser.error("--remote-command needs --pod")
    return None
