import contextlib
import math
import os
from functools import partial

import pytest

from profiler_daemon.daemon.metrics.jobs import MOST_IDENTITIES
from support import OTHER_USER, USER, as_user, needs_root, wait_for
from support.daemons import of_type
from support.jobs import running
from support.reporter import reporter

COUNT = "job_step_seconds_count"
JOB = """
import os, time
os.environ.update(PROFILER_DAEMON_SOCKET={socket!r}, SLURM_JOB_ID="7", RANK="{rank}")
import profiler_daemon
profiler_daemon.attach()
while True:
    time.sleep(0.01)
    profiler_daemon.step()
"""


def job(served, rank):
    return running(JOB.format(socket=served.daemon.socket, rank=rank))


def test_a_jobs_steps_add_up_and_go_when_it_ends(serve):
    served, name = serve(), 'a "b"\\n\n} 1\né'
    with served.attach(job_ids=[name, "other"], rank=0) as attached:
        attached.steps(0.01, 0.2, 0.2, on_cpu_us=[1e3, 2e3, math.inf], throttled_us=[math.nan] * 3, gc_us=[0, -5, 0])
        labels = {"job_id": name, "rank": "0"}
        assert wait_for(lambda: served.value(COUNT, **labels)) == 3
        assert served.value("job_step_seconds_sum", **labels) == pytest.approx(0.41)
        below = {dict(key)["le"]: count for key, count in served.scrape()["job_step_seconds_bucket"].items()}
        assert [below[bound] for bound in ("0.005", "0.01", "0.1", "0.25", "+Inf")] == [0, 1, 1, 3, 3]
        assert served.value("job_on_cpu_seconds_total", **labels) == 0.003
        assert served.value("job_gc_seconds_total", **labels) == 0
        assert not {"job_throttled_seconds_total", "job_data_seconds_total"} & served.scrape().keys()
        served.reload("collectors: {host: {interval: 2s}}")
        assert served.value(COUNT, **labels) == 3
    wait_for(lambda: not any(name.startswith("job_") for name in served.scrape()))


def test_real_jobs_that_collide_stay_apart_and_overflow_is_counted(serve):
    served = serve(more="max_jobs: 2")
    with job(served, 3):
        wait_for(lambda: served.value("job_on_cpu_seconds_total", job_id="7", rank="3"))
        with job(served, 3) as second:
            wait_for(lambda: served.value(COUNT, job_id="7", rank="3", pid=str(second.pid)))
            with served.attach() as third:
                third.steps(0.1)
                wait_for(lambda: served.value("omitted_jobs") == 1)
                assert len(served.scrape()[COUNT]) == 2
                assert not any(name.startswith(("process_", "cgroup_")) for name in served.scrape())
                second.kill()
                wait_for(lambda: served.value(COUNT, pid=str(os.getpid())) == 1)


@needs_root
@pytest.mark.parametrize("bound", ["max_jobs", "max_series"])
def test_a_user_who_holds_every_slot_gives_way_to_another(serve, bound):
    names = ("perf", "host", "nvidia", "amd", "rdma", "rapl", "tpu", "aiu")
    off = f"collectors: {{{', '.join(f'{name}: {{enabled: false}}' for name in names)}}}"
    served = serve(off, {"max_jobs": "max_jobs: 3", "max_series": "max_series: 60"}[bound])
    with contextlib.ExitStack() as stack:

        def start(uid, name, attached):
            job = stack.enter_context(reporter(served.daemon, partial(as_user, uid)))
            job.do(f"send(type='attach', job_ids=[{name!r}]); steps(1)")

            def shown():
                page = served.scrape()
                ids = {dict(labels)["job_id"] for labels in page.get(COUNT, ())}
                return len(ids) + page["omitted_jobs"][()] == attached and ids

            return wait_for(shown)

        assert [start(USER, name, count) for count, name in enumerate("abcd", 1)][-1] == set("abc")
        assert start(OTHER_USER, "x", 5) == set("abx")
        assert start(OTHER_USER, "y", 6) == set("abx")


@pytest.mark.parametrize("reconnects", [False, True])
def test_a_job_that_keeps_changing_its_id_goes_by_its_pid(serve, reconnects):
    served, seen = serve(), set()
    with contextlib.ExitStack() as stack:
        attached = stack.enter_context(served.attach())
        for index in range(MOST_IDENTITIES + 4):
            if reconnects:
                stack.close()
                wait_for(lambda: COUNT not in served.scrape())
                attached = stack.enter_context(served.attach())
            attached.send(type="attach", job_ids=[f"try{index}"])
            attached.steps(0.1, dropped=1)
            wait_for(lambda index=index: served.value("lost_records_total", source="steps") == index + 1)
            seen.update(served.scrape()[COUNT])
    assert seen == {(("pid", str(os.getpid())),), *((("job_id", f"try{index}"),) for index in range(MOST_IDENTITIES))}


def test_without_job_labels_the_sums_outlive_the_jobs(serve):
    served = serve(more="job_labels: false")
    for rank in (1, 2):
        with served.attach(job_ids=["secret"], rank=rank) as attached:
            attached.steps(0.1, runnable_us=[5e5])
            wait_for(lambda rank=rank: served.value(COUNT) == rank)
            assert "secret" not in served.text()
        wait_for(lambda: not served.daemon.status()["jobs"])
    served.reload(more="job_labels: false")
    assert (served.value(COUNT), served.value("job_runnable_seconds_total")) == (2, 1)


def test_lost_steps_are_counted(serve):
    served = serve()
    assert served.value("lost_records_total", source="steps") == 0
    with served.attach() as attached:
        attached.steps(0.1, dropped=7)
        assert wait_for(lambda: served.value("lost_records_total", source="steps")) == 7


@pytest.mark.parametrize(
    ("identity", "keys"), [({"job_ids": ["7", "x"], "rank": 0}, {"job_id": "7", "rank": 0}), ({}, {})]
)
def test_recorded_steps_name_their_job_and_rank_where_known(serve, identity, keys):
    served = serve()
    with served.attach(**identity) as attached:
        attached.steps(0.1)
        (record,) = wait_for(lambda: of_type(served.daemon.history(), "spans"))
    assert {key: record[key] for key in ("job_id", "rank") if key in record} == keys
