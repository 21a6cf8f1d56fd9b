"""What `report` and `fleet report` share: the flags for the views, and showing them."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from profiler_daemon.cli import common
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import check_writable

if TYPE_CHECKING:
    from profiler_daemon.reports.model import Report


def add_last(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--last", metavar="D", type=common.duration, help="with --job: only this much before its end")


def add_views(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the steps and the findings as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write a page that works offline")


def check_page(arguments: argparse.Namespace) -> None:
    if page := arguments.html:
        if os.path.isfile(page) and os.path.getsize(page) and not page.lower().endswith((".html", ".htm")):
            raise ProfilerError(f"{page} would be lost. After --html, give a name for the page, such as report.html.")
        check_writable(page)


def show(report: "Report", arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    from profiler_daemon.reports import json_view, text

    if arguments.html:
        from profiler_daemon.reports.page import write_page

        write_page(report, arguments.html)
        common.say(f"Wrote {arguments.html}")
    sys.stdout.writelines(json_view.pieces(report) if arguments.json else [text.render(report), "\n"])
    return 3 if report.unread else 0
