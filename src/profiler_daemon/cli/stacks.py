import argparse
from concurrent.futures import ThreadPoolExecutor

from profiler_daemon.capture.local_snapshot import read_snapshot
from profiler_daemon.capture.snapshots import ask_snapshots
from profiler_daemon.cli import common, fleet_hosts, fleet_stacks, stacks_output, target_flags
from profiler_daemon.client.connection import NoDaemonError, service_path
from profiler_daemon.errors import ProfilerError
from profiler_daemon.records import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    target_flags.add(parser)
    stacks_output.add_json(parser)
    fleet_hosts.add_timeout(parser)
    common.add_socket(parser)


def run(arguments: argparse.Namespace) -> int:
    if launcher := target_flags.pod_launcher(arguments):
        return fleet_stacks.show_remote(arguments, launcher)
    address = service_path(arguments.socket)
    with ThreadPoolExecutor(32) as pool:
        if arguments.pid:
            answers = [pool.submit(_of_pid, address, pid) for pid in dict.fromkeys(arguments.pid)]
        else:
            answers = [pool.submit(ask_snapshots, address, arguments.job)]
        import profiler_daemon.reports.stacks_view  # noqa: F401  It is slow to load, so it loads meanwhile.

        found = [record for each in answers for record in each.result()]
    if not found:
        which = f' with the id "{arguments.job}"' if arguments.job else ""
        raise ProfilerError(
            f"no running job of yours{which} is attached. For one that has ended, see `jobs`. {common.HOW_TO_ATTACH}"
        )
    return stacks_output.show(found, arguments.json)


def _of_pid(address: str, pid: int) -> list[Record]:
    try:
        return ask_snapshots(address, pid=pid) or [read_snapshot(pid)]
    except NoDaemonError:
        return [read_snapshot(pid)]
