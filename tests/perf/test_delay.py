"""A subscription whose records may wait loses none."""

import itertools

import pytest
from perf.harness import STRATEGIES, assert_planted, await_task, config

from support import needs_perf
from support.daemons import Client

SECOND = 10**9


@needs_perf
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_records_come_seldom_and_whole(start_daemon, job, strategy):
    with Client(start_daemon(config(strategy=strategy)).socket) as client:
        client.subscribe(pid=job.pid, events="page-faults", collectors=[], delay=SECOND)
        polls = (client.until("clock")["monotonic"] for _ in range(10))
        assert any(second - first > SECOND // 2 for first, second in itertools.pairwise(polls))
        child = job.start("child")
        await_task(client, child)
        spans = [job("plant(500)"), job("plant(700)", on=child)]
        records = client.stop()
    for span, count in zip(spans, (500, 700), strict=True):
        assert_planted(records, span, count)
