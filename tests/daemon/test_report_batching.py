"""Real connections on a loop that the test turns, so nothing depends on when a timer fires."""

import contextlib
import socket
from types import SimpleNamespace

import msgpack
import pytest

from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.peer import Peer
from profiler_daemon.daemon.report_batching import FEW, ReportBatching


class Host:
    def __init__(self, stack, count):
        self.loop = stack.enter_context(contextlib.closing(Loop()))
        self.loop.call_later = lambda delay, callback: SimpleNamespace(cancel=lambda: None)
        self.batching, self.heard = ReportBatching(self.loop), []
        self.reporter = SimpleNamespace(is_awaited=False)
        for _ in range(count):
            ours, self.job = map(stack.enter_context, socket.socketpair())
            handle = lambda _, report: self.heard.append(report.steps)  # noqa: E731
            self.connection = Connection(self.loop, ours, Peer(ours, lambda: None), handle, lambda _: 1 << 20)
            stack.callback(self.connection.close)
            self.connection.start()
            self.batching.add(self.connection, self.reporter)
        self.turn()
        self.batching.tick()
        self.batching.tick()

    def turn(self):
        self.loop._run_posted()
        for fd, events in self.loop._epoll.poll(0):
            self.loop._handlers[fd](events)

    def report(self, steps, data=b""):
        """Of the last job. Returns whether the daemon woke for it."""
        self.job.sendall(msgpack.packb({"type": "sampled", "data": data, "steps": steps, "stepped_at": 0}))
        self.turn()
        return steps in self.heard


@pytest.fixture
def host():
    with contextlib.ExitStack() as stack:
        yield Host(stack, FEW + 1)


def test_a_few_jobs_are_read_at_once():
    with contextlib.ExitStack() as stack:
        assert Host(stack, FEW).report(1)


def test_the_reports_of_many_wait_for_the_next_reading(host):
    assert (host.report(1), host.report(2)) == (False, False)
    host.batching.catch_up()
    assert host.heard == [1, 2]


def test_a_job_that_hangs_up_is_read_at_once(host):
    host.report(1)
    host.job.close()
    host.turn()
    assert host.heard == [1]


def test_one_that_is_sent_an_order_is_read_at_once_for_as_long_as_it_is_awaited(host):
    host.reporter.is_awaited = True
    host.connection.send({"type": "snapshot", "id": 1})
    assert host.report(1)
    host.batching.tick()
    assert host.report(2)
    host.reporter.is_awaited = False
    host.batching.tick()
    assert not host.report(3)


def test_one_that_sends_much_is_read_at_once(host):
    host.report(1, bytes(40_000))
    host.batching.tick()
    assert host.report(2)


def test_when_few_are_left_they_are_read_at_once_again(host):
    next(iter(host.batching._reporters)).close()
    host.batching.tick()
    assert host.report(1)
