"""What a daemon without privilege can do, and what a user without privilege is shown."""

import errno
import os
import signal
import sys

import pytest
from perf.harness import (
    assert_planted,
    await_task,
    config,
    growth,
    notes,
    states,
    tasks,
    unavailable,
)

from profiler_daemon.collectors.perf import access
from support import OPTIONAL, USER, as_user, needs_perf, needs_program, needs_root, unprivileged
from support.daemons import Client, client_of, of_type, rows

pytestmark = needs_perf
at_level_2 = pytest.mark.skipif(access.paranoid_level() != 2, reason=f"{OPTIONAL}needs kernel.perf_event_paranoid at 2")


@at_level_2
@pytest.mark.parametrize(("asked", "used"), [("auto", "inherit"), ("cpu", "thread")])
def test_without_privilege_user_mode_is_counted(start_daemon, start_job, asked, used):
    daemon, job = start_daemon(config(strategy=asked), wrap=unprivileged), start_job(wrap=unprivileged)
    with Client(daemon.socket) as client:
        client.subscribe(pid=job.pid, events="page-faults,context-switches,page-faults:k,cpu-migrations", collectors=[])
        child = job.start("child")
        await_task(client, child)
        planted, asleep = job("plant(500)", on=child), job("sleep(0.05)")
        records = client.stop()
    assert notes(records)[0]["strategy"] == used
    assert_planted(records, planted, 500)
    assert states(records, asleep)["blocked"] > 45e6
    assert [each["user_only"] for each in of_type(records, "series") if each["name"] == "page-faults"] == [True]
    assert unavailable(records).keys() == {"page-faults:k", "cpu-migrations"}
    assert all("CAP_PERFMON" in reason for reason in unavailable(records).values())


@at_level_2
def test_without_privilege_nothing_is_counted_as_zero(start_daemon, start_job):
    daemon, job = start_daemon(wrap=unprivileged), start_job(wrap=unprivileged)
    with Client(daemon.socket) as client, Client(daemon.socket) as host:
        client.subscribe(pid=job.pid, events="cs,software/config=3/,task-clock", per_op=False, collectors=[])
        span = job("spin(0.02)")
        records = client.stop()
        host.subscribe(events="page-faults", collectors=[]).stop()
    assert unavailable(records).keys() == {"context-switches", "software/config=3/"}
    assert [(each["name"], each.get("user_only")) for each in of_type(records, "series")] == [("task-clock", None)]
    assert growth(records, "task-clock", job.pid) > 0.95 * span["cpu"]
    assert "needs CAP_PERFMON" in unavailable(host.records)["page-faults"]
    assert of_type(host.records, "samples") == []


@needs_root
@needs_program("prlimit", "util-linux")
@pytest.mark.skipif(access.paranoid_level() == -1, reason=f"{OPTIONAL}locked memory has no limit at paranoid level -1")
@pytest.mark.parametrize("strategy", ["inherit", "thread"])
def test_little_locked_memory_shrinks_the_rings_and_says_so(start_daemon, start_job, strategy):
    def alone(command):
        """The limit is for all of a user's processes, and other tests run at the same time."""
        return as_user(USER + 3, ["prlimit", "--memlock=65536", *command])

    daemon, job = start_daemon(config(strategy=strategy), wrap=alone), start_job(wrap=alone)
    with Client(daemon.socket) as first, Client(daemon.socket) as second:
        for client in (first, second):  # The second gets what the first has left.
            client.subscribe(pid=job.pid, events="page-faults", collectors=[])
        span = job("plant(100)")
        for client in (first, second):
            records = client.stop()
            assert [(note["strategy"], note["rings_shrunk"]) for note in notes(records)] == [(strategy, True)]
            assert_planted(records, span, 100)


def raise_rights(job, python):
    job(f"os.environ.update(PYTHONHOME={sys.base_prefix!r})")
    assert job(f"become({str(python)!r})") == job.pid
    assert job("os.geteuid()") == USER + 7


@needs_root
@pytest.mark.parametrize("strategy", ["inherit", "cpu", "thread", "counting"])
def test_the_owner_sees_nothing_after_a_setuid_exec(start_daemon, start_job, setuid_python, strategy):
    daemon = start_daemon(config(strategy=strategy.replace("counting", "auto")))
    job = start_job(wrap=lambda command: as_user(USER, command))
    child = job.start("child")
    os.kill(child, signal.SIGSTOP)  # It outlives the exec, which closes its input, and keeps the subscription going.
    with client_of(USER, daemon.socket) as client:
        client.subscribe(pid=job.pid, events="page-faults", per_op=strategy != "counting", collectors=[])
        before = job("plant(500)")
        os.kill(daemon.pid, signal.SIGSTOP)  # So that it finds records from before and after in one ring.
        raise_rights(job, setuid_python)
        secret = job("plant(5000)")
        os.kill(daemon.pid, signal.SIGCONT)
        job("start('child', 'plant(100)')")
        records = client.stop()
    assert tasks(records, "start").keys() == {job.pid, child}
    if strategy == "counting":
        assert 500 <= growth(records, "page-faults", job.pid) < 5000
    else:
        assert_planted(records, before, 500)
        seen = [row for name in ("page-faults", "thread_state") for row in rows(records, name) if row[1] != child]
        assert max(seen)[0] < secret["start"]


@needs_root
@pytest.mark.parametrize("strategy", ["inherit", "cpu"])
def test_root_follows_a_setuid_exec_or_is_told_why_not(start_daemon, start_job, setuid_python, strategy):
    daemon, job = start_daemon(config(strategy=strategy)), start_job(wrap=lambda command: as_user(USER, command))
    with Client(daemon.socket) as client:
        client.subscribe(pid=job.pid, events="page-faults", collectors=[])
        raise_rights(job, setuid_python)
        gap = client.until("gap")
        span = job("plant(500)")
        records = client.stop()
    assert gap["key"] == job.pid
    if strategy == "cpu":
        assert_planted(records, span, 500)
    else:
        assert "setuid" in gap["reason"]
        assert gap["start"] < span["start"] < span["end"] < gap["end"]


@needs_root
def test_a_user_may_not_choose_host_wide_events(daemon):
    with client_of(USER, daemon.socket) as client:
        records = client.subscribe(events="page-faults", collectors=[]).stop()
    assert "only root" in unavailable(records)["page-faults"]
    assert of_type(records, "samples") == []


@pytest.mark.parametrize(
    ("code", "level", "held", "seccomp", "said"),
    [
        (errno.ENOSYS, None, set(), False, "this kernel has no perf events"),
        (errno.EACCES, 3, set(), True, "sysctl kernel.perf_event_paranoid=2"),
        (errno.EACCES, 4, {"CAP_PERFMON"}, False, "CAP_PERFMON is not enough"),
        (errno.EPERM, 4, set(), True, "--cap-add PERFMON"),
        (errno.EACCES, 2, set(), False, "SELinux"),
    ],
)
def test_a_ban_is_explained(code, level, held, seccomp, said):
    assert said in access.explain_ban(OSError(code, os.strerror(code)), level, held, seccomp)
