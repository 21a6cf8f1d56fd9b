"""A capture's reader. client/stack_reader.py starts it, and stacks/messages.py has what they say to each other."""

import contextlib
import os
import select
import socket
from typing import Any

from profiler_daemon import clock, records
from profiler_daemon.records import Record
from profiler_daemon.stacks import messages
from profiler_daemon.stacks.memory import UnreadableError
from profiler_daemon.stacks.own_process import prepare, take_answer
from profiler_daemon.stacks.sampler import Sampler
from profiler_daemon.stacks.tree import Tree
from profiler_daemon.units import SECOND


def main(starter: int, pid: int, control_fd: int, memory_fd: int, output_fd: int) -> None:
    """It ends when it is told to, when the control socket closes, or when the job has gone."""
    with socket.socket(fileno=control_fd) as control, contextlib.suppress(OSError):
        reader = _Reader(control, output_fd)
        # Neither this process nor the one that started it is the job's work.
        reader.write([records.hello(), *(records.own_thread(each, each) for each in (os.getpid(), starter))])
        try:
            tree = Tree(pid, memory_fd, lambda child: reader.say("open", child))
        except UnreadableError as error:
            reader.say("failed", str(error))
            return
        prepare()
        reader.serve(tree)


class _Reader:
    def __init__(self, control: socket.socket, output_fd: int) -> None:
        self._control, self._output_fd, self._written = control, output_fd, 0
        self._poll = select.poll()
        self._poll.register(control, select.POLLIN)
        self._sampler: Sampler | None = None
        self._offset = 0
        self._is_over = False

    def say(self, *message: object) -> None:
        with contextlib.suppress(BlockingIOError):
            messages.send(self._control, message)

    def write(self, found: list[Record]) -> None:
        """Whole or not at all. On a full disk the reader ends, and says why."""
        data = b"".join(map(records.pack, found))
        try:
            while data:
                data = data[os.write(self._output_fd, data) :]
        except OSError as error:
            os.ftruncate(self._output_fd, self._written)
            self.say("failed", f"they could not be stored: {error.strerror}. Set TMPDIR to a folder with room.")
            raise
        self._written = os.lseek(self._output_fd, 0, os.SEEK_CUR)

    def serve(self, tree: Tree) -> None:
        while not self._is_over and tree.root in tree.processes:
            sampler = self._sampler
            if self._poll.poll(max((sampler.due - clock.now()) / 1e6, 0) if sampler else 1000):
                self._obey(tree, *messages.receive(self._control))
            elif sampler:
                sampler.tick()
                if sampler.has_batch:
                    self.write(sampler.take(self._offset))
            else:
                self._is_over = not tree.processes[tree.root].is_alive()
        if self._sampler:
            self.write(self._sampler.take(self._offset))
        self.say("stopped")

    def _obey(self, tree: Tree, message: list[Any], fd: int | None) -> None:
        kind, *values = message or ["stop"]
        if kind == "start":
            rate, self._offset, has_leaves = values
            self._sampler = Sampler(tree, SECOND // rate, lambda: self.say("names"), has_leaves)
            self._sampler.tick()
            self.say("started")
        elif kind == "stop":
            self._is_over = True
        else:
            take_answer(tree, self._sampler.names if self._sampler else {}, message, fd)
