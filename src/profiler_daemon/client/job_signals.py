"""Getting the exceptions of the job's signal handlers to the job.

Python runs a handler on the main thread between any two bytecodes, ours too, and it may raise anything, even an
OSError. Left alone, that would be caught as a failure of ours, or leave torch's profiler half started.

- Work that takes long or changes state runs in `hold_exceptions`.
- What runs in every step is too short for that. It calls only our own code and C, and catches with `is_own`.
"""

import _signal  # `signal` wraps each result in an enum, which is 20 times slower.
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_SIGNALS = sorted(_signal.valid_signals())
_RESUMABLE = 0x2A0  # The flags of generators and coroutines, which clearing would close.
_sigaction = ctypes.PyDLL(None).sigaction
_Sigaction = ctypes.c_uint64 * 32  # Larger than struct sigaction.


class _Interrupted(BaseException):
    """Unwinds our code, past each `except Exception`. The job gets its own exception in place of this."""


class _Hold:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.is_open, self.is_interruptible = True, False
        self.error: BaseException | None = None
        self.frames: list[FrameType] = []  # Those that a handler interrupted.

    def clear_frames(self) -> None:
        """The job's exception keeps them alive. A thread or a generator in them runs Python code when it is freed,
        which would drop another signal's exception if that happened outside a hold."""
        while self.frames:
            if not (frame := self.frames.pop()).f_code.co_flags & _RESUMABLE:
                with ignoring(RuntimeError):  # It is still running.
                    frame.clear()


class _Handler:
    """Stands in for one of the job's handlers, and runs it at once."""

    def __init__(self, handler: Callable[..., object], hold: _Hold) -> None:
        self.handler, self._hold = handler, hold

    def __call__(self, number: int, frame: FrameType | None) -> None:
        hold = self._hold
        try:
            self.handler(number, frame)
        except BaseException as error:
            is_repeated = isinstance(error, KeyboardInterrupt) and hold.error is not None
            if not hold.is_open or hold.pid != os.getpid():
                raise
            while frame:
                hold.frames.append(frame)
                frame = frame.f_back
            if error is not hold.error:
                error.__context__, hold.error = hold.error, error
            if hold.is_interruptible or is_repeated:
                raise _Interrupted from None


_hold: _Hold | None = None


def _current_hold() -> _Hold | None:
    is_ours = _hold and _hold.is_open and _hold.pid == os.getpid() and _is_main_thread()
    return _hold if is_ours else None


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _replace(number: int, handler: object) -> None:
    """`signal` also resets what the kernel knows: SA_RESTART, or a handler that C code has put in front of Python's."""
    saved = _Sigaction()
    _sigaction(number, None, saved)
    try:
        with ignoring(ValueError):  # `threading` can be wrong about which thread is Python's main one.
            _signal.signal(number, handler)
    finally:
        _sigaction(number, saved, None)


def _restore_handlers() -> None:
    for number in _SIGNALS:
        if isinstance(handler := _signal.getsignal(number), _Handler):  # Not if the job has set another meanwhile.
            _replace(number, handler.handler)


def hold_exceptions(function: Callable[P, T]) -> Callable[P, T]:
    """Handlers run on time, but what they raise is raised only when `function` has ended. A second Ctrl-C ends it."""

    @functools.wraps(function)
    def holding(*args: P.args, **kwargs: P.kwargs) -> T:
        global _hold
        if not _is_main_thread() or _current_hold():
            return function(*args, **kwargs)
        hold = _Hold()
        try:
            _hold = hold
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    _replace(number, _Handler(handler.handler if isinstance(handler, _Handler) else handler, hold))
            return function(*args, **kwargs)
        except BaseException:
            if hold.error is None:
                raise
            return None  # type: ignore[return-value]  # The job's exception is raised below.
        finally:
            try:
                hold.clear_frames()
            finally:
                hold.is_open = False
            try:
                _restore_handlers()
            finally:
                if (error := hold.error) is not None:
                    hold.error = None
                    raise error

    return holding


def interruptible(action: Callable[[], T]) -> T:
    """Inside `hold_exceptions`, for work that may take long and cleans up in `finally`: an exception ends it."""
    if (hold := _current_hold()) is None:
        return action()
    try:
        hold.is_interruptible = True
        if hold.error is not None:
            raise _Interrupted
        return action()
    finally:
        hold.is_interruptible = False


def is_own(error: BaseException) -> bool:
    """Whether it passed through our code only. A handler's exception has the handler's frame in its traceback."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").partition(".")[0] == "profiler_daemon":
        entry = entry.tb_next
    return entry is None


class ignoring:
    """`contextlib.suppress`, for our own errors only."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return isinstance(error, self._kinds) and is_own(error)
