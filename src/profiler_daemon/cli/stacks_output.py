"""Printing snapshots, for `stacks` and `fleet stacks`."""

import argparse
import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from profiler_daemon.cli import common
from profiler_daemon.errors import ProfilerError, printable
from profiler_daemon.fleet.gather import POD_KEY
from profiler_daemon.records import Record

if TYPE_CHECKING:
    from profiler_daemon.hangs.model import Snapshot

_MOST_LISTED = 8


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings and the groups of stacks as JSON")


def show(found: Sequence[Record], as_json: bool) -> int:
    """Returns the exit status."""
    from profiler_daemon.hangs.model import from_record
    from profiler_daemon.reports.stacks_view import StacksView

    snapshots = list(map(from_record, found))
    pods = {each["key"]: each[POD_KEY] for each in found if POD_KEY in each}
    if not (read := sum(bool(each.processes) for each in snapshots)):
        whose = [(f"{pods[each.key]}: {each.label}" if pods else each.label, each.trouble) for each in snapshots[:20]]
        raise ProfilerError("\n".join(f"{label} has no stacks: {trouble}" for label, trouble in whose))
    if not pods:
        view = StacksView(snapshots)
        print(json.dumps(view.as_json()) if as_json else view.as_text())
    else:
        _show_pods(snapshots, pods, as_json)
    return 0 if read == len(snapshots) else common.PARTLY_DONE


def _show_pods(snapshots: Iterable["Snapshot"], pods: dict[str, str], as_json: bool) -> None:
    """Processes with no rank are shown pod by pod, since each may be pid 1."""
    from profiler_daemon.reports.stacks_view import StacksView

    sections: dict[str, list[Snapshot]] = {}
    for each in snapshots:
        sections.setdefault(pods[each.key] if each.rank is None else "", []).append(each)
    whole: Record = {"findings": [], "groups": [], "notes": []}
    texts = []
    for pod, members in sorted(sections.items()):
        view = StacksView(members)
        part, of_rank = view.as_json(), {(each.job, each.rank): pods[each.key] for each in members}
        for thread in (thread for group in part["groups"] for thread in group["threads"]):
            thread["pod"] = of_rank[thread["job"], thread["rank"]]
        whole = {key: whole[key] + part[key] for key in whole}
        heading = [f"Pod {pod}:"] if pod else _where_ranks_are(members, pods, part["findings"])
        texts.append("\n".join([*map(printable, heading), view.as_text()]))
    print(json.dumps(whole) if as_json else "\n\n".join(texts))


def _where_ranks_are(ranks: list["Snapshot"], pods: dict[str, str], findings: list[Record]) -> list[str]:
    """Of a large job, only those that the others wait for."""
    awaited = {rank for each in findings for rank in each.get("ranks", ())}
    listed = ranks if len(ranks) <= _MOST_LISTED else [each for each in ranks if each.rank in awaited]
    listed = sorted(listed, key=lambda each: (each.job or "", each.rank))[:_MOST_LISTED]
    return [*(f"{each.label} is in pod {pods[each.key]}, on {each.host}" for each in listed), *[""] * bool(listed)]
