"""The page's counters: where lines end, and the values at the pointer."""

import numpy as np
import pytest

from profiler_daemon.analysis.run import Run
from profiler_daemon.reports.model import Report
from support import scenes
from support.browser import (
    NAN,
    START,
    await_text,
    chart,
    counter,
    double_click,
    drag,
    in_chromium,
    point_at,
    shown_range,
    steps_of,
)
from support.recordings import PID

pytestmark = in_chromium


def values(page):
    return page.locator("#counters output").all_inner_texts()


def test_a_workers_line_ends_when_it_exits_and_has_its_pid(show, tmp_path):
    play = scenes.Play()
    for _ in play.steps(20):
        play.op("aten::mm", 99_998)
    recording, pids = play.recording(), range(PID + 50, PID + 55)
    for index, pid in enumerate(pids):
        start = scenes.START + 400_000 * index
        recording.thread(pid, pid, start, start + 300_000, name="pt_data_worker", parent=PID)
    page = show(play.report(tmp_path, recording))
    page.click("summary")
    workers = page.locator("fieldset", has_text="pt_data_worker")
    assert workers.locator("legend").all_inner_texts() == [f"pt_data_worker (child), pid {pid}" for pid in pids]
    for worker in workers.all():
        worker.get_by_label("CPU (s/s)").check()
    lives = chart(page, "counters", "data.slice(-5).map(line => [line.x[0], line.x.at(-1)])")
    assert np.array(lives) == pytest.approx(np.array([[0.4 * n, 0.4 * n + 0.3] for n in range(5)]), abs=0.002)
    page.keyboard.press("Escape")
    point_at(page, "counters", 0.475)
    await_text(page, "#counters .cursor", "0.95 s, step 10")
    assert values(page)[-5:] == ["no value", "no value", "1", "no value", "no value"]


def test_the_value_is_that_under_the_pointer_and_rounded(show):
    times, levels = START + np.array([0, 1e6, 1.2e6, 1.5e6]), np.array([1.183854, 23456.78, NAN, 0.00123123])
    page = show(Report([Run("a", steps_of(on_cpu=[100_000] * 20), series=[counter("GPU 0", "c", times, levels)])], []))
    for time, value in ((0.98, "1.18"), (1.02, "23,457"), (1.18, "23,457"), (1.48, "no value"), (1.96, "0.00123")):
        point_at(page, "counters", time / 2)
        await_text(page, "#counters .cursor", f"{time} s")
        assert values(page) == [f"{time} s, step {int(time * 10)}", value]
    page.mouse.move(0, 0)
    page.wait_for_selector("#counters .cursor", state="detached")


def test_a_gpus_counters_follow_its_steps(show, tmp_path):
    play = scenes.Play()
    for _ in play.steps(20):
        play.launch(99_000)
        play.synchronize()
    page = show(play.report(tmp_path, play.recording().gpus(8).runs_on(2).sees(2)))
    assert "GPU utilization (%) GPU 2" in page.locator(".labels p").all_inner_texts()
    page.click("summary")
    page.locator("fieldset", has_text="GPU 2").get_by_label("GPU energy").check()
    page.keyboard.press("Escape")
    drag(page, "device", 0.24, 0.51, "steps 6 to 10")
    assert shown_range(page, "device") == shown_range(page, "steps") == [5.5, 10.5]
    assert shown_range(page, "counters") == pytest.approx([0.495, 0.99], abs=0.005)
    point_at(page, "counters", 0.5)
    await_text(page, "#counters .cursor", "step 8")
    read = dict(zip(page.locator(".labels p").all_inner_texts(), values(page)[1:], strict=True))
    assert (read["GPU utilization (%) GPU 2"], read["GPU energy (J/s) GPU 2"]) == ("30", "300")
    double_click(page, "device")
    assert shown_range(page, "device") == [0.5, 20.5]
