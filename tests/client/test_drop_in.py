"""`profile` in each way that people use torch's."""

import gc
import inspect
import os
import threading

import pytest
import torch
from torch.profiler import record_function, schedule, tensorboard_trace_handler
from torch.utils.data import DataLoader

import profiler_daemon
from profiler_daemon import ProfilerError, ProfilerWarning
from support import needs_perf
from support.jobs import fresh_pages, touch
from support.merged import Trace

pytestmark = [needs_perf, pytest.mark.usefixtures("served"), pytest.mark.filterwarnings("error:profiler-daemon")]


def plant(pages=100):
    memory = fresh_pages(pages)
    with record_function("planted"):
        touch(memory)


def hundreds(trace):
    return [count // 100 for count in trace.values("planted", "page-faults")]


def test_it_is_torchs_profile():
    assert isinstance(profiler_daemon.profile(), torch.profiler.profile)
    parameters = list(inspect.signature(torch.profiler.profile).parameters.values())
    profiler_daemon.profile(**{parameter.name: parameter.default for parameter in parameters})


@pytest.mark.parametrize("use_gzip", [False, True])
def test_each_cycle_of_a_schedule_gets_its_own_counts(tmp_path, use_gzip):
    handler = tensorboard_trace_handler(str(tmp_path), use_gzip=use_gzip)
    with profiler_daemon.profile(
        schedule=schedule(wait=1, warmup=1, active=2, repeat=2), on_trace_ready=handler
    ) as prof:
        for step in range(9):
            plant(100 * (step + 1))
            prof.step()
    paths = sorted(tmp_path.iterdir())
    assert [path.name.endswith(".pt.trace.json" + ".gz" * use_gzip) for path in paths] == [True, True]
    assert [hundreds(Trace(path)) for path in paths] == [[3, 4], [7, 8]]
    assert Trace(paths[0]).values("ProfilerStep#2", "page-faults")[0] >= 300


def test_start_and_stop_with_every_option(tmp_path):
    options = dict.fromkeys(["record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules"], True)
    prof = profiler_daemon.profile(**options)
    prof.start()
    prof.add_metadata("run", "seven")
    torch.ones(3, 4).mm(torch.ones(4, 5))
    prof.stop()
    prof.export_chrome_trace(str(tmp_path / "new folder/trace.json"))
    trace = Trace(tmp_path / "new folder/trace.json")
    assert trace.values("aten::mm", "Input Dims") == [[[3, 4], [4, 5]]]
    assert trace.values("aten::mm", "on_cpu_us")[0] > 0
    assert trace.top["run"] == "seven"


def test_key_averages_are_torchs():
    tables = []
    for profile in (torch.profiler.profile, profiler_daemon.profile):
        with profile() as prof:
            torch.ones(3).add(1)
        tables.append(({row.key: row.count for row in prof.key_averages()}, [event.name for event in prof.events()]))
    assert tables[0] == tables[1]
    assert "aten::add" in prof.key_averages().table()


def test_the_table_and_the_trace_come_in_either_order(tmp_path):
    with profiler_daemon.profile(perf_events="page-faults") as prof:
        plant(1234)
    before = prof.counter_table(sort_by="faults")
    prof.export_chrome_trace(tmp_path / "trace.json")
    assert prof.counter_table(sort_by="faults") == before
    (count,) = Trace(tmp_path / "trace.json").values("planted", "page-faults")
    heading, _, row, *_ = before.splitlines()
    assert "page-faults" in heading
    assert row.split()[:2] == ["planted", "1"]
    assert f"{count:,}" in row.split()
    assert list(tmp_path.iterdir()) == [tmp_path / "trace.json"]


def test_the_table_folds_steps_and_says_when_it_cannot_sort():
    with profiler_daemon.profile(
        perf_events="task-clock", schedule=schedule(wait=0, warmup=1, active=3, repeat=1)
    ) as prof:
        for _ in range(4):
            plant()
            prof.step()
    table = prof.counter_table(sort_by="major-faults")
    row = table.splitlines()[2].split()
    assert row[:2] == ["ProfilerStep*", "3"]
    assert row[-1] in ("us", "ms")
    assert "Sorted by Total, since major-faults was not counted." in table


def test_a_table_too_early_says_when_to_ask():
    with profiler_daemon.profile() as prof, pytest.raises(ProfilerError, match="after the `with` block"):
        prof.counter_table()


def test_a_misspelt_event_raises_at_once():
    with pytest.raises(ValueError, match='Did you mean "page-faults"'):
        profiler_daemon.profile(perf_events=["page-fualts"])


def test_an_event_that_cannot_be_counted_gives_one_warning_over_many_cycles(tmp_path):
    options = {"schedule": schedule(wait=0, warmup=1, active=1), "on_trace_ready": tensorboard_trace_handler(tmp_path)}
    events = ["absent_pmu/event=1/", "page-faults"]
    with pytest.warns(ProfilerWarning) as caught, profiler_daemon.profile(perf_events=events, **options) as prof:
        for _ in range(4):
            plant()
            prof.step()
    (message,) = [str(each.message) for each in caught if each.category is ProfilerWarning]
    assert 'cannot count "absent_pmu/event=1/"' in message
    trace = Trace(min(tmp_path.iterdir()))
    assert hundreds(trace) == [1]
    assert trace.values("planted", events[0]) == [None]
    assert events[0] in trace.summary["unavailable"]


def test_dataloader_workers_get_tracks(profiled):
    def collate(_):
        touch(fresh_pages(500))
        return os.getpid()

    pids = set()
    loader = DataLoader(range(6), num_workers=2, collate_fn=collate, multiprocessing_context="fork")
    trace = profiled(lambda: pids.update(loader))
    assert len(pids) == 2
    assert pids <= {event["pid"] for event in trace.events if event["ph"] == "X"}


def test_a_forked_child_that_leaves_the_block_does_not_end_its_parents_recording(profiled, tmp_path):
    with profiler_daemon.record() as recording, torch.profiler.profile() as prof:
        if (child := os.fork()) == 0:
            recording.__exit__(None, None, None)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        plant(1000)  # After a fork, Python's own pages fault too.
    prof.export_chrome_trace(str(tmp_path / "trace.json"))
    recording.save(tmp_path / "run.msgpack")
    profiler_daemon.merge(tmp_path / "trace.json", tmp_path / "run.msgpack", tmp_path / "merged.json")
    trace = Trace(tmp_path / "merged.json")
    assert [count // 1000 for count in trace.values("planted", "page-faults")] == [1]
    assert trace.summary["clock"]["method"] == "pairs"
    assert trace.summary["clock"]["error_bound_ns"] < 20_000


def test_an_exception_passes_through_and_nothing_is_left_behind(tmp_path):
    def leftovers():
        gc.collect()
        names = [thread.name for thread in threading.enumerate()]
        return len(gc.callbacks), len(os.listdir("/proc/self/fd")), names.count("profiler-daemon")

    before = leftovers()
    with pytest.raises(KeyError), profiler_daemon.profile() as prof:
        plant()
        raise KeyError
    prof.export_chrome_trace(tmp_path / "trace.json")
    assert hundreds(Trace(tmp_path / "trace.json")) == [1]
    del prof
    assert all(now <= then for now, then in zip(leftovers(), before, strict=True))


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_a_failed_merge_leaves_torchs_own_trace_and_one_warning(tmp_path, monkeypatch, name):
    with profiler_daemon.profile() as prof:
        plant()
    monkeypatch.setattr("profiler_daemon.merged.trace.merge_trace", lambda *_, **__: 1 / 0)
    with pytest.warns(ProfilerWarning, match="PyTorch's own trace, without counters") as caught:
        prof.export_chrome_trace(tmp_path / name)
    assert len(caught) == 1
    assert Trace(tmp_path / name).values("planted", "page-faults") == [None]
    assert list(tmp_path.iterdir()) == [tmp_path / name]


def test_a_bad_path_costs_neither_the_job_nor_the_trace(tmp_path):
    with profiler_daemon.profile() as prof:
        plant()
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file/trace.json", "/proc/trace.json"):
        with pytest.warns(ProfilerWarning, match="no trace was written: cannot write"):
            prof.export_chrome_trace(path)
    prof.export_chrome_trace(tmp_path / "trace.json")
    assert hundreds(Trace(tmp_path / "trace.json")) == [1]
