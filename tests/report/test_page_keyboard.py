"""The page without a mouse."""

import pytest

from support.browser import (
    await_text,
    chart,
    in_chromium,
    ops_of,
    shown_range,
    throttled,
)

# What is on top at the left, middle and right of the focused element, where that is not the element itself.
COVERS = """() => {
    const focused = document.activeElement, box = focused.getBoundingClientRect();
    if (getComputedStyle(focused).outlineStyle === "none") return ["no outline"];
    return [box.left + 3, box.left + box.width / 2, box.right - 3]
        .map(x => document.elementFromPoint(x, box.top + Math.min(box.height / 2, 12)))
        .filter(top => !focused.contains(top))
        .map(top => `${top?.outerHTML.slice(0, 60)} over ${focused.outerHTML.slice(0, 60)}`);
}"""

pytestmark = in_chromium


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


@pytest.mark.parametrize("width", [375, 1000])
def test_nothing_covers_the_focus(show, width):
    report = throttled()
    report.runs[0].ops = ops_of(["aten::mm"], {f"counter-number-{n}": [n] for n in range(10)})
    page = show(report, width=width, height=800)
    press(page, "Tab", "Enter")
    assert page.locator("#steps .chart:focus").count() == 1
    assert page.evaluate(COVERS) == []
    press(page, "Tab", "Enter")
    assert page.is_visible(".picker")
    # Through 8 counters, their chart, the filter, the table and its 11 headings. Then back to the finding.
    for key in ["Tab"] * 22 + ["Shift+Tab"] * 19:
        press(page, key)
        assert page.evaluate(COVERS) == []
    assert page.inner_text(":focus") == "Show steps"


def test_escape_closes_the_picker_and_keys_read_values_and_zoom(show):
    page = show(throttled())
    page.focus("summary")
    press(page, "Enter", "Tab", "Space", "Escape")
    assert not page.is_visible(".picker")
    assert page.inner_text(":focus") == "5 of 8 counters"

    press(page, "Tab", "Home")
    assert page.inner_text("#counters .readout").startswith("0.00 s, step 0 · c1 (B): 1 · c2 (B): 2")
    press(page, *["PageDown"] * 4)
    assert page.inner_text("#counters .readout").startswith("0.54 s, step 17 · c1 (B): 11")
    press(page, "+")
    assert shown_range(page, "counters") == pytest.approx([0.27, 0.945])
    assert shown_range(page, "steps") == pytest.approx([8.5, 26])
    press(page, "-")
    assert not page.is_visible("#view .reset")

    page.focus("#steps .chart")
    press(page, "Home", "PageDown", "PageDown", "ArrowLeft")
    assert page.inner_text("#steps .readout") == "Step 19: 80.0 ms · cgroup CPU quota: 50.0 ms · On CPU: 30.0 ms"
    await_text(page, "#steps .hovertext", "Step 19")
    press(page, *"+++++")
    assert chart(page, "steps", "data[0].x") == [19]
    press(page, "Escape")
    assert shown_range(page, "steps") == [-0.5, 39.5]
    press(page, "+")
    page.press("#view .reset", "Enter")
    assert page.get_attribute(":focus", "aria-label") == "Zoom in"
