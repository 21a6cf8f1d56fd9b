"""The threads that followers run on: one for each user, so that none waits for another's perf events."""

import threading

from profiler_daemon.collectors.processes import Tenant
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.requests import RefusedError
from profiler_daemon.errors import describe


class FollowerThreads:
    """Each runs a loop of its own, for as long as its user has a follower. Used from the daemon's loop."""

    def __init__(self, main: Loop) -> None:
        self._main = main
        self._running: dict[Tenant, tuple[Loop, int]] = {}  # With the number of followers.

    def acquire(self, tenant: Tenant) -> Loop:
        loop, followers = self._running.get(tenant) or (_start(self._main), 0)
        self._running[tenant] = loop, followers + 1
        return loop

    def release(self, tenant: Tenant) -> None:
        """Once the follower has closed, so that a user never has two threads."""
        loop, followers = self._running.pop(tenant)
        if followers > 1:
            self._running[tenant] = loop, followers - 1
        else:
            loop.post(loop.stop)


def _start(main: Loop) -> Loop:
    def run() -> None:
        loop.run()
        main.post(loop.close)  # Here it could close the pipe while the daemon's loop is still writing to it.

    try:
        loop = Loop()
    except OSError as error:
        raise RefusedError(
            "limit", f"the daemon cannot follow more: {describe(error)}. Raise its `ulimit -n`."
        ) from None
    try:
        threading.Thread(target=run, name="follower", daemon=True).start()
    except RuntimeError:
        loop.close()
        raise RefusedError("limit", "the daemon cannot start a thread. Raise its `ulimit -u` or TasksMax.") from None
    return loop
