"""A capture on this host: find the processes, wait for the start, and fetch a merged trace of each.

`trace` runs one, and so does the agent of `fleet trace` on each host.
"""

import importlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from profiler_daemon.capture.fetch import Fetch
from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.capture.plan import STOCK_LEAD, Plan, Sighting
from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.capture.targets import Finder, rank_of
from profiler_daemon.client.connection import fetch_status
from profiler_daemon.errors import ProfilerError
from profiler_daemon.records import Record
from profiler_daemon.units import SECOND

_MARGIN = SECOND // 3  # For an order to reach a rank on this host.
_STEP_LEAD = 5 * SECOND  # Requests are sent when their start step is this near.

Requests = Mapping[int, CaptureRequest]  # By the pid that the daemon knows each process by.


class NoJobError(ProfilerError):
    """Nothing matches. The caller adds the remedy, which depends on the command."""


class HostCapture:
    def __init__(self, address: str | bytes, say: Callable[[str], None], is_private: bool = False) -> None:
        self.targets: dict[int, Record] = {}
        self.fetches: dict[int, Fetch] = {}
        self._address, self._say = address, say
        self._finder = Finder(address, is_private)

    def find_job(self, job_id: str | None) -> None:
        """With None, all the jobs that this user may see."""
        found = self._finder.all_visible() if job_id is None else self._finder.of_job(job_id)
        if not found:
            which = "of yours" if job_id is None else f'of yours with the id "{job_id}"'
            raise NoJobError(f"no job {which} is attached or has KINETO_USE_DAEMON=1.")
        self.targets = {target["pid"]: target for target in found}

    def find_pids(self, pids: Iterable[int]) -> list[Outcome]:
        """Returns why some cannot be captured."""
        results = [self._finder.of_pid(pid) for pid in dict.fromkeys(pids)]
        self.targets = {target["pid"]: target for each in results if isinstance(each, list) for target in each}
        return [each for each in results if isinstance(each, Outcome)]

    def plan(self, asked: CaptureRequest) -> Requests:
        """If steps are asked for and no start is, the attached ranks of each job get a common start step."""
        requests = dict.fromkeys(self.targets, asked)
        if not asked.steps or asked.start_at or asked.names_a_step:
            return requests
        by_job: dict[object, list[Record]] = {}
        for target in self.targets.values():
            if "step" in target:  # Ranks with no job id belong together if they have one parent.
                by_job.setdefault(tuple(target["job_ids"]) or tuple(target["ancestors"][:1]), []).append(target)
        now = time.time_ns()
        for targets in by_job.values():
            if len(targets) > 1 and all(target["rank"] is not None for target in targets):
                sightings = {target["pid"]: Sighting(rank_of(target), now) for target in targets}
                plan = Plan(asked, list(sightings.values()), now, _MARGIN)
                for pid, sighting in sightings.items():
                    if window := plan.window_of(sighting.rank):
                        requests[pid] = replace(asked, start_step=window.start_step)
        return requests

    def wait(self, requests: Requests, lead: int = SECOND // 2) -> None:
        """Counting begins when a request is sent, so return only when the start is near: `lead` before a time."""
        if any(self.targets[pid]["kind"] == "stock" for pid in requests):
            lead = max(lead, STOCK_LEAD)
        start_at = min((each.start_at or 0 for each in requests.values()), default=0)
        if (left := start_at - time.time_ns()) > lead:
            self._say(f"Waiting {left / SECOND:.0f} s for the start.")
            time.sleep((left - lead) / SECOND)
        if step := min((each.start_step or 0 for each in requests.values() if not each.start_at), default=0):
            self._wait_for_step(set(requests), step)

    def _wait_for_step(self, pids: set[int], step: int) -> None:
        has_said = False
        while True:
            stepping = [job for job in fetch_status(self._address)["jobs"] if job["pid"] in pids and "step" in job]
            left = min(((step - job["step"] - 2) * job["step_ns"] for job in stepping), default=0)
            if left < _STEP_LEAD:
                return
            if not has_said:
                self._say(f"Waiting about {left / SECOND:.0f} s for step {step}.")
            has_said = True
            time.sleep(1)

    def start(self, requests: Requests, folder: Path, gzip: bool) -> None:
        self.fetches = {
            pid: Fetch(self._address, self.targets[pid], request, folder, gzip, self._say)
            for pid, request in requests.items()
        }
        for fetch in self.fetches.values():
            fetch.start()
        importlib.import_module("profiler_daemon.merged.trace")  # It is slow to load, so load it during the capture.

    def outcomes(self) -> Iterator[tuple[int, Outcome]]:
        """In the order in which they end, so that a stuck rank keeps back no other."""
        left = dict(self.fetches)
        while left:
            next(iter(left.values())).join(0.02)
            for pid in [pid for pid, fetch in left.items() if not fetch.is_alive()]:
                yield pid, left.pop(pid).outcome
