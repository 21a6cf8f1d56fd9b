"""Reading a real process's stacks."""

import contextlib
import subprocess
import sys
import time
from collections import Counter

import pytest

from profiler_daemon.analysis.code import Code
from profiler_daemon.client.stack_reader import StackReader
from profiler_daemon.formats import stacks
from profiler_daemon.formats.recording import wire
from profiler_daemon.records import STACK_STATES
from support import PATIENCE, ROOT

VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14")


def peer(name, program="python"):
    folder = ROOT / f".venv-{name}"
    if not (folder / ".done").exists():
        pytest.skip(f"needs {folder.name}, from `make peers`")
    return folder / "bin" / program


@contextlib.contextmanager
def started(*words, python=sys.executable, wrap=list):
    """It is ready once it has printed a line."""
    command = wrap([str(python), *map(str, words)])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.first_line = process.stdout.readline()
            yield process
        finally:
            process.kill()


def pid_of(reader):
    """Its first record names it."""
    notes = (each for each in wire.messages(reader.blocks(), "the reader's records") if isinstance(each, wire.Note))
    return next(notes).pid


class Read:
    """What a reader took of a process, or of this one, while `during` ran."""

    def __init__(self, pid, during=lambda: time.sleep(0.5), rate=200):
        reader = StackReader(pid)
        try:
            reader.start(rate, 0)
            assert reader.trouble or reader._started.wait(PATIENCE)  # `start` waits only for a second.
            during()
        finally:
            reader.stop()
        self.trouble, self.messages = reader.trouble, list(wire.messages(reader.blocks(), "the reader's records"))
        batches = [each for each in self.messages if isinstance(each, wire.Stacks)]
        self.stacks = stacks.join(batches, 0) if batches else None

    def counts(self):
        """By pid, tid, state, and the functions and lines from the outermost in."""
        code, found = Code(self.stacks), Counter()
        for thread, node, state, count in zip(
            self.stacks.threads, self.stacks.stacks, self.stacks.states, self.stacks.counts, strict=True
        ):
            path = tuple((each.function, each.line) for each in reversed(list(code.path(node))))
            found[(*self.stacks.names[thread][:2], STACK_STATES[state], path)] += int(count)
        return found

    def states_in(self, function):
        found = Counter()
        for (*_, state, path), count in self.counts().items():
            found[state] += count * any(name == function for name, _ in path)
        return +found
