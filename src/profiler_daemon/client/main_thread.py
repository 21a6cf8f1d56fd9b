"""Running a function on the main thread between two bytecodes, where an exception reaches the job.

Python prints and drops whatever is raised in a finalizer or a ctypes callback, and a signal's handler may raise in any
Python code on the main thread. So the callbacks here are built from C functions alone, and only ask for a later call.
"""

import atexit
import ctypes
import operator
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import repeat, starmap

from profiler_daemon.client.job_signals import hold_exceptions

_actions: deque[Callable[[], object]] = deque()


class PendingCall:
    """Python calls `PyObject_IsTrue` on this. That returns 0, or -1 with an exception, as a pending call must."""

    def __bool__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> bool:
        while not is_finalizing() and _actions:
            _actions.popleft()()
        return False


_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_ARGUMENTS = (ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p), PendingCall())
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_ARGUMENTS[1]))  # A call may still be pending when modules are torn down.


def call_soon(action: Callable[[], object]) -> None:
    """From any thread."""
    _actions.append(action)
    _add_pending_call(*_ARGUMENTS)


def weakref_callback(action: Callable[[], object]) -> Callable[[object], object]:
    """On the main thread it does as `call_soon`. On another, where no handler runs, it calls `action` at once."""
    call_later = partial(
        next, zip(map(_actions.append, repeat(action)), starmap(_add_pending_call, repeat(_ARGUMENTS)), strict=False)
    )
    by_thread: dict[int | None, Callable[[], object]] = {threading.main_thread().ident: call_later}
    chosen = map(by_thread.get, iter(threading.get_ident, None), repeat(action))
    return partial(next, map(operator.methodcaller("__call__"), chosen))


class Finalizer:
    """As `weakref.finalize`. Calling it cleans up now."""

    def __init__(self, owner: object, clean_up: Callable[[], object], *, at_exit: bool) -> None:
        self._clean_up, self.at_exit = clean_up, at_exit
        _finalizers[self] = weakref.ref(owner, weakref_callback(self))

    @hold_exceptions
    def __call__(self) -> None:
        if _finalizers.pop(self, None):
            self._clean_up()


_finalizers: dict[Finalizer, object] = {}


@atexit.register
def _finalize_at_exit() -> None:
    for finalizer in list(_finalizers):
        if finalizer.at_exit:
            finalizer()
