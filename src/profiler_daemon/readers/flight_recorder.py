"""A profile from one rank's dump of PyTorch's Flight Recorder."""

import os
import re

import msgspec

from profiler_daemon import flight_recorder
from profiler_daemon.analysis.profile import Identity, Profile
from profiler_daemon.errors import ProfilerError, describe
from profiler_daemon.formats.source import Source
from profiler_daemon.hangs.model import Collectives, Snapshot
from profiler_daemon.units import MIB, format_size

RANK_IN_NAME = re.compile(r"(\d{1,7})(\.(pkl|pickle))?(\.gz)?$")
_MOST_BYTES = 256 * MIB


def is_pickle(first: bytes) -> bool:
    """In msgpack that would be an empty map, with which no recording begins."""
    return first[:1] == b"\x80"


def read_dump(source: Source) -> Profile:
    path, data = os.fspath(source.path), bytearray()
    if not (number := RANK_IN_NAME.search(path)):
        raise ProfilerError(f"{path} is a pickle. If it is a Flight Recorder's dump, end its name with its rank.")
    for block in source.blocks():
        data += block
        if len(data) > _MOST_BYTES:
            raise ProfilerError(f"{path} is larger than {format_size(_MOST_BYTES)}. Lower TORCH_FR_BUFFER_SIZE.")
    rank = int(number[1])
    try:
        collectives = msgspec.convert(flight_recorder.summarize(flight_recorder.load(bytes(data))), Collectives)
    except Exception as error:  # A damaged pickle can raise anything.
        why = describe(error)[:200]
        raise ProfilerError(
            f"{path} is no whole Flight Recorder dump ({why}), so nothing is known of rank {rank}."
        ) from None
    size = max((max(each.members, default=-1) + 1 for each in collectives.groups.values()), default=0)
    profile = Profile(path, identity=Identity(rank=rank, world_size=size or None))
    profile.snapshot = Snapshot(collectives=collectives, rank=rank, job=os.path.dirname(path))
    return profile
