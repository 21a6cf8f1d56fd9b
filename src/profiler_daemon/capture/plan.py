"""When each rank starts, and for how long, so that all of a job's ranks cover the same steps."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec.structs import replace

from profiler_daemon.capture.request import STEPS, TIMEOUT, CaptureRequest
from profiler_daemon.units import SECOND

STOCK_LEAD = 8 * SECOND  # Kineto polls every 5 s, and then warms up.
_REPORTED_EVERY = SECOND // 2  # So a rank whose last reported step is older than this has made no other.
_MOST_LAG = 10 * SECOND  # A rank further behind the leader is not kept in step with it by collectives.

Whole = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class Rank(msgspec.Struct):
    """A process to capture, and how far it has come. A fleet's agents send these."""

    key: str  # Names the process, and is the same through any name of its machine.
    pid: Whole
    rank: Whole | None
    kind: str
    job: str = ""
    node: str | None = None  # Slurm's name for where it runs.
    step: Whole | None = None
    step_ns: Whole = 0
    age: Whole = 0  # Since its last reported step ended.


@dataclass
class Sighting:
    rank: Rank
    at: int  # When it was asked, on the planner's wall clock. Its answer is no older than that.

    def step_by(self, when: int) -> int:
        """A step that it cannot have begun by then, with one to spare for a device's warm-up."""
        rank = self.rank
        ahead = min(rank.age, _REPORTED_EVERY) + max(0, when - self.at)
        return (rank.step or 0) + ahead // max(rank.step_ns, 1) + 2


@dataclass
class Window:
    """The steps to capture, for the ranks of one job that keep in step."""

    job: str
    leader: int  # The step that the foremost rank had reached.
    start_step: int
    steps: int

    def includes(self, rank: Rank) -> bool:
        lag = (self.leader - (rank.step or 0) - 2) * rank.step_ns
        return rank.step is not None and rank.job == self.job and lag <= _MOST_LAG


class Plan:
    """`asked` is the user's request. `margin` is the time that an order may take to reach a rank."""

    def __init__(self, asked: CaptureRequest, sightings: Sequence[Sighting], now: int, margin: int) -> None:
        self._asked, self._now, self._margin = asked, now, margin
        lead = STOCK_LEAD if any(each.rank.kind == "stock" for each in sightings) else 0
        self.start_at = now + lead + margin if asked.start_at is None else max(asked.start_at, now + margin // 2)
        self.windows: list[Window] = []
        left = sorted((each for each in sightings if each.rank.step is not None), key=lambda s: -(s.rank.step or 0))
        while left:
            window = Window(left[0].rank.job, left[0].rank.step or 0, 0, 0)
            self._fit(window, [each for each in left if window.includes(each.rank)])
            self.windows.append(window)
            left = [each for each in left if not window.includes(each.rank)]

    def _fit(self, window: Window, members: list[Sighting]) -> None:
        asked = self._asked
        when = max(self.start_at, self._now + self._margin)
        multiple = asked.step_multiple or 1
        first = -(-max(each.step_by(when) for each in members) // multiple) * multiple
        usual = max(1, statistics.median_high(each.rank.step_ns for each in members))
        window.start_step = first if asked.start_step is None else asked.start_step
        window.steps = asked.steps or min(STEPS.most, -(-asked.duration // usual))

    def window_of(self, rank: Rank) -> Window | None:
        return next((each for each in self.windows if each.includes(rank)), None)

    def request(self, sighting: Sighting, clock_offset: int) -> CaptureRequest | None:
        """For one rank, on its host's clock. None if it was seen only after the start."""
        rank, asked = sighting.rank, self._asked
        is_latecomer = sighting.at > self._now
        if (window := self.window_of(rank)) is None:
            if asked.start_step is not None or (rank.kind == "stock" and asked.steps and asked.step_multiple):
                return asked
            if is_latecomer and sighting.at > self.start_at:
                return None
            timeout = self._timeout(self.start_at - self._now)
            return replace(asked, step_multiple=None, start_at=self.start_at + clock_offset, timeout=timeout)
        if is_latecomer and sighting.step_by(sighting.at) > window.start_step:
            return None
        request = replace(asked, start_at=None, step_multiple=None, start_step=window.start_step, steps=window.steps)
        if asked.start_step is not None:
            return request
        # A job that has hung is captured at `start_at`. It lies well before the step, so that it delays no other job.
        timeout = self._timeout((window.start_step - (rank.step or 0)) * rank.step_ns)
        return replace(request, start_at=self._now + self._margin // 2 + clock_offset, timeout=timeout)

    def _timeout(self, wait: int) -> int:
        return min(TIMEOUT.most, self._asked.timeout + max(0, wait))
