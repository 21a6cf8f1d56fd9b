"""Each strategy on real perf events, through a real daemon."""

import os
import signal

import pytest
from perf.harness import (
    STRATEGIES,
    assert_planted,
    await_task,
    config,
    gaps_over,
    notes,
    perf_descriptors,
    stamps,
    states,
    tasks,
    unavailable,
)

from support import needs_perf, needs_root, wait_for
from support.daemons import Client, of_type, rows

pytestmark = needs_perf


@pytest.fixture(params=STRATEGIES)
def strategy(request):
    return request.param


@pytest.fixture
def daemon(start_daemon, strategy):
    return start_daemon(config(strategy=strategy))


@pytest.fixture
def client(daemon):
    with Client(daemon.socket) as client:
        yield client


def subscribe(client, job, events="page-faults"):
    return client.subscribe(pid=job.pid, events=events, collectors=[])


def test_every_thread_and_child_is_counted_once(client, job, start_job, strategy):
    bystander = start_job()
    ids = [job.start("thread"), job.start("child")]
    subscribe(client, job)
    ids += [job.start("thread"), job.start("child")]
    await_task(client, ids[-1])
    grandchild = job("start('child')", on=ids[-1])[0]
    for tid in (*ids, grandchild):
        await_task(client, tid)
    spans = [job("plant(500)"), *(job(f"plant({600 + 100 * n})", on=tid) for n, tid in enumerate(ids))]
    spans.append(job(f"ask({grandchild}, 'plant(1000)')", on=ids[-1]))
    bystander("plant(100)")
    records = client.stop()

    assert notes(records)[0]["strategy"] == strategy
    for n, span in enumerate(spans):
        assert_planted(records, span, 500 + 100 * n)
    owners = {key: task["process"] for key, task in tasks(records, "start").items()}
    assert owners == {job.pid: job.pid, ids[0]: job.pid, ids[2]: job.pid} | {
        pid: pid for pid in (*ids[1::2], grandchild)
    }
    assert tasks(records, "start")[grandchild]["parent"] == ids[-1]
    assert bystander.pid not in {key for name in ("page-faults", "thread_state") for _, key, _ in rows(records, name)}


def test_a_new_threads_first_work_is_counted_or_lies_in_a_gap(daemon, client, job, strategy):
    subscribe(client, job)
    os.kill(daemon.pid, signal.SIGSTOP)
    tid, span = job("start('thread', 'plant(500)')")
    os.kill(daemon.pid, signal.SIGCONT)
    await_task(client, tid)
    records = client.stop()
    if strategy == "thread":
        assert [gap["reason"] for gap in gaps_over(records, span)] == ["a new thread's events were not open yet"]
    else:
        assert_planted(records, span, 500)


def test_states_tell_a_sleep_from_a_neighbour(client, job, start_job):
    neighbour = start_job()
    for process in (job, neighbour):
        os.sched_setaffinity(process.pid, {min(os.sched_getaffinity(0))})
    subscribe(client, job, "context-switches")
    asleep = job("sleep(0.05)")
    print("spin(60)", file=neighbour.process.stdin, flush=True)
    crowded = job("spin(0.1)")
    neighbour.kill()
    records = client.stop()

    assert states(records, asleep)["blocked"] > 45e6
    spent = states(records, crowded)
    assert spent["runnable"] > 20e6 > spent["blocked"]
    # Only one way, since the thread's own clock leaves out what a hypervisor steals.
    assert spent["on_cpu"] > 0.95 * crowded["cpu"]
    assert [each["derive"] for each in of_type(records, "series") if each["name"] == "context-switches"] == ["switches"]


def test_two_subscribers_do_not_disturb_each_other(daemon, client, job):
    subscribe(client, job)
    with Client(daemon.socket) as other:
        subscribe(other, job)
        both = job("plant(500)")
        assert_planted(other.stop(), both, 500)
    alone = job("plant(700)")
    records = client.stop()
    assert_planted(records, both, 500)
    assert_planted(records, alone, 700)


