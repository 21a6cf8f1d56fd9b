"""What a capture needs of the place that its progress and results go to: the daemon, or `run`'s folder."""

from typing import TYPE_CHECKING, Protocol

from profiler_daemon.client.hook.inside_stacks import InsideStacks
from profiler_daemon.client.steps_around import StepsAround

if TYPE_CHECKING:
    from profiler_daemon.client.hook.session import Session


class Outlet(Protocol):
    @property
    def has_stacks(self) -> bool:
        """Whether a reader is sampling the job's stacks."""

    @property
    def is_starting(self) -> bool:
        """Whether a capture that began now would have to wait for that reader."""

    def report(self, state: str, note: str = "", pause: int = 0, missed_steps: bool = False) -> None:
        """`running` comes just before the profiler starts, and `saving` just before it stops."""

    def close(self) -> None:
        """The capture is over, perhaps with nothing reported."""

    def beat(self, state: str) -> None:
        """A sign of life, from the hook's thread."""

    def hand_over_records(self, source: InsideStacks | StepsAround) -> None: ...

    def hand_over(self, session: "Session") -> None: ...
