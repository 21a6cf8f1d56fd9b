"""A headless Chromium, the report's page in it, and small made-up reports to show there."""

import contextlib
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from profiler_daemon.analysis.op_times import OpTotals
from profiler_daemon.analysis.profile import Owner, Role, Series
from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.reports import results
from profiler_daemon.reports.model import Report
from support import needs_program

NAN = float("nan")
START = 7e12  # As in a real trace, long after its origin.
TIMEOUT_MS = 120_000

in_chromium = [pytest.mark.system, needs_program("chromium", "chromium")]


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def report_page(browser, path, width=1280, height=900):
    """The page once it is drawn. On leaving, it must have logged no error and asked for nothing but itself."""
    trouble, url = [], path.as_uri()
    with contextlib.closing(browser.new_page(viewport={"width": width, "height": height}, offline=True)) as page:
        page.set_default_timeout(TIMEOUT_MS)
        page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error.stack))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or trouble.append(request.url))
        page.goto(url)
        assert not trouble, trouble
        page.wait_for_selector("main:not([aria-busy])")
        yield page
        assert not trouble, trouble


@contextlib.contextmanager
def showing(browser, folder):
    """A function that opens a report's page. Leaving closes them all."""
    with contextlib.ExitStack() as pages:

        def show(report, **size):
            results.Report(report).write_html(folder / "report.html")
            assert (folder / "report.html").stat().st_size < 10_000_000
            return pages.enter_context(report_page(browser, folder / "report.html", **size))

        yield show


def await_text(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text, timeout=TIMEOUT_MS)


def chart(page, section, expression):
    return page.eval_on_selector(f"#{section} .chart", f"chart => chart.{expression}")


def column(page, number):
    return page.locator(f"#ops td:nth-child({number})").all_inner_texts()


def shown_range(page, section):
    return chart(page, section, "layout.xaxis.range")


def bands(page, section):
    return chart(page, section, "layout.shapes?.map(band => [band.x0, band.x1]) ?? []")


def point_at(page, section, share, down=0.5):
    """Moves the mouse to a share of the plot's width, and of its first track's height. Returns the place."""
    area = page.locator(f"#{section} .nsewdrag").first
    area.evaluate("area => area.scrollIntoView({block: 'center'})")
    box = area.bounding_box()
    place = box["x"] + share * box["width"], box["y"] + down * box["height"]
    page.mouse.move(*place)
    return place


def drag(page, section, start, end, shows):
    """Between two shares of the plot's width. Waits until the bar at the top has the words `shows`."""
    to = point_at(page, section, end)
    point_at(page, section, start)
    page.mouse.down()
    page.mouse.move(*to, steps=2)
    page.mouse.up()
    await_text(page, "#view .stretch", shows)


def double_click(page, section):
    page.mouse.dblclick(*point_at(page, section, 0.5))
    await_text(page, "#view .stretch", "All:")


def steps_of(**parts):
    parts = {name: np.array(values, float) for name, values in parts.items()}
    durs = sum(parts.values())
    return Steps(np.arange(len(durs)), START + np.cumsum(durs) - durs, durs, parts)


def ops_of(names, columns, estimates=()):
    return OpTotals(names, {key: np.array(values, float) for key, values in columns.items()}, set(estimates))


def counter(owner, title, times, values):
    return Series(Owner(Role.DEVICE, owner), "", title, "B", False, times, values)


def finding(run, steps, cause="cpu_throttling", **more):
    words = {"title": "A quota", "evidence": ["It was throttled."], "advice": "Raise it."}
    return Finding(run, cause, list(steps), 50_000, 80_000, 30_000, **words | more)


def throttled():
    steps = steps_of(cpu_throttling=[0] * 17 + [50_000] * 3 + [0] * 20, on_cpu=[30_000] * 40)
    counters = [counter("Job", f"c{n}", START + np.array([0, 5e5]), np.array([n, 10.0 + n])) for n in range(8)]
    columns = {"calls": [9, 100, 20], "dur": [900, 2e6, 30_000], "cycles": [100, NAN, 400], "instructions": [250, 7, 0]}
    ops = ops_of(["aten::mm", "aten::copy_", "relu"], columns, ["cycles"])
    run = Run("a.json", steps, series=counters, ops=ops, notes=["Some were lost."])
    return Report([run], [finding(run, [17, 18, 19], other_us={"python_gc": 2000}, remainder_us=-2000)])
