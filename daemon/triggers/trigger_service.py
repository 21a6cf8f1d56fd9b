"""The config's `triggers`, put together: rules, their action, and the `captures` request for what they saved."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from profiler_daemon.config.schema import Settings
from profiler_daemon.daemon.background import Background
from profiler_daemon.daemon.collector_scheduler import CollectorScheduler
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.peer import Peer
from profiler_daemon.daemon.requests import Captures, RefusedError
from profiler_daemon.daemon.triggers.job_registry import JobRegistry
from profiler_daemon.daemon.triggers.rules import Firing, Rules
from profiler_daemon.daemon.triggers.saver import Connect, Saver
from profiler_daemon.daemon.triggers.store import Saved, Store, default_folder
from profiler_daemon.daemon.watchers import Watchers
from profiler_daemon.errors import describe

log = logging.getLogger(__name__)

Found = list[tuple[Saved, dict[str, int]]]  # Each capture, with a descriptor for each part that is to be sent.


class TriggerService:
    def __init__(
        self, loop: Loop, scheduler: CollectorScheduler, registry: JobRegistry, watchers: Watchers, connect: Connect
    ) -> None:
        self.rules = Rules(self._act)
        self._registry, self._watchers = registry, watchers
        self._saver = Saver(registry, connect)
        self.folder = default_folder()
        self._store = Store(self.folder)
        self._disk = Background(loop, "captures")
        scheduler.add(self.rules)

    def configure(self, settings: Settings) -> None:
        folder = Path(settings.state_dir) if settings.state_dir else default_folder()
        if folder != self.folder:
            self.folder, self._store = folder, Store(folder)
        self.rules.configure(settings.triggers)

    def tick(self) -> None:
        self.rules.forget_all_but(self._registry.attached)
        self.rules.find_stalls(self._watchers.last_steps)

    def _act(self, firing: Firing) -> bool:
        return self._saver.act(firing, self._store)

    def answer(self, connection: Connection, request: Captures) -> None:
        find = functools.partial(_find, self._store, connection.peer, request.id)
        self._disk.run(find, functools.partial(_send, connection))


def _find(store: Store, peer: Peer, wanted: str | None) -> Found:
    """Off the loop."""
    visible = [saved for saved in store.all() if saved.uid is None or peer.may_see_owner(saved.uid, saved.pod_uid)]
    if wanted is None:
        return [(saved, {}) for saved in visible]
    saved = next((saved for saved in visible if saved.id == wanted), None)
    if saved is None:
        raise RefusedError("no_such_capture", f'you have no capture "{wanted}". See `captures list`.')
    files = {}
    with contextlib.ExitStack() as undo:
        for part in dict.fromkeys(saved.parts):
            files[part] = store.open(saved, part)
            undo.callback(os.close, files[part])
        undo.pop_all()
    return [(saved, files)]


def _send(connection: Connection, result: Callable[[], Found]) -> None:
    try:
        found = result()
    except RefusedError as error:
        connection.refuse(error)
        return
    except Exception as error:
        log.exception("cannot serve uid %d", connection.peer.uid)
        connection.refuse(RefusedError("failed", f"the daemon failed ({describe(error)}). See its log."))
        return
    for saved, files in found:
        connection.send({"type": "saved", **msgspec.to_builtins(saved)})
        for part, fd in files.items():
            connection.send_file({"type": "capture", "state": "part", "part": part}, fd)
    connection.send({"type": "end", "reason": "stopped"})
    connection.finish()
