"""Hearing of the ends of steps and of DataLoaders' batches, in eager and in compiled code."""

import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from profiler_daemon.client.hook.dynamo import CallAfterGraph, never_compiled, without_dynamo


class StepWatch:
    """Calls back with the optimizer that has stepped, or with None for `step`."""

    def __init__(self, callback: Callable[[Any], None]) -> None:
        is_tracing, call_now = sys.modules["torch"].compiler.is_dynamo_compiling, without_dynamo(callback)
        self.after_graph = CallAfterGraph(callback)
        call_after_graph = self.after_graph.request

        @never_compiled
        def step(optimizer: object = None, args: object = None, kwargs: object = None) -> None:
            if is_tracing():
                call_after_graph(optimizer)
            else:
                call_now(optimizer)

        self.step = step
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(step)


def on_batch(callback: Callable[[int, object], None]) -> None:
    """Calls back with the nanoseconds that each batch took, and the DataLoader's iterator. torch has no hook for it."""
    kind = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
    is_tracing, report = sys.modules["torch"].compiler.is_dynamo_compiling, without_dynamo(callback)
    take, now, thread = kind.__next__, time.monotonic_ns, threading.local()

    @functools.wraps(take)
    @never_compiled
    def timed(iterator: object) -> object:
        if is_tracing() or getattr(thread, "is_inside", False):  # A dataset may read from a loader of its own.
            return take(iterator)
        start = now()
        try:
            thread.is_inside = True
            return take(iterator)
        finally:
            thread.is_inside = False
            report(now() - start, iterator)

    kind.__next__ = timed
