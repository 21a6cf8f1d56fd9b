import argparse
import datetime
import json
import os

import msgspec

from profiler_daemon.capture.snapshots import ask_journal
from profiler_daemon.cli import common
from profiler_daemon.client.connection import service_path
from profiler_daemon.errors import printable, warn
from profiler_daemon.journal.chunks import Rank
from profiler_daemon.journal.jobs import ended_record, first_to_fail, how_it_ended
from profiler_daemon.pods import Pod
from profiler_daemon.records import Record
from profiler_daemon.units import SECOND, long_duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the same as JSON")
    common.add_socket(parser)


def run(arguments: argparse.Namespace) -> None:
    by_job: dict[tuple[int | str, str], list[Rank]] = {}
    for record in ask_journal(service_path(arguments.socket)):
        if record["type"] == "rank":
            rank = msgspec.convert(record, Rank)
            by_job.setdefault((rank.pod.namespace if rank.pod else rank.uid, rank.job), []).append(rank)
        elif record["type"] == "unavailable":
            warn(f"the journal is behind: {record['reason']}")
    jobs = sorted(by_job.values(), key=_started)
    if arguments.json:
        print(json.dumps({"jobs": list(map(_as_json, jobs))}, indent=2))
    elif not jobs:
        common.say(f"The journal holds no job of yours. {common.HOW_TO_ATTACH}")
    else:
        rows = [("JOB", "STARTED", "LASTED", "STEPS", "PIDS", "STATE"), *map(_as_row, jobs)]
        if any(map(_pods, jobs)):
            rows = [
                (*row[:-1], pods, row[-1]) for row, pods in zip(rows, ["PODS", *map(_pods_in_brief, jobs)], strict=True)
            ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip())


def _started(ranks: list[Rank]) -> int:
    return min(each.started for each in ranks)


def _start(ranks: list[Rank]) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(_started(ranks) // SECOND).astimezone()


def _pods(ranks: list[Rank]) -> list[Pod]:
    return sorted({each.pod for each in ranks if each.pod}, key=str)


def _pods_in_brief(ranks: list[Rank]) -> str:
    pods = _pods(ranks)
    return (
        printable(f"{pods[0].with_container}, on {pods[0].node}") + f" +{len(pods) - 1:,}" * (len(pods) > 1)
        if pods
        else ""
    )


def _as_json(ranks: list[Rank]) -> Record:
    last = first_to_fail(ranks)
    found = {"job": ranks[0].job, "steps": max(each.steps for each in ranks), "ended": last and ended_record(last)}
    found |= {"pods": msgspec.to_builtins(pods)} if (pods := _pods(ranks)) else {}
    return found | {"started": _start(ranks).isoformat(), "uid": ranks[0].uid, "pids": [each.pid for each in ranks]}


def _as_row(ranks: list[Rank]) -> tuple[str, ...]:
    last, uid = first_to_fail(ranks), ranks[0].uid
    return (
        printable(ranks[0].job) + f" (of {common.user_name(uid)})" * (uid != os.geteuid() and not ranks[0].pod),
        f"{_start(ranks):%Y-%m-%d %H:%M}",
        long_duration(max(each.last for each in ranks) - _started(ranks)),
        f"{max(each.steps for each in ranks):,}",
        str(min(each.pid for each in ranks)) + f" +{len(ranks) - 1:,}" * (len(ranks) > 1),
        how_it_ended(last.ended) if last and last.ended else "running",
    )
