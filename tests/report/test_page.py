"""The HTML report in Chromium. Every page that is opened must log no error and use no network."""

import html

import numpy as np
import pytest

from profiler_daemon.analysis.run import Run
from profiler_daemon.reports import results
from profiler_daemon.reports.model import Report
from profiler_daemon.reports.reading import make_report
from support.browser import (
    TIMEOUT_MS,
    await_text,
    chart,
    counter,
    drag,
    finding,
    in_chromium,
    ops_of,
    steps_of,
    throttled,
)
from support.replay import made_up_step, replay

HOSTILE = "</script><!--<script><img src=x onerror=alert(1)><a href='x'>&lt;%{x}$data\udc80"
AS_SHOWN = HOSTILE.replace("\udc80", "\ufffd")

pytestmark = in_chromium


def test_the_charts_hold_the_reports_values_and_a_finding_zooms_them(show):
    page = show(throttled())
    card = page.locator("article")
    for words in (
        "+50 ms",
        "steps 17-19: 80 ms, against 30 ms usually",
        "A quota",
        "It was throttled.",
        "Raise it.",
        "+2.0 ms Python GC · -2.0 ms unexplained",
    ):
        assert words in card.inner_text()
    assert page.inner_text("#notes li") == "Some were lost."

    on_cpu, quota, _ = chart(page, "steps", "data")
    assert (on_cpu["name"], on_cpu["y"]) == ("On CPU", [30] * 40)
    assert (quota["x"], quota["y"]) == (list(range(40)), [0] * 17 + [50] * 3 + [0] * 20)
    assert quota["marker"]["color"] in card.get_attribute("style")
    usual, slow = (page.locator("#steps .trace").nth(n).locator("path").nth(17).bounding_box() for n in (0, 1))
    assert slow["height"] / usual["height"] == pytest.approx(5 / 3, rel=0.05)
    assert slow["y"] + slow["height"] == pytest.approx(usual["y"], abs=1)
    assert [trace["y"][:2] for trace in chart(page, "counters", "data")] == [[n, 10 + n] for n in range(6)]
    assert chart(page, "counters", "data[0].x") == [0, 0.5, 1.35]
    assert chart(page, "counters", "layout.shapes.map(band => [band.x0, band.x1])") == [[0.51, 0.75]]

    card.click()
    assert chart(page, "steps", "data[0].x") == list(range(14, 23))
    assert chart(page, "counters", "layout.xaxis.range") == [0.42, 0.84]
    page.click("text=Show all steps")
    assert len(chart(page, "steps", "data[0].x")) == 40

    drag(page, "steps", 0.26, 0.49, "steps 10 to 19")
    assert page.is_visible("text=Show all steps")
    assert chart(page, "steps", "data[0].x") == list(range(10, 20))

    page.click("summary")
    page.get_by_label("c7 (B)").check()
    page.get_by_label("c0 (B)").uncheck()
    assert [trace["y"][0] for trace in chart(page, "counters", "data")] == [1, 2, 3, 4, 5, 7]
    assert page.locator(".labels b").last.inner_text() == "c7 (B)"


def test_names_stay_text(show):
    counters = [counter(HOSTILE, HOSTILE, np.zeros(1), np.ones(1))]
    ops = ops_of([HOSTILE], {HOSTILE: [1]})
    run = Run(HOSTILE, steps_of(on_cpu=[5]), step_source=HOSTILE, series=counters, ops=ops, notes=[HOSTILE])
    words = {"title": HOSTILE, "evidence": [HOSTILE], "advice": HOSTILE, "ops": [HOSTILE]}
    page = show(Report([run, Run("<b>%{x}&lt;", steps_of(on_cpu=[5]))], [finding(run, [0], HOSTILE, **words)]))
    places = "#source,h3,article li,article code,.advice,.headline,#notes li,option,#steps .caption,.labels b"
    for place in [*places.split(","), ".labels span", "legend", ".picker label", "th:nth-child(2)", "td"]:
        assert AS_SHOWN in page.locator(place).first.text_content(), place
    assert page.locator("#ranks .ytick").last.text_content() == "<b>%{x}&lt;"
    page.locator("#ranks .nsewdrag").hover(position={"x": 50, "y": 10}, force=True)
    assert AS_SHOWN in page.locator("#ranks .hovertext").text_content()
    assert page.locator("main img, main a, main script").count() == 0


