import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from profiler_daemon import __version__, records
from profiler_daemon.collectors.base import OPERATORS, SampleBatch
from profiler_daemon.daemon import losses
from profiler_daemon.daemon.metrics.page import Family, Page, labels_of
from profiler_daemon.daemon.metrics.readings import Readings, Total
from profiler_daemon.daemon.outbox import Outbox
from profiler_daemon.daemon.runner import Reading
from support import needs_perf, needs_program, needs_root, run, wait_for
from support.jobs import fresh_pages, touch
from support.nvml import CRASH, StandIn, build


def test_host_series_move_with_history_off(serve):
    served = serve("history: {duration: 0s}\ncollectors: {host: {interval: 20ms}, rapl: {enabled: false}}")
    before = wait_for(lambda: served.value("host_page_faults_total"))
    touch(fresh_pages(1000))
    wait_for(lambda: served.value("host_page_faults_total") >= before + 1000)
    assert served.value("host_memory_total_bytes") == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    assert served.value("build_info", version=__version__) == 1
    assert served.value("collector_success", collector="host") == 1
    assert served.value("collector_duration_seconds", collector="host") > 0
    assert served.value("collector_success", collector="rapl") is None
    assert (served.value("clock_synchronized") in (0, 1)) != bool(served.daemon.status()["prometheus"]["unavailable"])
    served.reload("collectors: {host: {enabled: false}}")
    assert not any(name.startswith("host_") for name in served.scrape())


@needs_perf
@needs_root
def test_perf_counters_carry_on_across_a_reload(serve):
    served = serve("collectors: {perf: {interval: 20ms}}")

    def faults():
        return served.value("perf_events_total", event="page-faults")

    wait_for(lambda: faults() is not None)
    for turn in range(5):
        touch(fresh_pages(5000))
        before = wait_for(lambda turn=turn: (count := faults()) >= 5000 * (turn + 1) and count)
    served.reload("collectors: {perf: {interval: 30ms}}")
    assert wait_for(faults) >= before
    touch(fresh_pages(5000))
    wait_for(lambda: faults() >= before + 5000)


@needs_program("gcc", "gcc")
@needs_program("promtool", "prometheus")
def test_promtool_passes_it_and_a_failed_collector_serves_nothing(serve, folder, monkeypatch):
    nvml = StandIn(build(folder), folder)
    for name, value in nvml.environment.items():
        monkeypatch.setenv(name, value)
    served = serve()
    with served.attach(job_ids=['"\n'], rank=1) as job:
        job.steps(0.1, **{name: [1] for name in ("on_cpu_us", "runnable_us", "throttled_us", "data_us", "gc_us")})
        wait_for(lambda: {"gpu_energy_joules_total", "gpu_throttled", "job_gc_seconds_total"} <= served.scrape().keys())
        run(["promtool", "check", "metrics"], input=served.text())
    assert [dict(labels)["device"] for labels in served.scrape()["gpu_power_watts"]] == ["0", "1"]
    nvml.fail(0, CRASH)
    wait_for(lambda: served.value("collector_success", collector="nvidia") == 0)
    assert not any(name.startswith("gpu_") for name in served.scrape())
    assert served.value("lost_records_total", source="nvidia") >= 1


def test_series_past_the_bound_are_counted(serve):
    served = serve(more="max_series: 5")
    wait_for(lambda: served.value("collector_success", collector="host"))
    found = served.scrape()
    assert sum(len(series) for name, series in found.items() if name.startswith(("host_", "perf_"))) == 5
    assert found["omitted_series"][()] >= 10


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1 << 40))))
def test_a_total_is_the_sum_of_each_keys_rises(readings):
    total, last, rises = Total(), {}, 0
    for key, value in readings:
        total.set(key, value)
        rises += max(0, value - last.get(key, 0))
        last[key] = value
        assert total.value() == rises


def rendered(page):
    families = text_string_to_metric_families(page.render().plain.decode())
    return [sample for family in families for sample in family.samples]


def test_a_restart_between_two_scrapes_loses_no_count_and_cgroups_are_kept_back():
    per_cpu = records.declare("cycles", "cycles", "events", "counter", "cpu")
    of_cgroup = records.declare("cycles", "cycles", "events", "counter", "host", labels=(("cgroup", "/a"),))
    readings = Readings("perf")
    for count, is_first in ((0, True), (100, False), (0, True), (150, False)):
        batch = SampleBatch()
        batch.add(per_cpu, count, 0)
        batch.add(per_cpu, count, 1)
        batch.add(of_cgroup, count, about=OPERATORS)
        reading = Reading(0, 0, "ok", "", batch, ())
        readings.receive(reading, is_first)
    for with_cgroups, expected in ((False, [500]), (True, [500, 250])):
        readings.add_to(page := Page(), reading, with_cgroups)
        assert [sample.value for sample in rendered(page)] == expected


@pytest.mark.parametrize(("value", "read"), [(os.fsdecode(b"eth\xff"), "eth\\xff"), ("\ud800", "\\ud800")])
def test_a_label_that_is_not_utf8_stays_text(value, read):
    page = Page()
    page.add(Family("a", "gauge", "A."), 1, labels_of(device=value))
    assert [sample.labels for sample in rendered(page)] == [{"device": read}]


def test_followers_gaps_and_a_full_queue_are_counted():
    before, sent = losses.LOST.copy(), []
    for count in (5, None, 0):
        losses.counting(sent.append)(records.packet(records.gap("perf", 1, 2, "", count=count)))
    outbox = Outbox(lambda: 0)
    for _ in range(3):
        outbox.put(records.Packet(bytes(100_000), rows=10))
    assert (losses.LOST - before, len(sent)) == ({"perf": 6, "queue": 20}, 3)
