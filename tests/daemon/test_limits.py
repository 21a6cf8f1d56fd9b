import contextlib
import os
import resource

import pytest

from support import USER, needs_perf, needs_root, wait_for
from support.daemons import Client, client_of, of_type
from support.jobs import IDLE, running


def test_connections(start_daemon):
    daemon = start_daemon("limits: {connections_per_user: 2}")
    wait_for(lambda: daemon.status().get("clients") == 0)
    with Client(daemon.socket) as first, Client(daemon.socket) as second, Client(daemon.socket) as third:
        code, message = third.refusal()
        assert (code, "raise limits.connections_per_user" in message) == ("limit", True)
        assert first.subscribe().stop()
        assert second.subscribe().stop()
    wait_for(lambda: daemon.status()["type"] == "status")


@needs_root
def test_one_users_subscriptions_do_not_use_up_anothers(start_daemon):
    daemon = start_daemon("limits: {subscriptions_per_user: 1}")
    with (
        client_of(USER, daemon.socket) as first,
        client_of(USER, daemon.socket) as second,
        Client(daemon.socket) as root,
    ):
        first.subscribe()
        second.send(type="subscribe")
        assert "raise limits.subscriptions_per_user" in second.refusal()[1]
        assert root.subscribe().stop()


@needs_perf
@pytest.mark.parametrize("limit", ["events_per_user: 24", "ring_memory_per_user: 1MB"])
def test_perf_events_and_their_rings(start_daemon, limit):
    daemon = start_daemon(f"limits: {{{limit}}}\ncollectors: {{perf: {{host_wide: false, strategy: thread}}}}")
    with running(IDLE) as job, contextlib.ExitStack() as stack:
        for _ in range(60):
            client = stack.enter_context(Client(daemon.socket))
            client.send(type="subscribe", pid=job.pid, events="page-faults")
            answer = next(record for record in client if record["type"] in ("subscribed", "error"))
            if answer["type"] == "error":
                break
        assert answer["code"] == "limit"
        assert f"limits.{limit.partition(':')[0]}" in answer["message"]
    wait_for(lambda: daemon.status()["clients"] == 0)


def test_with_no_descriptor_left_it_says_so_and_recovers(daemon):
    with Client(daemon.socket) as served:
        served.subscribe()
        limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
        highest = max(map(int, os.listdir(f"/proc/{daemon.pid}/fd")))
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (highest + 1, limits[1]))
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(Client(daemon.socket)) for _ in range(10)]
            assert "Raise its `ulimit -n`" in clients[-1].refusal()[1]
            served.records.clear()
            for _ in range(3):
                served.until("clock")
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
        assert served.stop()
    wait_for(lambda: {each["state"] for each in daemon.status()["collectors"].values()} <= {"ok", "off", "unavailable"})


@needs_perf
@pytest.mark.system  # Its faults would overflow the rings of the quick tests that follow a whole CPU.
def test_a_client_that_never_reads_loses_counted_rows_and_holds_up_no_other(start_daemon):
    shrink = "from profiler_daemon.daemon import budgets; budgets._CLIENT_QUEUE = 1 << 18"
    code = f"{shrink}; import sys; from profiler_daemon.cli import main; main(sys.argv[4:])"
    daemon = start_daemon(wrap=lambda command: [command[0], "-c", code, *command])
    faults = (
        "import mmap\ninput()\nfor _ in range(300): mmap.mmap(-1, 4096000).write(bytes(4096000))\nprint(flush=True)"
    )
    with running(f"{faults}\ninput()") as job, Client(daemon.socket) as deaf, Client(daemon.socket) as other:
        deaf.subscribe(pid=job.pid, events="page-faults")
        print(file=job.stdin, flush=True)
        job.stdout.readline()
        assert other.subscribe().until("samples")
        records = deaf.stop()
    gaps = of_type(records, "gap")
    assert "queue" in {gap["source"] for gap in gaps}
    assert (
        sum(each["rows"] for each in of_type(records, "samples")) + sum(gap.get("count", 0) for gap in gaps) >= 300_000
    )


def test_half_a_request_holds_up_no_one_and_a_killed_client_is_forgotten(daemon):
    subscriber = f"import profiler_daemon, os\nos.environ['PROFILER_DAEMON_SOCKET'] = {daemon.socket!r}\n"
    with Client(daemon.socket) as half, running(f"{subscriber}with profiler_daemon.record(): input()") as job:
        half.socket.sendall(b"\x82\xa4type\xa9subs")
        wait_for(lambda: [each["pid"] for each in daemon.status()["jobs"]] == [job.pid])
    wait_for(lambda: daemon.status()["clients"] == 0)
    assert daemon.status()["jobs"] == []
