"""Work for the merge's process, which must be able to import it."""

import os
import signal
import time

from profiler_daemon import ProfilerError
from profiler_daemon.files import write_whole


def own_pid(recording):
    os.kill(os.getpid(), signal.SIGUSR1)  # As Slurm sends it to every process of a job.
    return os.getpid()


def fail(recording):
    raise ProfilerError("it cannot be done.")


def die(recording):
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt_job_while_writing(path, recording):
    with write_whole(path):
        os.kill(os.getppid(), signal.SIGUSR2)
        while True:
            time.sleep(0.01)
