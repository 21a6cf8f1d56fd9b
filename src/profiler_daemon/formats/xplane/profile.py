"""Reading a profile that JAX or torch_xla wrote."""

import re
from typing import Any, NamedTuple

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.source import Source
from profiler_daemon.formats.xplane.messages import messages, stats_of
from profiler_daemon.formats.xplane.space import ENVIRONMENT, MOST_BYTES, OURS

# A plane's tag and length, perhaps its id, and its name's tag, which is a byte that JSON cannot hold.
_OPENING = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f](?:\x08[\x80-\xff]{0,9}[\x00-\x7f])?\x12")


class Profile(NamedTuple):
    name: str
    space: Any
    start: int  # Unix nanoseconds, from which its events count.
    end: int


def is_profile(source: Source) -> bool:
    return bool(_OPENING.match(next(source.blocks(), b"")))


def read_profile(source: Source) -> Profile:
    name, space, data = str(source.path), messages().XSpace(), bytearray()
    for block in source.blocks():
        data += block
        if len(data) > MOST_BYTES:
            raise ProfilerError(f"{name} is past the 2 GB that protobuf can read. Profile fewer steps.")
    damaged = ProfilerError(f"{name} is a damaged or cut XProf profile. Copy it again, or profile again.")
    try:
        space.ParseFromString(bytes(data))
    except messages().DecodeError:
        raise damaged from None
    if any(isinstance(plane.name, bytes) for plane in space.planes):  # So protobuf gives a name that is not UTF-8.
        raise damaged
    if any(plane.name == OURS for plane in space.planes):
        raise ProfilerError(f"{name} is merged already. Open it as it is, or merge the profile that the job wrote.")
    stats = next((stats_of(plane, plane) for plane in space.planes if plane.name == ENVIRONMENT), {})
    start, end = stats.get("profile_start_time"), stats.get("profile_stop_time")
    if not isinstance(start, int) or start <= 0:
        raise ProfilerError(
            f"{name} has no profile_start_time, so its clock is unknown. Profile with a later JAX or torch_xla."
        )
    if not isinstance(end, int) or end <= start:
        lines = (line for plane in space.planes for line in plane.lines)
        ends = (
            line.timestamp_ns + (each.offset_ps + each.duration_ps) // 1000 for line in lines for each in line.events
        )
        end = start + max(ends, default=0)
    return Profile(name, space, start, end)
