"""Keeps the slow close of a tracepoint from holding up other followers.

Closing the host's last event on a tracepoint waits for every CPU to leave the probe, which takes tens of
milliseconds. Any other close is quick. So a spare, disabled event is held a little longer, and a thread closes that.
"""

import contextlib
import os
import threading
import time

from profiler_daemon.collectors.perf import abi

_STAY = 1.0  # Seconds. It outlasts the step from trying an event to opening it.
_lock = threading.Lock()
_spares: dict[int, tuple[float, int]] = {}  # By tracepoint: when to close, and what. The soonest comes first.
_closing = False


def hold(attr: abi.Attr) -> None:
    """Call before closing an event on that tracepoint."""
    global _closing
    # With no descriptor or thread to spare, the caller's close is only slower.
    with _lock, contextlib.suppress(OSError, RuntimeError):
        if not _closing:
            threading.Thread(target=_close_spares, name="tracepoints", daemon=True).start()
            _closing = True
        held = _spares.pop(attr.config, None)
        fd = held[1] if held else abi.open_event(abi.Attr(attr.type, attr.config, flags=abi.DISABLED), 0, -1)
        _spares[attr.config] = time.monotonic() + _STAY, fd


def _close_spares() -> None:
    global _closing
    while True:
        with _lock:
            if not _spares:
                _closing = False
                return
            tracepoint, (due, fd) = next(iter(_spares.items()))
            if (wait := due - time.monotonic()) <= 0:
                del _spares[tracepoint]
        if wait > 0:
            time.sleep(wait)
        else:
            os.close(fd)
