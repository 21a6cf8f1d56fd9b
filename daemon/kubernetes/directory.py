"""The names of this node's pods, looked up off the loop when a new one is seen."""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from profiler_daemon import clock, pods
from profiler_daemon.collectors.processes import Container
from profiler_daemon.daemon.background import Background
from profiler_daemon.daemon.kubernetes import log_links
from profiler_daemon.daemon.kubernetes.listed import Listed
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.requests import Attach
from profiler_daemon.errors import ProfilerError
from profiler_daemon.pods import Pod
from profiler_daemon.records import Record
from profiler_daemon.units import MILLISECOND, MINUTE, SECOND

log = logging.getLogger(__name__)

_PATIENCE = 500 * MILLISECOND  # For which a new pod's client is kept waiting. Names that come later are added then.
_MOST_WAITING = 256
_AGAIN, _API_AGAIN = 5 * SECOND, MINUTE  # After a container was not found, and after the API server failed.
_MOST_REMEMBERED = 4096


class _Found(NamedTuple):
    pods: dict[str, Listed]
    has_links: bool
    api_trouble: str | None  # None if the server was not asked.


class PodDirectory:
    def __init__(self, loop: Loop) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.has_links = True
        self.api_trouble = ""
        self._loop, self._thread = loop, Background(loop, "pods")
        self._pods: dict[str, Listed] = {}  # The most recently listed last. Those that have gone stay for a while.
        self._sought: dict[Container, int] = {}
        self._waiting: list[Callable[[], None]] = []
        self._is_running = self._is_wanted = False
        self._api_due = 0

    def find(self, container: Container) -> Pod | None:
        """What is known now. If that is not all, it is looked up."""
        if self._is_due(container):
            self._seek(container)
        if (listed := self._pods.get(container.pod)) is None:
            return None
        return Pod(listed.namespace, listed.name, listed.containers.get(container.id, ""), pods.host_name())

    def describe(self, container: Container) -> Record:
        """The key that a record about one of its processes has, if any."""
        pod = self.find(container)
        return {"pod": msgspec.to_builtins(pod)} if pod else {}

    def job_ids(self, container: Container) -> list[str]:
        """Its job's id, and then the job's bare name, by which it can be asked for too."""
        listed = self._pods.get(container.pod)
        return [f"{listed.namespace}/{listed.job}", listed.job] if listed and listed.job else []

    def identify(self, container: Container, claimed: Attach) -> Attach:
        """The cluster's id comes first. A job in a pod cannot claim an id of that form."""
        if not container.pod:
            return claimed
        ids = [*self.job_ids(container), *(each for each in claimed.job_ids if "/" not in each)]
        return msgspec.structs.replace(claimed, job_ids=list(dict.fromkeys(ids)))

    def record(self, container: Container, pid: int) -> Record | None:
        """The `pod` record of a recording, which knows the process by `pid`."""
        if not (found := self.describe(container)):
            return None
        ids = self.job_ids(container)
        return {"type": "pod", "pid": pid, **found} | ({"job_id": ids[0]} if ids else {})

    def when_known(self, containers: list[Container], then: Callable[[], None]) -> None:
        """At once, unless one of them is new. Then after it has been looked up, or after half a second."""
        if new := [each for each in containers if self._is_due(each) and each not in self._sought]:
            for each in new:
                self._seek(each)
        is_awaited = self._is_running and any(each.pod and each.pod not in self._pods for each in containers)
        if not (new or is_awaited) or len(self._waiting) >= _MOST_WAITING:
            then()
            return
        once = functools.cache(then)
        self._waiting.append(once)
        self._loop.call_later(_PATIENCE, once)

    def refresh(self) -> None:
        if self._is_running:
            self._is_wanted = True
            return
        self._is_running, self._is_wanted = True, False
        self._thread.run(functools.partial(_look_up, pods.in_pod() and clock.now() >= self._api_due), self._take)

    def _is_due(self, container: Container) -> bool:
        listed = self._pods.get(container.pod)
        is_known = not container.pod or (listed is not None and container.id in (*listed.containers, ""))
        return not is_known and clock.now() >= self._sought.get(container, 0)

    def _seek(self, container: Container) -> None:
        self._sought[container] = clock.now() + _AGAIN
        if len(self._sought) > _MOST_REMEMBERED:
            del self._sought[next(iter(self._sought))]
        self.refresh()

    def _take(self, result: Callable[[], _Found]) -> None:
        self._is_running = False
        found, before = result(), self._pods.copy()
        self.has_links = found.has_links
        if found.api_trouble and found.api_trouble != self.api_trouble:
            log.warning("a pod's job is guessed from its name, since %s", found.api_trouble)
        if found.api_trouble is not None:
            self.api_trouble, self._api_due = found.api_trouble, clock.now() + _API_AGAIN * bool(found.api_trouble)
        for uid, listed in found.pods.items():
            if known := self._pods.pop(uid, None):
                listed.containers = known.containers | listed.containers
                listed.job = listed.job if found.api_trouble == "" else known.job
            self._pods[uid] = listed
        while len(self._pods) > _MOST_REMEMBERED:
            del self._pods[next(iter(self._pods))]
        if self._pods != before:
            self.on_change()
        if self._is_wanted:
            self.refresh()
            return
        waiting, self._waiting = self._waiting, []
        for then in waiting:
            self._loop.soon(then)


def _look_up(asks_api: bool) -> _Found:
    """The links name a container as soon as it starts. The API server is slower to, and has the labels."""
    try:
        found, has_links = log_links.read_links(log_links.FOLDER), True
    except OSError:
        found, has_links = {}, False
    if not asks_api:
        return _Found(found, has_links, None)
    from profiler_daemon.daemon.kubernetes import api  # It loads ssl.

    try:
        for uid, listed in api.list_pods(pods.host_name()).items():
            listed.containers |= found[uid].containers if uid in found else {}
            found[uid] = listed
    except ProfilerError as error:
        return _Found(found, has_links, str(error))
    return _Found(found, has_links, "")
