"""What `report`, `fleet report` and `compare` share: the flags for the views, and showing them."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from profiler_daemon.cli import common
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import check_writable

if TYPE_CHECKING:
    from profiler_daemon.reports.results import Result


def add_last(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--last", metavar="D", type=common.duration, help="with --job: only this much before its end")


def add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", metavar="NAME", help="take the record_function ranges of this name as the steps")


def add_views(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--html", metavar="FILE", help="also write a page that works offline")


def check_page(arguments: argparse.Namespace) -> None:
    if page := arguments.html:
        if os.path.isfile(page) and os.path.getsize(page) and not page.lower().endswith((".html", ".htm")):
            raise ProfilerError(f"{page} would be lost. After --html, give a name for the page, such as report.html.")
        check_writable(page)


def show(result: "Result", arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    if arguments.html:
        result.write_html(arguments.html)
        common.say(f"Wrote {arguments.html}")
    sys.stdout.writelines(result.json_pieces() if arguments.json else [str(result), "\n"])
    return common.PARTLY_DONE if result.unread else 0
