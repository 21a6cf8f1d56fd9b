"""The job's own profilers, which always win over a capture."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from profiler_daemon.client.hook.dynamo import never_compiled, without_dynamo


class OtherProfilers:
    """torch runs one profiler at a time. A second raises, or silently empties the first, even while that warms up.

    torch has no hook for a profiler's start, so three functions are wrapped. TorchScript cannot reach them, and Dynamo
    does not trace into a profiler.
    """

    def __init__(self, make_way: Callable[[], None]) -> None:
        self._thread = threading.local()
        self._make_way = make_way
        self._latest: tuple[Callable[[], Any], int] = (lambda: None, 0)
        self._module: Any = sys.modules["torch.autograd.profiler"]
        self._call_before(self._module.profile, "_prepare_trace", self._preparing)
        self._call_before(self._module, "_run_on_profiler_start", make_way)  # emit_itt and emit_nvtx prepare nothing.
        if legacy := sys.modules.get("torch.autograd.profiler_legacy"):
            self._call_before(legacy.profile, "_start_trace", lambda _: make_way())

    def _call_before(self, owner: object, name: str, action: Callable[..., None]) -> None:
        original, call, thread = getattr(owner, name), without_dynamo(action), self._thread

        @functools.wraps(original)
        @never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not getattr(thread, "is_ours", False):
                call(*args[:1])
            return original(*args, **kwargs)

        setattr(owner, name, wrapper)

    def _preparing(self, profiler: Any) -> None:
        self._latest = (weakref.ref(profiler), _results_of(profiler))
        self._make_way()

    @contextlib.contextmanager
    def starting_ours(self) -> Iterator[None]:
        self._thread.is_ours = True
        try:
            yield
        finally:
            self._thread.is_ours = False

    @property
    def is_one_on(self) -> bool:
        reference, results = self._latest
        profiler = reference()
        return (profiler is not None and _results_of(profiler) == results) or bool(self._module._is_profiler_enabled)


def _results_of(profiler: Any) -> int:
    """It changes when the profiler stops."""
    return id(profiler.kineto_results) if profiler.kineto_results else 0
