"""The HTML report in Chromium. Every page that is opened must log no error and use no network."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler_daemon.analysis.op_times import OpTotals
from profiler_daemon.analysis.profile import Identity, Owner, Role, Series
from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.causes import PARTS
from profiler_daemon.reports.model import Report
from profiler_daemon.reports.page import write_page
from profiler_daemon.reports.page.ops import op_table
from profiler_daemon.reports.page.shrink import thinned
from profiler_daemon.reports.reading import make_report
from support import needs_program
from support.browser import chromium, report_page
from support.replay import made_up_step, replay

HOSTILE = "</script><!--<script><img src=x onerror=alert(1)><a href='x'>&lt;%{x}$data\udc80"
AS_SHOWN = HOSTILE.replace("\udc80", "\ufffd")
NAN = float("nan")
START = 7e12  # As in a real trace, long after its origin.


def in_chromium(test):
    return pytest.mark.system(needs_program("chromium", "chromium")(test))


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


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    with contextlib.ExitStack() as pages:

        def show(report, **size):
            write_page(report, tmp_path / "report.html")
            assert (tmp_path / "report.html").stat().st_size < 10_000_000
            return pages.enter_context(report_page(browser, tmp_path / "report.html", **size))

        yield show


def chart(page, section, expression):
    return page.eval_on_selector(f"#{section} .chart", f"chart => chart.{expression}")


def column(page, number):
    return page.locator(f"#ops td:nth-child({number})").all_inner_texts()


@in_chromium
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

    area = page.locator("#steps .nsewdrag")
    width = area.bounding_box()["width"]
    ends = {"source_position": {"x": width * 0.26, "y": 50}, "target_position": {"x": width * 0.49, "y": 50}}
    area.drag_to(area, force=True, **ends)
    page.wait_for_selector("text=Show all steps")
    assert chart(page, "steps", "data[0].x") == list(range(10, 20))

    page.click("summary")
    page.get_by_label("c7 (B)").check()
    page.get_by_label("c0 (B)").uncheck()
    assert [trace["y"][0] for trace in chart(page, "counters", "data")] == [1, 2, 3, 4, 5, 7]
    assert page.locator(".labels b").last.inner_text() == "c7 (B)"


@in_chromium
def test_ops_sort_and_filter_in_a_narrow_window(show):
    page = show(throttled(), width=700)
    assert page.evaluate("document.documentElement.scrollWidth") <= 700
    assert page.locator("th").all_inner_texts() == ["Op", "Calls", "Total", "cycles", "instructions", "IPC"]
    assert column(page, 3) == ["2.00 s", "30.0 ms", "900 us"]
    page.click("th >> text=Calls")
    assert column(page, 2) == ["100", "20", "9"]
    page.get_by_role("button", name="IPC").press("Enter")
    assert column(page, 6) == ["~2.50", "~0.00", "not measured"]
    page.keyboard.press("Space")
    assert column(page, 6) == ["~0.00", "~2.50", "not measured"]
    assert page.inner_text("th[aria-sort=ascending]") == "IPC"
    page.fill("#ops input", "ATEN")
    assert column(page, 1) == ["aten::mm", "aten::copy_"]


@in_chromium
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


@in_chromium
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


@in_chromium
def test_one_slow_step_of_one_rank_stands_out_among_thousands(show):
    is_slow = np.arange(1000) == 613
    waiting = steps_of(on_cpu=[30_000] * 1000, collective=50_000 * is_slow)
    runs = [Run("a.json", waiting, identity=Identity(rank=rank)) for rank in range(4096)]
    runs[2731].steps = steps_of(on_cpu=30_000 + 50_000 * is_slow)
    page = show(Report(runs, [finding(runs[2731], [613], "straggler")]))
    cells = np.array(chart(page, "ranks", "data[0].z"))
    assert sorted(cells.flat)[-2:] == [30, 80]
    assert chart(page, "ranks", "data[0].text.flat()")[cells.argmax()] == "<b>rank 2731</b><br>Step 613: 80.0 ms"
    assert page.text_content("#ranks .annotation-text") == page.inner_text("option:checked") == "rank 2731"
    assert max(chart(page, "steps", "data[0].y")) == 80
    page.select_option("select", label="rank 3")
    assert max(chart(page, "steps", "data[0].y")) == 30
    assert "9 of 4,096 runs" in page.inner_text("#runs")


@in_chromium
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


@pytest.mark.parametrize(
    ("columns", "ratios"),
    [
        ({"dur": 1, "page-faults": 2}, {}),
        ({"instructions": 1, "cache-misses": 2, "cycles (all threads)": 2}, {}),
        ({"instructions": 6, "cycles": 4}, {"IPC": 1.5}),
        ({"instructions": 6, "cycles": 0}, {"IPC": None}),
        ({"instructions (all threads)": 6, "cycles (all threads)": 2, "cycles": 1}, {"IPC": 3}),
        ({"cache-misses": 1, "cache-references": 4}, {"cache miss rate": 0.25}),
        ({"branch-misses": 1, "branch-instructions": 5}, {"branch miss rate": 0.2}),
        ({"LLC-load-misses": 1, "LLC-loads": 2}, {"LLC-load miss rate": 0.5}),
        ({"LLC-prefetch-misses": 1, "LLC-prefetches": 2}, {"LLC-prefetch miss rate": 0.5}),
    ],
)
def test_a_ratio_needs_both_of_its_counts(columns, ratios):
    table = op_table(ops_of(["op"], {key: [value] for key, value in columns.items()}), 1)
    assert {
        each["title"]: each["values"][0] for each in table["columns"] if each["kind"] in ("ratio", "rate")
    } == ratios


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 50), st.floats(-9, 9) | st.just(NAN)), min_size=12), st.integers(5, 20))
def test_thinning_keeps_the_ends_the_extremes_and_a_gap(points, most):
    waits, values = np.array([*points, (1, 0.0)]).T
    kept = thinned(np.cumsum(waits), values, most)
    assert len(kept) <= most
    assert (kept[0], kept[-1]) == (0, len(values) - 1)
    assert (np.nanmin(values[kept]), np.nanmax(values[kept])) == (np.nanmin(values), np.nanmax(values))
    assert np.isnan(values[kept]).any() == np.isnan(values).any()


@in_chromium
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
