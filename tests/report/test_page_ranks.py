"""The page of many ranks."""

import numpy as np

from profiler_daemon.analysis.profile import Identity
from profiler_daemon.analysis.run import Run
from profiler_daemon.reports.model import Report
from support.browser import (
    await_text,
    bands,
    chart,
    column,
    counter,
    drag,
    finding,
    in_chromium,
    ops_of,
    point_at,
    shown_range,
    steps_of,
)

pytestmark = in_chromium


def ranks(count, late):
    lateness, runs = 50_000 * (np.arange(40) // 4 == 5), []
    for rank in range(count):
        steps = steps_of(on_cpu=30_000 + lateness * (rank == late), collective=lateness * (rank != late))
        series = [counter(f"GPU {rank}", f"c{n}", steps.starts, np.full(40, float(n))) for n in range(8)]
        ops = ops_of(["a", "b", "c"], {"calls": [2, 3, 1], "dur": [30, 20, 10 + rank]})
        runs.append(Run(f"{rank}.json", steps, identity=Identity(rank=rank), series=series, ops=ops))
    return Report(runs, [finding(runs[late], range(20, 24), "straggler")])


def assert_is_open(page, rank):
    assert page.locator("section:visible .whose").all_inner_texts() == [f"rank {rank}"] * 3
    assert chart(page, "ranks", "layout.shapes.map(row => [row.y0, row.y1])") == [[rank - 0.5, rank + 0.5]]
    assert f"<b>rank {rank}</b>" in chart(page, "ranks", "layout.yaxis.ticktext")


def test_another_rank_is_named_and_marked_and_keeps_the_readers_choices(show):
    page = show(ranks(8, late=2), height=500)
    assert_is_open(page, 2)
    for _ in range(2):
        page.click("th >> text=Calls")
    page.click("summary")
    page.get_by_label("c7 (B)").check()
    page.keyboard.press("Escape")
    drag(page, "ranks", 0.25, 0.5, "steps 10 to 19")
    cell = point_at(page, "ranks", 0.55, down=5.5 / 8)
    await_text(page, "#ranks .hovertext", "rank 5")  # Plotly takes a click to be on the cell that has the label.
    page.mouse.click(*cell)
    await_text(page, "#steps .whose", "rank 5")
    assert_is_open(page, 5)
    assert (page.inner_text("th[aria-sort=ascending]"), column(page, 1)) == ("Calls", ["c", "a", "b"])
    assert page.locator(".labels p").last.inner_text() == "c7 (B) GPU 5"
    assert shown_range(page, "ranks") == shown_range(page, "steps") == [9.5, 19.5]
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert 0 <= page.locator("#runs select").bounding_box()["y"] < 20


def test_the_keys_open_one_of_64_ranks_or_say_that_it_has_no_detail(show):
    page = show(ranks(64, late=9), width=375)
    assert_is_open(page, 9)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.focus("#ranks .chart")
    for key in ("Home", "PageDown", "PageDown"):
        page.keyboard.press(key)
    assert page.inner_text("#ranks .readout") == "rank 9, step 20: 80.0 ms"
    for key in ("ArrowUp", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#ranks .readout").startswith("This file has no detail of rank 8.")
    assert_is_open(page, 9)
    for key in ("ArrowUp", "Enter"):
        page.keyboard.press(key)
    assert_is_open(page, 7)
    assert bands(page, "steps") == []
    page.click("article button")
    assert_is_open(page, 9)
    assert shown_range(page, "ranks") == shown_range(page, "steps") == [16.5, 26.5]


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
    assert "9 of 4,096 runs" in page.inner_text("#left-out")
