"""Made-up GPU traces whose right answer is known exactly."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler_daemon.analysis.slices import Cover, Slices
from profiler_daemon.reports import json_view, text
from profiler_daemon.reports.reading import make_report
from support.recordings import BLOCKED, ON_CPU, PID, RUNNABLE
from support.scenes import AUTOGRAD, RANGE, Play, assert_adds_up, found
from support.traces import op, text_of

LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


class GpuPlay(Play):
    def kernels(self, count, length, python=0):
        for _ in range(count):
            self.now += python
            self.launch(length)

    def within(self, name, act, cat="cpu_op"):
        start = self.now
        self.now += 1
        act()
        self.events.append(op(name, start, self.now - start, cat=cat))

    def copy(self, name, length, size, blocks=True):
        self._launches += 1
        start = max(self.now + 5, self.device_free + 1)
        self.device_free, ids = start + length, {"correlation": self._launches}
        self.events.append(op(name, start, length, tid=7, pid=0, cat="gpu_memcpy", bytes=size, **ids))
        self.op("cudaMemcpyAsync", 4, cat="cuda_runtime", **ids)
        if blocks:
            self.synchronize()

    def item(self):
        self.within("aten::item", lambda: self.copy("Memcpy DtoH (Device -> Pinned)", 2, 4))

    def plain(self, folder, events=None):
        (folder / "trace.json").write_bytes(text_of(events or self.events))
        report = make_report([folder / "trace.json"])
        assert_adds_up(report)
        return report


def light_then_heavy(sync):
    """The host cannot keep up with the first kernels of a step, unless it is ahead from the step before."""
    play = GpuPlay()
    for _ in play.steps(12):
        play.kernels(100, 10, python=200)
        play.kernels(20, 3000)
        if sync:
            play.within("lib/site-packages/torch/x.py(1): item", play.item, cat="python_function")
            play.events.append(
                op(
                    "train.py(88): log_loss",
                    play.events[-1]["ts"] - 0.5,
                    play.events[-1]["dur"] + 0.5,
                    cat="python_function",
                )
            )
    return play


def test_a_sync_is_blamed_for_the_idle_time_that_a_lead_would_have_hidden(tmp_path):
    assert found(light_then_heavy(sync=False).plain(tmp_path)) == []
    (finding,) = light_then_heavy(sync=True).plain(tmp_path).findings
    assert (finding.cause, finding.extra_us) == ("device_sync", pytest.approx(18_000, rel=0.1))
    assert finding.title == "The GPU ran dry after 1 call of .item() in log_loss (train.py:88)"
    assert [tuple(place) for place, _ in finding.where] == [("log_loss", "train.py", 88)]


def test_a_sync_that_did_not_wait_is_not_blamed_for_what_follows(tmp_path):
    play = GpuPlay()
    for _ in play.steps(8):
        play.kernels(100, 10, python=200)
        play.item()
    assert [each.cause for each in play.plain(tmp_path).findings] == ["host_bound"]


def test_a_long_pause_on_the_host_is_named_by_its_function(tmp_path):
    play = GpuPlay()
    for number in play.steps(20):
        play.kernels(40, 1000)
        play.item()
        if number % 5 == 0:
            play.op("tools/report.py(12): draw_plots", 300_000, cat="python_function")
    report = play.plain(tmp_path)
    assert found(report) == [("host_bound", 5, 20, 300)]
    assert "in 1 long stretch. Mostly in draw_plots (report.py:12)." in report.findings[0].message


@pytest.mark.parametrize(
    ("memory", "blocks", "advice"),
    [
        ("Pageable", True, "pass non_blocking=True"),
        ("Pageable", False, "pageable memory always"),
        ("Pinned", False, "stream of its own"),
    ],
)
def test_a_copys_remedy_fits_its_kind(tmp_path, memory, blocks, advice):
    play = GpuPlay()
    for _ in play.steps(8):
        play.copy(f"Memcpy HtoD ({memory} -> Device)", 20_000, 200_000_000, blocks)
        play.kernels(40, 1000)
    report = play.plain(tmp_path)
    assert found(report) == [("device_copy", 1, 8, 20)]
    assert advice in report.findings[0].advice
    assert "at 10.0 GB/s" in report.findings[0].message


@pytest.mark.parametrize(("in_op", "advice"), [(False, "empty_cache()"), (True, "expandable_segments")])
def test_a_free_is_the_devices_only_while_it_works(tmp_path, in_op, advice):
    play = GpuPlay()

    def free():
        play.op("cudaFree", play.device_free - play.now + 15_000, cat="cuda_runtime")

    for _ in play.steps(8):
        play.kernels(40, 1000)
        play.within("aten::empty", free) if in_op else free()
    report = play.plain(tmp_path)
    assert found(report) == [("device_allocator", 1, 8, 15)]
    assert advice in report.findings[0].advice
    assert report.runs[0].steps.part("device") == pytest.approx(40_000)


def test_a_loader_counts_only_while_the_gpu_is_idle(tmp_path):
    for wait, expected in ((30_000, []), (70_000, [("dataloader", 1, 20, 31)])):
        play = GpuPlay()
        for _ in play.steps(20):
            play.kernels(40, 1000)
            play.op(LOADER, wait + 1500, cat=RANGE)
        assert found(play.plain(tmp_path)) == expected


def test_the_thread_that_launches_the_next_kernel_is_the_one_that_counts(tmp_path):
    play = GpuPlay()
    for number in play.steps(30):
        wait = 50_000 * (17 <= number <= 24)
        start = play.op("backward", 10, blocked=wait + 300, cat=RANGE) + 10
        play.states.setdefault(AUTOGRAD, []).extend(
            [(start, RUNNABLE), (start + wait + 1, ON_CPU), (play.now, BLOCKED)]
        )
        play.kernels(40, 1000)
        play.events[-80] |= {"tid": AUTOGRAD}
        play.synchronize()
    assert found(play.report(tmp_path)) == [("cpu_contention", 17, 24, 50)]


def test_a_spinning_thread_of_nccl_is_not_one_that_shares_ops(tmp_path):
    play = GpuPlay()
    for _ in play.steps(10):
        start = play.op("aten::mm", 20_000)
        play.states.setdefault(PID + 9, []).extend([(start, RUNNABLE), (play.now, ON_CPU)])
        play.kernels(10, 1000)
        play.synchronize()
    assert [each.cause for each in play.report(tmp_path).findings] == ["host_bound"]


def test_a_steady_sleep_that_idles_the_gpu_is_a_finding(tmp_path):
    play = GpuPlay()
    for _ in play.steps(10):
        play.kernels(40, 1000)
        play.op("post", 10, blocked=80_000, cat=RANGE)
    (finding,) = play.report(tmp_path).findings
    assert (finding.usual_us, round(finding.extra_us, -3)) == (None, 39_000)


def test_launches_whose_kernels_were_lost_are_not_idle_time(tmp_path):
    play = GpuPlay()
    for _ in play.steps(10):
        play.kernels(40, 1000)
        play.synchronize()
    report = play.plain(
        tmp_path, [each for each in play.events if each["cat"] != "kernel" or each["args"]["correlation"] < 100]
    )
    assert found(report) == []
    assert any("lacks the kernels of 301 launches" in note for note in report.all_notes())


def test_a_long_copy_on_a_side_stream_does_not_lengthen_its_step(tmp_path):
    play = GpuPlay()
    for number in play.steps(10):
        if number == 4:
            free = play.device_free
            play.copy("Memcpy DtoH (Device -> Pinned)", 150_000, 1 << 30, blocks=False)
            play.events[-2]["tid"], play.device_free = 13, free
        play.kernels(40, 1000)
    assert np.ptp(play.plain(tmp_path).runs[0].steps.durs) < 100


def test_a_clock_that_is_behind_the_hosts_is_set_right(tmp_path):
    play = light_then_heavy(sync=True)
    report = play.plain(tmp_path, [each | {"ts": each["ts"] - 5000 * (each["pid"] == 0)} for each in play.events])
    assert found(report) == found(play.plain(tmp_path))
    assert any("moved 5.0 ms later" in note for note in report.all_notes())


def test_launches_with_no_kernel_at_all_get_a_note(tmp_path):
    play = light_then_heavy(sync=True)
    report = play.plain(tmp_path, [each for each in play.events if each["pid"]])
    assert any("no GPU kernels" in note for note in report.all_notes())


def test_kernels_alone_give_the_summary(tmp_path):
    play = GpuPlay()
    play.kernels(50, 80)
    report = play.plain(tmp_path, [each for each in play.events if each["cat"] == "kernel"])
    (run,) = json.loads("".join(json_view.pieces(report)))["runs"]
    assert (report.findings, run["device"]["kernels"]) == ([], [{"name": "gemm", "calls": 50, "total_us": 4000}])
    assert run["device"]["busy_share"] == pytest.approx(0.8, abs=0.01)


_sizes = st.sampled_from([1, 30, 700, 20_000])
_acts = st.tuples(
    st.sampled_from(["kernels", "nccl", "item", "copy", "free", "python", "loader", "lost"]), _sizes, _sizes
)


def _play(steps):
    play = GpuPlay()
    for _, acts in zip(play.steps(len(steps)), [*steps, []], strict=False):
        play.kernels(10, 5)
        for kind, first, second in acts:
            {
                "kernels": lambda length, python: play.kernels(4, length, python),
                "nccl": lambda length, _: play.launch(length, "ncclKernel"),
                "item": lambda *_: play.item(),
                "copy": lambda length, size: play.copy(
                    "Memcpy HtoD (Pageable -> Device)", length, size * 1000, size > 30
                ),
                "free": lambda length, _: play.op("cudaFree", length, cat="cuda_runtime"),
                "python": lambda length, _: play.op("a.py(1): f", length, cat="python_function"),
                "loader": lambda length, _: play.op(LOADER, length, cat=RANGE),
                "lost": lambda length, _: play.op("cudaLaunchKernel", length, cat="cuda_runtime"),
            }[kind](first, second)
    return play


@settings(max_examples=60)
@given(st.lists(st.lists(_acts, max_size=5), min_size=1, max_size=6), st.integers(1, 10**12), st.randoms())
def test_times_add_up_whatever_the_origin_and_the_order_of_events(tmp_path_factory, steps, shift, random):
    play, folder = _play(steps), tmp_path_factory.mktemp("run")
    report = play.plain(folder)
    (run,) = report.runs
    assert run.device.busy_share + sum(run.device.idle_shares.values()) == pytest.approx(1, abs=0.005)
    work = sum(each["dur"] for each in play.events if each["pid"] == 0 and each["ts"] < run.steps.ends[-1])
    assert run.steps.measure("device_busy_us").sum() == pytest.approx(work)
    moved = [each | {"ts": each["ts"] + shift} for each in play.events]
    random.shuffle(moved)
    assert text.render(play.plain(folder, moved)) == text.render(report)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12))), st.integers(0, 50), st.integers(0, 50))
def test_a_cover_measures_what_any_slice_holds(pairs, since, length):
    starts, lengths = np.array(pairs, float).reshape(-1, 2).T
    expected = sum(any(start <= at < start + dur for start, dur in pairs) for at in range(since, since + length))
    assert Cover(Slices(starts, starts + lengths)).time(np.array([since]), np.array([since + length])) == [expected]


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 30), st.integers(0, 20))))
def test_a_parent_is_the_last_slice_of_the_thread_that_is_still_open(rows):
    threads, starts, lengths = np.array(rows, int).reshape(-1, 3).T
    slices = Slices(starts * 1.0, (starts + lengths) * 1.0, threads, threads)
    slices.sort()
    is_open = (slices.ends[None] > slices.starts[:, None]) & (slices.threads[None] == slices.threads[:, None])
    assert slices.parents().tolist() == [max(np.flatnonzero(row[:at]), default=-1) for at, row in enumerate(is_open)]
