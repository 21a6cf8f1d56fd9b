"""Keeping the hook out of torch.compile's sight: no graph break, no guard that fails, and no graph of our own."""

import sys
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from profiler_daemon.client.main_thread import PendingCall, weakref_callback

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_COMPILERS = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")


def _frame_hook() -> Any:
    """What `torch.compiler.disable` is built on. That would import all of Dynamo, which takes a second."""
    return sys.modules["torch"]._C._dynamo.eval_frame


def never_compiled(function: F) -> F:
    """Dynamo does not compile its frames. It still takes on what they call, and may inline it into a caller."""
    hook = _frame_hook()
    if hasattr(hook, "set_code_exec_strategy"):
        strategy = hook._FrameExecStrategy(hook._FrameAction.SKIP, hook._FrameAction.DEFAULT)
        hook.set_code_exec_strategy(function.__code__, strategy)
    else:  # Before torch 2.7.
        hook.skip_code(function.__code__)
    return function


def without_dynamo(function: Callable[P, T]) -> Callable[P, T]:
    """Below a compiled function, Dynamo takes on every Python call. In this one it takes on none."""
    set_eval_frame = _frame_hook().set_eval_frame

    @never_compiled
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        before = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(before)

    return call


class _Trigger:
    pass


class _Slot:
    __slots__ = ("value",)  # Dynamo keeps whatever it finds in a `__dict__` alive.
    value: object


class CallAfterGraph:
    """A call from code that Dynamo traces, made each time the compiled graph has run.

    A real call would break the graph. But Dynamo repeats a traced assignment after each run. So the traced code assigns
    the argument to a slot. That frees the trigger that was there, whose weak reference then makes the call.
    """

    def __init__(self, function: Callable[[Any], object]) -> None:
        never_compiled(PendingCall.__bool__)
        self._function = function
        self._callback = weakref_callback(without_dynamo(self._call))
        slot = self._slot = _Slot()
        slot.value = None

        def request(argument: object) -> None:
            """Only while Dynamo traces. It reads nothing, so it adds no guard on a value."""
            slot.value = argument

        self.request = request
        self.arm()

    def arm(self) -> None:
        """Also call it now and then, since a signal's exception can cut `_call` short."""
        if not isinstance(self._slot.value, _Trigger):
            trigger = _Trigger()
            self._reference, self._slot.value = weakref.ref(trigger, self._callback), trigger

    def _call(self) -> None:
        if not isinstance(argument := self._slot.value, _Trigger):
            self.arm()
            self._function(argument)


def is_any_compiling() -> bool:
    """Whether any thread is in torch.compile's compilers."""
    frame: Any
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code.co_filename.endswith(_COMPILERS):
                return True
            frame = frame.f_back
    return False
