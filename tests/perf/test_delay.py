"""A subscription whose records may wait loses none."""

import itertools
from array import array

import pytest
from perf.harness import STRATEGIES, assert_planted, await_task, config

from support import needs_perf
from support.daemons import Client, of_type, rows

SECOND = 10**9


@needs_perf
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_records_come_seldom_and_whole(start_daemon, job, strategy):
    with Client(start_daemon(config(strategy=strategy)).socket) as client:
        client.subscribe(pid=job.pid, events="page-faults", collectors=[], delay=SECOND)
        polls = (client.until("clock")["monotonic"] for _ in range(30))
        assert any(second - first > SECOND // 2 for first, second in itertools.pairwise(polls))
        child = job.start("child")
        await_task(client, child)
        spans = [job("plant(500)"), job("plant(700)", on=child)]
        records = client.stop()
    for span, count in zip(spans, (500, 700), strict=True):
        assert_planted(records, span, count)


def test_the_collectors_are_still_read_between_their_batches(start_daemon, job):
    with Client(start_daemon().socket) as client:
        client.subscribe(pid=job.pid, collectors=["host", "process", "cgroup"], delay=SECOND)
        wanted = {"host_page_faults", "process_resident_bytes"}
        for _ in range(60):
            client.until("clock")
            names = {each["id"]: each["name"] for each in of_type(client.records, "series")}
            joined = [each for each in of_type(client.records, "samples") if isinstance(each["series"], bytes)]
            joined = [each for each in joined if isinstance(each["time"], bytes)]
            if wanted <= {names[number] for each in joined for number in array("I", each["series"])}:
                break
        else:
            pytest.fail("no batch held several readings")
    for name in wanted:
        times = [time for time, _, _ in rows(client.records, name)]
        assert times == sorted(set(times))
