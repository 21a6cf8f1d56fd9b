"""The page of a whole run, in a real browser."""

from profiler_daemon.reports import results
from support.browser import bands, chart, chromium, in_chromium, report_page
from support.lives import made_up, report_of, stored

pytestmark = in_chromium


def test_it_shows_the_job_its_leak_its_slow_stretch_and_its_stacks(tmp_path):
    entries = made_up(9000, lambda number: 80 * (1000 <= number < 1500), memory=lambda number: 1e9 + 2e6 * number)
    results.Report(report_of(stored(tmp_path, entries))).write_html(tmp_path / "a.html")
    with chromium() as browser, report_page(browser, tmp_path / "a.html") as page:
        assert "job 8812: 9,000 steps" in page.inner_text("#job")
        assert [each.split(" ")[0] for each in page.locator("#findings h3").all_inner_texts()] == ["Memory", "Sleeping"]
        page.locator("#findings article").nth(1).click()
        assert "poll_scheduler" in page.inner_text("#flame")
        assert bands(page, "steps") == [[999.5, 1499.5]]

        page.click("#view .reset")
        asleep = chart(page, "steps", "data.find(part => part.name == 'Asleep in a call')")
        bars = zip(asleep["x"], asleep["width"], asleep["y"], strict=True)
        assert [(middle, width) for middle, width, ms in bars if ms > 40] == [(1249.5, 500)]
        assert sum(asleep["width"]) == 9000

        page.locator("#flame .boxes button").first.press("ArrowDown")
        assert page.inner_text("#flame .readout").startswith("_call_impl (")
        page.keyboard.press("ArrowRight")
        page.keyboard.press("Enter")
        assert page.inner_text(":focus") == page.inner_text("#flame .boxes") == "poll_scheduler"
        page.click("#view .reset")
        assert page.locator("#flame .boxes button").count() == 3
