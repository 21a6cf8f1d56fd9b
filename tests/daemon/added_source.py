"""Runs a command of ours with one more source, whose records come from a helper process.

usage: added_source.py COMMAND...

The helper is `cat`. It is sent the id of each of the job's threads, and what it sends back becomes a sample.
"""

import os
import runpy
import subprocess
from array import array

from profiler_daemon import clock, records
from profiler_daemon.daemon.sources.base import Source
from profiler_daemon.daemon.sources.registry import SOURCES

_ECHOED = records.declare("echoed", "Echoed", "events", "delta", "thread")
_READY, _LAST = 0, 2**32 - 1  # Neither is a thread's id.


class EchoSource(Source):
    name = "echo"
    helper = None

    def open(self):
        self.helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.context.shared.loop.watch_edges(self.helper.stdout.fileno(), self.receive)
        self.context.tree.listeners.append(lambda task: "start" in task and self.send(task["key"]))
        self.context.readiness.hold(self.name)
        self.is_started = False

    def poll(self, progress):
        if not self.is_started:
            self.is_started = True
            self.send(_READY)
        if progress.is_last:
            self.send(_LAST)

    def finish(self, done):
        self.done = done

    def time_out(self, end):
        self.context.emit(records.packet(records.gap(self.name, end, end, "the helper did not answer")))

    def close(self):
        helper, self.helper = self.helper, None
        if helper:
            self.context.shared.loop.unwatch(helper.stdout.fileno())
            with helper:
                helper.kill()

    def send(self, number):
        self.helper.stdin.write(array("I", [number]).tobytes())

    def receive(self):
        for number in array("I", os.read(self.helper.stdout.fileno(), 65536)):
            if number == _READY:
                self.context.readiness.release(self.name)
            elif number == _LAST:
                self.done()
            else:
                self.context.emit(records.samples(_ECHOED, array("q", [clock.now()]).tobytes(), number, 1.0))


SOURCES.append(EchoSource)

if __name__ == "__main__":
    runpy.run_module("profiler_daemon", run_name="__main__")
