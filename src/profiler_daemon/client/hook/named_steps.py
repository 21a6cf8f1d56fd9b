"""The steps of `run --step NAME`: each outermost range, or call of a function or a model, with that name."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from profiler_daemon.client.hook.attachment import Hook
from profiler_daemon.client.hook.call_watch import Listener, watch_function
from profiler_daemon.client.hook.first_forward import at_each_compilation, before_forwards, when_building
from profiler_daemon.client.hook.planned_captures import CallCapture
from profiler_daemon.client.hook.step_lookup import StepLookup
from profiler_daemon.records import Record

_MOST_NAMES = 200  # Of other ranges, which are kept to suggest one.


class NamedSteps:
    """One step is open at a time. A call that begins meanwhile, inside it or on another thread, is no step."""

    def __init__(self, name: str, hook: Hook) -> None:
        self._name, self._hook = name, hook
        self._torch = torch = sys.modules["torch"]
        self._open: dict[object, object] = {}  # By the hook's meter, so that a forked child has no open step.
        self._ranges: dict[str, None] = {}
        self._has_stepped = False
        self._looking = threading.Lock()
        self._lookup = StepLookup(name, Listener(self._call_begins, self._end), Listener(self._stand_in, self._end))
        hook.step_by_name(name)
        kind = torch.autograd.profiler.record_function
        watch_function(kind.__enter__, Listener(self._range_begins, self._end))
        watch_function(kind.__exit__, Listener(self._range_ends, self._end))
        if all(part.isidentifier() for part in name.split(".")):
            when_building(self._built)
            before_forwards(self._before_forward)
            at_each_compilation("start", lambda: self._look(self._lookup.look))

    def why_none(self) -> Record | None:
        """For `run`'s message, if there was no step."""
        if self._has_stepped:
            return None
        lookup = self._lookup
        names = [*self._ranges, *lookup.names()][:_MOST_NAMES]
        return {"is_found": lookup.is_found, "returns_at_once": lookup.returns_at_once, "names": names}

    def _look(self, action: Callable[..., Any], *arguments: object) -> Any:
        """It runs in the job's own calls, so it must neither wait nor raise."""
        results = []
        if self._looking.acquire(blocking=False):
            try:
                self._hook.guarded(lambda: results.append(action(*arguments)))
            finally:
                self._looking.release()
        return results[0] if results else None

    def _built(self, module: object) -> None:
        if type(module) not in self._lookup.models:
            self._look(self._lookup.built, module)

    def _before_forward(self) -> bool:
        if self._has_stepped:
            return True
        is_done, is_under_way = self._look(self._lookup.before_forward, sys._getframe()) or (True, False)
        self._hook.meter.count += is_under_way  # That call cannot be captured, and is step 0 all the same.
        return bool(is_done)

    def _call_begins(self, _: object) -> object:
        return self._begin(object())

    def _stand_in(self, arguments: tuple[Any, ...]) -> object:
        return self._begin(object()) if self._hook.attempt(self._lookup.is_stand_in, arguments[0]) else None

    def _range_begins(self, arguments: tuple[Any, ...]) -> None:
        if type(name := getattr(arguments[0], "name", None)) is str:
            family = name.partition("#")[0]
            if self._name in (name, family):
                self._begin(arguments[0])
            elif not self._has_stepped and len(self._ranges) < _MOST_NAMES:
                self._ranges[family] = None

    def _range_ends(self, arguments: tuple[Any, ...]) -> object:
        return arguments[0] if self._open.get(self._hook.meter) is arguments[0] else None

    def _begin(self, token: object) -> object:
        hook, torch = self._hook, self._torch
        captures = [each for each in hook.captures[:] if isinstance(each, CallCapture)]
        for capture in captures:
            capture.await_start()
        if hook.meter in self._open or torch.jit.is_tracing() or torch.compiler.is_compiling():
            return None
        if torch.utils.data.get_worker_info() or not all(each.takes_this_thread() for each in captures):
            return None
        if self._open.setdefault(hook.meter, token) is not token:
            return None
        self._has_stepped = True
        try:
            hook.at_call("start")
        except BaseException:  # A signal handler's. The call will not run.
            self._open.pop(hook.meter, None)
            raise
        return token

    def _end(self, token: object) -> None:
        meter = self._hook.meter
        if self._open.get(meter) is token:
            try:
                self._hook.at_call("end")
            finally:
                del self._open[meter]
