"""Work that may block, such as reading the disk or all of /proc, done off the loop."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import NoReturn, TypeVar

from profiler_daemon.daemon.loop import Loop

T = TypeVar("T")


class Background:
    """One thread, which starts with the first piece of work and does them in order."""

    def __init__(self, loop: Loop, name: str) -> None:
        self._loop, self._name = loop, name
        self._queue: queue.SimpleQueue[Callable[[], None]] | None = None

    def run(self, work: Callable[[], T], done: Callable[[Callable[[], T]], None]) -> None:
        """`done` runs in the loop. It gets a function that returns what `work` returned, or raises what it raised."""

        def task() -> None:
            try:
                value = work()
            except Exception as error:
                self._loop.post(functools.partial(done, functools.partial(_raise, error)))
            else:
                self._loop.post(lambda: done(lambda: value))

        if self._queue is None:
            tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
            try:
                threading.Thread(target=_serve, args=(tasks,), name=self._name, daemon=True).start()
            except RuntimeError:  # No thread is to be had. A late loop is better than no answer.
                task()
                return
            self._queue = tasks
        self._queue.put(task)


def _serve(tasks: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        tasks.get()()


def _raise(error: Exception) -> NoReturn:
    raise error
