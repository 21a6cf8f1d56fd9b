"""A report or a comparison as one HTML file that works offline."""

import base64
import functools
import hashlib
import importlib.util
import re
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from string import Template

import msgspec

from profiler_daemon.errors import ProfilerError
from profiler_daemon.reports.compare.model import Outcome
from profiler_daemon.reports.model import Report
from profiler_daemon.reports.page.compare import compare_content
from profiler_daemon.reports.page.content import content
from profiler_daemon.reports.page.shrink import Json

_MOST_BYTES = 9_500_000
_SCRIPTS = (
    "common.js",
    "stretch.js",
    "keys.js",
    "names.js",
    "view.js",
    "view_bar.js",
    "marks.js",
    "header.js",
    "findings.js",
    "ranks.js",
    "steps.js",
    "device.js",
    "flame_boxes.js",
    "flame.js",
    "picker.js",
    "counters.js",
    "counter_values.js",
    "ops.js",
    "main.js",
)
_COMPARE_SCRIPTS = ("common.js", "keys.js", "names.js", "flame_boxes.js", "compare.js")


def report_page(report: Report) -> bytes:
    return _page("Step time report", "report.html", _SCRIPTS, functools.partial(content, report))


def comparison_page(outcome: Outcome) -> bytes:
    return _page(
        "Comparison of two runs", "compare.html", _COMPARE_SCRIPTS, functools.partial(compare_content, outcome)
    )


def _page(title: str, body: str, script_names: Sequence[str], make_content: Callable[[float], Json]) -> bytes:
    """`make_content` is given a scale, which is halved until the page is small enough."""
    scripts = {"plotly": _plotly(), "script": "\n".join(map(_asset, script_names))}
    fixed = {
        **scripts,
        "title": title,
        "body": _asset(body),
        "style": _asset("page.css"),
        "hashes": " ".join(map(_hash, scripts.values())),
    }
    template = Template(_asset("page.html"))
    for halvings in range(12):
        # Without a "<", no name can end the script element or open a comment in it.
        data = msgspec.json.encode(make_content(0.5**halvings)).decode().replace("<", "\\u003c")
        page = template.substitute(fixed, data=data).encode()
        if len(page) <= _MOST_BYTES:
            break
    return page


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _plotly() -> str:
    """plotly.js, found without importing plotly's Python."""
    spec = importlib.util.find_spec("plotly")
    script = Path(spec.origin).with_name("package_data") / "plotly.min.js" if spec and spec.origin else None
    if script is None or not script.is_file():
        raise ProfilerError("cannot draw the page: plotly.js is not installed. Run `pip install plotly`.")
    return re.sub(r"<(?=/script|!--)", r"\\x3c", script.read_text("utf-8"), flags=re.IGNORECASE)


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
