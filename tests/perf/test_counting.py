"""Counts read at an interval: for each thread, each CPU, and a cgroup."""

import os
import struct
from pathlib import Path

import pytest
from perf.harness import (
    STRAY_FAULTS,
    SYS,
    Recorder,
    await_task,
    config,
    growth,
    needs_host_wide,
    perf_descriptors,
    set_online,
    unavailable,
)

from profiler_daemon.collectors.base import EVERYONE, OPERATORS, Roots, SampleBatch
from profiler_daemon.collectors.cgroup import find_mounts
from profiler_daemon.collectors.perf import counters
from profiler_daemon.collectors.perf.counting import CountingFollower
from profiler_daemon.collectors.perf.encoding import core_pmus, online_cpus
from profiler_daemon.collectors.perf.host import PerfCollector
from profiler_daemon.config.schema import PerfSettings
from support import OPTIONAL, needs_perf, needs_root, wait_for
from support.daemons import Client, of_type, rows

pytestmark = needs_perf
OURS = sorted(os.sched_getaffinity(0))


def test_each_thread_is_counted_to_its_end(start_daemon, job):
    daemon, old = start_daemon(config()), job.start("thread")
    with Client(daemon.socket) as client:
        client.subscribe(pid=job.pid, events="page-faults,task-clock", per_op=False, collectors=[])
        new = job.start("thread")
        await_task(client, new)
        while not any(key == new for _, key, _ in rows(client.records, "page-faults")):
            client.until("samples")
        planted = {job.pid: 1000, old: 2000, new: 3000}
        for tid, pages in planted.items():
            job(f"plant({pages})", on=None if tid == job.pid else tid)
        job(f"finish({new})")
        await_task(client, new, "end")
        records = client.stop()
    for tid, pages in planted.items():
        assert pages <= growth(records, "page-faults", tid) <= pages + 8 * STRAY_FAULTS
    assert perf_descriptors(daemon.pid) == 0


def test_readings_that_are_sent_together_come_before_the_clock_that_covers_them(start_daemon, job):
    with Client(start_daemon(config()).socket) as client:
        client.subscribe(pid=job.pid, events="page-faults", per_op=False, interval=10_000_000, collectors=[])
        while client.until("samples")["rows"] < 2:
            pass
        job("plant(1000)")
        records = client.stop()
    assert growth(records, "page-faults", job.pid) >= 1000
    series = of_type(records, "series")
    for place, record in enumerate(records):
        if record["type"] == "clock":
            assert all(row[0] >= record["monotonic"] for row in rows([*series, *records[place:]], "page-faults"))


@needs_host_wide
def test_the_host_is_counted_on_each_cpu(start_daemon, job):
    os.sched_setaffinity(job.pid, {OURS[-1]})
    with Client(start_daemon(config()).socket) as client:
        client.subscribe(events="page-faults,cycles", collectors=[])
        job("plant_many(20)")
        records = client.stop()
    assert {key for _, key, _ in rows(records, "page-faults", scope="cpu")} == online_cpus(SYS)
    assert growth(records, "page-faults", OURS[-1]) >= 20_000
    if not core_pmus(SYS):
        assert unavailable(records) == {"cycles": "this machine exposes no hardware counters (common in VMs)."}
        assert rows(records, "cycles") == []


@pytest.fixture
def collect():
    made = []

    def start(sys=SYS, **settings):
        made.append(PerfCollector(PerfSettings(events=("page-faults",), **settings), Roots(sys=sys)))

        def sample(about=EVERYONE, collector=made[-1]):
            collector.sample(batch := SampleBatch(), ())
            found = batch.rows.get(about)
            return dict(zip(found.keys, found.values, strict=True)) if found else {}, batch.unavailable

        return sample

    before = perf_descriptors()
    yield start
    for collector in made:
        collector.close()
    assert perf_descriptors() == before


@needs_host_wide
@pytest.mark.skipif(len(OURS) < 2, reason=f"{OPTIONAL}needs two CPUs")
def test_a_cpus_total_carries_on_after_it_was_offline(collect, job, tmp_path):
    cpu = OURS[1]
    os.sched_setaffinity(job.pid, {cpu})
    sample = collect(set_online(tmp_path, OURS[:2]))
    sample()
    job("plant(5000)")
    before = sample()[0][cpu]
    set_online(tmp_path, OURS[:1])
    assert sample()[0].keys() == {OURS[0]}
    set_online(tmp_path, OURS[:2])
    sample()
    job("plant(500)")
    assert sample()[0][cpu] >= before + 500 >= 5500


