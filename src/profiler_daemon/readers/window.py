"""The stretch of a recording's time that is wanted, and the way from that time to the profile's."""

from collections.abc import Callable
from typing import NamedTuple

from profiler_daemon.formats.arrays import Floats


class RecordingWindow(NamedTuple):
    start: float
    end: float
    to_profile: Callable[[Floats], Floats]
