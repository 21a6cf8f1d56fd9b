"""What a capture is asked for, with its defaults and bounds. The commands and the daemon share this definition."""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from profiler_daemon.jobs import MOST_STACK_RATE, STACK_RATE
from profiler_daemon.records import Record
from profiler_daemon.units import HOUR, MILLISECOND, MINUTE, SECOND


class Bounds(NamedTuple):
    least: int
    most: int

    def includes(self, value: int) -> bool:
        return self.least <= value <= self.most


DURATION = Bounds(MILLISECOND, HOUR)
TIMEOUT = Bounds(SECOND, 24 * HOUR)
STEPS = Bounds(1, 1_000_000)
DEFAULT_DURATION = 500 * MILLISECOND
DEFAULT_TIMEOUT = MINUTE
DEFAULT_FOLDER = "/tmp"  # Where a stock job's Kineto writes.

_Steps = Annotated[int, Meta(ge=STEPS.least, le=STEPS.most)]


class CaptureRequest(msgspec.Struct, frozen=True):
    """Times are in nanoseconds. msgspec checks the bounds when the daemon decodes one, and not when one is made."""

    duration: Annotated[int, Meta(ge=DURATION.least, le=DURATION.most)] = DEFAULT_DURATION
    steps: _Steps | None = None
    start_at: Annotated[int, Meta(gt=0, le=1 << 62)] | None = None  # Unix time.
    start_step: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None
    step_multiple: _Steps | None = None
    timeout: Annotated[int, Meta(ge=TIMEOUT.least, le=TIMEOUT.most)] = DEFAULT_TIMEOUT
    events: list[str] | str | None = None
    activities: list[str] = []
    options: list[str] = []
    stack_rate: Annotated[int, Meta(ge=0, le=MOST_STACK_RATE)] = STACK_RATE

    @staticmethod
    def from_record(record: Record) -> "CaptureRequest":
        """A key that is absent, None or unknown is left at its default."""
        fields = CaptureRequest.__struct_fields__
        return CaptureRequest(**{key: record[key] for key in fields if record.get(key) is not None})

    def record(self) -> Record:
        """With no None in it: version 0.1.0's agent takes a key's presence to mean that it is set."""
        return {key: value for key, value in msgspec.structs.asdict(self).items() if value is not None}

    @property
    def names_a_step(self) -> bool:
        return self.start_step is not None or self.step_multiple is not None