@needs_host_wide
def test_counters_that_a_brief_hotplug_stopped_are_opened_again(collect, job, monkeypatch):
    os.sched_setaffinity(job.pid, {OURS[0]})
    sample = collect()
    with monkeypatch.context() as patch:
        patch.setattr(counters, "read_packed", lambda fds, _: [struct.pack("=4Q", 1, 100, 100, 7) for _ in fds])
        assert sample()[0][OURS[0]] == 7
        assert sample()[0] == {}
    sample()
    job("plant(500)")
    assert sample()[0][OURS[0]] >= 507


def starve(monkeypatch, is_starved=lambda leader: True):
    """Make groups read as the kernel's do when they never get a counter, and the others as idle."""
    real = counters.read_packed

    def read(fd, most):
        enabled = counters.unpack(*real([fd], most))[1]
        return struct.pack("=4Q", 1, enabled + 1 if is_starved(fd) else 0, 0, 0)

    monkeypatch.setattr(counters, "read_packed", lambda leaders, most: [read(fd, most) for fd in leaders])


@needs_host_wide
def test_an_event_without_a_counter_is_absent_and_in_time_has_a_reason(collect, monkeypatch):
    starve(monkeypatch)
    sample = collect()
    assert sample()[0] == {}
    assert "no hardware counter" in wait_for(lambda: sample()[1])["page-faults"]


def test_a_thread_without_a_counter_has_a_gap(job, follow, monkeypatch):
    starve(monkeypatch)
    recorder = Recorder(job.pid)
    follower = follow(CountingFollower, recorder)
    job("plant(500)")
    follower.poll(final=True)
    assert len(rows(recorder.records, "page-faults")) == 1  # Where it started from.
    assert ["no hardware counter" in gap["reason"] for gap in of_type(recorder.records, "gap")] == [True]


@pytest.fixture
def cgroup(start_job):
    mounts = find_mounts(Path("/proc"))
    mount = mounts.get("perf_event") or mounts.get("")
    if mount is None or not os.access(mount.point, os.W_OK):
        pytest.skip(f"{OPTIONAL}needs a cgroup file system that can be written")
    folder = mount.point / f"profiler-daemon-test-{os.getpid()}"
    folder.mkdir()
    member = start_job()
    (folder / "cgroup.procs").write_text(str(member.pid))
    yield folder, member
    member.kill()
    if folder.exists():
        folder.rmdir()


@needs_root
def test_a_cgroup_counts_its_members_alone(start_daemon, cgroup, job):
    folder, member = cgroup
    with Client(start_daemon(config(events=["page-faults"], cgroups=[folder.name, "absent"])).socket) as client:
        client.subscribe(collectors=["perf"]).until("samples")
        member("plant(2000)")
        job("plant(3000)")
        done = job("sleep(0)")["end"]
        while client.until("samples")["time"] < done:
            pass
        records = client.stop()
    assert 2000 <= growth(records, "page-faults", 0, labels={"cgroup": folder.name}) <= 2000 + 8 * STRAY_FAULTS
    assert "Check collectors.perf.cgroups" in unavailable(records)["perf.cgroup absent"]


@needs_root
def test_a_cgroup_that_is_made_again_is_counted_again(collect, cgroup, job):
    folder, member = cgroup
    sample = collect(host_wide=False, cgroups=(str(folder),))
    sample()
    member.kill()
    folder.rmdir()
    folder.mkdir()
    (folder / "cgroup.procs").write_text(str(job.pid))
    sample()
    job("plant(500)")
    total = sample(OPERATORS)[0][0]
    job.kill()
    assert 500 <= total <= 500 + 8 * STRAY_FAULTS


@needs_root
def test_idle_cpus_do_not_make_a_starved_cgroup_read_zero(collect, cgroup, monkeypatch):
    leaders = []
    starve(monkeypatch, lambda leader: leaders.append(leader) or leader == leaders[0])
    totals, reasons = collect(host_wide=False, cgroups=(cgroup[0].name,))(OPERATORS)
    assert totals == {}
    assert "no hardware counter" in reasons[f"page-faults of cgroup {cgroup[0].name}"]
