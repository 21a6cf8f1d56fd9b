import argparse
import contextlib
import datetime
import io
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

import msgpack

from profiler_daemon.capture.deliver import deliver
from profiler_daemon.cli import common
from profiler_daemon.cli.page import Page
from profiler_daemon.client.connection import COMMAND_PATIENCE, Connection, service_path
from profiler_daemon.errors import ProfilerError, describe, warn
from profiler_daemon.files import Handed, read_blocks, write_whole
from profiler_daemon.records import Record
from profiler_daemon.units import KIB, SECOND


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="what the rules have saved of your jobs and of the host")
    listing.add_argument("--json", action="store_true", help="print the same as JSON")
    get = actions.add_parser("get", help="write one's history and merged trace into a folder")
    get.add_argument("id", metavar="ID")
    get.add_argument("-o", "--output", metavar="DIR", required=True)
    for each in (parser, listing, get):
        common.add_socket(each)


def run(arguments: argparse.Namespace) -> None:
    with contextlib.closing(Connection(service_path(arguments.socket), COMMAND_PATIENCE)) as connection:
        connection.send({"type": "captures", "id": getattr(arguments, "id", None)})
        found = list(_answers(connection))
        saved = [{key: each[key] for key in each if key != "type"} for each in found if each["type"] == "saved"]
        if arguments.action == "get":
            parts = {each["part"]: connection.take_descriptor() for each in found if each["type"] == "capture"}
            try:
                _get(saved[0], parts, Path(arguments.output))
            finally:
                for fd in parts.values():
                    os.close(fd)
        elif arguments.json:
            print(json.dumps({"captures": saved}, indent=2))
        else:
            _list(saved)


def _answers(connection: Connection) -> Iterator[Record]:
    while (record := connection.receive(COMMAND_PATIENCE))["type"] != "end":
        yield record


def _list(saved: list[Record]) -> None:
    if not saved:
        common.say("Nothing is saved. The rules are under `triggers` in the daemon's config.")
        return
    page = Page()
    for each in saved:
        when = datetime.datetime.fromtimestamp(each["time"] // SECOND)
        rank = "" if each["rank"] is None else f" rank {each['rank']}"
        who = (
            "the host"
            if each["pid"] is None
            else f"{each['name']} {each['pid']}{rank} of {common.user_name(each['uid'])}"
        )
        holds = "history and a trace" if "recording" in each["parts"] else "history"
        page.line((each["id"], "bold"), (f"  {each['rule']}  {who}", ""))
        holds = f"stacks and {holds}" if "stacks" in each["parts"] else holds
        page.paragraph(f"At {when}, {each['why']}. It holds {holds}, in {each['bytes'] / KIB:,.0f} KB.", ("    ", ""))
        if verdict := each.get("verdict"):
            page.paragraph(verdict, ("    ", ""))
    page.show()


def _get_stacks(fd: int, stem: Path) -> None:
    from profiler_daemon.hangs.model import from_record
    from profiler_daemon.reports.stacks_view import StacksView

    found = msgpack.Unpacker(io.BytesIO(b"".join(read_blocks(fd))))
    view = StacksView([from_record(each) for each in found if each["type"] == "snapshot"])
    for ending, text in (("txt", view.as_text()), ("json", json.dumps(view.as_json()))):
        with write_whole(f"{stem}.{ending}") as file:
            file.write(f"{text}\n".encode())
        print(f"{stem}.{ending}")


def _get(saved: Record, parts: dict[str, int], folder: Path) -> None:
    name, pid, rank = os.path.basename(saved["id"]), saved["pid"], saved["rank"]
    for note in saved["notes"]:
        warn(note)
    if "stacks" in parts:
        _get_stacks(parts["stacks"], folder / f"{name}.stacks")
    if "history" not in parts:
        return
    with write_whole(folder / f"{name}.msgpack") as file:
        file.writelines(read_blocks(parts["history"]))
    print(folder / f"{name}.msgpack")
    try:
        # Not named .json, which Holistic Trace Analysis would take for a rank's trace.
        deliver(read_blocks(parts["history"]), None, pid, folder / f"{name}.history.trace", rank)
        print(folder / f"{name}.history.trace")
    except ProfilerError as error:
        warn(f"its history cannot be drawn: {describe(error)}")
    if "recording" in parts:
        blocks = itertools.chain.from_iterable(
            read_blocks(parts[part]) for part in ("recording", "records") if part in parts
        )
        trace = Handed("the saved trace", parts["trace"]) if "trace" in parts else None
        for warning in deliver(blocks, trace, pid, folder / f"{name}.pt.trace.json", rank):
            warn(warning)
        print(folder / f"{name}.pt.trace.json")
