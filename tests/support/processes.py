"""The states of processes that a test has started."""

import contextlib
import signal

import psutil

from support import wait_for


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def await_asleep(pid):
    """A process that has printed that it is ready may still be on its way to its wait."""
    wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_SLEEPING)


@contextlib.contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)
