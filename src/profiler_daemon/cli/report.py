import argparse
import os
import sys

from profiler_daemon.cli import common
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import check_writable
from profiler_daemon.report import json_view as document
from profiler_daemon.report import text
from profiler_daemon.report.reading import make_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", metavar="FILE", nargs="+", help="a trace, a recording, a table of steps, or a folder of them"
    )
    parser.add_argument("--step", metavar="NAME", help="take the record_function ranges of this name as the steps")
    parser.add_argument("--json", action="store_true", help="print the steps and the findings as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write a page that works offline")


def run(arguments: argparse.Namespace) -> int:
    if page := arguments.html:
        if os.path.isfile(page) and os.path.getsize(page) and not page.lower().endswith((".html", ".htm")):
            raise ProfilerError(f"{page} would be lost. After --html, give a name for the page, such as report.html.")
        check_writable(page)
    report = make_report(arguments.files, arguments.step)
    if page:
        from profiler_daemon.report.page import write_page

        write_page(report, page)
        common.say(f"Wrote {page}")
    sys.stdout.writelines(document.pieces(report) if arguments.json else [text.render(report), "\n"])
    return 3 if report.unread else 0
