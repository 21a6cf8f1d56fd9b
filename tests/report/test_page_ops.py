"""The page's table of ops."""

import pytest

from profiler_daemon.analysis.run import Run
from profiler_daemon.reports.model import Report
from support.browser import (
    column,
    in_chromium,
    ops_of,
    steps_of,
    throttled,
)

pytestmark = in_chromium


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


def report_of(names):
    ops = ops_of(names, {"calls": [1] * len(names), "dur": range(len(names), 0, -1)})
    return Report([Run("a", steps_of(on_cpu=[5]), ops=ops)], [])


def test_the_filter_is_trimmed_and_counts_all_ops(show):
    page = show(report_of([*(f"aten::op{n}" for n in range(249)), "aten::fill_"]))
    for wanted, said in (
        (" op1", "111 of 250 ops have that in the name. The first 20 are shown."),
        ("  ", "20 of 250 ops."),
        ("no such", "0 of 250 ops"),
        ("fill_ ", "1 of 250 ops has that"),
    ):
        page.fill("#ops input", wanted)
        assert page.inner_text("#ops .caption").startswith(said)
    assert column(page, 1) == ["aten::fill_"]


@pytest.mark.parametrize("width", [375, 1280])
def test_long_names_can_be_told_apart_and_the_headings_stay(show, width):
    names = [f"autograd::engine::evaluate_function: Addmm{n}Backward0" for n in range(300)]
    kernels = [f"void kernel<{'at::native::Functor, ' * 9}{kind}, {'int, ' * 30}>" for kind in ("float", "half")]
    page = show(report_of([*kernels, *names]), width=width, height=700)
    cells = page.locator("#ops td:first-child")
    first, second, *rest = cells.all_inner_texts()
    assert "float" in first and "half" in second and len(first) < 130
    assert rest == names[:18]
    assert cells.evaluate_all("cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth).length") == 0
    assert page.evaluate("document.documentElement.scrollWidth") == width
    cells.first.locator("button").press("Enter")
    assert cells.first.locator("span").inner_text() == kernels[0]

    page.click("#ops .more")
    cells.last.scroll_into_view_if_needed()
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    heading, bar = (page.locator(each).bounding_box() for each in ("#ops thead", "#view"))
    assert bar["y"] + bar["height"] <= heading["y"] < cells.last.bounding_box()["y"] < 700


def test_it_says_how_its_time_on_cpu_differs_from_the_bars(show):
    steps = steps_of(on_cpu=[50_200] * 10, page_faults=[790_000] * 10, disk_io=[1000] * 10)
    ops = ops_of(["ProfilerStep*"], {"dur": [8_412_000], "on_cpu_us": [8_402_000]})
    page = show(Report([Run("a", steps, ops=ops)], []))
    assert column(page, 3) == ["8.40 s"]
    said = page.inner_text("#ops .on-cpu")
    assert "all the time that an op's thread ran" in said
    assert said.endswith("502 ms in all steps. They show these apart: Page faults (7.90 s).")
