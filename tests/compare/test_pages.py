"""The comparison's page, and reports in a real notebook."""

import nbclient
import nbformat
import pytest

import profiler_daemon
from support import needs_perf
from support.browser import in_chromium, report_page

pytestmark = [*in_chromium, needs_perf]

ODD = "<img src=x onerror=alert(1)></script>"
JOB = f"""
import time, torch, profiler_daemon

def post_metrics():
    time.sleep(0.1)

def train(is_slow):
    with profiler_daemon.profile() as prof:
        for _ in range(8):
            with torch.profiler.record_function("step"):
                time.sleep(0.03)
                if is_slow:
                    with torch.profiler.record_function({ODD!r}):
                        post_metrics()
                torch.ones(64, 64).sum()
    return prof
"""
CELLS = [
    JOB,
    "before = train(False); before.export_chrome_trace('a.json'); before.report('step')",
    "after = train(True); after.report('step')",
    "after.export_chrome_trace('b.json'); profiler_daemon.compare('a.json', 'b.json', step='step')",
]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """Its folder, and what each cell shows."""
    folder = tmp_path_factory.mktemp("notebook")
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    nbclient.NotebookClient(book, timeout=150, resources={"metadata": {"path": str(folder)}}).execute()
    return folder, [each.data for cell in book.cells for each in cell.outputs if each.output_type == "execute_result"]


def test_reports_in_one_notebook_leave_it_and_each_other_alone(notebook, browser):
    folder, shown = notebook
    assert "post_metrics" in shown[1]["text/plain"] and shown[2]["text/plain"].startswith("B is slower")
    (folder / "book.html").write_text("<main><h2>Mine</h2></main>" + "".join(each["text/html"] for each in shown))
    with report_page(browser, folder / "book.html") as page:
        first, second, comparison = frames = [page.frame_locator("iframe").nth(at) for at in range(3)]
        for frame in frames:
            frame.locator("main:not([aria-busy])").wait_for(timeout=60_000)
        assert "post_metrics" in second.locator("#findings").inner_text()
        assert "post_metrics" not in first.locator("main").inner_text()
        assert "B is slower" in comparison.locator("#verdict").inner_text()
        second.locator("#ops input").fill("no such op")
        assert (first.locator("#ops tbody tr").count() > 0, second.locator("#ops td.name").count()) == (True, 0)
        assert page.evaluate("[typeof Plotly, getComputedStyle(document.querySelector('h2')).fontSize]") == [
            "undefined",
            "24px",
        ]


@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_shows_both_runs_and_the_difference_in_their_stacks(notebook, browser, width):
    folder = notebook[0]
    profiler_daemon.compare(folder / "a.json", folder / "b.json", step="step").write_html(folder / "compare.html")
    with report_page(browser, folder / "compare.html", width) as page:
        rows = page.locator("#differences tbody tr").all_inner_texts()
        assert "post_metrics" in rows[0] and "new" in rows[0]
        assert any(ODD in row for row in rows)
        assert page.eval_on_selector("#steps .chart", "chart => [...new Set(chart.data.map(each => each.xaxis))]") == [
            "x",
            "x2",
        ]
        box = page.locator("#flame button", has_text="post_metrics")
        assert "color-mix" in box.get_attribute("style")
        box.focus()
        assert "a step, from 0 to" in page.inner_text("#flame .readout")
        page.select_option("#flame select", "0")
        assert box.count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
