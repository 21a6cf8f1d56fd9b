"""The page of a whole run, in a real browser."""

import pytest

from profiler_daemon.reports.page import write_page
from support import needs_program
from support.browser import chromium, report_page
from support.lives import made_up, report_of, stored

pytestmark = [pytest.mark.system, needs_program("chromium", "chromium")]


def test_it_shows_the_job_its_leak_its_slow_stretch_and_its_stacks(tmp_path):
    entries = made_up(9000, lambda number: 80 * (1000 <= number < 1500), memory=lambda number: 1e9 + 2e6 * number)
    write_page(report_of(stored(tmp_path, entries)), tmp_path / "a.html")
    with chromium() as browser, report_page(browser, tmp_path / "a.html") as page:
        assert "job 8812: 9,000 steps" in page.inner_text("#job")
        assert [each.split(" ")[0] for each in page.locator("#findings h3").all_inner_texts()] == ["Memory", "Sleeping"]
        page.locator("#findings article").nth(1).click()
        assert "poll_scheduler" in page.inner_text("#flame")