def test_what_a_run_lacks_is_said(show):
    page = show(Report([Run("a", steps_of(on_cpu=[])), Run("b", steps_of(on_cpu=[5, 5]))], []))
    assert page.inner_text("article h3") == "Nothing stands out"
    assert page.locator(".empty:visible").count() == 3
    assert page.locator("#steps .chart:visible, #counters .chart:visible, table:visible").count() == 0
    page.locator("#ranks .nsewdrag").click(position={"x": 50, "y": 10}, force=True)
    page.wait_for_selector("#steps .chart")
    assert page.inner_text("option:checked") == "b"
    assert page.locator(".empty:visible").count() == 2
    assert chart(page, "steps", "data[0].y") == [5, 5]
    assert show(Report([Run("a", steps_of(on_cpu=[]))], [])).inner_text("article h3") == "No steps to judge"


def test_the_header_has_the_percentiles_without_the_warm_up(show):
    page = show(Report([Run("a", steps_of(on_cpu=[9e6, *range(1000, 101_000, 1000)]))], []))
    figures = dict(zip(*(page.locator(f"#figures {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
    times = {"Step p50": "50.0 ms", "p95": "95.0 ms", "p99": "99.0 ms", "Max": "100 ms"}
    assert figures == {"Steps": "101", **times, "Findings": "0"}
    assert "leave out 1 step" in page.inner_text("#summary .caption")


def test_backticks_become_code_and_what_is_between_them_stays_text(show):
    words = "Run `a <b>c</b>` or `d`, not ` this."
    run = Run("a", steps_of(on_cpu=[5]), notes=[words])
    page = show(Report([run], [finding(run, [0], title=words, evidence=[words], advice=words)]))
    for place in ("#notes li", "article h3", "article li", ".advice"):
        assert page.locator(f"{place} code").all_inner_texts() == ["a <b>c</b>", "d"]
        assert page.inner_text(place).endswith("Run a <b>c</b> or d, not ` this.")


def test_it_works_in_a_sandboxed_frame(browser, tmp_path):
    results.Report(throttled()).write_html(tmp_path / "a.html")
    source = html.escape((tmp_path / "a.html").read_text("utf-8"))
    frame = f'<iframe sandbox="allow-scripts" width="900" height="700" srcdoc="{source}"></iframe>'
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{frame}', "utf-8")
    with browser.new_page(offline=True) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(TIMEOUT_MS)
        page.goto((tmp_path / "notebook.html").as_uri())
        inside = page.frame_locator("iframe")
        inside.locator("main:not([aria-busy]) article button").dispatch_event("click")
        await_text(inside, "#view .stretch", "steps 14 to 22")
        assert not errors


def test_a_gpus_summary_and_its_strip(show, tmp_path):
    replay(
        tmp_path, made_up_step(), ranks=1, stall=lambda _, number: 200_000 * (number == 5), rename=lambda *_: AS_SHOWN
    )
    page = show(make_report([tmp_path / "rank0.json"]))
    said = page.inner_text("#device")
    assert "GPU waiting for the host 16%" in said and "Memcpy DtoH" in said and "onerror=alert(1)" in said
    strip = page.evaluate("Object.fromEntries(document.querySelector('#device .chart').data.map(t => [t.name, t.y]))")
    assert strip["Step"] == [1] * 11
    assert strip["GPU waiting for the host"][4] == pytest.approx(0.68, abs=0.02)
    assert not show(throttled()).is_visible("#device")