def test_a_target_that_exits_ends_its_subscription(daemon, client, job):
    subscribe(client, job)
    span = job("plant(500)")
    assert perf_descriptors(daemon.pid) > 0
    assert job.exit() == 0
    assert client.until("end")["reason"] == "exited"
    assert_planted(client.records, span, 500)
    assert tasks(client.records, "end")[job.pid]["end"] > span["end"]
    assert perf_descriptors(daemon.pid) == 0


def test_a_thread_that_execs_is_followed_under_its_new_id(client, job):
    subscribe(client, job)
    assert job("become_from_a_thread()") == job.pid
    starts = lambda: [task for task in of_type(client.records, "task") if task["key"] == job.pid and "start" in task]  # noqa: E731
    for _ in range(200):  # The clock records keep coming, so bound the wait by their number.
        if len(starts()) == 2:
            break
        client.until("clock")
    span = job("plant(500)")
    records = client.stop()
    assert len(starts()) == 2
    assert_planted(records, span, 500)


@pytest.mark.system  # Its threads would overflow the rings of the quick tests that follow a whole CPU.
def test_twenty_thousand_short_threads(daemon, client, job, strategy):
    subscribe(client, job)
    held = perf_descriptors(daemon.pid)
    storm = job("timed(churn, 20_000)")
    late = job.start("thread")
    # By its time too, since one of the many may have had the same id.
    next(
        each
        for each in client
        if each["type"] == "task" and each["key"] == late and each.get("start", 0) > storm["end"]
    )
    job(f"finish({late})")
    wait_for(lambda: perf_descriptors(daemon.pid) == held)
    span = job("plant(500)")
    records = client.stop()

    assert_planted(records, span, 500)
    started = [task for task in of_type(records, "task") if "start" in task]
    assert len(started) + sum(gap.get("count", 0) for gap in of_type(records, "gap")) >= 20_002
    assert len(started) <= 20_002
    assert tasks(records, "start").keys() - tasks(records, "end").keys() <= {job.pid, late}
    assert job.pid not in tasks(records, "end")
    assert (perf_descriptors(daemon.pid), job.exit()) == (0, 0)


@needs_root
def test_a_job_in_a_pid_namespace_is_named_as_it_knows_itself(client, start_job):
    job = start_job(wrap=lambda command: ["unshare", "--pid", "--fork", *command])
    with open(f"/proc/{job.pid}/task/{job.pid}/children") as children:
        outer = int(children.read())
    client.subscribe(pid=outer, events="page-faults", collectors=[])
    inner = job.start("thread")
    while len(tasks(client.records, "start")) < 2:
        client.until("task")
    span = job("plant(500)", on=inner)
    records = client.stop()

    keys = {(task["pid"], task["tid"]): key for key, task in tasks(records, "start").items()}
    assert keys.keys() == {(1, 1), (1, inner)}
    assert keys[1, 1] == outer
    assert_planted(records, span | {"tid": keys[1, inner]}, 500)


@pytest.mark.parametrize("strategy", ["auto"])
def test_an_event_that_cannot_be_counted_has_a_reason_and_no_series(client, job):
    refused = {
        "context-switches:u": "only in kernel mode",
        "task-clock:u": "does not split CPU time",
        "software/config=1/": "Ask for it as task-clock",
        "absent/event=1/": "no PMU named",
    }
    subscribe(client, job, [*refused, "minor-faults:u"])
    span = job("plant(500)")
    records = client.stop()
    assert unavailable(records).keys() == refused.keys()
    assert all(refused[name] in reason for name, reason in unavailable(records).items())
    assert {series["name"] for series in of_type(records, "series")} == {"thread_state", "minor-faults:u"}
    assert stamps(records, span, "minor-faults:u") >= 500
