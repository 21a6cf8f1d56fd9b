"""All charts of the page show one stretch, by mouse or by keys."""

import numpy as np
import pytest

from profiler_daemon.analysis.run import Run
from profiler_daemon.causes import PARTS
from profiler_daemon.reports.model import Report
from support.browser import (
    await_text,
    bands,
    chart,
    column,
    counter,
    double_click,
    drag,
    finding,
    in_chromium,
    ops_of,
    shown_range,
    steps_of,
    throttled,
)

pytestmark = in_chromium


def assert_shows(page, steps, seconds):
    assert shown_range(page, "steps") == pytest.approx(steps, abs=0.1)
    assert shown_range(page, "counters") == pytest.approx(seconds, abs=0.005)
    assert page.is_visible("#view .reset") == (steps != [-0.5, 39.5])


def test_a_drag_over_either_chart_zooms_both_and_one_reset_restores_them(show):
    page = show(throttled())
    whole = [-0.5, 39.5], [0, 1.35]
    drag(page, "steps", 0.4, 0.55, "steps 16 to 21")
    assert_shows(page, [15.5, 21.5], [0.48, 0.81])
    lines = page.locator(".boundaries span")
    assert lines.all_inner_texts() == ["16", "17", "18", "19", "20", "21"]
    plot = page.locator("#counters .nsewdrag").first.bounding_box()
    shares = [(line.bounding_box()["x"] - plot["x"]) / plot["width"] for line in lines.all()]
    assert shares == pytest.approx(np.array([0, 30, 110, 190, 270, 300]) / 330, abs=0.003)
    double_click(page, "counters")
    assert_shows(page, *whole)

    drag(page, "counters", 0.55 / 1.35, 0.71 / 1.35, "steps 17 to 19")
    assert_shows(page, [17, 19], [0.55, 0.71])
    double_click(page, "steps")
    assert_shows(page, *whole)

    page.get_by_label("Zoom in").click()
    assert shown_range(page, "counters") == pytest.approx([0.3375, 1.0125])
    page.click("#view .reset")
    assert_shows(page, *whole)


def test_panning_stops_at_the_ends_of_the_data(show):
    page = show(throttled())
    drag(page, "steps", 0.05, 0.3, "steps 2 to 11")
    page.keyboard.down("Shift")
    drag(page, "steps", 0.1, 0.9, "steps 0 to")
    page.keyboard.up("Shift")
    assert_shows(page, [-0.5, 9.5], [0, 0.3])
    drag(page, "steps", 0.2, 0.8, "steps 2 to 7")
    page.keyboard.down("Shift")
    drag(page, "counters", 0.1, 0.9, "steps 0 to")
    page.keyboard.up("Shift")
    assert_shows(page, [-0.5, 5.5], [0, 0.18])
    page.focus("#counters .chart")
    for key in ["-", "-", *["Shift+ArrowRight"] * 5]:
        page.keyboard.press(key)
    assert_shows(page, [18, 39.5], [0.63, 1.35])

    # The end of an axis can be dragged by itself.
    page.locator("#steps .wdrag").hover(force=True)
    page.mouse.down()
    page.mouse.move(900, 400, steps=2)
    page.mouse.up()
    await_text(page, "#view .stretch", "All:")
    assert_shows(page, [-0.5, 39.5], [0, 1.35])


def test_a_long_binned_run_zooms_down_to_its_slow_step(show):
    slow = 500_000 * (np.arange(60_000) == 41_234)
    steps = steps_of(on_cpu=[10_000] * 60_000, disk_io=slow)
    run = Run("a", steps, series=[counter("GPU 0", "c", steps.starts, slow.astype(float))])
    page = show(Report([run], [finding(run, [41_234], "disk_io")]))
    assert "slowest of 240 steps" in page.inner_text("#steps .caption")
    assert bands(page, "steps") == [[41_039.5, 41_279.5]]
    assert 3 < page.locator(".boundaries span").count() < 20
    page.click("article button")
    assert_shows(page, [41_199.5, 41_269.5], [412, 413.2])
    assert (bands(page, "steps"), bands(page, "counters")) == ([[41_229.5, 41_239.5]], [[412.3, 412.9]])
    for key in ["Home", *["ArrowRight"] * 3]:
        page.keyboard.press(key)
    assert page.inner_text("#steps .readout") == "Step 41234: 510 ms · Disk I/O: 500 ms · On CPU: 10.0 ms"


def test_a_huge_run_fits_and_keeps_its_peaks(show):
    random = np.random.default_rng(0)
    parts = {name: random.uniform(100, 2000, 100_000) for name in PARTS}
    parts["disk_io"][54_321] = 900_000
    steps = steps_of(**parts)
    values = random.uniform(0, 1, 100_000)
    values[777] = 55
    counters = [counter(f"GPU {n % 8}", f"c{n}", steps.starts, values) for n in range(400)]
    columns = {key: random.uniform(1, 1e9, 50_000) for key in ("calls", "dur", "cycles", "instructions", "page-faults")}
    columns["dur"][4242], columns["page-faults"][4242] = 1, 2e9
    ops = ops_of([f"{n} {'<' * 300}" for n in range(50_000)], columns)
    run = Run("a", steps, series=counters, ops=ops)
    page = show(Report([run], [finding(run, range(0, 100_000, 2))]))
    assert max(chart(page, "steps", "data.find(part => part.name == 'Disk I/O').y")) == 900
    assert "Each bar is the slowest of" in page.inner_text("#steps .caption")
    assert max(chart(page, "counters", "data[0].y")) == 55
    assert "thinned" in page.inner_text("#counters .caption")
    page.click("th >> text=page-faults")
    assert column(page, 1)[0].startswith("4242 ")
    assert "Of 50,000 names" in page.inner_text("#ops .caption")
