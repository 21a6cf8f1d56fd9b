"""eBPF under the shipped unit, in a pid namespace that has neither tracefs nor kernel headers."""

import os
import socket

import msgpack
import psutil

from profiler_daemon.records import DEFAULT_SOCKET
from support import USER
from support.booted import UNIT, Booted, needs_systemd
from support.daemons import Client
from support.ebpf import Waited, needs_ebpf
from support.waiting import ROUNDS

pytestmark = [*needs_systemd, *needs_ebpf]


def test_the_service_names_a_pipes_writer_as_the_job_knows_it():
    with Booted() as machine:
        machine.cli("service", "install")
        machine.systemctl("start", UNIT)

        def subscribe(pid):
            (job,) = (each for each in psutil.Process().children(recursive=True) if _is_job(each, pid))
            client = Client(str(machine.path(DEFAULT_SOCKET)))
            pidfd = os.pidfd_open(job.pid)
            socket.send_fds(client.socket, [msgpack.packb({"type": "subscribe", "pid": pid})], [pidfd])
            os.close(pidfd)
            client.until("subscribed")
            return client

        job = Waited("pipe", "/tmp", subscribe, lambda command: machine.wrap(command, USER))
    wakers = [task for reason, task in job.sleeps if reason == "pipe or socket"]
    assert ROUNDS - job.missed <= len(wakers) <= ROUNDS
    assert {task.rpartition(" ")[2] for task in wakers} == {f"({job.facts['writer']})"}


def _is_job(process, inner_pid):
    with open(f"/proc/{process.pid}/status") as file:
        return f"NSpid:\t{process.pid}\t{inner_pid}\n" in file.read()
