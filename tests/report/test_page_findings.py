"""Choosing a finding on the page."""

import numpy as np

from profiler_daemon.analysis.run import Run
from profiler_daemon.causes import CAUSES
from profiler_daemon.reports.model import Report
from support.browser import (
    bands,
    chart,
    counter,
    finding,
    in_chromium,
    steps_of,
)

pytestmark = in_chromium


def extra(steps, us, count=60):
    return us * np.isin(np.arange(count), steps)


def bar(page, title):
    return chart(page, "steps", f"data.find(part => part.name == {title!r})")


def test_only_the_chosen_findings_steps_are_marked_in_the_colour_of_its_part(show):
    steps = steps_of(
        on_cpu=[30_000] * 60,
        dataloader_wait=[9000] * 60,
        disk_io=extra([10, 11, 20], 50_000),
        python_gc=extra([10, 11, 20], 40_000),
        blocked=1000 + extra([40], 30_000),
    )
    run = Run("a", steps, series=[counter("GPU 0", "c", steps.starts, np.ones(60))])
    findings = [finding(run, [10, 11, 20], cause) for cause in ("disk_io", "python_gc")]
    findings += [finding(run, [40], "unexplained"), finding(run, range(60), "dataloader_wait")]
    findings[-1].usual_us = None
    page = show(Report([run], findings))
    both = [[9.5, 11.5], [19.5, 20.5]]
    assert bands(page, "steps") == both

    for place, (found, marked) in enumerate(zip(findings, [both, both, [[39.5, 40.5]], [[-0.5, 59.5]]], strict=True)):
        card = page.locator("article").nth(place)
        card.locator("button").click()
        assert page.locator("article.chosen").count() == 1 and "chosen" in card.get_attribute("class")
        assert bands(page, "steps") == marked and len(bands(page, "counters")) == len(marked)
        part = bar(page, CAUSES[found.cause].title)
        assert part["marker"]["color"] in card.get_attribute("style")
        for section in ("steps", "counters"):
            assert {each["fillcolor"] for each in chart(page, section, "layout.shapes")} == {part["marker"]["color"]}
        solid = [
            (each["name"], step)
            for each in chart(page, "steps", "data.slice(0, -1)")
            for step, opacity in zip(each["x"], each["marker"]["opacity"], strict=True)
            if opacity == 1
        ]
        assert solid == [(part["name"], step) for step in found.steps]

    assert (bar(page, "Unexplained")["y"][40], bar(page, "Blocked otherwise")["y"][40]) == (30, 1)
    page.click("#view .reset")
    assert (page.locator("article.chosen").count(), bands(page, "steps")) == (0, both)


def test_each_of_many_findings_can_be_reached(show):
    run = Run("a", steps_of(on_cpu=[30_000] * 400, disk_io=extra(range(2, 400, 3), 50_000, 400)))
    page = show(Report([run], [finding(run, [step], "disk_io", title=f"At {step}") for step in range(2, 362, 3)]))
    assert page.locator("article").count() == 4
    page.get_by_role("button", name="Show 116 more findings").press("Enter")
    assert page.locator("article").count() == 100
    assert page.inner_text(":focus h3") == "At 14"
    assert "lists 20 smaller findings" in page.inner_text("#findings > .caption")
    page.locator("article button").last.click()
    assert bands(page, "steps") == [[298.5, 299.5]]
    assert page.inner_text("#steps .marked") == "Shaded: the steps of At 299"
