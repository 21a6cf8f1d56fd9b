"""Whatever a process's memory holds, the reader gives a stack or says that it could not."""

import contextlib
import os
import random
import sys

import msgpack
import pytest

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats import stacks
from profiler_daemon.formats.recording import wire
from profiler_daemon.formats.recording.sample_columns import DamageError
from profiler_daemon.records import pack
from profiler_daemon.stacks.batch import Batch
from profiler_daemon.stacks.code import _lines, _lines_of_3_10
from profiler_daemon.stacks.memory import Memory, TornError, UnreadableError
from profiler_daemon.stacks.process import PythonProcess
from support.processes import await_asleep
from support.stacks import peer, started

SLEEPING = "def a(): yield input()\ndef b(): list(a())\nprint(flush=True)\nb()"


class Damaged(Memory):
    def __init__(self, pid, seed, rate):
        super().__init__(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
        self.dice, self.rate, self.reads = random.Random(seed), rate, 0

    def read(self, address, size):
        self.reads += 1
        assert size <= 1 << 22
        data, dice = bytearray(super().read(address, size)), self.dice
        while size and dice.random() < self.rate:
            at = (
                dice.randrange(min(size, 256)) & ~7 if dice.random() < 0.7 else max(size - 8 * dice.randrange(1, 12), 0)
            )
            data[at : at + 8] = dice.choice(
                [bytes(8), b"\xff" * 8, dice.randbytes(8), address.to_bytes(8, "little"), b"\x7f"]
            )
        return bytes(data[:size].ljust(size, b"\0"))


def read_once(pid, memory):
    """As a recording would have it, or None."""
    with contextlib.suppress(TornError, UnreadableError), contextlib.closing(PythonProcess(pid, memory)) as process:
        batch = Batch(1)
        process.find_threads()
        for thread in process.threads.values():
            batch.add(thread.ids, process.sample(thread), 1)
        process.interpreter.forget_freed_code(10)
        return batch.record(0, {}) | {"pid": pid}
    return None


def parsed(record):
    (_, message) = wire.messages([pack({"type": "hello", "version": 1}), pack(record)], "it")
    return stacks.join([message], 0)


@pytest.mark.parametrize("version", [None, "3.10", "3.14"])
def test_damaged_memory(version):
    outcomes = set()
    with started("-c", SLEEPING, python=peer(f"python{version}") if version else sys.executable) as job:
        await_asleep(job.pid)
        for seed in range(500):
            memory = Damaged(job.pid, seed, (0.01, 0.05, 0.2)[seed % 3])
            record = read_once(job.pid, memory)
            with contextlib.suppress(OSError):
                os.close(memory.fd)
            outcomes.add(record and len(parsed(record).stacks))
            assert memory.reads < 50_000
    assert outcomes >= {None, 1}


def test_damaged_records():
    with started("-c", SLEEPING) as job:
        await_asleep(job.pid)
        record = read_once(job.pid, Damaged(job.pid, 0, 0))
    dice, refused = random.Random(0), 0
    for _ in range(1000):
        data = bytearray(pack(record))
        data[dice.randrange(20, len(data))] = dice.choice([0, 1, 127, 255])
        try:
            parsed(msgpack.unpackb(data))
        except (ProfilerError, DamageError, ValueError):
            refused += 1
    assert 0 < refused < 1000


def test_lines_are_those_that_python_gives():
    read_lines = _lines_of_3_10 if sys.version_info < (3, 11) else _lines
    functions = [
        each for module in (os, random, contextlib) for each in vars(module).values() if hasattr(each, "__code__")
    ]
    for code in (each.__code__ for each in functions):
        rows = list(read_lines(code.co_linetable, code.co_firstlineno))
        for start, _, line in code.co_lines():
            assert line in (None, next(its for end, its in rows if end > start // 2))
